"""The Helm chart, as Helm renders it and as a real kube-apiserver takes it."""

import json
import re
import shutil
import sys
import zipfile

import pytest
import uv
from support.kubernetes import CHART, REQUIRED, ROOT, api_server, helm, rendered

import mlflow_triton
from mlflow_triton.options import FIELDS
from mlflow_triton.runtime.environments import interpreters
from mlflow_triton.sync import file as sync_file

pytestmark = pytest.mark.extended

EVERYTHING = {
    "deployments": {"churn": "models:/churn@champion"},
    "aws": {"existingSecret": "aws"},
    "serviceAccount": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::1:role/triton"}},
    "triton": {
        "gpus": 2,
        "autoscaling": {"enabled": True},
        "cache": {"persistentVolumeClaim": {"claimName": "environments"}},
        "env": {"PIP_RETRIES": 1000000, "MLFLOW_TRITON_CONDA": "none"},
        "extraArgs": ["--log-verbose=1"],
        "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}],
        "volumeMounts": [{"name": "keys", "mountPath": "/run/secrets"}],
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    },
    "sync": {"env": {"MLFLOW_TRACKING_TOKEN": {"valueFrom": {"secretKeyRef": {"name": "mlflow", "key": "token"}}}}},
    "gateway": {"model": "churn", "tokenSecret": "token", "autoscaling": {"enabled": True}},
    "prometheus": {"podMonitor": {"enabled": True, "labels": {"release": "prometheus"}}},
}
POD_MONITORS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "PodMonitor", "plural": "podmonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            }
        ],
    },
}


def container(objects, component, name=None):
    containers = objects["Deployment", f"ml-{component}"]["spec"]["template"]["spec"]["containers"]
    return next(each for each in containers if each["name"] == (name or component))


def variables(of):
    return {each["name"]: each.get("value") for each in of["env"]}


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["least", "everything"])
def test_it_passes_helm_lint(values):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values={**REQUIRED, **values}).stdout


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"repository": ""}, "Set repository to the bucket"),
        ({"repository": "/srv/models"}, "repository must be s3://"),
        ({"trackingUri": ""}, "Set trackingUri"),
        ({"trackingUri": "https://me:hunter2@mlflow"}, "must hold no credentials"),
        ({"triton": {"replica": 3}}, "replica"),
        ({"triton": {"gpus": -1}}, "gpus"),
        ({"trackingUri": "mlflow:5000"}, "must start with its scheme"),
        ({"image": {"repository": "host:5000/ours:1.1.0"}}, "repository"),
        ({"triton": {"cache": {"claimName": "environments"}}}, "claimName"),
        ({"sync": {"env": {"TOKEN": {"secretKeyRef": {}}}}}, "valueFrom"),
        ({"deployments": {"a": {"uri": "models:/a/1"}}}, "uri"),
        ({"deployments": {"a": {"model": "models:/a/1", "config": {"instnces": 2}}}}, "instnces"),
        ({"deployments": {"a/b": "models:/a/1"}}, "a/b"),
        ({"deployments": {"a": "models:/a/1"}, "sync": {"enabled": False}}, "no effect while sync.enabled is false"),
    ],
)
def test_bad_values_are_refused_by_name(values, said):
    done = helm("template", "ml", CHART, values={**REQUIRED, **values}, check=False)
    assert done.returncode != 0
    assert said in done.stderr
    assert "hunter2" not in done.stderr


def test_its_default_image_has_the_packages_version():
    assert container(rendered(), "sync")["image"] == f"mlflow-triton:{mlflow_triton.__version__}"


def test_the_files_that_the_dockerfile_copies_make_the_whole_package(tmp_path):
    allowed = re.findall(r"^!(.+)$", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)
    lines = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)
    for path in set(" ".join(lines).split()).intersection(allowed):
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, tmp_path / path)
    interpreters.run_uv([uv.find_uv_bin(), "build", "--wheel", "--python", sys.executable, str(tmp_path)], "build it")
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as built:
        assert {"triton_flavor.py", "mlflow_triton/gateway/docs.html", "mlflow_triton/cli/sidecar.py"} <= set(
            built.namelist()
        )


