"""The curl line with which `mlflow-triton deploy` ends, run by a real shell."""

import base64
import contextlib
import json
import os
import subprocess

import mlflow
import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper
from sklearn.linear_model import LinearRegression
from support.forks import cli
from support.models import (
    THIS_PYTHON,
    X,
    graph,
    python_backend,
    save_bundle,
    save_onnx,
    save_pyfunc,
    save_sklearn,
    scale_config,
    scale_graph,
    scaler,
)
from support.proxy import proxy

from mlflow_triton import Settings, embedded
from mlflow_triton.cli import curl
from mlflow_triton.session import Session

extended = pytest.mark.extended
AWKWARD = 'it\'s "é" $(touch ran) `touch ran` \\ !!\n'


@pytest.fixture
def shell(tmp_path):
    """Runs a line in a folder of its own, and returns what it prints. An HTTP error fails the test."""

    def run(line, **variables):
        env = {**os.environ, **variables}
        done = subprocess.run(["bash", "-c", f"{line} --fail-with-body"], cwd=tmp_path, env=env, capture_output=True)
        assert done.returncode == 0, (line, done.stdout, done.stderr)
        return done.stdout

    return run


@pytest.fixture
def deploy(triton, name):
    """Deploys a model, and returns the last line of the output."""

    def run(path, *flags, **variables):
        done = cli("mlflow-triton", "deploy", path, "--name", name, *flags, env={**triton.env, **variables})
        return done.stdout.splitlines()[-1]

    return run


@pytest.fixture
def deploy_pyfunc(deploy):
    return lambda path, *flags: deploy(path, "-C", f"env={THIS_PYTHON['env']}", *flags)


def values(reply):
    """Those of the first output."""
    return json.loads(reply)["outputs"][0]["data"]


def predictions(reply):
    """Those of a reply in `mlflow_response`."""
    return json.loads(values(reply)[0])["predictions"]


@pytest.mark.parametrize(
    "flags", [pytest.param([], id="worker"), pytest.param(["-C", "compile=onnx"], id="compiled", marks=extended)]
)
def test_a_model_of_columns(deploy_pyfunc, shell, tmp_path, flags):
    frame = pd.DataFrame({"a b": [1.0, 2.0, 4.0], "c": [2.0, 1.0, 7.0]})
    model = LinearRegression().fit(frame, frame.sum(axis=1))
    line = deploy_pyfunc(save_sklearn(tmp_path, model, input_example=frame), *flags)
    assert values(shell(line))[0] == pytest.approx(3, abs=1e-4)


@pytest.mark.slow
@pytest.mark.core
def test_text_stays_text(deploy_pyfunc, shell, tmp_path):
    example = pd.DataFrame({"it's": [AWKWARD], "when": [pd.Timestamp("2024-02-29 12:00")], "flag": [True]})
    line = deploy_pyfunc(save_pyfunc(tmp_path, 'return model_input[["it\'s"]]', input_example=example))
    assert values(shell(line)) == [AWKWARD]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_model_of_nested_values(deploy_pyfunc, shell, tmp_path):
    example = {"messages": [{"role": "user", "content": "Hello"}]}
    path = save_pyfunc(tmp_path, "return {'said': model_input['messages'][0][0]['content']}", input_example=example)
    assert predictions(shell(deploy_pyfunc(path))) == {"said": "Hello"}


@extended
@pytest.mark.parametrize(
    ("example", "body"),
    [
        pytest.param(X, "return model_input + 1", id="array"),
        pytest.param({"x": X, "y": X}, "return model_input['y'] + 1", id="named arrays"),
    ],
)
def test_a_pyfunc_model_of_tensors(deploy_pyfunc, shell, tmp_path, example, body):
    assert values(shell(deploy_pyfunc(save_pyfunc(tmp_path, body, input_example=example)))) == [2, 3, 4, 5]


@extended
def test_a_model_of_texts_with_a_type_hint(deploy_pyfunc, shell, tmp_path):
    head = "def predict(self, model_input: list[str], params=None) -> list[str]:"
    path = save_pyfunc(tmp_path, "return [text.upper() for text in model_input]", head=head, input_example=["ab", "c"])
    assert predictions(shell(deploy_pyfunc(path))) == ["AB", "C"]


@extended
def test_a_row_with_a_gap_is_passed_over(deploy_pyfunc, shell, tmp_path):
    example = pd.DataFrame({"x": [np.nan, 2.5]})
    line = deploy_pyfunc(save_pyfunc(tmp_path, "return model_input", input_example=example), "-C", "max_batch_size=8")
    assert '"data":[2.5]' in line
    assert values(shell(line)) == [2.5]


@extended
def test_an_example_with_bytes_and_gaps(deploy_pyfunc, shell, tmp_path):
    example = pd.DataFrame({"raw": [b"\xff\0"], "x": [np.nan]})
    path = save_pyfunc(tmp_path, "return {'gaps': int(model_input['x'].isna().sum())}", input_example=example)
    assert predictions(shell(deploy_pyfunc(path))) == {"gaps": 1}


