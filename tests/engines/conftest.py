"""Spark and Flink. `make test-engines` names these files, each for its own environment."""

import types

import numpy as np
import pandas as pd
import pytest
from support.models import THIS_PYTHON, save_pyfunc
from support.proxy import proxy

from mlflow_triton import Settings, transform

pytest.register_assert_rewrite("contract")
PEOPLE = pd.DataFrame({"name": [f"{n:03}" for n in range(50)], "n": 2**53 + np.arange(50)})


@pytest.fixture(scope="session")
def replicas(zoo, tmp_path_factory):
    """A target with two ways to one server, so that a test can see the spread."""
    body = "return pd.DataFrame({'greeting': 'hi ' + model_input['name'], 'next': model_input['n'] + 1})"
    path = save_pyfunc(tmp_path_factory.mktemp("model"), body, input_example=PEOPLE[:2])
    zoo.client().create_deployment("greeter", path, config=THIS_PYTHON)
    with proxy(zoo.address) as first, proxy(zoo.address) as second:
        yield types.SimpleNamespace(target=f"triton://{first.address},{second.address}", fronts=[first, second])


@pytest.fixture(scope="session")
def people():
    return list(zip(PEOPLE["name"], PEOPLE["n"].tolist()))


@pytest.fixture(scope="module")
def transformed(engine, replicas, tmp_path_factory):
    """The same files, scored by the local engine and by the one that the module's fixture `engine` names."""
    folder = tmp_path_factory.mktemp("transformed")
    (folder / "in/deep").mkdir(parents=True)
    for number in range(4):
        PEOPLE[number:].to_csv(folder / f"in/deep/{number}.csv", index=False)
    PEOPLE.to_parquet(folder / "in/all.parquet")

    def score(engine):
        for front in replicas.fronts:
            front.seen.clear()
        options = {"target": replicas.target, "settings": Settings(token="ours"), "max_payload_mb": 0.0005}
        summary = transform("greeter", folder / "in", folder / engine, engine=engine, keep="name", **options)
        return types.SimpleNamespace(
            summary=summary,
            outputs={path.name: path.read_bytes() for path in (folder / engine).rglob("*.out")},
            headers=[[headers for path, headers, *_ in front.seen if "infer" in path] for front in replicas.fronts],
        )

    return types.SimpleNamespace(locally=score("local"), by_engine=score(engine))