def test_sync_reads_the_deployments_as_they_were_given(tmp_path):
    config = {"max_batch_size": 1000000, "rollout": ["shadow", 10], "env_vars": {"A": "no: #x\n'é<"}, "metrics": False}
    objects = rendered(deployments={"007": {"model": "models:/m@champion", "config": config}})
    (tmp_path / "file").write_text(objects["ConfigMap", "ml-sync"]["data"]["deployments.yaml"])
    options = sync_file.read(tmp_path / "file").deployments["007"].options
    assert options.max_batch_size == 1000000
    assert options.stages == ["shadow", 10]
    assert options.env_vars == config["env_vars"]
    assert options.metrics is False


def test_a_users_text_cannot_name_the_key():
    objects = rendered(triton={"env": {"A": "$(CONTROL_KEY)"}, "extraArgs": ["--id=$(CONTROL_KEY)"]})
    assert variables(container(objects, "triton"))["A"] == "$$(CONTROL_KEY)"
    assert container(objects, "triton")["args"][-1] == "--id=$$(CONTROL_KEY)"


def test_the_gateway_gets_neither_the_key_nor_the_buckets_credentials():
    gateway = container(rendered(**EVERYTHING), "gateway")
    assert gateway["envFrom"] == []
    assert [each["name"] for each in gateway["env"] if "valueFrom" in each] == ["MLFLOW_TRITON_GATEWAY_TOKEN"]


@pytest.mark.parametrize(
    ("own", "secrets"), [({}, ["aws"]), ({"serviceAccountName": "ro"}, []), ({"awsSecret": "ro"}, ["ro"])]
)
def test_an_identity_of_their_own_keeps_the_shared_keys_from_tritons_pods(own, secrets):
    objects = rendered(aws={"existingSecret": "aws"}, triton=own)
    pod = objects["Deployment", "ml-triton"]["spec"]["template"]["spec"]
    for each in (*pod["initContainers"], *pod["containers"]):
        assert [source["secretRef"]["name"] for source in each["envFrom"]] == secrets
    assert container(objects, "sync")["envFrom"] == [{"secretRef": {"name": "aws"}}]


def test_a_variable_can_come_from_a_secret():
    (token,) = (each for each in container(rendered(**EVERYTHING), "sync")["env"] if each["name"].endswith("_TOKEN"))
    assert token["valueFrom"] == EVERYTHING["sync"]["env"]["MLFLOW_TRACKING_TOKEN"]["valueFrom"]


def test_the_gateways_readiness_does_not_depend_on_one_model():
    assert container(rendered(gateway={"model": "churn"}), "gateway")["readinessProbe"]["httpGet"]["path"] == "/version"


def test_the_schema_has_each_option_of_a_sync_file():
    deployment = json.loads((CHART / "values.schema.json").read_text())["properties"]["deployments"][
        "additionalProperties"
    ]
    assert set(deployment["properties"]["config"]["propertyNames"]["enum"]) == FIELDS.keys() - {"dry_run", "version"}


def test_only_pods_that_ask_for_gpus_see_any():
    assert variables(container(rendered(), "triton"))["NVIDIA_VISIBLE_DEVICES"] == "void"
    triton = container(rendered(triton={"gpus": 2}), "triton")
    assert "NVIDIA_VISIBLE_DEVICES" not in variables(triton)
    assert triton["resources"]["limits"] == {"nvidia.com/gpu": 2}


