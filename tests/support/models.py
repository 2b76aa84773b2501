"""Small models, and the comparison of answers."""

import os
import sys
import tempfile
import textwrap
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from onnx import TensorProto, helper, numpy_helper

from mlflow_triton import flavor

THIS_PYTHON = {"env": sys.executable}  # saves building an environment for each model
X = np.array([[1, 2, 3, 4]], np.float32)


def new_path(parent):
    return Path(tempfile.mkdtemp(dir=parent)) / "model"


def graph(nodes, inputs, outputs, weights=None, opset=17, ir_version=8):
    """`inputs` and `outputs` map a name to an element type and a shape."""
    inputs = [helper.make_tensor_value_info(name, *port) for name, port in inputs.items()]
    outputs = [helper.make_tensor_value_info(name, *port) for name, port in outputs.items()]
    initializers = [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()]
    built = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    return helper.make_model(built, ir_version=ir_version, opset_imports=[helper.make_opsetid("", opset)])


def scale_graph(factor, width=4, **options):
    """OUTPUT0 = INPUT0 * factor"""
    port = (TensorProto.FLOAT, ["rows", width])
    nodes = [helper.make_node("Mul", ["INPUT0", "factor"], ["OUTPUT0"])]
    return graph(nodes, {"INPUT0": port}, {"OUTPUT0": port}, {"factor": np.full(width, factor, np.float32)}, **options)


def scale_config(name=None, backend="onnxruntime", dims="[4]", extra=""):
    return (
        f"# written by hand\n{f'name: {name!r}' if name else ''}\nbackend: {backend!r}\nmax_batch_size: 8\n"
        f'input [{{ name: "INPUT0" data_type: TYPE_FP32 dims: {dims} }}]\n'
        f'output [{{ name: "OUTPUT0" data_type: TYPE_FP32 dims: {dims} }}]\n{extra}'
    )


def save_onnx(parent, model, beside=None, **options):
    path = new_path(parent)
    mlflow.onnx.save_model(model, str(path), pip_requirements=["onnxruntime"], **options)
    write_files(path, beside or {})
    return str(path)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def save_bundle(parent, files):
    path = new_path(parent)
    flavor.save_model(write_files(new_path(parent), files), path)
    return str(path)


def python_backend(body):
    """A model.py whose `body` turns the dict `inputs` into the dict `outputs`."""
    return (
        "import json, time\nimport numpy as np\nimport triton_python_backend_utils as pb\n"
        "class TritonPythonModel:\n"
        "    state = {}\n"
        "    def execute(self, requests):\n"
        "        return [self.one(request) for request in requests]\n"
        "    def one(self, request):\n"
        "        inputs = {each.name(): each.as_numpy() for each in request.inputs()}\n"
        f"{textwrap.indent(textwrap.dedent(body).strip(), ' ' * 8)}\n"
        "        return pb.InferenceResponse([pb.Tensor(*item) for item in outputs.items()])\n"
    )


def gated(parent, gate, factor):
    """A scaling model whose load creates the file `<gate>.reached`, and then waits for the file `gate`."""
    waiting = f"""
    import os, time
    open('{gate}.reached', 'w').close()
    while not os.path.exists('{gate}'): time.sleep(0.05)
    """
    code = textwrap.dedent(waiting) + python_backend(f"outputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}")
    return save_bundle(parent, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})


def save_pyfunc(parent, body, load="pass", head="def predict(self, context, model_input, params=None):", **options):
    """A custom model from code, whose `predict` is `body`."""
    path = new_path(parent)
    code = path.with_name("custom.py")
    code.write_text(
        "import os, sys, time\nimport mlflow, numpy as np, pandas as pd\n"
        f"{options.pop('preamble', '')}\n"
        "class Model(mlflow.pyfunc.PythonModel):\n"
        f"    def load_context(self, context):\n{textwrap.indent(textwrap.dedent(load).strip(), ' ' * 8)}\n"
        f"    {head}\n{textwrap.indent(textwrap.dedent(body).strip(), ' ' * 8)}\n"
        "mlflow.models.set_model(Model())\n"
    )
    options.setdefault("pip_requirements", [])
    mlflow.pyfunc.save_model(str(path), python_model=str(code), **options)
    return str(path)


def gated_worker(parent, gate, factor):
    """Like `gated`, but a pyfunc model, whose files replace none of the live release's."""
    wait = f"""
    if os.getpid() != {os.getpid()}:
        open('{gate}.reached', 'w').close()
        while not os.path.exists('{gate}'): time.sleep(0.05)
    """
    return save_pyfunc(parent, f"return {{'OUTPUT0': model_input['INPUT0'] * {factor}}}", load=wait)


def save_sklearn(parent, model, **options):
    path = new_path(parent)
    options.setdefault("pip_requirements", ["scikit-learn"])
    mlflow.sklearn.save_model(model, str(path), serialization_format="cloudpickle", **options)
    return str(path)


def register(path, name):
    return mlflow.register_model(Path(path).as_uri(), name).version


def factor_of(client, name, **options):
    """Which of the scaling models answers."""
    result = client.predict(name, {"INPUT0": X}, **options)
    tensors = result["predictions"] if "predictions" in result else result["outputs"]
    return float(tensors["OUTPUT0"][0, 0])


def assert_same(got, expected):
    """Equal in value, type and dtype, all the way down."""
    if hasattr(expected, "model_dump"):
        assert type(got).__name__ == type(expected).__name__
        assert got.model_dump() == expected.model_dump()
        return
    assert type(got) is type(expected), (got, expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(got, expected, check_exact=True, check_index_type=True)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(got, expected, check_exact=True, check_index_type=True)
    elif isinstance(expected, np.ndarray):
        assert got.dtype == expected.dtype, (got, expected)
        assert got.shape == expected.shape, (got, expected)
        if expected.dtype == object:
            assert_same(list(got.flat), list(expected.flat))
        else:
            assert got.tobytes() == expected.tobytes(), (got, expected)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple)):
        assert len(got) == len(expected)
        for pair in zip(got, expected):
            assert_same(*pair)
    else:
        assert got is expected or got == expected or (got != got and expected != expected), (got, expected)


def scaler(parent, kind, factor, version=1):
    """A model that multiplies by `factor`, or that does not load if that is None. Returns it and its options.

    `kind` is "onnx", "configured" (ONNX with its own config.pbtxt), "bundle" (the flavor triton) or "pyfunc".
    """
    if kind == "pyfunc":
        load = "pass" if factor else f"assert os.getpid() == {os.getpid()}"
        return save_pyfunc(parent, f"return {{'OUTPUT0': model_input['INPUT0'] * {factor}}}", load=load), THIS_PYTHON
    if kind == "bundle":
        code = python_backend(f"outputs = {{'OUTPUT0': inputs['INPUT0'] * {factor}}}") if factor else "import nothing"
        return save_bundle(parent, {"config.pbtxt": scale_config(backend="python"), f"{version}/model.py": code}), None
    model = scale_graph(factor or 1)
    model.graph.node[0].op_type = "Mul" if factor else "Unknown"
    files = {"model.onnx": model.SerializeToString()}  # written over a sound one, since MLflow checks what it saves
    if kind == "configured":
        files["config.pbtxt"] = scale_config()
    return save_onnx(parent, scale_graph(1), files, save_as_external_data=False), None
