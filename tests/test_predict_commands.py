"""Files on the command line, and images."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from mlflow.models import infer_signature
from PIL import Image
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
def test_mlflows_own_command_is_exact_both_ways(zoo, echo, tmp_path, form):
    file = tmp_path / "in.json"
    file.write_text(json.dumps(FORMS[form]) if form in FORMS else (echo / "serving_input_example.json").read_text())
    for model, expected in (("table", OUTPUTS), ("echo", {"predictions": RECORDS})):
        cli(
            "mlflow",
            "deployments",
            "predict",
            "-t",
            "triton",
            "--name",
            model,
            "-I",
            file,
            "-O",
            tmp_path / "out.json",
            env=zoo.env,
        )
        assert json.loads((tmp_path / "out.json").read_text()) == expected


def predict(zoo, *words, **options):
    done = cli("mlflow-triton", "predict", *words, env=zoo.env, **options)
    return done.stderr if done.returncode else [*map(json.loads, done.stdout.splitlines())]


def test_our_command_takes_the_other_forms(zoo, echo, tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    files = sorted(tmp_path.iterdir())
    assert predict(zoo, "echo", *files) == [{"predictions": RECORDS}] * 3
    np.savez(tmp_path / "a.npz", **{key: np.array(values) for key, values in COLUMNS.items()})
    assert predict(zoo, "table", *files, tmp_path / "a.npz") == [OUTPUTS] * 4

    (tmp_path / "params.json").write_text(json.dumps({"inputs": RECORDS, "params": {"rows": 1}}))
    assert predict(zoo, "echo", tmp_path / "params.json") == [{"predictions": RECORDS[:1]}]
    (tmp_path / "text.json").write_text('{"inputs": {"in_BYTES": "text"}}')
    assert predict(zoo, "types", tmp_path / "text.json") == [{"outputs": {"out_BYTES": ["text"]}}]
    np.save(tmp_path / "a.npy", np.eye(3)[:1])
    assert predict(zoo, "rows", tmp_path / "a.npy", "--top-k", 1) == [
        {"outputs": {"out": [[{"score": 1, "index": 0, "label": "cat"}]]}}
    ]
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    assert "pickled.npy: It is not a NumPy file without pickles" in predict(
        zoo, "rows", tmp_path / "pickled.npy", check=False
    )


def test_images_of_every_mode(zoo, tmp_path):
    red, upright = Image.new("RGB", (60, 40), (255, 0, 0)), np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "1 rotated.png", exif=exif)
    red.quantize().save(tmp_path / "2 palette.gif")
    Image.new("RGBA", (9, 9), (0, 0, 0, 0)).save(tmp_path / "3 clear.png")
    Image.new("L", (9, 9), 51).save(tmp_path / "4 grey.JPG")
    Image.fromarray(np.full((9, 9), 51 * 257, np.uint16)).save(tmp_path / "5 deep.png")
    (tmp_path / "notes.txt").write_text("not an image")

    rotated, *flat = (row["out"] for row in zoo.client().predict_images("nchw", tmp_path).values())
    assert rotated.transpose(1, 2, 0).tolist() == upright.tolist()
    assert [each[:, 0, 0].tolist() for each in flat] == [[255, 0, 0], [255] * 3, [51] * 3, [51] * 3]
    statistics = zoo.client().server().replicas[0]._json("/v2/models/nchw/stats")["model_stats"][0]
    assert statistics["inference_count"] == 5

    for scaling, expected in {
        "inception": [1, -1, -1],
        "vgg": [132, -117, -104],
        "imagenet": [2.2489, -2.0357, -1.8044],
    }.items():
        (line,) = predict(zoo, "nchw", tmp_path / "2 palette.gif", "--scaling", scaling)
        np.testing.assert_allclose(np.array(line["outputs"]["out"])[:, 0, 0], expected, atol=1e-4)
    (grey,) = zoo.client().predict_images("grey", [tmp_path / "2 palette.gif"]).values()
    assert (grey["out"].shape, grey["out"][0, 0, 0]) == ((4, 6, 1), 76)
    with pytest.raises(InvalidInput, match="notes.txt: It is not a readable image"):
        zoo.client().predict_images("nchw", tmp_path / "notes.txt")
