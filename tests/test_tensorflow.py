"""The `tensorflow` flavor, and models from TF Serving. The embedded server lacks that backend, so a layout is checked
by Triton's protobuf and by TensorFlow itself, and answers come from a worker.
"""

import json
import tarfile

import numpy as np
import pytest
from support import networks
from support.forks import cli
from support.layouts import config_of, declared, lay_out, model_file_of, parameter_of, recipe_of
from support.models import THIS_PYTHON
from support.servers import command

from mlflow_triton.runtime import recipes

pytestmark = [pytest.mark.any_server, pytest.mark.extended]

NAME = "from_tf_serving"
NEWEST = f"models:/{NAME}/2"
DATA = np.arange(6, dtype=np.float32).reshape(2, 3)
EXPECTED = {"scaled": (DATA * 3).tolist(), "total": [3, 12]}
EXPORT = """
import sys, tensorflow as tf
for folder, factor in (("00000123", 3.0), ("9", 2.0)):
    module = tf.Module()
    module.factor = tf.Variable(factor)
    serve = tf.function(lambda x: {"scaled": x * module.factor, "total": tf.reduce_sum(x, 1)})
    signature = serve.get_concrete_function(tf.TensorSpec([None, 3], name="x"))
    tf.saved_model.save(module, f"{sys.argv[1]}/{folder}", signature)
"""
RUN_NATIVELY = """
import json, sys, tensorflow as tf
loaded = tf.saved_model.load(sys.argv[1], [sys.argv[2]])
outputs = loaded.signatures[sys.argv[3]](x=tf.constant([[0., 1, 2], [3, 4, 5]]))
print(json.dumps({name: value.numpy().tolist() for name, value in outputs.items()}))
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """What publishing a SageMaker archive with two versions prints."""
    folder = tmp_path_factory.mktemp("tf_serving")
    command("python", "-c", EXPORT, folder / NAME)
    with tarfile.open(folder / "model.tar.gz", "w:gz") as tar:
        tar.add(folder / NAME, f"export/{NAME}")
    batching = folder / "batching"
    batching.write_text("max_batch_size { value: 16 }\nallowed_batch_sizes: 16\nmax_enqueued_batches { value: 2 }")
    variables = {
        "SAGEMAKER_TFS_MAX_BATCH_SIZE": "4",
        "SAGEMAKER_TFS_BATCH_TIMEOUT_MICROS": "500",
        "SAGEMAKER_TFS_INTRA_OP_PARALLELISM": "1",
    }
    return cli("mlflow-triton", "publish", folder / "model.tar.gz", "--batching-file", batching, env=variables).stdout


@pytest.fixture(scope="module")
def created(client, published):
    return client.create_deployment(NAME, NEWEST, config=THIS_PYTHON)


@pytest.fixture(scope="module")
def layout(published):
    return lay_out(NEWEST, "tensorflow", inter_op_threads=2)


def test_publish_prints_each_version(published):
    assert [line for line in published.splitlines() if line.startswith("models:")] == [f"models:/{NAME}/1", NEWEST]


def test_versions_are_registered_in_the_order_of_their_numbers(registry, published):
    assert [registry.get_model_version(NAME, number).tags["tf_serving_version"] for number in "12"] == ["9", "123"]


def test_the_flavor_is_detected(created):
    assert created["flavor"] == "tensorflow"


def test_the_deployment_answers(client, created):
    assert client.predict(NAME, {"x": DATA})["predictions"] == EXPECTED


def test_the_batching_settings_reach_the_server(client, created):
    config = client.describe(NAME).config
    assert config["max_batch_size"] == 16
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 500


def test_the_queue_limit_reaches_whoever_keeps_the_queue(client, triton, created):
    model = client.describe(NAME)
    if model.kind == "pyfunc":
        limits = json.loads((triton.repository / NAME / "1" / model.release / "manifest.json").read_bytes())
    else:
        limits = model.config["dynamic_batching"]["default_queue_policy"]
    assert limits["max_queue_size"] == 32


def test_the_config_declares_the_signatures_tensors(layout):
    config = config_of(layout)
    assert config.platform == "tensorflow_savedmodel"
    assert declared(config) == {"x": "TYPE_FP32 [3]", "scaled": "TYPE_FP32 [3]", "total": "TYPE_FP32 [1] as []"}


def test_the_thread_options_become_the_backends_parameters(layout):
    assert parameter_of(layout, "TF_NUM_INTRA_THREADS") == "1"
    assert parameter_of(layout, "TF_NUM_INTER_THREADS") == "2"


def test_the_files_and_the_recipe_give_the_local_answer(layout):
    folder = model_file_of(layout, "/saved_model.pb").parent
    tag = parameter_of(layout, "TF_GRAPH_TAG")
    key = parameter_of(layout, "TF_SIGNATURE_DEF")
    outputs = json.loads(command("python", "-c", RUN_NATIVELY, folder, tag, key).stdout)
    arrays = {name: np.array(values) for name, values in outputs.items()}
    assert recipes.result(arrays, {"x": DATA}, recipe_of(layout)) == EXPECTED


def test_a_module_whose_signature_is_not_its_call_runs_in_a_worker(tmp_path):
    path = networks.save_scaling_saved_model(tmp_path, 2, served="add")
    assert "is not known to be the same function" in lay_out(path, "tensorflow").notes[0]
