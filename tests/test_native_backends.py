"""TorchScript and TensorFlow. The embedded server has neither backend, so there the layouts are checked
by Triton's protobuf, the backends' rules and the libraries themselves, and the answers through a worker
or through torch behind the name `pytorch`.
"""

import io
import json
import shutil
import sys
import tarfile
import zipfile

import mlflow
import numpy as np
import pytest
from mlflow.models import infer_signature
from support import backends
from support.forks import cli
from support.models import THIS_PYTHON, assert_same, new_path
from support.servers import Triton, command

from mlflow_triton import layouts, options, recipes, sources
from mlflow_triton.errors import InvalidInput
from mlflow_triton.layouts import model_config, tf_serving
from mlflow_triton.layouts.base import LayoutRequest

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)
HERE = {"env": sys.executable}  # for a server that these tests start


def native_layout(uri, flavor, **config):
    """What a server that has the backend would be given."""
    with sources.fetch(sources.pin(uri)) as source:
        files = layouts.lay_out(LayoutRequest("m", "r1", source, options.parse(config), None), flavor).files
    parsed = model_config.parse(files["config.pbtxt"], "the generated config")
    return files, parsed, {key: value.string_value for key, value in parsed.parameters.items()}


def described(tensors):
    return [(each.name, each.data_type, list(each.dims), each.HasField("reshape")) for each in tensors]


def save_scripted(parent, module, **options):
    """The model's path, and pyfunc's answer."""
    import torch

    path, requirements = str(new_path(parent)), [f"torch=={torch.__version__.partition('+')[0]}", "cloudpickle"]
    options.setdefault("signature", infer_signature(DATA, DATA[:, :2]))
    mlflow.pytorch.save_model(
        torch.jit.script(module),
        path,
        input_example=DATA,
        serialization_format="pickle",
        pip_requirements=requirements,
        **options,
    )
    return path, mlflow.pyfunc.load_model(path).predict(DATA)


