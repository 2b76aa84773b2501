"""Deployments follow a real registry."""

import base64
import hmac
import json
import shutil
import socket
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.forks import cli, spawn
from support.killing import in_process
from support.models import factor_of, gated, save_bundle, scale_config, scaler
from support.proxy import proxy
from support.registry import SECRET, Sync, add_version, mlflow_server
from support.servers import environment, eventually, free_port
from support.stores import Disk, traffic

from mlflow_triton import sync
from mlflow_triton.errors import Denied, InvalidInput, NotFound, Unavailable
from mlflow_triton.sync import file as sync_file

PORT = free_port()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("registry")) as running:
        # Before any event: the server caches its list of subscribers for a minute.
        variables = {"MLFLOW_TRACKING_URI": running.url, "MLFLOW_TRITON_WEBHOOK_SECRET": SECRET}
        for _ in range(2):
            cli("mlflow-triton", "webhook", f"http://127.0.0.1:{PORT}/webhook", env=variables)
        assert len(running.client.list_webhooks()) == 1
        yield running


@pytest.fixture
def versions(server, name, tmp_path):
    """Versions 1 and 2 multiply by their number, and 3 is broken. Returns a function that moves the alias."""
    for factor in (1, 2, None):
        add_version(server.client, name, scaler(tmp_path, "onnx", factor)[0])

    def point_at(version):
        server.client.set_registered_model_alias(name, "champion", str(version))

    point_at(1)
    return point_at


def tags(server, name):
    return [
        "".join(server.client.get_model_version(name, str(number)).tags.values()).split(" ")[0] for number in (1, 2, 3)
    ]


@pytest.mark.parametrize("by", ["webhook", "polling"])
def test_moving_an_alias_under_traffic(server, triton, client, name, versions, tmp_path, by):
    file, interval = tmp_path / "sync.yaml", 3600 if by == "webhook" else 0.3
    file.write_text(f"interval_s: {interval}\ndeployments:\n  {name}:\n    model: models:/{name}@champion\n")
    with Sync(file, triton, server.url, PORT if by == "webhook" else free_port()) as running:
        eventually(lambda: tags(server, name) == ["live", "", ""])
        with traffic(client, name) as seen:
            versions(2)
            eventually(lambda: tags(server, name) == ["", "live", ""])
            assert factor_of(client, name) == 2
            versions(3)
            eventually(lambda: tags(server, name) == ["", "live", "failed"])
            loads, passes = triton.log.read_text().count(f"loading: {name}"), running.metric("passes_total")
            good = file.read_text()
            file.write_text("deployments: [")
            eventually(
                lambda: (
                    running.metric("passes_total") > passes + 1 - (by == "webhook") and not running.metric("file_valid")
                )
            )
            assert (triton.log.read_text().count(f"loading: {name}"), factor_of(client, name)) == (loads, 2)
            versions(1)
            eventually(lambda: tags(server, name) == ["live", "", "failed"])
            file.write_text(f"{good}    config: {{instances: 2}}\n")
            eventually(lambda: running.metric("changes_total") == 4)
        assert (seen, factor_of(client, name), client.get_deployment(name)["options"]) == ({1, 2}, 1, {"instances": 2})
        running.stop()
        lines = [line for line in running.log.read_text().splitlines() if f" {name}: " in line]
        assert (running.process.exitcode, len(lines)) == (0, 5), lines
        assert SECRET not in running.log.read_text()


def test_once_holds_a_rollback_restores_a_server_and_prunes_only_its_own(
    server, triton, client, name, versions, tmp_path
):
    file, other = tmp_path / "sync.yaml", f"{name}_other"

    def once(*flags, registry=server.url):
        done = cli(
            "mlflow-triton",
            "sync",
            file,
            "--once",
            "--json",
            *flags,
            env={**triton.env, "MLFLOW_TRACKING_URI": registry},
            check=False,
        )
        once.said = done.stderr
        return done.returncode, [row["action"] + "!" * bool(row["error"]) for row in json.loads(done.stdout)]

    def read_only(request):
        request.reply(*((403, b'{"error_code": "PERMISSION_DENIED"}') if "-tag" in request.path else request.forward()))

    client.create_deployment(f"{name}_by_hand", scaler(tmp_path, "bundle", 1)[0])
    file.write_text(f"prune: true\ndeployments:\n  {name}: models:/{name}@champion\n  {other}: models:/{name}@nobody\n")
    assert (once("--dry-run"), (triton.repository / name).exists()) == ((1, ["create", "none!"]), False)
    file.write_text(file.read_text().replace("@nobody", "/1"))
    with proxy(server.url.removeprefix("http://"), read_only) as front:
        assert once(registry=f"http://{front.address}") == (0, ["create", "create"])
        assert "could not tag" in once.said
        front.seen.clear()
        assert once(registry=f"http://{front.address}") == (0, ["none", "none"])
        assert not any("artifact" in path or "download" in path for path, *_ in front.seen)

    versions(2)
    assert once() == (0, ["update", "none"])
    client.rollback_deployment(name)
    assert (once(), factor_of(client, name)) == ((1, ["hold", "none"]), 1)
    assert "sync leaves it" in cli("mlflow-triton", "status", name, env=triton.env).stdout
    versions(1)
    assert once()[0] == 0
    versions(2)
    assert (once(), factor_of(client, name)) == ((0, ["update", "none"]), 2)

    client.server().replicas[0].unload(name, 30)
    assert once(registry=f"http://127.0.0.1:{free_port()}") == (1, ["none!", "none!"])
    assert factor_of(client, name) == 2
    shutil.rmtree(triton.repository / other)
    assert once() == (0, ["none", "create"])

    file.write_text("prune: true\ndeployments: {}\n")
    assert once() == (0, ["delete", "delete"])
    assert [each.name for each in triton.repository.glob(f"{name}*")] == [f"{name}_by_hand"]
    assert tags(server, name) == ["", "", ""]