@extended
def test_a_chat_model(deploy_pyfunc, shell, tmp_path):
    (tmp_path / "chat.py").write_text(
        "import mlflow\nfrom mlflow.types.llm import ChatChoice, ChatCompletionResponse, ChatMessage\n"
        "class Chat(mlflow.pyfunc.ChatModel):\n"
        "    def predict(self, context, messages, params):\n"
        "        return ChatCompletionResponse([ChatChoice(message=ChatMessage('assistant', 'Well met'))])\n"
        "mlflow.models.set_model(Chat())\n"
    )
    mlflow.pyfunc.save_model(str(tmp_path / "chat"), python_model=str(tmp_path / "chat.py"), pip_requirements=[])
    reply = predictions(shell(deploy_pyfunc(tmp_path / "chat")))
    assert reply["choices"][0]["message"]["content"] == "Well met"


@extended
def test_a_model_with_no_example_and_no_signature_is_asked_for_its_metadata(deploy_pyfunc, shell, name, tmp_path):
    assert json.loads(shell(deploy_pyfunc(save_pyfunc(tmp_path, "return 1"))))["name"] == name


@pytest.mark.core
def test_an_onnx_model(deploy, shell, tmp_path):
    assert values(shell(deploy(save_onnx(tmp_path, scale_graph(2), input_example=X)))) == [2, 4, 6, 8]


def test_a_model_with_no_example_gets_made_up_values(deploy, shell, tmp_path):
    assert values(shell(deploy(scaler(tmp_path, "bundle", 2)[0]))) == [0, 0, 0, 0]


@pytest.mark.slow
def test_a_large_example_goes_to_a_file(deploy, shell, tmp_path):
    example = np.arange(5000, dtype=np.float32)[None]
    path = save_onnx(tmp_path, scale_graph(2, width=5000), input_example=example)
    line = deploy(path, MLFLOW_TRITON_CACHE=str(tmp_path / "it's a cache"))
    assert len(line) < 500
    assert values(shell(line)) == (example[0] * 2).tolist()


@extended
def test_16_bit_floats_travel_as_bytes(deploy, shell, name, tmp_path):
    port = (TensorProto.FLOAT16, ["rows", 4])
    model = graph([helper.make_node("Identity", ["in"], ["out"])], {"in": port}, {"out": port})
    path = save_onnx(tmp_path, model, input_example=X.astype(np.float16))
    shell(deploy(path, MLFLOW_TRITON_CACHE=str(tmp_path)))
    assert (tmp_path / f"{name}.reply").read_bytes().endswith(X.astype(np.float16).tobytes())


@extended
def test_a_model_that_streams_is_asked_for_its_metadata(deploy, shell, name, tmp_path):
    config = scale_config(backend="python", extra="model_transaction_policy { decoupled: true }")
    path = save_bundle(tmp_path, {"config.pbtxt": config, "1/model.py": python_backend("outputs = {}")})
    assert json.loads(shell(deploy(path)))["name"] == name


@extended
def test_the_embedded_server(deploy, shell, tmp_path):
    path = save_onnx(tmp_path, scale_graph(2), input_example=X)
    try:
        line = deploy(path, "-t", "triton:/local", MLFLOW_TRITON_HOME=str(tmp_path / "home"))
        assert values(shell(line)) == [2, 4, 6, 8]
    finally:
        embedded.stop(tmp_path / "home")


def usage(address, model, **settings):
    """For a model that is served already, and has no example."""
    with contextlib.closing(Session(f"triton://{address}", Settings(**settings))) as session:
        return curl.how_to_call(session, model, None)


@pytest.mark.parametrize("model", ["table", "matrix", "total", "chain", "nchw"])
def test_models_with_their_own_config(zoo, shell, model):
    assert json.loads(shell(usage(zoo.address, model).curl))["model_name"] == model


def test_over_grpc_it_names_our_own_command(zoo):
    assert str(usage(zoo.grpc_address, "rows")).endswith(
        f"mlflow-triton predict rows FILE -t triton://{zoo.grpc_address}"
    )


@pytest.mark.parametrize(
    ("settings", "header", "expected"),
    [
        ({"token": "hunter2"}, "Authorization", "Bearer hunter2"),
        (
            {"username": "me", "password": "hunter2"},
            "Authorization",
            f"Basic {base64.b64encode(b'me:hunter2').decode()}",
        ),
        pytest.param({"headers": "x-key=hunter2"}, "x-key", "hunter2", marks=extended),
    ],
    ids=["token", "password", "headers"],
)
def test_the_shell_takes_each_secret_from_its_variable(zoo, shell, settings, header, expected):
    with proxy(zoo.address) as front:
        line = usage(front.address, "rows", **settings).curl
        shell(line, **{Settings.variable(field): value for field, value in settings.items()})
    path, headers, *_ = front.seen[-1]
    assert "hunter2" not in line
    assert path == "/v2/models/rows/infer"
    assert headers[header] == expected


def test_a_password_in_the_address_is_not_printed(zoo):
    said = str(usage(f"me:hunter2@{zoo.address}", "rows"))
    assert "Set TRITON_USERNAME and TRITON_PASSWORD" in said
    assert "hunter2" not in said
