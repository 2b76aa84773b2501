"""What is stored survives other people's edits, damage, a full disk and a lost lock."""

import base64
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from mlflow.exceptions import MlflowException
from support.killing import run
from support.models import factor_of, gated, save_onnx, scale_config, scale_graph, scaler
from support.namespaces import run_inside
from support.proxy import proxy
from support.servers import Triton, eventually
from support.stores import Bucket, Disk, unused_name

from mlflow_triton.errors import AlreadyExists, InvalidInput, InvalidState, LoadFailed, NotFound, Unavailable
from mlflow_triton.repositories import open_repository
from mlflow_triton.settings import Settings

LEFT_BEHIND = {"config.pbtxt": scale_config(), "1/model.onnx": scale_graph(7).SerializeToString()}


def large(factor):
    """Of a size at which files are hard links, where they may be."""
    model = scale_graph(factor)
    model.doc_string = " " * (1 << 20)
    return model


@pytest.fixture
def deploy_large(client, name, tmp_path):
    def deploy(verb, factor, beside=None):
        return verb(name, save_onnx(tmp_path, large(factor), beside, save_as_external_data=False))["release"]

    return deploy


@pytest.mark.slow
@pytest.mark.parametrize(
    "beside",
    [None, pytest.param({"config.pbtxt": scale_config()}, marks=pytest.mark.extended)],
    ids=["generated", "own config"],
)
def test_copying_over_the_live_model_leaves_the_kept_release_alone(client, triton, name, deploy_large, beside):
    first = deploy_large(client.create_deployment, 2, beside)
    (triton.repository / name / "1/model.onnx").write_bytes(large(9).SerializeToString())
    deploy_large(client.update_deployment, 3, beside)
    client.rollback_deployment(name, first)
    assert factor_of(client, name) == 2


@pytest.mark.slow
def test_a_kept_release_that_was_changed_is_refused(client, triton, name, deploy_large):
    first = deploy_large(client.create_deployment, 2)
    deploy_large(client.update_deployment, 3)
    (triton.repository / name / f"1/{first}/model.onnx").write_bytes(large(9).SerializeToString())
    with pytest.raises(InvalidState, match=f"kept files of release {first} .* have been changed"):
        client.rollback_deployment(name)
    assert factor_of(client, name) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "journal",
    ["{", pytest.param("", marks=pytest.mark.extended), pytest.param('{"new_files": 3}', marks=pytest.mark.extended)],
)
@pytest.mark.parametrize("with_record", [True, pytest.param(False, marks=pytest.mark.extended)])
def test_a_damaged_journal_does_not_stop_a_delete(client, triton, name, tmp_path, journal, with_record):
    client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    (triton.repository / name / "mlflow-pending.json").write_text(journal)
    if not with_record:
        (triton.repository / name / "mlflow-meta.json").unlink()
    client.delete_deployment(name)
    assert Disk(triton.repository).traces(name) == {}


@pytest.mark.parametrize("bad", [".mlflow-triton.z.lock", ".MLflow-Triton.z.r1-0.tar"])
def test_the_names_of_our_own_files_are_refused(client, tmp_path, bad):
    with pytest.raises(InvalidInput, match="our own files start with"):
        client.create_deployment(bad, scaler(tmp_path, "onnx", 1)[0])


def leave_behind(triton, name):
    """As NVIDIA's plugin leaves a model that it has deleted. Returns a snapshot of it."""
    store = Disk(triton.repository)
    store.write({f"{name}/{path}": content for path, content in LEFT_BEHIND.items()})
    return store.snapshot(name)


class TestOverwrite:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, client, triton, tmp_path_factory):
        name = unused_name()
        model, _ = scaler(tmp_path_factory.mktemp("model"), "onnx", 2)
        leave_behind(triton, name)
        client.create_deployment(name, model, config={"overwrite": "true"})
        seen = SimpleNamespace(name=name, model=model)
        seen.factor = factor_of(client, name)
        seen.options = client.get_deployment(name)["options"]
        seen.actions = [row["action"] for row in client.deployment_history(name)]
        client.rollback_deployment(name)
        return seen

    def test_the_new_model_answers(self, seen):
        assert seen.factor == 2

    def test_it_is_not_inherited(self, seen):
        assert seen.options == {}

    def test_what_was_there_is_in_the_history(self, seen):
        assert seen.actions == ["create", "found"]

    def test_a_rollback_returns_to_what_was_there(self, client, seen):
        assert factor_of(client, seen.name) == 7

    def test_it_does_not_replace_a_deployment(self, client, seen):
        with pytest.raises(AlreadyExists, match="Update it"):
            client.create_deployment(seen.name, seen.model, config={"overwrite": True})


