"""Files on the command line, and images."""

import json
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from PIL import ExifTags, Image
from support.forks import cli
from support.models import THIS_PYTHON, save_pyfunc

from mlflow_triton.errors import InvalidInput

FRAME = pd.DataFrame({"in_s": ["007", "é"], "in_n": [2**53 + 1, 0], "in_x": [0.3, 1e-12]})
RECORDS, COLUMNS = FRAME.to_dict("records"), FRAME.to_dict("list")
KINDS = {"in_s": "BYTES", "in_n": "INT64", "in_x": "FP64"}
FORMS = {
    "inputs": {"inputs": COLUMNS},
    "instances": {"instances": RECORDS},
    "split": {"dataframe_split": {"columns": list(FRAME), "data": FRAME.to_dict("split")["data"]}},
    "records": {"dataframe_records": RECORDS},
    "plain": RECORDS,
    "columns": FRAME.to_dict(),
    "kserve": {
        "inputs": [{"name": key, "shape": [2, 1], "datatype": KINDS[key], "data": COLUMNS[key]} for key in KINDS]
    },
}
PREDICTIONS = {"predictions": RECORDS}
OUTPUTS = {"outputs": {key.replace("in", "out"): [[value] for value in values] for key, values in COLUMNS.items()}}


@pytest.fixture(scope="module")
def echo(zoo, tmp_path_factory):
    signature = infer_signature(FRAME, params={"rows": 2})
    path = save_pyfunc(
        tmp_path_factory.mktemp("echo"),
        "return model_input[: params['rows']]",
        signature=signature,
        input_example=FRAME,
    )
    zoo.client().create_deployment("echo", path, config=THIS_PYTHON)
    return Path(path)


@pytest.mark.core
@pytest.mark.parametrize("form", [*FORMS, "example"])
@pytest.mark.parametrize(("model", "expected"), [("table", OUTPUTS), ("echo", PREDICTIONS)], ids=["table", "echo"])
def test_mlflows_own_command_is_exact_both_ways(zoo, echo, tmp_path, form, model, expected):
    file = tmp_path / "in.json"
    file.write_text(json.dumps(FORMS[form]) if form in FORMS else (echo / "serving_input_example.json").read_text())
    words = ["mlflow", "deployments", "predict", "-t", "triton", "--name", model, "-I", file]
    cli(*words, "-O", tmp_path / "out.json", env=zoo.env)
    assert json.loads((tmp_path / "out.json").read_text()) == expected


def predict(zoo, *words):
    printed = cli("mlflow-triton", "predict", *words, env=zoo.env).stdout
    return [json.loads(line) for line in printed.splitlines()]


@pytest.fixture
def tables(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return sorted(tmp_path.iterdir())


def test_a_pyfunc_model_takes_csv_parquet_and_json_lines(zoo, echo, tables):
    assert predict(zoo, "echo", *tables) == [PREDICTIONS] * 3


def test_a_tensor_model_takes_those_and_npz(zoo, tables, tmp_path):
    np.savez(tmp_path / "a.npz", **{key: np.array(values) for key, values in COLUMNS.items()})
    assert predict(zoo, "table", *tables, tmp_path / "a.npz") == [OUTPUTS] * 4


def test_a_file_can_hold_params(zoo, echo, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"inputs": RECORDS, "params": {"rows": 1}}))
    assert predict(zoo, "echo", tmp_path / "a.json") == [{"predictions": RECORDS[:1]}]


def test_a_lone_text_is_one_element(zoo, tmp_path):
    (tmp_path / "a.json").write_text('{"inputs": {"in_BYTES": "text"}}')
    assert predict(zoo, "types", tmp_path / "a.json") == [{"outputs": {"out_BYTES": ["text"]}}]


def test_top_k_gives_labels(zoo, tmp_path):
    np.save(tmp_path / "a.npy", np.eye(3)[:1])
    (line,) = predict(zoo, "rows", tmp_path / "a.npy", "--top-k", 1)
    assert line == {"outputs": {"out": [[{"score": 1, "index": 0, "label": "cat"}]]}}


def test_a_pickled_array_is_refused(zoo, tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    done = cli("mlflow-triton", "predict", "rows", tmp_path / "pickled.npy", env=zoo.env, check=False)
    assert "pickled.npy: It is not a NumPy file without pickles" in done.stderr


UPRIGHT = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(UPRIGHT)).save(folder / "rotated.png", exif=exif)
    Image.new("RGB", (60, 40), (255, 0, 0)).quantize().save(folder / "red palette.gif")
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(folder / "clear.png")
    Image.new("L", (9, 9), 51).save(folder / "grey.JPG")
    Image.fromarray(np.full((9, 9), 51 * 257, np.uint16)).save(folder / "deep.png")
    (folder / "notes.txt").write_text("not an image")
    return folder


@pytest.fixture(scope="module")
def pixels(zoo, images):
    """What the model was sent for each file of the folder."""
    return {Path(path).name: row["out"] for path, row in zoo.client().predict_images("nchw", images).items()}


def test_a_rotated_image_is_set_upright(pixels):
    assert pixels["rotated.png"].transpose(1, 2, 0).tolist() == UPRIGHT.tolist()


@pytest.mark.parametrize(
    ("file", "colour"),
    [("red palette.gif", [255, 0, 0]), ("clear.png", [255] * 3), ("grey.JPG", [51] * 3), ("deep.png", [51] * 3)],
)
def test_every_mode_becomes_rgb(pixels, file, colour):
    assert pixels[file][:, 0, 0].tolist() == colour


def test_each_image_of_a_folder_is_scored_once(zoo, images):
    def scored():
        with urllib.request.urlopen(f"http://{zoo.address}/v2/models/nchw/stats") as reply:
            return json.load(reply)["model_stats"][0]["inference_count"]

    before = scored()
    zoo.client().predict_images("nchw", images)
    assert scored() - before == 5


@pytest.mark.parametrize(
    ("scaling", "red"),
    [("inception", [1, -1, -1]), ("vgg", [132, -117, -104]), ("imagenet", [2.2489, -2.0357, -1.8044])],
)
def test_scaling(zoo, images, scaling, red):
    (line,) = predict(zoo, "nchw", images / "red palette.gif", "--scaling", scaling)
    np.testing.assert_allclose(np.array(line["outputs"]["out"])[:, 0, 0], red, atol=1e-4)


def test_a_model_with_one_channel_gets_grey(zoo, images):
    (row,) = zoo.client().predict_images("grey", [images / "red palette.gif"]).values()
    np.testing.assert_array_equal(row["out"], np.full((4, 6, 1), 76, np.uint8), strict=True)


def test_a_named_file_that_is_no_image_is_refused(zoo, images):
    with pytest.raises(InvalidInput, match="notes.txt: It is not a readable image"):
        zoo.client().predict_images("nchw", images / "notes.txt")