def network(kind):
    import torch

    class WithDefault(torch.nn.Linear):
        def forward(self, x, factor: float = 2.0):
            return torch.nn.functional.linear(x, self.weight) * factor

    def double(module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        return output * 2

    if kind == "default argument":
        return WithDefault(3, 2)
    module = torch.nn.Sequential(torch.nn.Linear(3, 2))
    if kind == "hook":
        module.register_forward_hook(double)
    elif kind != "linear":
        module.append(torch.nn.BatchNorm1d(2) if kind == "batch norm" else torch.nn.Dropout(0.5))
    if kind in ("dropout after eval", "dropout alone in training"):
        module.eval()
        module[1].train(kind == "dropout alone in training")
    return module


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return save_scripted(tmp_path_factory.mktemp("torch"), network("linear"))


@pytest.fixture(scope="module")
def torch_client(tmp_path_factory):
    with backends.server(tmp_path_factory.mktemp("torch_server"), pytorch=backends.TORCHSCRIPT) as server:
        yield server.client()


def first_note(uri, flavor):
    with sources.fetch(sources.pin(uri)) as source:
        return layouts.lay_out(LayoutRequest("m", "r1", source, options.parse({}), None), flavor).notes[0]


@pytest.mark.parametrize(
    ("kind", "note"),
    [
        ("linear", "Runs on Triton's pytorch backend"),
        ("dropout after eval", "Runs on Triton's pytorch backend"),
        ("dropout", "because it was saved in training mode"),
        ("dropout alone in training", "because it was saved in training mode"),
        ("batch norm", "because it was saved in training mode"),
        ("default argument", "with no default arguments"),
        ("hook", "because it has hooks"),
    ],
)
def test_torchscript_is_native_only_if_the_backend_runs_what_pyfunc_runs(tmp_path, kind, note):
    assert note in first_note(save_scripted(tmp_path, network(kind))[0], "pytorch")


@pytest.mark.parametrize(("kind", "runs_as"), [("dropout", "pyfunc"), ("dropout after eval", "native")])
def test_dropout_gives_the_local_answer_on_a_server_with_a_pytorch_backend(torch_client, name, tmp_path, kind, runs_as):
    path, expected = save_scripted(tmp_path, network(kind))
    torch_client.create_deployment(name, path, "pytorch", HERE)
    assert torch_client.describe(name).kind == runs_as
    assert_same(torch_client.predict(name, DATA)["predictions"], expected)


def test_a_model_that_fails_on_the_native_backend_runs_in_a_worker(torch_client, name, tmp_path, caplog):
    wrong_type = infer_signature(DATA, DATA[:, :2].astype(np.int64))
    path, expected = save_scripted(tmp_path, network("linear"), signature=wrong_type)
    torch_client.create_deployment(name, path, "pytorch", HERE)
    assert "because it failed on the pytorch backend" in caplog.text
    assert_same(torch_client.predict(name, DATA)["predictions"], expected)


def test_a_torchscript_file_is_examined_without_being_unpickled(scripted, tmp_path):
    path, touched = shutil.copytree(scripted[0], tmp_path / "model"), tmp_path / "touched"
    with zipfile.ZipFile(path / "data/model.pth", "w") as archive:
        archive.writestr("model/constants.pkl", b"")
        archive.writestr("model/data.pkl", f"cos\nmkdir\n(V{touched}\ntR.")
    assert "could not be examined" in first_note(str(path), "pytorch")
    assert not touched.exists()


def test_the_torchscript_layout(scripted):
    import torch

    files, config, parameters = native_layout(scripted[0], "pytorch", threads=2, inter_op_threads=3, max_batch_size=4)
    assert (config.backend, config.max_batch_size) == ("pytorch", 4)
    assert described([*config.input, *config.output]) == [("INPUT__0", 11, [3], False), ("OUTPUT__0", 11, [2], False)]
    assert (parameters["INTRA_OP_THREAD_COUNT"], parameters["INTER_OP_THREAD_COUNT"]) == ("2", "3")
    module, recipe = (
        torch.jit.load(files[f"1/{config.default_model_filename}"]),
        json.loads(parameters[model_config.RECIPE]),
    )
    output = module(torch.from_numpy(recipes.feed(DATA.tolist(), recipe)["INPUT__0"])).detach().numpy()
    assert_same(recipes.result({"OUTPUT__0": output}, DATA, recipe), scripted[1])


def test_torchscript_answers_on_whichever_backend_there_is(client, name, scripted, caplog):
    client.create_deployment(name, scripted[0], "pytorch", THIS_PYTHON)
    in_worker = client.describe(name).kind == "pyfunc"
    assert (
        "because the server has no pytorch backend" if in_worker else "Runs on Triton's pytorch backend"
    ) in caplog.text
    np.testing.assert_allclose(client.predict(name, DATA)["predictions"], scripted[1], rtol=1e-5, strict=True)


def test_a_server_that_is_not_ours_is_tried_first(scripted, tmp_path):
    with Triton(tmp_path / "repository", "--id=triton") as triton:
        triton.client().create_deployment("m", scripted[0], "pytorch", HERE)
        assert "unable to find backend library for backend 'pytorch'" in triton.log.read_text()
        assert_same(triton.client().predict("m", DATA)["predictions"], scripted[1])
        assert triton.ready()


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


def test_a_sagemaker_archive_of_tensorflow_serving_folders(client, registry, name, tmp_path):
    command("python", "-c", EXPORT, tmp_path / name)
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / name, f"export/{name}")
    (tmp_path / "batching").write_text(
        "max_batch_size { value: 16 }\nallowed_batch_sizes: 16\nmax_enqueued_batches { value: 2 }"
    )
    variables = {
        "SAGEMAKER_TFS_MAX_BATCH_SIZE": "4",
        "SAGEMAKER_TFS_BATCH_TIMEOUT_MICROS": "500",
        "SAGEMAKER_TFS_INTRA_OP_PARALLELISM": "1",
    }
    said = cli(
        "mlflow-triton", "publish", tmp_path / "model.tar.gz", "--batching-file", tmp_path / "batching", env=variables
    )
    assert [line for line in said.stdout.splitlines() if line.startswith("models:")] == [
        f"models:/{name}/{n}" for n in (1, 2)
    ]
    assert [registry.get_model_version(name, n).tags["tf_serving_version"] for n in "12"] == ["9", "123"]

    uri, expected = f"models:/{name}/2", {"scaled": (DATA * 3).tolist(), "total": [3, 12]}
    assert client.create_deployment(name, uri, config=THIS_PYTHON)["flavor"] == "tensorflow"
    assert client.predict(name, {"x": DATA})["predictions"] == expected
    live = client.describe(name).config
    queue = live["dynamic_batching"]
    assert (
        live["max_batch_size"],
        queue["max_queue_delay_microseconds"],
        queue["default_queue_policy"]["max_queue_size"],
    ) == (16, 500, 32)

    files, config, parameters = native_layout(uri, "tensorflow", max_batch_size=16, threads=1, inter_op_threads=2)
    assert (config.platform, parameters["TF_NUM_INTRA_THREADS"], parameters["TF_NUM_INTER_THREADS"]) == (
        "tensorflow_savedmodel",
        "1",
        "2",
    )
    assert described([*config.input, *config.output]) == [
        ("x", 11, [3], False),
        ("scaled", 11, [3], False),
        ("total", 11, [1], True),
    ]
    folder = files[f"1/{config.default_model_filename}/saved_model.pb"].parent
    outputs = json.loads(
        command("python", "-c", RUN_NATIVELY, folder, parameters["TF_GRAPH_TAG"], parameters["TF_SIGNATURE_DEF"]).stdout
    )
    recipe = json.loads(parameters[model_config.RECIPE])
    assert recipes.result({key: np.array(value) for key, value in outputs.items()}, {"x": DATA}, recipe) == expected


