"""What compile=onnx takes and refuses. The converter runs in this process, which saves importing its libraries anew."""

import os
import sys
import tempfile
from pathlib import Path

import lightgbm
import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.compilable import IRIS, SAMPLES, SPECIES, assert_answers_as_the_original
from support.layouts import config_of, lay_out, layout_request, model_file_of, recipe_of
from support.models import save_pyfunc, save_sklearn, write_files

from mlflow_triton.compile import convert
from mlflow_triton.errors import InvalidInput
from mlflow_triton.layouts import compiled
from mlflow_triton.runtime import recipes


def compile_here(path, sample=None, **given):
    with layout_request(path, sample, compile="onnx", **given) as request, compiled.refusing():
        folder = Path(tempfile.mkdtemp(dir=Path(path).parent))
        compiled.write_task(request, folder)
        convert.main(str(folder))
        return compiled.from_result(request, folder)


def predict_function(layout):
    session = onnxruntime.InferenceSession(model_file_of(layout))
    recipe = recipe_of(layout)

    def predict(data):
        (output,) = session.run(None, recipes.feed(data, recipe))
        return recipes.result({session.get_outputs()[0].name: output}, data, recipe)

    return predict


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_compiled_model_answers_as_the_original(tmp_path, sample):
    path, rows = SAMPLES[sample](tmp_path)
    assert_answers_as_the_original(predict_function(compile_here(path)), path, rows)


@pytest.fixture(scope="module")
def ridge(tmp_path_factory):
    return save_sklearn(tmp_path_factory.mktemp("ridge"), Ridge().fit(IRIS, SPECIES), input_example=IRIS[:5])


def test_a_scikit_learn_model_stays_on_the_cpu(ridge):
    (group,) = config_of(compile_here(ridge)).instance_group
    assert group.kind == group.KIND_CPU


def test_a_gpu_is_kept_from_tf32(ridge):
    config = config_of(compile_here(ridge, device="gpu"))
    (cuda,) = config.optimization.execution_accelerators.gpu_execution_accelerator
    assert dict(cuda.parameters) == {"use_tf32": "0"}


def test_a_model_without_an_example_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match="no input example.*compile_data"):
        lay_out(save_sklearn(tmp_path, Ridge().fit(IRIS, SPECIES)), compile="onnx")


def test_a_flavor_without_a_converter_is_refused(tmp_path):
    with pytest.raises(InvalidInput, match=r"It converts the flavors sklearn, .* has python_function"):
        lay_out(save_pyfunc(tmp_path, "return [1]"), compile="onnx")


def test_a_step_without_a_converter_is_refused(tmp_path):
    model = make_pipeline(FunctionTransformer(np.log1p), LogisticRegression()).fit(IRIS, SPECIES)
    with pytest.raises(InvalidInput, match="cannot take this model.*FunctionTransformer"):
        compile_here(save_sklearn(tmp_path, model, input_example=IRIS))


def test_a_difference_on_the_given_rows_names_the_row(tmp_path):
    forest = RandomForestRegressor(7, random_state=0).fit(IRIS, IRIS.sum(axis=1) / 3)
    with pytest.raises(InvalidInput, match=r"answers differ.*Row \d+ gets.*largest difference is .*tolerance=0"):
        compile_here(save_sklearn(tmp_path, forest, input_example=IRIS), tolerance=0)


def test_a_difference_on_generated_rows_names_the_column(tmp_path):
    """ONNX's trees cannot take zero for missing, and the given rows hold no zero."""
    frame = pd.DataFrame({"steady": 1.0, "visits": np.arange(600) % 12 * 1.0})
    model = lightgbm.LGBMRegressor(zero_as_missing=True, n_estimators=5, n_jobs=1, verbose=-1)
    model.fit(frame, frame["visits"].replace(0, 11))
    path = save_sklearn(tmp_path, model, signature=mlflow.models.infer_signature(frame))
    with pytest.raises(InvalidInput, match=r"on a generated row, where column 'visits' is -?0.0\. "):
        compile_here(path, frame[1:12])


@pytest.mark.slow
def test_the_converters_process_runs_apart_from_the_current_folder(tmp_path, monkeypatch):
    path = save_sklearn(tmp_path, Ridge().fit(IRIS, SPECIES), input_example=IRIS[:5])
    write_files(Path(path), {f"{module}.py": "raise SystemExit(3)" for module in ("importlib", "onnx", "json")})
    monkeypatch.chdir(path)
    layout = lay_out(".", compile="onnx", env=os.path.relpath(sys.executable))
    assert layout.notes[0].startswith("Compiled to ONNX")