def test_two_copies_at_once_from_python(triton, client, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_MODEL_REPO", str(triton.repository))
    (tmp_path / "sync.yaml").write_text(f"deployments: {{{name}: {scaler(tmp_path, 'onnx', 5)[0]}}}")
    with ThreadPoolExecutor() as pool:
        passes = list(pool.map(lambda _: sync.run_once(tmp_path / "sync.yaml", f"triton://{triton.address}"), range(2)))
    assert ([result.in_step for (result,) in passes], len(client.deployment_history(name))) == ([True, True], 1)


def test_a_silent_registry_holds_up_neither_healing_nor_sigterm(triton, client, name, tmp_path):
    def unloaded():
        client.server().replicas[0].unload(name, 30)
        return lambda: client.get_deployment(name)["state"] == "READY"

    client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    file = tmp_path / "sync.yaml"
    file.write_text(f"interval_s: 0.1\ndeployments:\n  {name}_first: models:/a/1\n  {name}: models:/b@champion\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        healed = unloaded()
        with Sync(file, triton, f"http://127.0.0.1:{silent.getsockname()[1]}", free_port()) as running:
            eventually(healed)
            assert running.metric("passes_total") == 0
            eventually(unloaded())
            assert running.metric("passes_total") == 1
            assert running.metric("in_step") == 0
            assert "The model registry did not answer in 15 s" in running.log.read_text()
            running.process.terminate()
            running.wait(10)
            assert running.process.exitcode == 0


def test_a_dry_run_repairs_nothing(triton, name, tmp_path):
    gate, file, log = tmp_path / "gate", tmp_path / "sync.yaml", tmp_path / "log"
    file.write_text(f"deployments: {{{name}: {gated(tmp_path, gate, 2)}}}")
    log.touch()
    killed = spawn(["mlflow-triton", "sync", file, "--once"], triton.env, log, log)
    eventually(gate.with_suffix(".reached").exists)
    killed.kill()
    killed.join()
    gate.touch()
    eventually(triton.ready)
    before = Disk(triton.repository).snapshot(name)
    assert f"{name}: create" in cli("mlflow-triton", "sync", file, "--dry-run", env=triton.env).stdout
    assert not triton.client().create_deployment(name, scaler(tmp_path, "onnx", 1)[0], config={"dry_run": True})[
        "changed"
    ]
    assert Disk(triton.repository).snapshot(name) == before
    assert factor_of(triton.client(), name) == 2
    cli("mlflow-triton", "sync", file, "--once", env=triton.env)


def test_a_second_owner_is_refused_until_it_takes_over(triton, client, name, tmp_path, monkeypatch):
    def run(file, **options):
        return sync.run_once(tmp_path / file, f"triton://{triton.address}", **options)[0]

    monkeypatch.setenv("TRITON_MODEL_REPO", str(triton.repository))
    for file, factor in (("first", 1), ("second", 2)):
        (tmp_path / file).write_text(f"deployments: {{{name}: {scaler(tmp_path, 'onnx', factor)[0]}}}")
    run("first")
    assert f"belongs to the sync file of {tmp_path / 'first'}" in run("second").error
    assert factor_of(client, name) == 1

    (tmp_path / "first").write_text(f"owner: fraud\n{(tmp_path / 'first').read_text()}")
    assert run("first").in_step
    assert client.get_deployment(name)["managed_by"] == "fraud"

    client.update_deployment(name, config={"instances": 2})
    client.rollback_deployment(name)
    assert run("second", take_over=True).in_step
    assert "belongs to" in run("first").error
    assert factor_of(client, name) == 2


def test_a_deployment_made_by_hand_can_be_taken_over_and_pruned(triton, client, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_MODEL_REPO", str(triton.repository))
    file, model, target = tmp_path / "sync.yaml", scaler(tmp_path, "onnx", 1)[0], f"triton://{triton.address}"
    client.create_deployment(name, model)
    file.write_text(f"deployments: {{{name}: {model}}}")
    sync.run_once(file, target, take_over=True)
    file.write_text(f"owner: {name}\nprune: true\ndeployments: {{}}")
    assert [(result.name, result.action) for result in sync.run_once(file, target)] == [(name, "delete")]


def test_a_failures_tag_is_short_plain_text(server, triton, name, tmp_path):
    code = "raise ValueError('\\x1b[2J' + 'é' * 3000)"
    broken = save_bundle(tmp_path, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})
    add_version(server.client, name, broken)
    (tmp_path / "sync.yaml").write_text(f"deployments: {{{name}: 'models:/{name}/1'}}")
    variables = {**triton.env, "MLFLOW_TRACKING_URI": server.url}
    done = cli("mlflow-triton", "sync", tmp_path / "sync.yaml", "--once", env=variables, check=False)
    (tag,) = server.client.get_model_version(name, "1").tags.values()
    assert "ValueError: \\x1b[2Jéé" in tag
    assert len(tag.encode()) <= 1000
    assert "\x1b" not in tag + done.stdout + done.stderr


@pytest.mark.parametrize(
    ("uri", "status", "kind"),
    [
        ("models:/Connection@champion", None, NotFound),
        ("models:/{name}@Connection", None, NotFound),
        ("runs:/{run}/Connection", None, NotFound),
        ("models:/not found@champion", 503, Unavailable),
        ("models:/{name}/1", 503, Unavailable),
        ("models:/no such@champion", 403, Denied),
    ],
)
def test_the_words_in_a_uri_do_not_decide_its_error(server, triton, name, tmp_path, uri, status, kind):
    def handle(request):
        refused = status and ("alias" in request.path or request.path.endswith("/MLmodel"))
        request.reply(*((status, b"") if refused else request.forward()))

    add_version(server.client, name, scaler(tmp_path, "onnx", 1)[0])
    uri = uri.format(name=name, run=server.client.get_model_version(name, "1").run_id)
    with (
        proxy(server.url.removeprefix("http://"), handle) as front,
        environment(MLFLOW_TRACKING_URI=f"http://{front.address}", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"),
    ):
        assert type(in_process(triton, "create_deployment", name, uri)) is kind


def test_only_signed_fresh_small_webhooks_count_and_bursts_are_coalesced(triton, tmp_path):
    def post(body=b"{}", age=0, secret=SECRET):
        sent_at = str(int(time.time() - age))
        signature = base64.b64encode(hmac.digest(secret.encode(), f"1.{sent_at}.".encode() + body, "sha256")).decode()
        headers = {"X-MLflow-Delivery-Id": "1", "X-MLflow-Timestamp": sent_at, "X-MLflow-Signature": f"v1,{signature}"}
        try:
            return urllib.request.urlopen(urllib.request.Request(running.url, body, headers if secret else {})).status
        except urllib.error.HTTPError as error:
            return error.code

    (tmp_path / "sync.yaml").write_text("interval_s: 3600\ndeployments: {}")
    with Sync(tmp_path / "sync.yaml", triton, "http://127.0.0.1:1", free_port()) as running:
        eventually(lambda: running.metric("passes_total") == 1)
        refused = post(secret=""), post(secret="wrong"), post(age=301), post(age=-400), post(bytes(2**20 + 1))
        assert (refused, running.metric("passes_total")) == ((401, 401, 401, 401, 413), 1)
        assert {post(b"not even JSON") for _ in range(100)} == {202}
        assert 1 < eventually(lambda: running.metric("passes_total") > 1 and running.metric("passes_total")) < 50


GOOD = (
    'interval_s: "5"\nx-usual: &usual {instances: "2"}\n'
    "deployments:\n  007:\n    model: models:/a@b # é\n    config: {<<: *usual}\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "f").write_text(GOOD, encoding, newline="\r\n")
    file = sync_file.read(tmp_path / "f")
    assert (file.interval_s, file.deployments["007"].model, file.deployments["007"].options.instances) == (
        5,
        "models:/a@b",
        2,
    )


@pytest.mark.parametrize("gpus", ["0,1", "[1, 0]", "\n        - 0\n        - 1"])
def test_gpus_as_text_or_as_a_list(tmp_path, gpus):
    (tmp_path / "f").write_text(f"deployments:\n  m:\n    model: models:/a/1\n    config:\n      gpus: {gpus}\n")
    assert sync_file.read(tmp_path / "f").deployments["m"].options.gpus == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("interval_s", "intervall", "line 1: .*nearest is 'interval_s'"),
        ('"5"', "soon", "line 1: .*valid number"),
        ("instances", "instance", "line 2: .*nearest is 'instances'"),
        ('"2"', "0", "line 2: Bad option instances"),
        ("    config: {<<: *usual}", "  007: models:/c/1", "line 6: '007' is repeated from line 4"),
        ("    model", "\tmodel", "line 5: .*not tabs"),
        ("007", "a/b", "line 4: Path traversal"),
        ("model: models:/a@b", "flavor: onnx", "line 4: '007' needs a model"),
        (GOOD, "prune: true\ndeployments:\n", "line 2: 'deployments' is missing or blank"),
        ('interval_s: "5"', "version: 2", "line 1: .*reads version 1"),
    ],
)
def test_a_mistake_gets_its_line(tmp_path, old, new, said):
    (tmp_path / "f").write_text(GOOD.replace(old, new))
    with pytest.raises(InvalidInput, match=said):
        sync_file.read(tmp_path / "f")
