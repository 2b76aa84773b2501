"""The `onnx` flavor, and the embedded backend's strictness."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import mlflow
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import requests
import skl2onnx
from mlflow.models import infer_signature
from onnx import TensorProto, helper
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from support.models import X, assert_same, factor_of, graph, save_bundle, save_onnx, scale_config, scale_graph
from support.servers import Triton

from mlflow_triton import flavor
from mlflow_triton.errors import CannotBatch, LoadFailed, ModelFailed
from mlflow_triton.lifecycle.digests import fingerprint_of

pytestmark = [pytest.mark.core, pytest.mark.any_server, pytest.mark.starts_early]
FLOAT = TensorProto.FLOAT
ROWS = (FLOAT, ["n", 4])
IRIS = pd.DataFrame(load_iris().data, columns=list("abcd"))


def locally(model, feed):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed)))


def classifier():
    """A model, and what skl2onnx makes of it."""
    features = IRIS.to_numpy()
    model = LogisticRegression(max_iter=500).fit(features, load_iris().target_names[load_iris().target])
    return model, skl2onnx.to_onnx(model, features[:1].astype(np.float32), target_opset=17)


@pytest.mark.parametrize("external", [True, False])
def test_large_weights_inside_or_beside_the_file(client, triton, name, tmp_path, external):
    weights = np.random.default_rng(0).random((4, 9000), np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    # The file leaves the output's width open, the runtime infers it, and Triton wants the runtime's.
    model = graph(nodes, {"x": (FLOAT, ["n", 4])}, {"y": (FLOAT, ["n", "k"])}, {"w": weights})
    expected = locally(model, {"x": X})["y"]
    client.create_deployment(name, save_onnx(tmp_path, model, save_as_external_data=external))
    assert_same(client.predict(name, X)["outputs"]["y"], expected)
    assert bool(list((triton.repository / name / "1").glob("*.data"))) == external


@pytest.mark.parametrize("max_batch_size", [None, 16])
def test_named_columns_strings_and_rank_one_tensors(client, name, tmp_path, max_batch_size):
    nodes = [helper.make_node("Identity", ["city"], ["same"]), helper.make_node("Neg", ["age"], ["minus"])]
    text = (TensorProto.STRING, ["n"])
    number = (TensorProto.INT64, ["n", 1])
    path = save_onnx(tmp_path, graph(nodes, {"city": text, "age": number}, {"same": text, "minus": number}))
    client.create_deployment(name, path, config={"max_batch_size": max_batch_size})
    result = client.predict(name, pd.DataFrame({"age": [3, 4], "city": ["Köln", "007"]}))["outputs"]
    assert result["same"].tolist() == ["Köln".encode(), b"007"]
    assert result["minus"].tolist() == [[-3], [-4]]


def test_scalars(client, name, tmp_path):
    model = graph([helper.make_node("Neg", ["x"], ["y"])], {"x": (FLOAT, [])}, {"y": (FLOAT, [])})
    client.create_deployment(name, save_onnx(tmp_path, model))
    assert client.predict(name, {"x": 2})["outputs"]["y"].tolist() == [-2]


def rankless():
    """Which dimensions Squeeze drops depends on the request."""
    return graph(
        [helper.make_node("Squeeze", ["INPUT0"], ["OUTPUT0"])],
        {"INPUT0": (FLOAT, ["n", "k"])},
        {"OUTPUT0": (FLOAT, None)},
    )


def save_unchecked(parent, model, beside=None, **options):
    """ONNX's checker wants a shape for each output, and exporters do not always write one."""
    files = {"model.onnx": model.SerializeToString(), **(beside or {})}
    return save_onnx(parent, scale_graph(1), files, save_as_external_data=False, **options)


def rankless_config(dims):
    return (
        'backend: "onnxruntime"\ninput [{ name: "INPUT0" data_type: TYPE_FP32 dims: [-1, -1] }]\n'
        f'output [{{ name: "OUTPUT0" data_type: TYPE_FP32 dims: {dims} }}]\n'
    )


@pytest.mark.slow
@pytest.mark.parametrize("max_batch_size", [None, 16])
def test_an_output_of_unknown_rank(client, name, tmp_path, max_batch_size):
    data = np.arange(6, dtype=np.float32).reshape(2, 3)
    client.create_deployment(name, save_unchecked(tmp_path, rankless()), config={"max_batch_size": max_batch_size})
    assert [int(dim) for dim in client.describe(name).config["output"][0]["dims"]] == [1]
    assert_same(client.predict(name, data)["outputs"]["OUTPUT0"], data)


