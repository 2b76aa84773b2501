"""What each row of `layouts.FLAVORS` must do. A new flavor adds a function to SAMPLES, and passes these tests."""

import functools
import json
from pathlib import PurePosixPath

import pytest
from mlflow.models import infer_signature
from support import networks
from support.layouts import NAME, RELEASE, config_of, lay_out, parameter_of
from support.models import THIS_PYTHON, X, save_bundle, save_onnx, save_pyfunc, scale_config, scale_graph
from support.servers import tree

from mlflow_triton import sources
from mlflow_triton.layouts import FLAVORS, model_config
from mlflow_triton.record import ARCHIVE, CONFIG, JOURNAL, RECORD, release_of

pytestmark = pytest.mark.any_server


def triton_folder(parent, factor):
    files = {CONFIG: scale_config("another_name"), "1/model.onnx": scale_graph(factor).SerializeToString()}
    return save_bundle(parent, files)


def onnx_model(parent, factor):
    return save_onnx(parent, scale_graph(factor))


def pyfunc_model(parent, factor):
    return save_pyfunc(parent, f"return model_input * {factor}", signature=infer_signature(X, X))


SAMPLES = {
    "triton": triton_folder,
    "onnx": onnx_model,
    "tensorflow": networks.save_scaling_saved_model,
    "pytorch": networks.save_scaling_torchscript,
    "python_function": pyfunc_model,
}
"""Each saves a model that multiplies a float32 tensor of four columns by `factor`, and returns its path."""
NEED_LARGE_PACKAGES = ("tensorflow", "pytorch")


def test_each_flavor_has_a_sample():
    assert SAMPLES.keys() == FLAVORS.keys()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[pytest.mark.extended] if name in NEED_LARGE_PACKAGES else []) for name in FLAVORS
    ],
)
def flavor(request):
    return request.param


@pytest.fixture(scope="module")
def sample(flavor, tmp_path_factory):
    """Gives the path of the flavor's model for a factor."""
    return functools.cache(functools.partial(SAMPLES[flavor], tmp_path_factory.mktemp(flavor)))


@pytest.fixture(scope="module")
def layout(flavor, sample):
    return lay_out(sample(2), flavor)


def test_the_sample_does_not_fall_back_to_pyfunc(layout):
    assert not any(note.startswith("Runs through pyfunc") for note in layout.notes)


def test_the_config_names_the_deployment(layout):
    assert config_of(layout).name == NAME


def test_files_stay_inside_the_folder_and_clear_of_our_own(layout):
    for path in map(PurePosixPath, layout.files):
        assert ".." not in path.parts
        assert path.parts[0] not in ("/", ARCHIVE, JOURNAL, RECORD)


def test_generated_means_that_each_file_belongs_to_the_release(layout):
    """Such a release is written beside the live one, and only its config replaces anything."""
    owners = {release_of(path) for path in layout.files if path != CONFIG}
    assert layout.generated == (owners == {RELEASE})


def test_generated_means_that_the_config_names_the_release(layout):
    assert layout.generated == (parameter_of(layout, model_config.RELEASE) == RELEASE)


def test_the_details_can_be_stored(layout):
    assert json.loads(json.dumps(layout.details)) == layout.details


def test_the_same_model_gives_the_same_files(flavor, sample, layout):
    assert sources.digest(lay_out(sample(2), flavor).files) == sources.digest(layout.files)


def test_the_model_is_left_as_it_was(flavor, sample):
    before = tree(sample(3))
    lay_out(sample(3), flavor)
    assert tree(sample(3)) == before


def test_the_instance_options_reach_the_config(flavor, sample):
    (group,) = config_of(lay_out(sample(2), flavor, gpus="0,1", instances=2)).instance_group
    assert group == type(group)(kind="KIND_GPU", count=2, gpus=[0, 1])


def test_the_batching_options_reach_the_config(flavor, sample):
    config = config_of(lay_out(sample(2), flavor, max_batch_size=5, max_queue_delay_us=70))
    assert config.max_batch_size == 5
    assert config.dynamic_batching.max_queue_delay_microseconds == 70


@pytest.fixture(scope="module")
def deploy(client, flavor, sample):
    """Deploys the flavor's model for a factor, and gives the result."""
    options = THIS_PYTHON if FLAVORS[flavor].may_use_worker else {}
    return lambda name, factor: client.deploy(sample(factor), name, flavor, options)


@pytest.fixture(scope="module")
def created(deploy, flavor):
    return deploy(f"contract_{flavor}", 2)


def answer(client, name):
    result = client.predict(name, X)
    return (result["predictions"] if "predictions" in result else result["outputs"]["OUTPUT0"]).tolist()


def test_a_deployment_records_its_flavor(client, created, flavor):
    assert client.get_deployment(created["name"])["flavor"] == flavor


def test_a_deployment_answers(client, created):
    assert answer(client, created["name"]) == (2 * X).tolist()


def test_the_same_model_again_changes_nothing(deploy, created):
    assert not deploy(created["name"], 2)["changed"]


def test_an_update_answers_until_it_is_rolled_back(client, deploy, created):
    name = created["name"]
    deploy(name, 3)
    updated = answer(client, name)
    client.rollback_deployment(name)
    assert updated == (3 * X).tolist()
    assert answer(client, name) == (2 * X).tolist()
