"""The arguments of `transform`, and the tables that it makes of a model's answers."""

import socket

import pandas as pd
import pytest

from mlflow_triton import transform
from mlflow_triton.batch import ENGINES, tables
from mlflow_triton.batch.options import TransformOptions
from mlflow_triton.cli import transform as command
from mlflow_triton.errors import InvalidInput, InvalidState


def test_the_digest_of_the_default_options_is_the_one_in_state_of_format_1():
    options = TransformOptions.of(name="m", input="a", output="b")
    assert options.digest() == "6b7fbd0e566cf9601a0b735a3c6fd61c6125a4d68bd229550300bcd93b607dd4"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"encoding": "zlib"}, "There is no encoding 'zlib'"),
        ({"engine": "dask"}, "The engine must be one of local, spark, flink"),
        ({"accept": "image/png"}, "The output format must be one of csv"),
        ({"concurrency": 0}, "Bad option concurrency"),
        ({"on_eror": "skip"}, "The nearest is 'on_error'"),
        ({"output": "gs://bucket/out"}, "paths or s3://..., not gs://"),
    ],
)
def test_a_bad_argument_is_refused_before_the_server_is_asked(tmp_path, arguments, said):
    with socket.socket() as deaf, pytest.raises(InvalidInput, match=said):
        deaf.bind(("127.0.0.1", 0))
        target = f"triton://127.0.0.1:{deaf.getsockname()[1]}"
        transform("m", **{"input": tmp_path, "output": tmp_path, "target": target, **arguments})


def test_the_command_offers_every_engine():
    assert list(command.ENGINES) == list(ENGINES)


RANKED = pd.DataFrame({"x": [1.0, 3, 2]}).sort_values("x")


def test_results_in_another_order_are_refused():
    with pytest.raises(InvalidState, match="records in another order"):
        tables.from_answer(RANKED, 3)


def test_a_named_index_says_nothing_of_the_order():
    assert tables.from_answer(RANKED.rename_axis("id"), 3)["x"].to_pylist() == [1, 2, 3]
