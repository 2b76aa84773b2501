"""The `onnx` flavor, and the embedded backend's strictness."""

import mlflow
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import skl2onnx
from mlflow.models import infer_signature
from onnx import TensorProto, helper
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from support.models import X, assert_same, factor_of, graph, save_bundle, save_onnx, scale_config, scale_graph

from mlflow_triton import flavor
from mlflow_triton.errors import InvalidInput, LoadFailed

pytestmark = pytest.mark.core
FLOAT = TensorProto.FLOAT


def locally(model, feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed)))


def classifier():
    features, species = load_iris(return_X_y=True)
    model = LogisticRegression(max_iter=50).fit(features, np.array(["setosa", "versicolor", "virginica"])[species])
    return model, skl2onnx.to_onnx(model, features[:1].astype(np.float32), target_opset=17), features


@pytest.mark.parametrize("external", [True, False])
def test_large_weights_inside_or_beside_the_file(client, triton, name, tmp_path, external):
    weights = np.random.default_rng(0).random((4, 9000), np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    # The file leaves the output's width open, the runtime infers it, and Triton wants the runtime's.
    model = graph(nodes, {"x": (FLOAT, ["n", 4])}, {"y": (FLOAT, ["n", "k"])}, {"w": weights})
    expected = locally(model, {"x": X})["y"]
    assert (
        client.create_deployment(name, save_onnx(tmp_path, model, save_as_external_data=external))["flavor"] == "onnx"
    )
    assert_same(client.predict(name, X)["outputs"]["y"], expected)
    assert bool(list((triton.repository / name / "1").glob("*.data"))) == external


@pytest.mark.parametrize("max_batch_size", [None, 16])
def test_named_columns_strings_and_rank_one_tensors(client, name, tmp_path, max_batch_size):
    nodes = [helper.make_node("Identity", ["city"], ["same"]), helper.make_node("Neg", ["age"], ["minus"])]
    text, number = (TensorProto.STRING, ["n"]), (TensorProto.INT64, ["n", 1])
    path = save_onnx(tmp_path, graph(nodes, {"city": text, "age": number}, {"same": text, "minus": number}))
    client.create_deployment(name, path, config={"max_batch_size": max_batch_size})
    result = client.predict(name, pd.DataFrame({"age": [3, 4], "city": ["Köln", "007"]}))["outputs"]
    assert (result["same"].tolist(), result["minus"].tolist()) == (["Köln".encode(), b"007"], [[-3], [-4]])


def test_scalars(client, name, tmp_path):
    model = graph([helper.make_node("Neg", ["x"], ["y"])], {"x": (FLOAT, [])}, {"y": (FLOAT, [])})
    client.create_deployment(name, save_onnx(tmp_path, model))
    assert client.predict(name, {"x": 2})["outputs"]["y"].tolist() == [-2]


def test_a_default_skl2onnx_classifier_with_columns_in_any_order(client, triton, name, tmp_path):
    model, converted, features = classifier()
    frame = pd.DataFrame(features, columns=list("abcd"))
    client.create_deployment(name, save_onnx(tmp_path, converted, signature=infer_signature(frame)))
    result = client.predict(name, frame[list("dcba")])["outputs"]
    assert [label.decode() for label in result["output_label"]] == model.predict(features).tolist()
    np.testing.assert_allclose(result["output_probability"], model.predict_proba(features), atol=1e-5)
    labels = client.predictor(name).describe().config["output"][1]["label_filename"]
    assert (triton.repository / name / labels).read_text() == "setosa\nversicolor\nvirginica\n"


def test_a_label_file_is_attached_to_the_output(client, triton, name, tmp_path):
    client.create_deployment(name, save_onnx(tmp_path, scale_graph(1), {"imagenet.txt": "a\nb\nc\nd\n"}))
    labels = client.predictor(name).describe().config["output"][0]["label_filename"]
    assert (triton.repository / name / labels).read_text() == "a\nb\nc\nd\n"


def test_a_config_logged_beside_the_model_is_deployed_byte_for_byte(client, triton, name, tmp_path):
    """On MLflow 3, log_artifact puts it on the run and not in the model."""
    text = scale_config(name).replace("dims: [4] }]\n", "dims: [4] }]\r\n", 1).encode()
    (tmp_path / "config.pbtxt").write_bytes(text)
    (tmp_path / "labels.txt").write_text("a\n")
    with mlflow.start_run():
        mlflow.onnx.log_model(scale_graph(3), **flavor.named("net"), registered_model_name=name, pip_requirements=[])
        mlflow.log_artifact(tmp_path / "config.pbtxt", "net")
        mlflow.log_artifact(tmp_path / "labels.txt", "net")
    client.create_deployment(name, f"models:/{name}/1", "onnx")
    folder = triton.repository / name
    assert ((folder / "config.pbtxt").read_bytes(), (folder / "labels.txt").read_text()) == (text, "a\n")
    assert (folder / "1/model.onnx").is_file()
    assert factor_of(client, name) == 3


def test_a_model_too_new_for_the_container_gets_a_warning(client, name, tmp_path, caplog):
    client.create_deployment(name, save_onnx(tmp_path, scale_graph(1)), config={"dry_run": True})
    assert "reads at most" not in caplog.text
    path = save_onnx(tmp_path, scale_graph(1))
    onnx.save(scale_graph(1, opset=99), f"{path}/model.onnx")
    with pytest.raises(LoadFailed, match="99"):
        client.create_deployment(name, path)
    assert "opset 99, but NVIDIA's container 26.07 reads at most IR version 13 and opset 26" in caplog.text


def test_a_file_that_is_not_onnx(client, name, tmp_path):
    whole = scale_graph(1).SerializeToString()
    for content in (b"", b"version https://git-lfs.github.com/spec/v1", whole[: len(whole) // 2]):
        with pytest.raises(InvalidInput, match="not an ONNX model"):
            client.create_deployment(name, save_onnx(tmp_path, scale_graph(1), {"model.onnx": content}))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        (scale_config(dims="[-1]"), r"input 'INPUT0' has the shape \[-1, 4\] in the model"),
        (scale_config(dims="[4, 1]"), "has the shape"),
        (scale_config().replace("TYPE_FP32", "TYPE_FP64"), "is TYPE_FP32 in the model"),
        (scale_config().replace("INPUT0", "other"), r"lacks the model's inputs \['INPUT0'\]"),
        (scale_config().replace("OUTPUT0", "other"), "unexpected inference output 'other'"),
        (scale_config().replace("dims", "optional: true dims", 1), "cannot be optional"),
    ],
    ids=["loosened", "rank", "type", "missing input", "unknown output", "optional"],
)
def test_the_embedded_backend_refuses_what_the_native_one_does(client, name, tmp_path, config, said):
    with pytest.raises(LoadFailed, match=said):
        client.create_deployment(name, save_onnx(tmp_path, scale_graph(1), {"config.pbtxt": config}))


def test_the_embedded_backend_refuses_maps_and_pinned_outputs(client, name, tmp_path):
    pinned = {
        "1/model.onnx": scale_graph(1).SerializeToString(),
        "config.pbtxt": scale_config().replace("8", "0").replace("[4]", "[2, 4]"),
    }
    with pytest.raises(LoadFailed, match=r"output 'OUTPUT0' has the shape \[-1, 4\]"):
        client.create_deployment(name, save_bundle(tmp_path, pinned))
    with pytest.raises(LoadFailed, match="only tensors"):
        client.create_deployment(name, save_bundle(tmp_path, {"1/model.onnx": classifier()[1].SerializeToString()}))
