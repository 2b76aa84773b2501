"""The guarantees of a release, on a disk and on S3."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.killing import in_process
from support.models import (
    THIS_PYTHON,
    X,
    factor_of,
    graph,
    python_backend,
    save_bundle,
    save_onnx,
    save_pyfunc,
    scale_config,
    scale_graph,
    scaler,
)
from support.stores import Bucket, traffic

from mlflow_triton.errors import AlreadyExists, InvalidInput, LoadFailed, NotFound


def deploy(call, name, tmp_path, *model):
    path, config = scaler(tmp_path, *model)
    result = call(name, path, config=config)
    shutil.rmtree(path)  # so no rollback can lean on the source
    return result


@pytest.mark.parametrize("kind", ["onnx", "configured", "bundle", "pyfunc"])
def test_update_failure_and_rollback_under_traffic(site, name, tmp_path, kind):
    client = site.client()
    deploy(client.create_deployment, name, tmp_path, kind, 1, 2)
    with traffic(client, name) as seen:
        deploy(client.update_deployment, name, tmp_path, kind, 2, 1)  # a bundle's old folder 2/ must not answer
        assert factor_of(client, name) == 2
        before = site.store.snapshot(name)
        with pytest.raises(LoadFailed):
            deploy(client.update_deployment, name, tmp_path, kind, None, 3)
        assert (site.store.snapshot(name), factor_of(client, name), site.ready()) == (before, 2, True)
        client.rollback_deployment(name)
        assert factor_of(client, name) == 1
    assert seen == {1, 2}


def test_a_result_names_its_release(triton, name, tmp_path):
    ours, theirs = triton.client(), triton.client()
    first = deploy(ours.create_deployment, name, tmp_path, "onnx", 1)["release"]
    assert ours.predict(name, {"INPUT0": X}).attrs["release"] == first
    deploy(theirs.update_deployment, name, tmp_path, "pyfunc", 2)
    ours.predict(name, {"INPUT0": X})
    third = deploy(theirs.update_deployment, name, tmp_path, "pyfunc", 3)["release"]
    result = ours.predict(name, {"INPUT0": X})
    assert result.release == third
    assert json.loads(result.to_json()) == {"predictions": {"OUTPUT0": [[3, 6, 9, 12]]}}


def test_changing_between_layouts_and_history(site, name, tmp_path):
    client = site.client()
    deploy(client.create_deployment, name, tmp_path, "onnx", 1)
    with pytest.raises(NotFound, match="no earlier release"):
        client.rollback_deployment(name)
    with traffic(client, name):
        before = site.store.snapshot(name)
        with pytest.raises(LoadFailed):
            deploy(client.update_deployment, name, tmp_path, "configured", None)
        assert site.store.snapshot(name) == before
        for factor, kind in enumerate(["bundle", "onnx", "configured", "bundle", "onnx"], 2):
            deploy(client.update_deployment, name, tmp_path, kind, factor)
            assert factor_of(client, name) == factor
        history = client.deployment_history(name)
        assert [(row["release"][:2], row["live"]) for row in history] == [(f"r{n}", n == 6) for n in range(6, 1, -1)]
        assert not any("r1-" in path for path in site.store.snapshot(name))
        assert client.rollback_deployment(name, to=history[3]["release"])["release"] == history[3]["release"]
        assert factor_of(client, name) == 3
        client.rollback_deployment(name)
        assert factor_of(client, name) == 6


@pytest.mark.parametrize("kind", ["onnx", "bundle"])
def test_a_failed_create_leaves_nothing(site, name, tmp_path, kind):
    client = site.client()
    with pytest.raises(LoadFailed):
        deploy(client.create_deployment, name, tmp_path, kind, None, 4)
    assert (site.store.snapshot(name), site.ready()) == ({}, True)
    deploy(client.create_deployment, name, tmp_path, kind, 2)
    assert factor_of(client, name) == 2


def test_a_model_that_fails_on_its_own_example_is_refused(site, name, tmp_path):
    client = site.client()
    deploy(client.create_deployment, name, tmp_path, "onnx", 1)
    port, shape = (TensorProto.FLOAT, ["n", 4]), {"shape": np.array([7, 4])}
    seven_rows = graph(
        [helper.make_node("Reshape", ["INPUT0", "shape"], ["OUTPUT0"])], {"INPUT0": port}, {"OUTPUT0": port}, shape
    )
    raising = save_pyfunc(tmp_path, "raise ValueError('always')", input_example={"INPUT0": X})
    before = site.store.snapshot(name)
    with traffic(client, name) as seen:
        for path, config in (
            (raising, THIS_PYTHON),
            (save_onnx(tmp_path, seven_rows, input_example=X, save_as_external_data=False), None),
        ):
            with pytest.raises(LoadFailed, match="fails on its own input example"):
                client.update_deployment(name, path, config=config)
    assert (site.store.snapshot(name), seen, site.ready()) == (before, {1}, True)


def test_nothing_changed_does_nothing_and_options_are_kept(site, name, tmp_path, capsys):
    client, (path, _) = site.client(), scaler(tmp_path, "onnx", 2)
    client.create_deployment(name, path, config={"dry_run": "true"})
    plan = capsys.readouterr().out
    assert ("/model.onnx (" in plan, 'backend: "onnxruntime"' in plan, site.store.snapshot(name)) == (True, True, {})
    client.create_deployment(name, path, config={"instances": 2})
    before, loaded = site.store.snapshot(name), client.predictor(name).describe(refresh=True).config
    assert not client.update_deployment(name, path)["changed"]
    assert not client.update_deployment(name, config={"instances": "2", "threads": 3, "dry_run": True})["changed"]
    assert (site.store.snapshot(name), client.predictor(name).describe(refresh=True).config) == (before, loaded)

    wider = client.update_deployment(name, save_onnx(tmp_path, scale_graph(2, width=5)), config={"threads": 1})
    assert wider["interface_changes"][0] == "input INPUT0 was FP32 [-1, 4], and is now FP32 [-1, 5]"
    assert client.get_deployment(name)["options"] == {"instances": 2, "threads": 1}


def test_exactly_one_of_several_creates_wins_and_updates_take_turns(site, name, tmp_path):
    paths = [scaler(tmp_path, "bundle", factor)[0] for factor in (1, 2, 3)]
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda path: in_process(site, "create_deployment", name, path), paths))
        (winner,) = (factor for factor, outcome in enumerate(outcomes, 1) if not isinstance(outcome, AlreadyExists))
        assert factor_of(site.client(), name) == winner
        del paths[winner - 1]
        assert all(
            isinstance(each, int)
            for each in pool.map(lambda path: in_process(site, "update_deployment", name, path), paths)
        )
    history = site.client().deployment_history(name)
    assert [row["release"][:2] for row in history] == ["r3", "r2", "r1"]


def test_we_touch_only_what_we_own(site, name, tmp_path):
    client, foreign = site.client(), f"{name}_foreign"
    site.store.write(
        {f"{foreign}/config.pbtxt": scale_config(), f"{foreign}/1/model.onnx": scale_graph(9).SerializeToString()}
    )
    for each in (f"{name}_v2", f"{name}.r1-x"):
        deploy(client.create_deployment, each, tmp_path, "bundle", 1)
    others = site.store.snapshot(name)
    with pytest.raises(AlreadyExists, match="no record of ours.*overwrite=true"):
        deploy(client.create_deployment, foreign, tmp_path, "onnx", 1)
    client.delete_deployment(foreign)
    deploy(client.create_deployment, name, tmp_path, "bundle", 1)
    assert [row["name"] for row in client.list_deployments() if name in row["name"]] == [
        name,
        f"{name}.r1-x",
        f"{name}_v2",
    ]
    site.store.write({f"{name}/1/extra{number}": b"" for number in range(1005)})
    for _ in range(2):
        client.delete_deployment(name)
        assert site.store.snapshot(name) == others


def test_an_artifact_cannot_lead_outside_itself(client, triton, name, tmp_path):
    (tmp_path / "secret").write_text("secret")
    linked, climbing = (Path(scaler(tmp_path, "bundle", 1)[0]) for _ in range(2))
    (linked / "model/1/data").symlink_to(tmp_path / "secret")
    (climbing / "MLmodel").write_text("flavors: {triton: {data: ../..}}")
    model = scale_graph(1)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../../secret")
    weights = save_onnx(tmp_path, scale_graph(1), {"model.onnx": model.SerializeToString()})
    for path in (linked, climbing, weights):
        with pytest.raises(InvalidInput, match="leads out of it|lies outside it"):
            client.create_deployment(name, str(path))
    assert not (triton.repository / name).exists()


@pytest.mark.parametrize("kind", ["onnx", "triton"])
def test_a_repository_written_by_nvidias_plugin(site, name, tmp_path, kind):
    record = {
        "name": name,
        "triton_model_path": f"/models/{name}",
        "mlflow_model_uri": "models:/gone/1",
        "flavor": kind,
    }
    config = (
        f'name: "{name}"\nbackend: "onnxruntime"\ndefault_model_filename: "model.onnx"\n'
        if kind == "onnx"
        else scale_config(name)
    )
    files = {
        "mlflow-meta.json": json.dumps(record),
        "config.pbtxt": config,
        "1/model.onnx": scale_graph(7).SerializeToString(),
    }
    if kind == "triton":
        files["2/model.onnx"] = scale_graph(7).SerializeToString()
    site.store.write({f"{name}/{path}": content for path, content in files.items()})
    client = site.client()
    row = client.get_deployment(name)
    assert (row["state"], row["reason"], row["mlflow_model_uri"]) == ("UNAVAILABLE", "not loaded", "models:/gone/1")
    client.server().replicas[0].load(name, json.dumps({"backend": "onnxruntime"}), {}, 60)
    assert (factor_of(client, name), client.get_deployment(name)["state"]) == (7, "READY")

    before = site.store.snapshot(name)
    with traffic(client, name):
        with pytest.raises(LoadFailed):
            deploy(client.update_deployment, name, tmp_path, "onnx", None)
        assert (site.store.snapshot(name), site.ready()) == (before, True)
        deploy(client.update_deployment, name, tmp_path, "onnx", 2)
        assert factor_of(client, name) == 2
        client.rollback_deployment(name)
    assert (factor_of(client, name), client.get_deployment(name)["mlflow_model_uri"]) == (7, "models:/gone/1")
    client.delete_deployment(name)
    assert site.store.snapshot(name) == {}


def test_an_edit_by_hand_is_kept_as_a_release(site, name, tmp_path):
    client = site.client()
    deploy(client.create_deployment, name, tmp_path, "bundle", 1)
    site.store.write({f"{name}/1/model.py": python_backend("outputs = {'OUTPUT0': inputs['INPUT0'] * 50}")})
    deploy(client.update_deployment, name, tmp_path, "bundle", 2)
    client.rollback_deployment(name)
    assert factor_of(client, name) == 50


def test_a_large_model_streams(site, name, tmp_path):
    path = save_bundle(tmp_path, {"config.pbtxt": scale_config(), "1/model.onnx": scale_graph(1).SerializeToString()})
    with open(f"{path}/model/1/weights", "wb") as file:
        file.truncate(250 << 20)
    assert in_process(site, "create_deployment", name, path) < 200e6
    site.client().delete_deployment(name)


def test_a_damaged_record_hides_no_other_and_can_be_deleted(site, name):
    site.store.write({f"{name}/mlflow-meta.json": "{", f"{name}2/mlflow-meta.json": '{"format_version": 2}'})
    client = site.client()
    reasons = [row["reason"] for row in client.list_deployments() if name in row["name"]]
    assert ("is damaged" in reasons[0], "newer mlflow-triton" in reasons[1]) == (True, True)
    for each in (name, f"{name}2"):
        client.delete_deployment(each)
    assert site.store.snapshot(name) == {}


def test_all_that_is_left_restarts(site, name, tmp_path, monkeypatch):
    deploy(site.client().create_deployment, name, tmp_path, "onnx", 4)
    before = {row["name"]: row["release"] for row in site.client().list_deployments()}
    site.restart()
    if isinstance(site.store, Bucket):  # the other form of address
        monkeypatch.setenv("AWS_ENDPOINT_URL", site.store.s3.meta.endpoint_url)
        monkeypatch.setitem(site.env, "TRITON_MODEL_REPO", f"s3://{site.store.bucket}/models/")
    after = {row["name"]: row["replicas"][0]["release"] for row in site.client().list_deployments()}
    assert (after, site.ready(), factor_of(site.client(), name)) == (before, True, 4)
