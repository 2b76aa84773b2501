"""The `pytorch` flavor. The embedded server lacks that backend, so a layout is checked by Triton's protobuf and by
torch itself, and answers come from a worker, or from torch behind the name `pytorch`.
"""

import shutil
import sys
import zipfile

import mlflow
import numpy as np
import pytest
from mlflow.models import infer_signature
from support import backends, networks
from support.layouts import config_of, declared, lay_out, model_file_of, parameter_of, recipe_of
from support.models import THIS_PYTHON, assert_same
from support.servers import Triton

from mlflow_triton.runtime import recipes
from mlflow_triton.schema import ModelKind

pytestmark = [pytest.mark.any_server, pytest.mark.extended]

DATA = np.arange(6, dtype=np.float32).reshape(2, 3)
HERE = {"env": sys.executable}  # for a server that these tests start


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


def save(parent, kind, declared_output=np.float32):
    signature = infer_signature(DATA, DATA[:, :2].astype(declared_output))
    return networks.save_torchscript(parent, network(kind), DATA, signature)


def local_answer(path):
    return mlflow.pyfunc.load_model(path).predict(DATA)


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return save(tmp_path_factory.mktemp("torch"), "linear")


@pytest.fixture(scope="module")
def torch_client(tmp_path_factory):
    with backends.server(tmp_path_factory.mktemp("torch_server"), pytorch=backends.TORCHSCRIPT) as server:
        yield server.client()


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
def test_a_module_is_native_only_if_the_backend_runs_what_pyfunc_runs(tmp_path, kind, note):
    assert note in lay_out(save(tmp_path, kind), "pytorch").notes[0]


def test_a_request_log_needs_a_worker(linear, tmp_path):
    assert "only a worker has a request log" in lay_out(linear, "pytorch", log_requests=tmp_path).notes[0]


def test_a_file_is_examined_without_being_unpickled(linear, tmp_path):
    path = shutil.copytree(linear, tmp_path / "model")
    touched = tmp_path / "touched"
    with zipfile.ZipFile(path / "data/model.pth", "w") as archive:
        archive.writestr("model/constants.pkl", b"")
        archive.writestr("model/data.pkl", f"cos\nmkdir\n(V{touched}\ntR.")
    assert "could not be examined" in lay_out(path, "pytorch").notes[0]
    assert not touched.exists()


def test_the_config_names_the_tensors_as_the_backend_wants(linear):
    config = config_of(lay_out(linear, "pytorch", max_batch_size=4))
    assert config.backend == "pytorch"
    assert declared(config) == {"INPUT__0": "TYPE_FP32 [3]", "OUTPUT__0": "TYPE_FP32 [2]"}


def test_the_thread_options_become_the_backends_parameters(linear):
    layout = lay_out(linear, "pytorch", threads=2, inter_op_threads=3)
    assert parameter_of(layout, "INTRA_OP_THREAD_COUNT") == "2"
    assert parameter_of(layout, "INTER_OP_THREAD_COUNT") == "3"


def test_the_file_and_the_recipe_give_the_local_answer(linear):
    import torch

    layout = lay_out(linear, "pytorch")
    recipe = recipe_of(layout)
    tensor = torch.from_numpy(recipes.feed(DATA.tolist(), recipe)["INPUT__0"])
    output = torch.jit.load(model_file_of(layout))(tensor).detach().numpy()
    assert_same(recipes.result({"OUTPUT__0": output}, DATA, recipe), local_answer(linear))


@pytest.mark.parametrize(("kind", "runs_as"), [("dropout", ModelKind.PYFUNC), ("dropout after eval", ModelKind.NATIVE)])
def test_dropout_gives_the_local_answer_on_a_server_with_the_backend(torch_client, name, tmp_path, kind, runs_as):
    path = save(tmp_path, kind)
    torch_client.create_deployment(name, path, "pytorch", HERE)
    assert torch_client.describe(name).model_kind is runs_as
    assert_same(torch_client.predict(name, DATA)["predictions"], local_answer(path))


def test_a_model_that_fails_on_the_backend_runs_in_a_worker(torch_client, name, tmp_path, caplog):
    path = save(tmp_path, "linear", declared_output=np.int64)
    torch_client.create_deployment(name, path, "pytorch", HERE)
    assert "because it failed on the pytorch backend" in caplog.text
    assert_same(torch_client.predict(name, DATA)["predictions"], local_answer(path))


@pytest.mark.embedded_only
def test_the_embedded_server_uses_a_worker_and_says_why(client, name, linear, caplog):
    client.create_deployment(name, linear, "pytorch", THIS_PYTHON)
    assert "because the server has no pytorch backend" in caplog.text
    assert client.describe(name).model_kind is ModelKind.PYFUNC


def test_another_server_is_tried_first_and_stays_ready(linear, tmp_path):
    with Triton(tmp_path / "repository", "--id=triton") as triton:
        triton.client().create_deployment("m", linear, "pytorch", HERE)
        assert "unable to find backend library for backend 'pytorch'" in triton.log.read_text()
        assert_same(triton.client().predict("m", DATA)["predictions"], local_answer(linear))
        assert triton.ready()
