"""On S3, weights are stored once, however many kept releases have them."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support.models import THIS_PYTHON, factor_of, save_onnx, save_sklearn, scale_config, scale_graph, scaler
from support.packages import lib_reporter, serving_index, wheel
from support.proxy import proxy
from support.rollouts import staged
from support.servers import Triton, environment
from support.stores import Bucket

from mlflow_triton import Settings, TritonPlugin
from mlflow_triton.errors import InvalidState, LoadFailed

pytestmark = pytest.mark.extended
SIZE = 9 << 20


@pytest.fixture(scope="module")
def site(s3_endpoint):
    """Its client reaches the bucket through a proxy, which sees each write."""
    store = Bucket(s3_endpoint)
    with Triton(store.address) as server, proxy(s3_endpoint.removeprefix("http://")) as front:
        address = store.address.replace(s3_endpoint, f"http://{front.address}")
        with TritonPlugin("triton", Settings(url=server.address, model_repo=address)) as client:
            yield SimpleNamespace(store=store, server=server, front=front, client=client)


def heavy(parent, kind, factor):
    if kind in ("onnx", "configured"):
        model = scale_graph(factor)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.frombuffer(os.urandom(SIZE), np.uint8), "spare"))
        beside = {"config.pbtxt": scale_config()} if kind == "configured" else None
        return save_onnx(parent, model, beside, save_as_external_data=False), {}
    path, options = scaler(parent, kind, factor)
    folder = next(Path(path).rglob("model.py")).parent if kind == "bundle" else Path(path)
    (folder / "weights.bin").write_bytes(os.urandom(SIZE))
    return path, options or {}


def copies(site, name):
    """Of the weights, in the bucket."""
    listed = site.store.s3.list_objects_v2(Bucket=site.store.bucket)["Contents"]
    return round(sum(each["Size"] for each in listed if name in each["Key"]) / SIZE)


def transfers(site, change):
    """How many copies of the weights a change uploads, and how many objects it copies within the bucket."""
    site.front.seen.clear()
    change()
    seen = [{key.lower(): value for key, value in headers.items()} for _, headers, *_ in site.front.seen]
    uploaded = sum(int(each.get("content-length", 0)) for each in seen)
    return round(uploaded / SIZE), sum("x-amz-copy-source" in each for each in seen)


@pytest.fixture(scope="module", params=["onnx", "configured", "bundle", "pyfunc"])
def life(request, site, tmp_path_factory):
    """What each step of a deployment's life has moved, what it has left in the bucket, and who then answers."""
    client, name, folder = site.client, f"life-{request.param}", tmp_path_factory.mktemp("models")
    (first, options), (second, _) = (heavy(folder, request.param, factor) for factor in (2, 3))
    steps = {
        "create": lambda: client.create_deployment(name, first, config=options),
        "options": lambda: client.update_deployment(name, config={"instances": 2}),
        "rollback of options": lambda: client.rollback_deployment(name),
        "model": lambda: client.update_deployment(name, second),
        "rollback of model": lambda: client.rollback_deployment(name, "r2"),
    }
    seen = {}
    for step, change in steps.items():
        uploaded, copied = transfers(site, change)
        seen[step] = SimpleNamespace(
            moved=(uploaded, copied), stored=copies(site, name), factor=factor_of(client, name)
        )
    client.delete_deployment(name)
    seen["delete"] = site.store.traces(name)
    return seen


def test_a_live_release_is_uploaded_and_stored_once(life):
    assert life["create"].moved == (1, 0)
    assert life["create"].stored == 1


@pytest.mark.parametrize("step", ["options", "rollback of options"])
def test_a_change_of_options_copies_no_weights(life, step):
    assert life[step].moved == (0, 0)
    assert life[step].stored == 1
    assert life[step].factor == 2


@pytest.mark.parametrize(("step", "factor"), [("model", 3), ("rollback of model", 2)])
def test_replaced_weights_are_kept_once_by_a_copy_within_the_bucket(life, step, factor):
    assert life[step].moved == (1, 1)
    assert life[step].stored == 2
    assert life[step].factor == factor


