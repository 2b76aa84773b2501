"""What the host says when a release's worker does not load."""

import json
import os

import pandas as pd
import pytest
from support.hosts import supervise
from support.models import save_pyfunc

from mlflow_triton.errors import without_traceback
from mlflow_triton.runtime import CANNOT_BATCH, ROWS_INTERACT
from mlflow_triton.runtime.host import processes


def failed_load(folder, body, load="pass"):
    model = save_pyfunc(folder, body, load, input_example=pd.DataFrame({"x": [1.0, 2.0]}))
    with pytest.raises(processes.WorkerFailed) as caught:
        supervise(folder, model, max_batch_size=8)
    return str(caught.value)


@pytest.mark.slow
def test_a_load_says_first_that_rows_interact(tmp_path):
    assert failed_load(tmp_path, "return model_input - model_input.mean()").startswith(CANNOT_BATCH)


@pytest.mark.slow
def test_a_models_own_error_cannot_pass_for_that(tmp_path):
    error = failed_load(tmp_path, f"raise RuntimeError('{CANNOT_BATCH}: {ROWS_INTERACT}.')")
    assert error.startswith("The model did not load.")


@pytest.mark.slow
def test_a_missing_module_is_said_once_with_its_remedy(tmp_path):
    error = without_traceback(
        failed_load(tmp_path, "return [1, 2]", load=f"os.getpid() == {os.getpid()} or __import__('nothing')")
    )
    what, remedy = error.splitlines()
    assert what == "The model did not load. ModuleNotFoundError: No module named 'nothing'"
    assert remedy.startswith("Add it to the model's pip_requirements")


@pytest.mark.slow
def test_a_failed_example_is_said_once_with_the_models_own_exception(tmp_path):
    error = failed_load(tmp_path, "return {}['nope']")
    assert 'custom.py", line' in error
    assert without_traceback(error).splitlines() == [
        "The model did not load. The model fails on its own input example: KeyError: 'nope'",
        "If the example is at fault, set check_example=false.",
    ]


def test_a_manifest_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(processes.WorkerFailed, match="has format 2.*up to 1"):
        processes.read_manifest(tmp_path)
