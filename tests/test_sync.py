"""Deployments follow a real registry."""

import base64
import hmac
import json
import select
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
from support.stores import Disk, traffic, unused_name

from mlflow_triton import Settings, sync
from mlflow_triton.errors import Denied, InvalidInput, NotFound, Unavailable

pytestmark = pytest.mark.starts_early
WEBHOOK_PORT = free_port()
WEBHOOK_URL = f"http://127.0.0.1:{WEBHOOK_PORT}/webhook"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("registry")) as running:
        # Before any event: the server caches its list of subscribers for a minute.
        running.webhook_variables = {"MLFLOW_TRACKING_URI": running.url, "MLFLOW_TRITON_WEBHOOK_SECRET": SECRET}
        cli("mlflow-triton", "webhook", WEBHOOK_URL, env=running.webhook_variables)
        yield running


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Saved models, by the factor that they multiply with. The one under None does not load."""
    folder = tmp_path_factory.mktemp("models")
    return {factor: scaler(folder, "onnx", factor)[0] for factor in (1, 2, None)}


class Champion:
    """A registered model, and a sync file that follows its alias. Versions 1 and 2 scale, and 3 is broken."""

    def __init__(self, server, triton, models, folder):
        self.server = server
        self.triton = triton
        self.name = unused_name()
        self.file = folder / "sync.yaml"
        for path in models.values():
            add_version(server.client, self.name, path)
        self.point_at(1)
        self.write()

    def write(self, top="", config="{}"):
        entry = f"  {self.name}:\n    model: models:/{self.name}@champion\n    config: {config}\n"
        self.file.write_text(f"{top}\ndeployments:\n{entry}")

    def point_at(self, version):
        self.server.client.set_registered_model_alias(self.name, "champion", str(version))

    def tags(self):
        """The first word of each version's tag."""
        versions = [self.server.client.get_model_version(self.name, number) for number in "123"]
        return ["".join(version.tags.values()).partition(" ")[0] for version in versions]

    def once(self, *flags, status=0, registry=None):
        """One pass of the command, which must exit with `status`. Its `results` are the JSON that it printed."""
        variables = {**self.triton.env, "MLFLOW_TRACKING_URI": registry or self.server.url}
        done = cli("mlflow-triton", "sync", self.file, "--once", "--json", *flags, env=variables, check=False)
        assert done.returncode == status, done.stdout + done.stderr
        done.results = json.loads(done.stdout)
        done.actions = [result["action"] for result in done.results]
        return done


@pytest.fixture
def champion(server, triton, models, tmp_path):
    return Champion(server, triton, models, tmp_path)


@pytest.fixture
def run_once(triton):
    """`sync.run_once` on a file with this text. No variable names the server or the repository."""
    settings = Settings(url=triton.address, model_repo=str(triton.repository), user="ada@desk")

    def run(file, text=None, **options):
        if text:
            file.write_text(text)
        return sync.run_once(file, settings=settings, **options)

    return run


def unload(client, name):
    client.server().replicas[0].unload(name, 30)


@pytest.fixture(scope="module", params=["webhook", pytest.param("polling", marks=pytest.mark.extended)])
def followed(request, server, triton, client, models, tmp_path_factory):
    """What was seen while a running sync followed an alias from version 1 to 2, 3 and 1 again, under traffic."""
    champion = Champion(server, triton, models, tmp_path_factory.mktemp("followed"))
    name = champion.name
    by_webhook = request.param == "webhook"
    top = "interval_s: 3600" if by_webhook else "interval_s: 0.3"
    champion.write(top)
    seen = {"name": name}

    def move_to(version, tags):
        champion.point_at(version)
        eventually(lambda: champion.tags() == tags)
        return factor_of(client, name)

    def loads():
        return triton.log.read_text().count(f"loading: {name}")

    with Sync(champion.file, triton, server.url, WEBHOOK_PORT if by_webhook else free_port()) as running:
        eventually(lambda: champion.tags() == ["live", "", ""])
        with traffic(client, name) as seen["factors"]:
            seen["after a move"] = move_to(2, ["", "live", ""])
            seen["after a broken version"] = move_to(3, ["", "live", "failed"])
            loads_before = loads()
            passes = running.metric("passes_total")
            champion.file.write_text("deployments: [")
            eventually(lambda: running.metric("file_valid") == 0 and running.metric("passes_total") > passes)
            passes = running.metric("passes_total")
            champion.point_at(3)  # so that one whole pass follows the edit
            eventually(lambda: running.metric("passes_total") > passes)
            seen["further loads"] = loads() - loads_before
            seen["after a broken edit"] = move_to(1, ["live", "", "failed"])
            champion.write(top, config="{instances: 2}")
            eventually(lambda: running.metric("changes_total") == 4)
        running.stop()
        return {**seen, "log": running.log.read_text(), "status": running.process.exitcode}


