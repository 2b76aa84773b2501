"""What is printed of a model's results and messages."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from mlflow_triton.cli.common import table
from mlflow_triton.errors import InvalidState
from mlflow_triton.inference import results


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (np.array([np.nan, -np.inf, 0.1]), [None, None, 0.1]),
        ({"a": [float("nan"), "NaN"]}, {"a": [None, "NaN"]}),
        (np.longdouble(0.5), 0.5),
        (scipy.sparse.dok_matrix(np.eye(2)), [[1, 0], [0, 1]]),
    ],
)
def test_to_json_gives_plain_json(value, written):
    assert json.loads(results.Predictions(predictions=value).to_json()) == {"predictions": written}


@pytest.mark.parametrize("value", [pd.DataFrame([[1, 2]], columns=["a", "a"]), {1: "a", "1": "b"}])
def test_to_json_drops_no_value_whose_name_is_taken(value):
    with pytest.raises(InvalidState, match="has a name twice"):
        results.Predictions(predictions=value).to_json()


def test_table_cells_cannot_drive_the_terminal():
    assert table([["NOTE"], ["\x1b]0;title\x07\x9b2J"]]) == "NOTE\n\\x1b]0;title\\x07\\x9b2J"


def test_a_models_own_words_about_rows_are_not_rewritten():
    said = "The model raised ValueError: all is well, but row 0 holds a secret."
    assert results.renumbered(said, 8) == said
    assert results.unnumbered(said) == said
