"""The rendered chart's own commands, variables and probes, against an S3 server and an MLflow registry."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import requests
import tritonclient.grpc
from support.packages import lib_reporter, serving_index, wheel
from support.pods import Cluster
from support.registry import add_version, mlflow_server
from support.servers import eventually
from support.stores import Bucket
from tritonclient.utils import InferenceServerException

pytestmark = [pytest.mark.extended, pytest.mark.starts_early, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def site(tmp_path_factory, s3_endpoint):
    """One pod of each kind, which have started on an empty bucket. The tests go on from each other."""
    folder = tmp_path_factory.mktemp("cluster")
    with mlflow_server(folder) as registry, serving_index() as index:
        for version in (1, 2):
            model = lib_reporter(folder, body=f"import lib\nreturn [{version}, lib.ORIGIN]")
            add_version(registry.client, "churn", model)
        registry.client.set_registered_model_alias("churn", "champion", "1")
        values = {
            "repository": Bucket(s3_endpoint).address,
            "trackingUri": registry.url,
            "deployments": {"churn": "models:/churn@champion"},
            "triton": {"env": index.variables, "drainSeconds": 3, "extraArgs": ["--exit-timeout-secs=3"]},
            "sync": {"intervalSeconds": 2},
        }
        with Cluster(folder, **values) as cluster:
            pods = {component: cluster.start(component) for component in ("sync", "gateway", "triton")}
            site = SimpleNamespace(cluster=cluster, registry=registry.client, index=index, **pods)
            cluster.wait_until_published(site.triton)
            eventually(site.gateway.is_ready, 180)
            eventually(lambda: "churn: create models:/churn/1" in site.sync.logs(), 180)
            yield site


def call(site):
    url = f"{site.gateway.url('http')}/serving-endpoints/churn/invocations"
    reply = requests.post(url, json={"inputs": [1]}, timeout=60)
    assert reply.ok, reply.text
    return reply.json()["predictions"]


def answered_by(pod):
    return requests.get(f"{pod.url('http')}/v2/models/churn/stats", timeout=60).json()["model_stats"][0][
        "inference_count"
    ]


def why_not_ready(pod):
    return requests.get(f"{pod.url('sidecar')}/ready", timeout=60).text if pod.passes("startupProbe") else ""


def test_the_gateway_answers_from_the_registrys_model(site):
    assert call(site) == [1, "1.0"]


@pytest.mark.parametrize("kind", ["startupProbe", "livenessProbe", "readinessProbe"])
def test_every_probe_passes(site, kind):
    assert [pod.labels for pod in site.cluster.pods if not pod.passes(kind)] == []


def test_no_container_is_root_or_can_write_outside_its_volumes(site):
    for pod in site.cluster.pods:
        for name in pod.containers:
            done = pod.execute(name, "sh", "-c", "id -u; touch ~/file || touch /usr/file")
            assert done.stdout == "1000\n"
            assert done.returncode != 0


def test_callers_cannot_load_unload_or_list_over_http(site):
    for route in ("repository/models/churn/load", "repository/models/churn/unload", "repository/index", "logging"):
        assert requests.post(f"{site.triton.url('http')}/v2/{route}", json={}, timeout=60).status_code == 403


def test_callers_cannot_load_over_grpc(site):
    with tritonclient.grpc.InferenceServerClient(site.triton.url("grpc").removeprefix("http://")) as client:
        assert client.is_model_ready("churn")
        with pytest.raises(InferenceServerException, match="restricted"):
            client.load_model("churn")


def test_the_annotated_ports_have_the_metrics(site):
    for component, metric in (("triton", "mlflow_triton_requests_total"), ("sync", "mlflow_triton_sync_in_step")):
        notes = site.cluster.objects["Deployment", f"ml-{component}"]["spec"]["template"]["metadata"]["annotations"]
        url = f"{getattr(site, component).url(notes['prometheus.io/port'])}/metrics"
        eventually(lambda: metric in requests.get(url, timeout=60).text)  # noqa: B023


def test_a_new_pod_that_cannot_build_the_environment_waits_and_then_gets_the_locked_packages(site):
    site.index.add(wheel("lib", "2.0", origin="2.0"))
    site.index.is_down = True
    site.second = site.cluster.start("triton")
    eventually(lambda: "Could not install" in why_not_ready(site.second), 180)
    assert why_not_ready(site.second).startswith("churn: Other replicas serve it.")
    assert site.second.passes("livenessProbe")
    assert not site.second.is_ready()
    site.index.is_down = False
    site.cluster.wait_until_published(site.second)
    answers = []
    eventually(lambda: answers.append(call(site)) or answered_by(site.second))
    assert answers == [[1, "1.0"]] * len(answers)


def test_no_request_fails_while_an_alias_moves_and_a_pod_is_deleted(site):
    done = threading.Event()
    seen = set()

    def keep_calling():
        while not done.wait(0.02):
            seen.add(call(site)[0])

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        try:
            site.registry.set_registered_model_alias("churn", "champion", "2")
            eventually(lambda: "churn: update models:/churn/2" in site.sync.logs(), 180)
            exit_codes = site.triton.terminate()
        finally:
            done.set()
        caller.result()
    assert seen == {1, 2}
    assert exit_codes["sidecar"] == 0


def test_an_operator_rolls_back_from_the_pod_of_sync(site):
    done = site.sync.execute("sync", "mlflow-triton", "rollback", "churn")
    assert done.returncode == 0, done.stderr
    assert call(site) == [1, "1.0"]


def test_a_pod_whose_triton_has_restarted_is_ready_only_once_it_serves_again(site):
    site.second.kill("triton")
    eventually(lambda: not site.second.passes("readinessProbe"))
    site.second.start_container("triton")
    eventually(site.second.is_ready, 180)
    assert requests.get(f"{site.second.url('http')}/v2/models/churn/ready", timeout=60).ok


def test_no_log_has_the_key(site):
    key = site.cluster.secrets["ml-control"]["key"]
    assert [pod.labels for pod in site.cluster.pods if key in pod.logs()] == []