@pytest.mark.slow
@pytest.mark.embedded_only
def test_the_embedded_backend_refuses_other_dims_for_an_unknown_rank(client, name, tmp_path):
    with pytest.raises(LoadFailed, match=r"unknown rank, so it needs dims \[1\]"):
        client.create_deployment(name, save_unchecked(tmp_path, rankless(), {"config.pbtxt": rankless_config("[-1]")}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "beside",
    [{}, pytest.param({"config.pbtxt": rankless_config("[1]")}, marks=pytest.mark.extended)],
    ids=["generated", "own config"],
)
@pytest.mark.embedded_only
def test_the_embedded_backend_keeps_stored_releases_with_free_dims(client, triton, name, tmp_path, beside):
    """Version 1.0.0 wrote and took dims [-1]."""
    client.create_deployment(name, save_unchecked(tmp_path, rankless(), beside))
    for config in (triton.repository / name).rglob("config.pbtxt"):
        text = config.read_text()
        config.unlink()
        config.write_text(text.replace("dims: [1]", "dims: [-1]"))
    target = client.target()
    record = target.existing(name)
    first = record.live.id
    with target.repository.archived(name, first) as files:
        fingerprint = fingerprint_of(first, files)
    record.releases[0] = record.live.model_copy(update={"fingerprint": fingerprint, "files_digest": None})
    target.repository.put(name, {"mlflow-meta.json": record.dumps()})
    shutil.copytree(triton.repository / name, tmp_path / "repository" / name)
    with Triton(tmp_path / "repository") as restarted:
        stored = restarted.client()
        stored.update_deployment(name, save_onnx(tmp_path, scale_graph(2)))
        stored.rollback_deployment(name, first)
        assert [int(dim) for dim in stored.describe(name).config["output"][0]["dims"]] == [-1]
        assert_same(stored.predict(name, X)["outputs"]["OUTPUT0"], X[0])


def test_a_text_step_needs_no_installed_locale(client, name, tmp_path):
    lower = helper.make_node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", locale="de_DE.UTF-8")
    text = (TensorProto.STRING, ["n"])
    client.create_deployment(name, save_onnx(tmp_path, graph([lower], {"x": text}, {"y": text})))
    assert client.predict(name, {"x": ["ÄB Привет"]})["outputs"]["y"].tolist() == ["äb привет".encode()]


def seven_rows(node_name=None):
    """It fails on any other number of rows."""
    node = helper.make_node("Reshape", ["INPUT0", "shape"], ["OUTPUT0"], name=node_name)
    return graph([node], {"INPUT0": ROWS}, {"OUTPUT0": ROWS}, {"shape": np.array([7, 4])})


@pytest.mark.embedded_only
def test_a_nodes_name_does_not_decide_the_class_of_the_embedded_backends_error(client, name, tmp_path):
    client.create_deployment(name, save_onnx(tmp_path, seven_rows("INVALID_ARGUMENT")))
    with pytest.raises(ModelFailed, match="INVALID_ARGUMENT"):
        client.predict(name, X)


def test_a_dry_run_does_not_run_the_model(client, name, tmp_path, capsys):
    client.create_deployment(name, save_unchecked(tmp_path, seven_rows(), input_example=X), config={"dry_run": True})
    assert "Nothing was changed" in capsys.readouterr().out


@pytest.mark.slow
def test_rows_that_interact_cannot_be_batched(client, name, tmp_path):
    model = graph([helper.make_node("Softmax", ["INPUT0"], ["OUTPUT0"], axis=0)], {"INPUT0": ROWS}, {"OUTPUT0": ROWS})
    path = save_onnx(tmp_path, model, input_example=np.concatenate([X, 2 * X]))
    with pytest.raises(CannotBatch):
        client.create_deployment(name, path, config={"max_batch_size": 8})


class TestBatchingByDefault:
    NAME = "batched_by_default"

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def update(cls, client, tmp_path_factory):
        """From the config that version 1.0 wrote to the default. The example is one row, without its dimension."""
        path = save_onnx(tmp_path_factory.mktemp("doubling"), scale_graph(2), input_example=X[0])
        client.create_deployment(cls.NAME, path, config={"max_batch_size": 0})
        return client.update_deployment(cls.NAME, path, config={"max_batch_size": None})

    def test_the_server_merges_up_to_a_limit(self, client):
        assert client.describe(self.NAME).config["dynamic_batching"]["preferred_batch_size"] == [1024]

    def test_it_is_no_change_of_interface(self, update):
        assert update["interface_changes"] == []

    def test_concurrent_callers_get_their_own_rows(self, client):
        with ThreadPoolExecutor(16) as pool:
            answers = pool.map(lambda number: client.predict(self.NAME, X * number), range(64))
        assert [answer["outputs"]["OUTPUT0"][0, 0] for answer in answers] == list(range(0, 128, 2))

    def test_a_plain_client_may_send_any_number_of_rows(self, triton):
        tensor = {"name": "INPUT0", "datatype": "FP32", "shape": [70_000, 4], "data": [1] * 280_000}
        reply = requests.post(f"http://{triton.address}/v2/models/{self.NAME}/infer", json={"inputs": [tensor]})
        assert reply.json()["outputs"][0]["shape"] == [70_000, 4]

    def test_no_rows_get_an_empty_answer(self, client):
        assert client.predict(self.NAME, X[:0])["outputs"]["OUTPUT0"].shape == (0, 4)

    def test_top_k_ranks_each_row(self, client):
        ranked = client.predict(self.NAME, np.concatenate([X, -X]), top_k=1)["outputs"]["OUTPUT0"]
        assert ranked["index"].tolist() == [[3], [0]]


def test_top_k_ranks_each_row_for_a_caller_that_has_missed_the_end_of_batching(triton, client, name, tmp_path):
    path = save_onnx(tmp_path, scale_graph(2))
    client.create_deployment(name, path)
    caller = triton.client()

    def best():
        return caller.predict(name, np.concatenate([X, -X]), top_k=1)["outputs"]["OUTPUT0"]["index"].tolist()

    with ThreadPoolExecutor(1) as pool:
        update = pool.submit(client.update_deployment, name, path, config={"max_batch_size": 0})
        while not update.done():  # so that what it knows of the model is recent
            assert best() == [[3], [0]]
    update.result()
    assert best() == [[3], [0]]


class TestADefaultSkl2onnxClassifier:
    NAME = "skl2onnx_classifier"

    @pytest.fixture(scope="class", autouse=True)
    def original(self, client, tmp_path_factory):
        model, converted = classifier()
        path = save_onnx(tmp_path_factory.mktemp("classifier"), converted, signature=infer_signature(IRIS))
        client.create_deployment(self.NAME, path)
        return model

    def test_its_labels_for_columns_in_any_order(self, client, original):
        labels = client.predict(self.NAME, IRIS[list("dcba")])["outputs"]["output_label"]
        assert [label.decode() for label in labels] == original.predict(IRIS.to_numpy()).tolist()

    def test_its_map_of_probabilities_becomes_a_tensor(self, client, original):
        probabilities = client.predict(self.NAME, IRIS)["outputs"]["output_probability"]
        np.testing.assert_allclose(probabilities, original.predict_proba(IRIS.to_numpy()), atol=1e-5)

    def test_its_labels_keep_their_shape_for_plain_clients(self, client):
        assert client.describe(self.NAME).outputs["output_label"].shape == (-1,)

    def test_its_classes_become_a_label_file(self, client, triton):
        labels = client.describe(self.NAME).config["output"][1]["label_filename"]
        assert (triton.repository / self.NAME / labels).read_text() == "setosa\nversicolor\nvirginica\n"


def test_a_label_file_is_attached_to_the_output(client, triton, name, tmp_path):
    client.create_deployment(name, save_onnx(tmp_path, scale_graph(1), {"imagenet.txt": "a\nb\nc\nd\n"}))
    labels = client.predictor(name).describe().config["output"][0]["label_filename"]
    assert (triton.repository / name / labels).read_text() == "a\nb\nc\nd\n"


@pytest.mark.slow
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
    assert (folder / "config.pbtxt").read_bytes() == text
    assert (folder / "labels.txt").read_text() == "a\n"
    assert (folder / "1/model.onnx").is_file()
    assert factor_of(client, name) == 3


@pytest.mark.slow
@pytest.mark.embedded_only
def test_a_model_too_new_for_the_container_gets_a_warning(client, name, tmp_path, caplog):
    path = save_onnx(tmp_path, scale_graph(1))
    onnx.save(scale_graph(1, opset=99), f"{path}/model.onnx")
    with pytest.raises(LoadFailed, match="99"):
        client.create_deployment(name, path)
    assert "opset 99, but NVIDIA's container 26.07 reads at most IR version 13 and opset 26" in caplog.text


SLOW = pytest.mark.extended  # each failed load takes seconds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("[4]", "[-1]", r"input 'INPUT0' has the shape \[-1, 4\] in the model"),
        ("TYPE_FP32", "TYPE_FP64", "is TYPE_FP32 in the model"),
        pytest.param("[4]", "[4, 1]", "has the shape", marks=SLOW),
        pytest.param("INPUT0", "other", r"lacks the model's inputs \['INPUT0'\]", marks=SLOW),
        pytest.param("OUTPUT0", "other", "unexpected inference output 'other'", marks=SLOW),
        pytest.param('"INPUT0"', '"INPUT0" optional: true', "cannot be optional", marks=SLOW),
    ],
    ids=["loosened", "type", "rank", "missing input", "unknown output", "optional"],
)
@pytest.mark.embedded_only
def test_the_embedded_backend_refuses_what_the_native_one_does(client, name, tmp_path, old, new, said):
    config = scale_config().replace(old, new)
    with pytest.raises(LoadFailed, match=said):
        client.create_deployment(name, save_onnx(tmp_path, scale_graph(1), {"config.pbtxt": config}))


@SLOW
@pytest.mark.embedded_only
def test_the_embedded_backend_refuses_an_output_with_a_pinned_shape(client, name, tmp_path):
    pinned = {
        "1/model.onnx": scale_graph(1).SerializeToString(),
        "config.pbtxt": scale_config().replace("8", "0").replace("[4]", "[2, 4]"),
    }
    with pytest.raises(LoadFailed, match=r"output 'OUTPUT0' has the shape \[-1, 4\]"):
        client.create_deployment(name, save_bundle(tmp_path, pinned))


@pytest.mark.slow
@pytest.mark.embedded_only
def test_the_embedded_backend_refuses_maps(client, name, tmp_path):
    with pytest.raises(LoadFailed, match="only tensors"):
        client.create_deployment(name, save_bundle(tmp_path, {"1/model.onnx": classifier()[1].SerializeToString()}))
