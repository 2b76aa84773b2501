"""The alert rules and the dashboard under deploy/, on a real Prometheus that scrapes a server with real faults."""

import contextlib
import json
import math
import re
import shutil
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest
import yaml
from mlflow.exceptions import MlflowException
from support.manual import ROOT
from support.models import THIS_PYTHON, scaler
from support.monitoring import BAD, RAISES, ROW, SLEEPS, fragile, helpers, kill, stubs
from support.registry import Sync
from support.servers import Service, Triton, eventually, free_port, status_of

pytestmark = [pytest.mark.extended, pytest.mark.starts_early]

RULES = ROOT / "deploy/prometheus-alerts.yaml"
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text(encoding="utf-8"))
QUERIES = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
}
FIRES_FOR = {
    "TritonDown": {"triton-gone"},
    "ModelProcessDead": {"dead"},
    "ModelNotReady": {"broken"},
    "ModelErrors": {"faulty"},
    "ModelBadInputs": {"faulty"},
    "ModelSlow": {"faulty"},
    "WorkerRestarting": {"broken"},
    "RequestLogDropping": {"faulty"},
    "TritonRequestsFail": {"dead"},
    "DeploymentOutOfStep": {"missing"},
}


class Prometheus(Service):
    def __init__(self, folder, ports):
        assert shutil.which("prometheus"), "Install Prometheus, as with `apt-get install prometheus`."
        jobs = [
            {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]} for job, port in ports.items()
        ]
        intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = {"global": intervals, "rule_files": [str(RULES)], "scrape_configs": jobs}
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self.address = f"127.0.0.1:{free_port()}"
        words = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"]
        super().__init__(
            ["prometheus", *words, f"--web.listen-address={self.address}"], f"http://{self.address}/-/ready"
        )

    def start(self):
        """It answers 503 until its storage is open."""
        super().start()
        eventually(lambda: status_of(self.probe) == 200)
        return self

    def ask(self, path, **query):
        with urllib.request.urlopen(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(query)}") as reply:
            return json.load(reply)["data"]

    def alerts(self):
        """What each is pending or firing for."""
        found = {alert: set() for alert in ALERTS}
        for labels in (each["labels"] for each in self.ask("alerts")["alerts"]):
            found[labels["alertname"]].add(labels.get("deployment") or labels.get("model") or labels["job"])
        return found


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "sync.yaml").write_text(f"interval_s: 1\ndeployments: {{missing: {folder}/nothing}}")
    (folder / "other").mkdir()
    sound, breakable = fragile(folder), fragile(folder / "other")
    sync_port = free_port()
    with contextlib.ExitStack() as stack:
        triton = stack.enter_context(Triton(folder / "repository"))
        client = triton.client()
        client.create_deployment("sound", sound, config={**THIS_PYTHON, "log_requests": folder / "log"})
        client.create_deployment("faulty", sound, config={**THIS_PYTHON, "log_requests": folder / "sync.yaml/log"})
        client.create_deployment("broken", breakable, config=THIS_PYTHON)
        client.create_deployment("onnx", scaler(folder, "onnx", 2)[0])
        for name in ("dead", "deleted"):
            client.create_deployment(name, sound, config=THIS_PYTHON)
        kill(stubs(triton, "deleted")[0])
        client.delete_deployment("deleted")
        stack.enter_context(Sync(folder / "sync.yaml", triton, f"sqlite:///{folder}/unused.db", sync_port))
        ports = {"triton": triton.port + 2, "triton-gone": free_port(), "sync": sync_port}
        prometheus = stack.enter_context(Prometheus(folder, ports))
        eventually(lambda: prometheus.alerts()["TritonDown"] and prometheus.alerts()["DeploymentOutOfStep"])
        eventually(lambda: prometheus.ask("query", query="mlflow_triton_ready")["result"])
        before = prometheus.alerts()

        (folder / "other/broken").touch()
        kill(helpers(triton, "broken")[0])
        kill(stubs(triton, "dead")[0])

        def call_and_look():
            for name, data in [("sound", ROW), ("dead", ROW), *(("faulty", each) for each in (RAISES, BAD, SLEEPS))]:
                with contextlib.suppress(MlflowException):
                    client.predict(name, data)
            client.predict("onnx", [[1, 2, 3, 4]])
            return all(prometheus.alerts().values())

        eventually(call_and_look, 180)
        yield SimpleNamespace(prometheus=prometheus, before=before, after=prometheus.alerts())


def test_sound_models_raise_no_alert(watched):
    assert {alert for alert, subjects in watched.before.items() if subjects} == {"TritonDown", "DeploymentOutOfStep"}


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_is_raised_by_its_fault_alone(watched, alert):
    assert watched.after[alert] == FIRES_FOR[alert]


def values(watched, query, deployment):
    query = query.replace("$__rate_interval", "1m").replace("$deployment", deployment)
    return [float(each["value"][1]) for each in watched.prometheus.ask("query", query=query)["result"]]


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_each_query_of_the_dashboard_shows_something(watched, query):
    assert any(value > 0 and math.isfinite(value) for value in values(watched, query, ".*"))
    assert values(watched, query, "nobody") == []


def test_the_dashboard_shows_who_can_answer(watched):
    query = QUERIES["Instances that can answer A"]
    found = {name: values(watched, query, name) for name in ("sound", "dead", "broken", "deleted")}
    assert found == {"sound": [1], "dead": [0], "broken": [0], "deleted": []}


def test_the_dashboard_offers_every_deployment(watched):
    series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", DASHBOARD["templating"]["list"][1]["query"]).groups()
    assert {"sound", "onnx"} <= set(watched.prometheus.ask(f"label/{label}/values", **{"match[]": series}))