SAVE_MODULES = """
import sys, mlflow, numpy as np, tensorflow as tf
rows = [tf.TensorSpec([None, 3])]
class Module(tf.Module):
    def __init__(self):
        self.factor = tf.Variable(2.0)
    @tf.function(input_signature=rows)
    def __call__(self, x):
        return x * self.factor
    @tf.function(input_signature=rows)
    def other(self, x):
        return x + self.factor
data = np.ones((2, 3), np.float32)
for name in ("__call__", "other"):
    module = Module()
    mlflow.tensorflow.save_model(
        module, f"{sys.argv[1]}/{name}", signature=mlflow.models.infer_signature(data, data),
        saved_model_kwargs={"signatures": getattr(module, name)}, pip_requirements=["tensorflow-cpu"],
    )
"""


def test_a_tensorflow_module_is_native_only_if_its_signature_is_its_call(tmp_path):
    command("python", "-c", SAVE_MODULES, tmp_path)
    assert "Runs on Triton's tensorflow backend" in first_note(str(tmp_path / "__call__"), "tensorflow")
    assert "is not known to be the same function" in first_note(str(tmp_path / "other"), "tensorflow")


def test_sagemakers_variables_map_onto_our_options(monkeypatch):
    for variable, value in {
        "NUM_BATCH_THREADS": 2,
        "MAX_ENQUEUED_BATCHES": 10,
        "INTER_OP_PARALLELISM": 3,
        "INTRA_OP_PARALLELISM": 0,
    }.items():
        monkeypatch.setenv(f"SAGEMAKER_TFS_{variable}", str(value))
    assert tf_serving.deployment_options(None) == {
        "max_batch_size": 8,
        "max_queue_size": 80,
        "instances": 2,
        "inter_op_threads": 3,
    }


@pytest.mark.parametrize(
    ("path", "kind"), [("../out", tarfile.REGTYPE), ("/out", tarfile.REGTYPE), ("1", tarfile.SYMTYPE)]
)
def test_an_archive_cannot_write_outside(tmp_path, path, kind):
    entry = tarfile.TarInfo(str(tmp_path / "out") if path == "/out" else path)
    entry.type, entry.linkname = kind, ".."
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(entry, io.BytesIO())
    with pytest.raises(InvalidInput, match="is a link or leads outside"):
        tf_serving.unpack(tmp_path / "a.tar", tmp_path / "in")
    assert [each.name for each in tmp_path.iterdir()] == ["a.tar"]
