"""What is made of the files of an ONNX model or a Triton folder before any server sees them."""

import json
from pathlib import Path

import pytest
from onnx import TensorProto, helper
from support.layouts import lay_out, model_file_of
from support.models import X, graph, save_bundle, save_onnx, scale_config, scale_graph

from mlflow_triton.errors import InvalidInput

pytestmark = pytest.mark.core
WHOLE = scale_graph(1).SerializeToString()


@pytest.mark.parametrize(
    "content",
    [b"", b"version https://git-lfs.github.com/spec/v1", WHOLE[: len(WHOLE) // 2]],
    ids=["empty", "a Git LFS pointer", "cut short"],
)
def test_a_file_that_is_not_onnx(tmp_path, content):
    with pytest.raises(InvalidInput, match="not an ONNX model"):
        lay_out(save_onnx(tmp_path, scale_graph(1), {"model.onnx": content}))


def test_a_model_that_the_container_reads_gets_no_warning(tmp_path, caplog):
    lay_out(save_onnx(tmp_path, scale_graph(1)))
    assert "reads at most" not in caplog.text


@pytest.mark.parametrize("locale", [{}, {"locale": "en_US.UTF-8"}, {"locale": "de_DE.UTF-8"}])
def test_a_text_step_gets_the_locale_that_every_server_has(tmp_path, locale):
    lower = helper.make_node("StringNormalizer", ["x"], ["y"], case_change_action="LOWER", **locale)
    text = (TensorProto.STRING, ["n"])
    assert b"C.UTF-8" in model_file_of(lay_out(save_onnx(tmp_path, graph([lower], {"x": text}, {"y": text}))))


@pytest.fixture
def beside_a_private_file(tmp_path):
    path = Path(save_onnx(tmp_path, scale_graph(1), input_example=X))
    path.with_name("private.json").write_text(json.dumps(X.tolist()))
    return path


def test_mlmodel_cannot_name_an_example_outside_the_model(beside_a_private_file):
    mlmodel = beside_a_private_file / "MLmodel"
    mlmodel.write_text(mlmodel.read_text().replace(": input_example.json", ": ../private.json"))
    with pytest.raises(InvalidInput, match="lies outside it"):
        lay_out(beside_a_private_file)


def test_an_example_cannot_name_a_file_outside_the_model(beside_a_private_file):
    private = beside_a_private_file.with_name("private.json")
    (beside_a_private_file / "input_example.json").write_text(json.dumps(str(private)))
    with pytest.raises(InvalidInput, match="holds a text in place of its values"):
        lay_out(beside_a_private_file)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"config.pbtxt": scale_config(backend="python"), "1/other.py": ""}, "has no 1/model.py"),
        ({"config.pbtxt": scale_config()}, "no version folder"),
        ({"1/model.onnx": b"", "2.tmp/model.onnx": b""}, "misread the folder '2.tmp'"),
        ({"9" * 20 + "/model.onnx": b""}, "misread the folder"),
        ({"config.pbtxt": "max_batch_size: 1\nbackned: 'x'", "1/model.onnx": b""}, "2:1.*backned"),
        ({"config.pbtxt": b"\xef\xbb\xbfbackend: 'x'", "1/model.onnx": b""}, "byte order mark"),
    ],
)
def test_a_folder_that_would_hang_or_abort_the_server_is_refused(tmp_path, files, said):
    with pytest.raises(InvalidInput, match=said):
        lay_out(save_bundle(tmp_path, files))