@pytest.mark.parametrize("kind", ["onnx", "bundle"])
def test_a_dry_overwrite_changes_no_file(client, triton, name, tmp_path, kind):
    before = leave_behind(triton, name)
    client.create_deployment(name, scaler(tmp_path, kind, 2)[0], config={"overwrite": True, "dry_run": True})
    assert Disk(triton.repository).traces(name) == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", pytest.param("bundle", marks=pytest.mark.extended)])
def test_a_failed_overwrite_changes_nothing(client, triton, name, tmp_path, kind):
    before = leave_behind(triton, name)
    with pytest.raises(LoadFailed):
        client.create_deployment(name, scaler(tmp_path, kind, None)[0], config={"overwrite": True})
    assert Disk(triton.repository).traces(name) == before
    with pytest.raises(NotFound):
        factor_of(client, name)
    assert triton.ready()


@pytest.mark.extended
def test_no_release_answers_from_the_cache_of_another(tmp_path, caplog):
    config = scale_config(extra="response_cache { enable: true }")
    record = {"name": "m", "mlflow_model_uri": "models:/gone/1", "flavor": "onnx"}
    model = scale_graph(2).SerializeToString()
    store = Disk(tmp_path / "repository")
    store.write({"m/config.pbtxt": config, "m/1/model.onnx": model, "m/mlflow-meta.json": json.dumps(record)})
    with Triton(store.folder, "--cache-config=local,size=1048576") as triton:
        client = triton.client()
        assert factor_of(client, "m") == 2
        assert factor_of(client, "m") == 2
        assert client.server().replicas[0].statistics(10)[0]["inference_stats"]["cache_hit"]["count"] == 1

        client.update_deployment("m", save_onnx(tmp_path, scale_graph(3), {"config.pbtxt": config}))
        assert factor_of(client, "m") == 3
        assert "response_cache is turned off" in caplog.text
        triton.restart()
        assert factor_of(client, "m") == 3
        client.rollback_deployment("m")
        assert factor_of(client, "m") == 2


@pytest.mark.extended
def test_a_full_disk(tmp_path):
    assert "8 passed" in run_inside("--mount", "full_disk_inside_namespace.py", tmp_path)


@pytest.mark.extended
@pytest.mark.parametrize("max_file_bytes", [1, 20_000], ids=["no room for the journal", "no room for the model"])
class TestALimitOnFileSizes:
    @pytest.fixture
    def wide_model(self, tmp_path):
        return save_onnx(tmp_path, scale_graph(2, width=10_000))

    def test_a_create_leaves_nothing(self, triton, name, wide_model, max_file_bytes):
        error = run(triton, "create_deployment", name, wide_model, max_file_bytes=max_file_bytes).error
        assert isinstance(error, MlflowException)
        assert "File too large" in error.message
        assert Disk(triton.repository).traces(name) == {}

    def test_an_update_changes_nothing(self, triton, client, name, tmp_path, wide_model, max_file_bytes):
        client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
        before = Disk(triton.repository).snapshot(name)
        error = run(triton, "update_deployment", name, wide_model, max_file_bytes=max_file_bytes).error
        assert isinstance(error, MlflowException)
        assert "File too large" in error.message
        assert Disk(triton.repository).snapshot(name) == before
        assert factor_of(client, name) == 1


@pytest.mark.extended
def test_a_holder_that_lost_its_s3_lease_loads_and_unloads_nothing(s3_endpoint, tmp_path):
    store = Bucket(s3_endpoint)
    gate = tmp_path / "gate"
    with Triton(store.address) as triton, ThreadPoolExecutor() as pool:
        creating = pool.submit(triton.client().create_deployment, "m", gated(tmp_path, gate, 2))
        eventually(gate.with_suffix(".reached").exists)
        store.write({".mlflow-triton.m.lock": "the next holder"})
        before = store.snapshot("m")
        gate.touch()
        with pytest.raises(Unavailable, match="lock on 'm' ran out"):
            creating.result()
        assert store.snapshot("m") == before
        assert factor_of(triton.client(), "m") == 2


def test_a_multiple_delete_on_s3_carries_the_md5_that_older_servers_need(s3_endpoint):
    store = Bucket(s3_endpoint)
    store.write({"m/a": "", "m/b": ""})
    with proxy(s3_endpoint.removeprefix("http://")) as front:
        open_repository(f"s3://{front.address}/{store.bucket}/models", Settings()).remove("m", ["a", "b"])
    ((_, headers, body, _),) = front.seen
    assert base64.b64decode(headers["Content-MD5"]) == hashlib.md5(body).digest()
    assert store.snapshot("m") == {}