@pytest.mark.slow
class TestRunning:
    def test_it_follows_the_alias(self, followed):
        assert followed["after a move"] == 2

    def test_a_broken_version_leaves_the_old_one_serving(self, followed):
        assert followed["after a broken version"] == 2

    def test_a_broken_version_is_not_loaded_at_each_pass(self, followed):
        assert followed["further loads"] == 0

    def test_it_follows_the_last_good_file_after_a_broken_edit(self, followed):
        assert followed["after a broken edit"] == 1

    def test_it_applies_an_edit(self, followed, client):
        assert client.get_deployment(followed["name"])["options"] == {"instances": 2}

    def test_callers_get_only_the_sound_versions(self, followed):
        assert followed["factors"] == {1, 2}

    def test_each_change_and_failure_is_one_line_of_its_log(self, followed):
        assert followed["log"].count(f" {followed['name']}: ") == 5, followed["log"]

    def test_its_log_has_no_secret(self, followed):
        assert SECRET not in followed["log"]

    def test_sigterm_ends_it_well(self, followed):
        assert followed["status"] == 0


def test_registering_a_webhook_again_adds_none(server):
    cli("mlflow-triton", "webhook", WEBHOOK_URL, env=server.webhook_variables)
    assert len(server.client.list_webhooks()) == 1


