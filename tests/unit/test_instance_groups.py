"""Where a config puts a model's copies."""

import json

import pytest
from sklearn.linear_model import LinearRegression
from support.layouts import config_of, lay_out
from support.models import save_bundle, save_pyfunc, save_sklearn, scale_config

from mlflow_triton import options
from mlflow_triton.errors import InvalidInput
from mlflow_triton.layouts import model_config
from mlflow_triton.sync import file as sync_file

TWO_GROUPS = "instance_group [{kind: KIND_CPU count: 3}, {kind: KIND_GPU gpus: [5]}]"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    regression = LinearRegression().fit([[1], [2]], [1, 2])
    return {
        "sklearn": save_sklearn(folder, regression),
        "wants_gpus": save_sklearn(folder, regression, metadata={"triton_options": {"gpus": [3]}}),
        "custom": save_pyfunc(folder, "return [1]"),
        "bundle": save_bundle(folder, {"config.pbtxt": scale_config(extra=TWO_GROUPS), "1/model.onnx": ""}),
        "ensemble": save_bundle(folder, {"config.pbtxt": "platform: 'ensemble'"}),
    }


def groups(path, **given):
    return json.loads(model_config.to_json(config_of(lay_out(path, **given)))).get("instance_group")


@pytest.mark.parametrize(
    ("model", "given", "expected"),
    [
        ("sklearn", {}, [{"kind": "KIND_CPU", "count": 1}]),
        ("sklearn", {"instances": 2}, [{"kind": "KIND_CPU", "count": 2}]),
        ("sklearn", {"device": "gpu"}, [{"kind": "KIND_GPU", "count": 1}]),
        ("wants_gpus", {}, [{"kind": "KIND_GPU", "count": 1, "gpus": [3]}]),
        ("wants_gpus", {"device": "cpu"}, [{"kind": "KIND_CPU", "count": 1}]),
        ("custom", {}, None),
        ("sklearn", {"gpus": "0,1", "instances": 2}, [{"kind": "KIND_GPU", "count": 2, "gpus": [0, 1]}]),
        ("bundle", {"gpus": "0,1", "instances": 2}, [{"kind": "KIND_GPU", "count": 2, "gpus": [0, 1]}]),
    ],
)
def test_the_instance_groups(models, model, given, expected):
    assert groups(models[model], **given) == expected


def test_a_config_of_your_own_can_put_a_cpu_flavor_on_a_gpu(models, tmp_path):
    (tmp_path / "config.pbtxt").write_text("instance_group {kind: KIND_GPU}")
    assert groups(models["sklearn"], config=tmp_path / "config.pbtxt") == [{"kind": "KIND_GPU"}]


def test_the_total_is_reported(models):
    (note,) = lay_out(models["custom"], gpus=[0, 1, 4], instances=2).notes
    assert "instances=6 in all (2 on each of gpus=0,1,4)" in note


def test_the_total_of_a_servers_config():
    assert model_config.instances({"instance_group": [{"count": 2, "gpus": [0, 1, 2]}, {"count": 1, "gpus": []}]}) == 7


@pytest.mark.parametrize(
    ("given", "stored"), [("1, 0", [0, 1]), ("[0,1]", [0, 1]), ((1, "0", 1), [0, 1]), (0, [0]), ("0", [0])]
)
def test_the_ways_to_write_gpus(given, stored):
    assert options.parse({"gpus": given}).stored() == {"gpus": stored}


@pytest.mark.parametrize("given", ["all", "-1", "0;1", [], True, 0.5])
def test_bad_gpus(given):
    with pytest.raises(InvalidInput, match="Bad option gpus"):
        options.parse({"gpus": given})


def test_gpus_and_an_inherited_cpu_conflict():
    with pytest.raises(InvalidInput, match="device=cpu uses no GPU"):
        options.parse({"gpus": 0}, {"device": "cpu"})


def test_an_ensemble_takes_no_gpus(models):
    with pytest.raises(InvalidInput, match="ensemble has no queue and no instances"):
        lay_out(models["ensemble"], gpus=0)


def test_gpus_in_the_sync_file(tmp_path):
    (tmp_path / "f").write_text("deployments:\n  m:\n    model: models:/m/1\n    config:\n      gpus: 0,1\n")
    assert sync_file.read(tmp_path / "f").deployments["m"].options.gpus == [0, 1]