def test_a_delete_leaves_none(life):
    assert life["delete"] == {}


def test_a_failed_update_in_place_brings_the_live_weights_back(site, name, tmp_path):
    site.client.create_deployment(name, heavy(tmp_path, "bundle", 2)[0])
    before = site.store.snapshot(name).keys()
    with pytest.raises(LoadFailed):
        site.client.update_deployment(name, scaler(tmp_path, "bundle", None)[0])
    assert site.store.snapshot(name).keys() == before
    assert not site.client.update_deployment(name)["changed"]


def test_weights_go_with_the_last_kept_release_that_has_them(site, name, tmp_path):
    site.client.create_deployment(name, heavy(tmp_path, "onnx", 2)[0])
    for factor in range(3, 8):
        assert copies(site, name) == 1
        site.client.update_deployment(name, scaler(tmp_path, "onnx", factor)[0])
    assert copies(site, name) == 0


def spoil(site, name):
    """The size stays."""
    (path,) = (path for path in site.store.traces(name) if path.endswith("model.onnx"))
    site.store.write({path: scale_graph(9).SerializeToString()})


def test_live_weights_that_were_changed_by_hand_are_not_rolled_back_to(site, name, tmp_path):
    site.client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    spoil(site, name)
    site.client.update_deployment(name, scaler(tmp_path, "onnx", 3)[0])
    with pytest.raises(InvalidState, match="have been changed"):
        site.client.rollback_deployment(name, "r1")


@pytest.mark.parametrize("is_rollout", [False, True])
def test_an_update_of_options_writes_weights_again_that_were_changed_by_hand(site, name, tmp_path, is_rollout):
    site.client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    spoil(site, name)
    site.client.update_deployment(name, config={"instances": 2, **(staged("shadow") if is_rollout else {})})
    if is_rollout:
        site.client.promote_deployment(name)
    assert factor_of(site.client, name) == 2


def test_a_ready_made_folder_can_be_promoted_and_rolled_back_to(site, name, tmp_path):
    """A router's files lie among its weights."""
    site.client.create_deployment(name, scaler(tmp_path, "bundle", 2)[0])
    for model in (None, scaler(tmp_path, "bundle", 3)[0]):
        site.client.update_deployment(name, model, config=staged("shadow", instances=2))
        site.client.promote_deployment(name)
    site.client.rollback_deployment(name, "r1")
    assert factor_of(site.client, name) == 2


def test_a_releases_wheels_are_weights_too(tmp_path, s3_endpoint):
    with serving_index() as index, environment(**index.variables, PIP_INDEX_URL=index.url):
        index.add(wheel("uv", "1.0"))
        store = Bucket(s3_endpoint)
        with Triton(store.address) as server:
            server.client().create_deployment("m", lib_reporter(tmp_path), config={"env": "packed"})
            assert server.client().predict("m", "?")["predictions"] == ["1.0"]
    assert {path[:6] for path in store.contents() if path.endswith(".whl")} == {"m/1/w-"}


def test_a_releases_engines_are_weights_too(site, name, tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0]})
    model = save_sklearn(tmp_path, LinearRegression().fit(frame, [2, 4]), input_example=frame)
    site.client.create_deployment(name, model, config={**THIS_PYTHON, "compile": "auto"})
    timings = site.client.predictor(name).ask_worker({"engines": True})["predictions"]
    assert "onnxruntime on one thread" in timings["seconds"][0]
    assert [path for path in site.store.traces(name) if path.endswith(".onnx") and "/1/w-" in path]


def test_the_record_says_that_earlier_versions_must_not_change_it(site, name, tmp_path):
    site.client.create_deployment(name, scaler(tmp_path, "onnx", 2)[0])
    assert json.loads(site.client.target().repository.read(name, "mlflow-meta.json"))["format_version"] == 3