def test_a_webhook_needs_a_secret_in_the_settings(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRITON_WEBHOOK_SECRET", SECRET)
    with pytest.raises(InvalidInput, match="Set MLFLOW_TRITON_WEBHOOK_SECRET"):
        sync.register_webhook(WEBHOOK_URL, settings=Settings(webhook_secret=None))


def test_a_dry_run_creates_nothing(champion, triton):
    assert champion.once("--dry-run", status=1).actions == ["create"]
    assert not (triton.repository / champion.name).exists()


def test_a_missing_alias_is_an_error_of_its_deployment_alone(champion):
    name = champion.name
    champion.file.write_text(f"deployments:\n  {name}_a: models:/{name}@nobody\n  {name}: models:/{name}/1\n")
    missing, sound = champion.once(status=1).results
    assert "nobody" in missing["error"]
    assert sound["in_step"]


@pytest.mark.slow
class TestReadOnlyRegistry:
    @pytest.fixture(scope="class")
    def passes(self, server, triton, models, tmp_path_factory):
        """Two passes, each with the paths that it asked the registry for."""

        def refuse_tags(request):
            if "-tag" in request.path:
                request.reply(403, b'{"error_code": "PERMISSION_DENIED"}')
            else:
                request.reply(*request.forward())

        champion = Champion(server, triton, models, tmp_path_factory.mktemp("read-only"))
        passes = []
        for _ in range(2):
            with proxy(server.url.removeprefix("http://"), refuse_tags) as front:
                done = champion.once(registry=f"http://{front.address}")
                done.downloads = [path for path, *_ in front.seen if "artifact" in path or "download" in path]
                passes.append(done)
        return passes

    def test_a_refused_tag_is_only_a_warning(self, passes):
        assert passes[0].actions == ["create"]
        assert "could not tag" in passes[0].stderr

    def test_only_a_change_downloads(self, passes):
        assert passes[0].downloads
        assert passes[1].actions == ["none"]
        assert passes[1].downloads == []


@pytest.mark.slow
def test_an_idle_pass_lists_the_registry_and_still_sees_each_kind_of_move(server, triton, tmp_path):
    registry, start = server.client, unused_name()
    first = registry.get_model_version(start, add_version(registry, start, scaler(tmp_path, "onnx", 1)[0]))
    forms = ["@champion"] * 10 + ["/Production", "/latest"]
    uris = {f"{start}{number}": f"models:/{start}{number}{form}" for number, form in enumerate(forms)}
    for name in uris:
        registry.create_registered_model(name)
        registry.create_model_version(name, first.source, first.run_id)
        registry.set_registered_model_alias(name, "champion", "1")
        registry.transition_model_version_stage(name, "1", "Production")
    (tmp_path / "many.yaml").write_text(json.dumps({"deployments": uris}))

    def once():
        with proxy(server.url.removeprefix("http://")) as front:
            variables = {**triton.env, "MLFLOW_TRACKING_URI": f"http://{front.address}"}
            results = json.loads(
                cli("mlflow-triton", "sync", tmp_path / "many.yaml", "--once", "--json", env=variables).stdout
            )
        return [each["name"] for each in results if each["action"] != "none"], len(front.seen)

    once()
    changed, calls = once()
    assert changed == []
    assert calls == 2
    by_alias, *_, by_stage, by_latest = uris
    for name in (by_alias, by_stage, by_latest):
        registry.create_model_version(name, first.source, first.run_id)
    registry.set_registered_model_alias(by_alias, "champion", "2")
    registry.transition_model_version_stage(by_stage, "2", "Production")
    assert once()[0] == [by_alias, by_stage, by_latest]


@pytest.mark.slow
class TestRollbackByHand:
    @pytest.fixture(scope="class")
    def held(self, server, triton, client, models, tmp_path_factory):
        """Version 2 is rolled back by hand, and then the alias goes to 1 and to 2 again."""
        champion = Champion(server, triton, models, tmp_path_factory.mktemp("held"))
        name = champion.name
        champion.once()
        champion.point_at(2)
        champion.once()
        client.rollback_deployment(name)
        seen = {"name": name, "pass": champion.once(status=1), "factor": factor_of(client, name)}
        seen["status"] = cli("mlflow-triton", "status", name, env=triton.env).stdout
        champion.point_at(1)
        champion.once()
        champion.point_at(2)
        return {**seen, "last pass": champion.once()}

    def test_sync_leaves_it(self, held):
        assert held["pass"].actions == ["hold"]
        assert held["factor"] == 1

    def test_status_says_so(self, held):
        assert "sync leaves it" in held["status"]

    def test_the_hold_ends_once_the_alias_has_moved(self, held, client):
        assert held["last pass"].actions == ["update"]
        assert factor_of(client, held["name"]) == 2


@pytest.mark.slow
def test_an_unloaded_model_is_reloaded_while_the_registry_is_down(champion, client):
    champion.once()
    unload(client, champion.name)
    (result,) = champion.once(status=1, registry=f"http://127.0.0.1:{free_port()}").results
    assert "Could not read the model" in result["error"]
    assert factor_of(client, champion.name) == 1


@pytest.mark.slow
def test_a_removed_folder_is_created_again(run_once, triton, models, name, tmp_path):
    run_once(tmp_path / "f", f"deployments: {{{name}: {models[1]}}}")
    shutil.rmtree(triton.repository / name)
    (result,) = run_once(tmp_path / "f")
    assert result.action == "create"
    assert result.in_step


def test_pruning_removes_the_deployment_and_its_tag(champion, triton):
    champion.once()
    champion.file.write_text("prune: true\ndeployments: {}\n")
    assert champion.once().actions == ["delete"]
    assert not (triton.repository / champion.name).exists()
    assert champion.tags() == ["", "", ""]


@pytest.mark.slow
def test_a_deployment_made_by_hand_is_pruned_only_after_a_take_over(run_once, client, models, name, tmp_path):
    prune = f"owner: {name}\nprune: true\ndeployments: {{}}"
    client.create_deployment(name, models[1])
    assert run_once(tmp_path / "f", prune) == []
    run_once(tmp_path / "f", f"deployments: {{{name}: {models[1]}}}", take_over=True)
    assert run_once(tmp_path / "f", prune) == [sync.Result(name, "delete", True, models[1])]


@pytest.mark.slow
def test_two_copies_at_once_make_one_release(run_once, client, models, name, tmp_path):
    (tmp_path / "f").write_text(f"deployments: {{{name}: {models[1]}}}")
    with ThreadPoolExecutor() as pool:
        passes = list(pool.map(run_once, [tmp_path / "f"] * 2))
    assert [result.in_step for (result,) in passes] == [True, True]
    assert len(client.deployment_history(name)) == 1


class TestOwners:
    @pytest.fixture
    def first(self, run_once, models, name, tmp_path):
        """A file that has made its deployment."""
        run_once(tmp_path / "first", f"deployments: {{{name}: {models[1]}}}")
        return tmp_path / "first"

    def test_the_history_names_sync_and_its_user(self, first, client, name):
        assert client.deployment_history(name)[0]["deployed_by"] == "sync as ada@desk"

    def test_a_second_file_is_refused(self, first, run_once, client, models, name, tmp_path):
        (result,) = run_once(tmp_path / "second", f"deployments: {{{name}: {models[2]}}}")
        assert f"belongs to the sync file of {first}" in result.error
        assert factor_of(client, name) == 1

    def test_a_file_that_is_given_an_owner_keeps_its_deployments(self, first, run_once, client, name):
        (result,) = run_once(first, f"owner: fraud\n{first.read_text()}")
        assert result.in_step
        assert client.get_deployment(name)["managed_by"] == "fraud"

    def test_a_take_over_moves_even_one_that_was_rolled_back(self, first, run_once, client, models, name, tmp_path):
        client.update_deployment(name, config={"instances": 2})
        client.rollback_deployment(name)
        assert run_once(tmp_path / "second", f"deployments: {{{name}: {models[2]}}}", take_over=True)[0].in_step
        assert "belongs to" in run_once(first)[0].error
        assert factor_of(client, name) == 2


@pytest.mark.extended
class TestSilentRegistry:
    @pytest.fixture
    def running(self, triton, client, models, name, tmp_path):
        """A sync whose registry never answers, started while one of its models is unloaded."""
        client.create_deployment(name, models[2])
        unload(client, name)
        file = tmp_path / "sync.yaml"
        file.write_text(f"interval_s: 0.1\ndeployments:\n  {name}_first: models:/a/1\n  {name}: models:/b@champion\n")
        with (
            socket.create_server(("127.0.0.1", 0)) as silent,
            Sync(file, triton, f"http://127.0.0.1:{silent.getsockname()[1]}", free_port()) as running,
        ):
            eventually(lambda: select.select([silent], [], [], 0)[0])  # sync has begun to ask it
            yield running

    def test_the_reload_does_not_wait_for_it(self, running, client, name):
        assert client.get_deployment(name)["state"] == "READY"
        assert running.metric("passes_total") == 0

    def test_a_pass_gives_up_on_it_and_the_next_one_reloads(self, running, client, name):
        unload(client, name)
        eventually(lambda: client.get_deployment(name)["state"] == "READY")
        assert running.metric("passes_total") == 1
        assert running.metric("in_step") == 0
        assert "The model registry did not answer in 15 s" in running.log.read_text()

    def test_sigterm_does_not_wait_for_it(self, running):
        running.stop()
        assert running.process.exitcode == 0
        assert "Sync stopped before the model registry answered" in running.log.read_text()


@pytest.mark.extended
def test_a_dry_run_repairs_nothing(triton, client, models, name, tmp_path):
    gate = tmp_path / "gate"
    file = tmp_path / "sync.yaml"
    log = tmp_path / "log"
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
    assert client.create_deployment(name, models[1], config={"dry_run": True})["changed"] is False
    assert Disk(triton.repository).snapshot(name) == before
    assert factor_of(client, name) == 2
    cli("mlflow-triton", "sync", file, "--once", env=triton.env)


@pytest.mark.slow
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


@pytest.mark.slow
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
def test_the_words_in_a_uri_do_not_decide_its_error(server, triton, models, name, uri, status, kind):
    def handle(request):
        if status and ("alias" in request.path or request.path.endswith("/MLmodel")):
            request.reply(status, b"")
        else:
            request.reply(*request.forward())

    add_version(server.client, name, models[1])
    uri = uri.format(name=name, run=server.client.get_model_version(name, "1").run_id)
    with (
        proxy(server.url.removeprefix("http://"), handle) as front,
        environment(MLFLOW_TRACKING_URI=f"http://{front.address}", MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"),
    ):
        assert type(in_process(triton, "create_deployment", name, uri)) is kind


def post_webhook(url, body=b"{}", age_s=0, secret=SECRET):
    """Returns the status. Without a secret, the call is not signed."""
    headers = {}
    if secret:
        sent_at = str(int(time.time() - age_s))
        signature = base64.b64encode(hmac.digest(secret.encode(), f"1.{sent_at}.".encode() + body, "sha256")).decode()
        headers = {"X-MLflow-Delivery-Id": "1", "X-MLflow-Timestamp": sent_at, "X-MLflow-Signature": f"v1,{signature}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url, body, headers)) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


class TestWebhooks:
    @pytest.fixture(scope="class")
    def running(self, triton, tmp_path_factory):
        file = tmp_path_factory.mktemp("webhooks") / "sync.yaml"
        file.write_text("interval_s: 3600\ndeployments: {}")
        with Sync(file, triton, f"http://127.0.0.1:{free_port()}", free_port()) as running:
            eventually(lambda: running.metric("passes_total") == 1)
            yield running

    @pytest.mark.parametrize(
        ("call", "status"),
        [
            pytest.param({"secret": None}, 401, id="unsigned"),
            pytest.param({"secret": "wrong"}, 401, id="wrong secret"),
            pytest.param({"age_s": 301}, 401, id="old"),
            pytest.param({"age_s": -400}, 401, id="from the future"),
            pytest.param({"body": bytes(2**20 + 1)}, 413, id="large"),
        ],
    )
    def test_a_bad_one_is_refused_and_starts_no_pass(self, running, call, status):
        passes = running.metric("passes_total")
        assert post_webhook(running.url, **call) == status
        assert running.metric("passes_total") == passes

    def test_a_burst_makes_few_passes(self, running):
        passes = running.metric("passes_total")
        assert {post_webhook(running.url, b"not even JSON") for _ in range(100)} == {202}
        eventually(lambda: running.metric("passes_total") > passes)
        assert running.metric("passes_total") < passes + 50