class TestOnAnApiServer:
    @pytest.fixture(scope="class")
    @classmethod
    def api(cls, tmp_path_factory):
        with api_server(tmp_path_factory.mktemp("api")) as api:
            assert api.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", POD_MONITORS).ok
            labels = {"pod-security.kubernetes.io/enforce": "restricted"}
            assert api.call("POST", "/api/v1/namespaces", {"metadata": {"name": "serving", "labels": labels}}).ok
            yield api

    @pytest.fixture(scope="class")
    @classmethod
    def states(cls, api):
        """The Deployments and the key after an install, an upgrade that adds a model, and one to every option."""
        where = ["--kubeconfig", api.kubeconfig, "--namespace", "serving"]

        def state():
            found = api.get("/apis/apps/v1/namespaces/serving/deployments")["items"]
            key = api.get("/api/v1/namespaces/serving/secrets/ml-control")["data"]["key"]
            scalers = api.get("/apis/autoscaling/v2/namespaces/serving/horizontalpodautoscalers")["items"]
            scaled = [each["spec"]["scaleTargetRef"]["name"] for each in scalers]
            return {"key": key, "scaled": scaled, "deployments": {each["metadata"]["name"]: each for each in found}}

        helm("install", "ml", CHART, *where, values=REQUIRED)
        states = {"installed": state()}
        helm("upgrade", "ml", CHART, *where, values={**REQUIRED, "deployments": EVERYTHING["deployments"]})
        states["with a model"] = state()
        helm("upgrade", "ml", CHART, *where, values={**REQUIRED, **EVERYTHING})
        states["upgraded"] = state()
        return states

    def test_a_bucket_and_a_tracking_uri_give_triton_sync_and_the_gateway(self, states):
        assert sorted(states["installed"]["deployments"]) == ["ml-gateway", "ml-sync", "ml-triton"]

    def test_an_upgrade_keeps_the_key(self, states):
        assert states["upgraded"]["key"] == states["installed"]["key"]

    def test_a_new_model_restarts_only_sync(self, states):
        generations = {
            name: each["metadata"]["generation"] for name, each in states["with a model"]["deployments"].items()
        }
        assert generations == {"ml-gateway": 1, "ml-sync": 2, "ml-triton": 1}

    def test_an_upgrade_adds_the_autoscalers(self, states):
        assert states["upgraded"]["scaled"] == ["ml-gateway", "ml-triton"]

    def test_an_upgrade_leaves_the_count_to_the_autoscaler(self, api, states):
        assert states["upgraded"]["deployments"]["ml-triton"]["spec"]["replicas"] == 2
        path = "/apis/apps/v1/namespaces/serving/deployments/ml-triton/scale"
        assert api.call("PUT", path, {**api.get(path), "spec": {"replicas": 5}}).ok
        helm("upgrade", "ml", CHART, "--kubeconfig", api.kubeconfig, "-n", "serving", values={**REQUIRED, **EVERYTHING})
        assert api.get(path)["spec"]["replicas"] == 5

    @pytest.mark.parametrize("state", ["installed", "upgraded"])
    def test_each_pod_is_admitted_under_the_restricted_standard(self, api, states, state):
        api.call("POST", "/api/v1/namespaces/serving/serviceaccounts", {"metadata": {"name": "default"}})
        for name, deployment in states[state]["deployments"].items():
            pod = {"metadata": {"name": name}, "spec": deployment["spec"]["template"]["spec"]}
            reply = api.call("POST", "/api/v1/namespaces/serving/pods?dryRun=All", pod)
            assert reply.ok, reply.text

    def test_each_service_and_the_monitor_find_their_pods_and_ports(self, api, states):
        pods = [each["spec"]["template"] for each in states["upgraded"]["deployments"].values()]

        def ports(selector):
            chosen = [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]
            return [port["name"] for pod in chosen for each in pod["spec"]["containers"] for port in each["ports"]]

        for service in api.get("/api/v1/namespaces/serving/services")["items"]:
            assert {port["targetPort"] for port in service["spec"]["ports"]} <= set(ports(service["spec"]["selector"]))
        monitor = api.get("/apis/monitoring.coreos.com/v1/namespaces/serving/podmonitors/ml-triton")["spec"]
        assert ports(monitor["selector"]["matchLabels"]).count(monitor["podMetricsEndpoints"][0]["port"]) == 2
