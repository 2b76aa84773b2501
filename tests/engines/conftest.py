"""Spark and Flink. `make test-engines` names these files, each for its own environment."""

import numpy as np
import pandas as pd
import pytest
from support.models import THIS_PYTHON, save_pyfunc
from support.proxy import proxy

from mlflow_triton.batch import transform
from mlflow_triton.errors import InvalidInput

PEOPLE = pd.DataFrame({"name": [f"{n:03}" for n in range(50)], "n": 2**53 + np.arange(50)})


@pytest.fixture(scope="session")
def replicas(zoo, tmp_path_factory):
    """A target with two ways to one server, so that a test can see the spread."""
    body = "return pd.DataFrame({'greeting': 'hi ' + model_input['name'], 'next': model_input['n'] + 1})"
    path = save_pyfunc(tmp_path_factory.mktemp("model"), body, input_example=PEOPLE[:2])
    zoo.client().create_deployment("greeter", path, config=THIS_PYTHON)
    with proxy(zoo.address) as first, proxy(zoo.address) as second:
        yield f"triton://{first.address},{second.address}", first, second


@pytest.fixture
def people():
    return list(zip(PEOPLE["name"], PEOPLE["n"].tolist()))


@pytest.fixture
def compare_with_local(replicas, tmp_path):
    def compare(engine):
        target, *fronts = replicas
        (tmp_path / "in/deep").mkdir(parents=True)
        for number in range(4):
            PEOPLE[number:].to_csv(tmp_path / f"in/deep/{number}.csv", index=False)
        PEOPLE.to_parquet(tmp_path / "in/all.parquet")
        options, outputs = {"target": target, "keep": "name", "max_payload_mb": 0.0005}, []
        for each in ("local", engine):
            for front in fronts:
                front.seen.clear()
            assert transform("greeter", tmp_path / "in", tmp_path / each, engine=each, **options).rows == 244
            outputs.append([path.read_bytes() for path in sorted((tmp_path / each).rglob("*.out"))])
        assert (len(outputs[1]), outputs[1]) == (5, outputs[0])
        assert all(any("infer" in path for path, *_ in front.seen) for front in fronts)
        (tmp_path / "in/bad.csv").write_text("name,n\na,x\n")
        with pytest.raises(InvalidInput, match="bad.csv: At line 2"):
            transform("greeter", tmp_path / "in", tmp_path / engine, engine=engine, **options)

    return compare
