"""What is stored survives other people's edits, damage, a full disk and a lost lock."""

import base64
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.models import factor_of, gated, save_onnx, scale_config, scale_graph, scaler
from support.namespaces import run_inside
from support.proxy import proxy
from support.servers import Triton, eventually
from support.stores import Bucket, Disk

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


@pytest.mark.parametrize("beside", [None, {"config.pbtxt": scale_config()}], ids=["generated", "own config"])
def test_copying_over_the_live_model_leaves_the_kept_release_alone(client, triton, name, deploy_large, beside):
    first = deploy_large(client.create_deployment, 2, beside)
    (triton.repository / name / "1/model.onnx").write_bytes(large(9).SerializeToString())
    deploy_large(client.update_deployment, 3, beside)
    client.rollback_deployment(name, first)
    assert factor_of(client, name) == 2


def test_a_kept_release_that_was_changed_is_refused(client, triton, name, deploy_large):
    first = deploy_large(client.create_deployment, 2)
    deploy_large(client.update_deployment, 3)
    (triton.repository / name / f"1/{first}/model.onnx").write_bytes(large(9).SerializeToString())
    with pytest.raises(InvalidState, match=f"kept files of release {first} .* have been changed"):
        client.rollback_deployment(name)
    assert factor_of(client, name) == 3


@pytest.mark.parametrize("journal", ["", "{", '{"new_files": 3}'])
@pytest.mark.parametrize("with_record", [True, False])
def test_a_damaged_journal_does_not_stop_a_delete(client, triton, name, tmp_path, journal, with_record):
    client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0])
    (triton.repository / name / "mlflow-pending.json").write_text(journal)
    if not with_record:
        (triton.repository / name / "mlflow-meta.json").unlink()
    client.delete_deployment(name)
    assert Disk(triton.repository).snapshot(name) == {}


@pytest.mark.parametrize("bad", [".mlflow-triton.z.lock", ".MLflow-Triton.z.r1-0.tar"])
def test_the_names_of_our_own_files_are_refused(client, tmp_path, bad):
    with pytest.raises(InvalidInput, match="our own files start with"):
        client.create_deployment(bad, scaler(tmp_path, "onnx", 1)[0])


@pytest.fixture
def left_behind(triton, name):
    """As NVIDIA's plugin leaves a model that it has deleted. Returns a snapshot of it."""
    store = Disk(triton.repository)
    store.write({f"{name}/{path}": content for path, content in LEFT_BEHIND.items()})
    return store.snapshot(name)


def test_overwrite_keeps_what_was_there_as_a_release(client, name, left_behind, tmp_path):
    client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0], config={"overwrite": "true"})
    assert factor_of(client, name) == 2
    assert client.get_deployment(name)["options"] == {}
    assert [row["action"] for row in client.deployment_history(name)] == ["create", "found"]
    client.rollback_deployment(name)
    assert factor_of(client, name) == 7
    with pytest.raises(AlreadyExists, match="Update it"):
        client.create_deployment(name, scaler(tmp_path, "onnx", 3)[0], config={"overwrite": True})


@pytest.mark.parametrize("kind", ["onnx", "bundle"])
def test_a_failed_overwrite_and_a_dry_one_change_nothing(client, triton, name, left_behind, tmp_path, kind):
    client.create_deployment(name, scaler(tmp_path, kind, 2)[0], config={"overwrite": True, "dry_run": True})
    with pytest.raises(LoadFailed):
        client.create_deployment(name, scaler(tmp_path, kind, None)[0], config={"overwrite": True})
    assert Disk(triton.repository).snapshot(name) == left_behind
    with pytest.raises(NotFound):
        factor_of(client, name)
    assert triton.ready()


def test_no_release_answers_from_the_cache_of_another(tmp_path, caplog):
    def model(factor):
        config = scale_config(extra="response_cache { enable: true }")
        return save_onnx(tmp_path, scale_graph(factor), {"config.pbtxt": config})

    with Triton(tmp_path / "repository", "--cache-config=local,size=1048576") as triton:
        client = triton.client()
        record = {"name": "m", "mlflow_model_uri": "models:/gone/1", "flavor": "onnx"}
        config = scale_config(extra="response_cache { enable: true }")
        Disk(triton.repository).write(
            {
                "m/config.pbtxt": config,
                "m/1/model.onnx": scale_graph(2).SerializeToString(),
                "m/mlflow-meta.json": json.dumps(record),
            }
        )
        triton.restart()
        assert [factor_of(client, "m") for _ in range(2)] == [2, 2]
        assert client.server().replicas[0].statistics(10)[0]["inference_stats"]["cache_hit"]["count"] == 1
        client.update_deployment("m", model(3))
        assert factor_of(client, "m") == 3
        assert "response_cache is turned off" in caplog.text
        triton.restart()
        assert factor_of(client, "m") == 3
        client.rollback_deployment("m")
        assert factor_of(client, "m") == 2


@pytest.mark.extended
def test_a_full_disk(tmp_path):
    assert "4 passed" in run_inside("--mount", "full_disk_inside_namespace.py", tmp_path)


def test_a_holder_that_lost_its_s3_lease_loads_and_unloads_nothing(s3_endpoint, tmp_path):
    store, gate = Bucket(s3_endpoint), tmp_path / "gate"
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
