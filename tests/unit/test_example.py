"""What an input example is, and is not, held against a model; and whose fault an exception is."""

import datetime as dt

import mlflow
import numpy as np
import pandas as pd
import pydantic
import pytest
from mlflow.exceptions import MlflowException
from mlflow.models import infer_signature
from support.models import save_pyfunc

from mlflow_triton.runtime import DataError
from mlflow_triton.runtime.worker import example
from mlflow_triton.runtime.worker.scoring import Scorer

pytestmark = pytest.mark.core

DAYS = pd.date_range("2020-05-01", periods=3, name="day")
DATED = pd.DataFrame({"x": [1.0, 2, 3]}, DAYS)
STORES = DATED.assign(store="a").set_index("store", append=True)
TYPED = pd.DataFrame({"kind": pd.Categorical(["a", "b", "a"]), "when": DAYS})
LOSSES = {
    "hour": (DATED, "return model_input.index.hour.to_numpy()"),
    "own check": (DATED, "assert isinstance(model_input.index, pd.DatetimeIndex), 'no'\nreturn [0] * 3"),
    "resample": (DATED, "return model_input.resample('2D').sum()"),
    "known day": (DATED, "days = model_input.index.strftime('%Y')\nreturn [{'2020': 1}[day] for day in days]"),
    "label": (DATED, "return [model_input.loc['2020-05-02', 'x']]"),
    "index as a column": (DATED, "return model_input.reset_index()['day'].dt.day"),
    "level": (STORES, "return list(model_input.index.get_level_values('store'))"),
    "group by level": (STORES, "return model_input.groupby(level='store').sum()"),
    "types": (TYPED, "return model_input.kind.cat.codes + model_input.when.dt.day"),
    "moment in a dict": ({"when": dt.datetime(2020, 5, 1)}, "return [model_input['when'].day]"),
    "float32": (np.ones((2, 2), np.float32), "assert model_input.dtype == np.float32\nreturn model_input"),
}


def checked(folder, body, data, signed):
    signature = infer_signature(data) if signed else False
    path = save_pyfunc(folder, body, input_example=data, signature=signature)
    return example.check(Scorer(path, []), path, batched=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_an_example_that_was_stored_with_a_loss_gives_a_warning(tmp_path, capsys, loss):
    data, body = LOSSES[loss]
    assert checked(tmp_path, body, data, signed=data is DATED or data is STORES) == example.Findings()
    assert "WARNING The input example is not checked" in capsys.readouterr().err


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        "raise ValueError('categorical datetime dtypes')",
        "return model_input['misspelt']",
        "return pd.Series([1], model_input.index[:2])",
        "doubled = model_input.text + model_input.text\nreturn open('/no/such/weights')",
        "return [__import__('not_installed').f(model_input['x'][row]) for row in range(2)]",
        "return model_input.loc[0, 'x'] * self.missing_weights",
        "rows = model_input.reset_index(drop=True)\nreturn rows['misspelt']",
    ],
    ids=["its text", "a column", "a length", "a file", "a package", "an attribute", "a column after reset_index"],
)
def test_a_broken_model_is_refused(tmp_path, body, signed):
    with pytest.raises(RuntimeError, match="fails on its own input example"):
        checked(tmp_path, body, pd.DataFrame({"x": [1.0, 2], "text": ["a", "b"]}), signed)


def test_a_missing_module_is_not_blamed_on_the_example(tmp_path):
    with pytest.raises(RuntimeError, match="No module named 'nothing'\nAdd it to the model's pip_requirements[^\n]*$"):
        checked(tmp_path, "import nothing", pd.DataFrame({"x": [1.0]}), signed=True)


def test_the_answer_to_the_example_has_its_types_and_none_of_its_values(tmp_path):
    people = pd.DataFrame({"name": ["Ann Lee"], "age": np.array([41], np.int32)})
    path = save_pyfunc(tmp_path, "return {'rows': model_input, 'first': [{'name': 'Ann Lee'}]}", input_example=people)
    answer = example.blank_answer(Scorer(path, []), path, None)
    assert answer["rows"].dtypes.equals(people.dtypes)
    assert answer["first"] == [{"name": ""}]
    assert not {"Ann Lee", 41} & set(answer["rows"].iloc[0])


RAISING = """
if model_input[0] == "code":
    raise mlflow.MlflowException.invalid_parameter_value("no")
if model_input[0] == "text":
    raise mlflow.MlflowException("Failed to enforce schema of data 'x'. Error: no")
if model_input[0] == "our class":
    raise sys.modules["mlflow_triton.runtime"].DataError("no")
if model_input[0] == "its own check":
    mlflow.models.utils._enforce_schema({}, mlflow.models.infer_signature({"a": 1}).inputs)
__import__("pydantic").TypeAdapter(int).validate_python("no")
"""


@pytest.fixture(scope="module")
def raising(tmp_path_factory):
    head = "def predict(self, model_input: list[str]) -> list[str]:"
    return Scorer(save_pyfunc(tmp_path_factory.mktemp("raising"), RAISING, head=head), [])


@pytest.mark.parametrize(
    ("what", "kind", "said"),
    [
        ("code", MlflowException, "^no$"),
        ("text", MlflowException, "Error: no$"),
        ("our class", ValueError, "^no$"),
        ("its own check", MlflowException, "missing inputs"),
        ("pydantic", pydantic.ValidationError, "valid integer"),
    ],
)
def test_a_models_own_exception_is_never_the_callers_fault(raising, what, kind, said):
    with pytest.raises(kind, match=said) as caught:
        raising([what], None)
    assert not isinstance(caught.value, DataError)


def test_a_breach_of_the_type_hint_is_the_callers_fault(raising):
    with pytest.raises(DataError, match=r"^MLflow refused the input\."):
        raising([1], None)


def test_a_pickled_models_type_hint_refuses_the_input_too(tmp_path):
    class Hinted(mlflow.pyfunc.PythonModel):
        def predict(self, model_input: list[int], params=None):
            return model_input

    mlflow.pyfunc.save_model(str(tmp_path / "model"), python_model=Hinted(), pip_requirements=[])
    with pytest.raises(DataError, match=r"^MLflow refused the input\."):
        Scorer(str(tmp_path / "model"), [])(["one"], None)
