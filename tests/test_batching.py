"""Dynamic batching cannot change an answer, and the knobs reach the right place."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.models import THIS_PYTHON, X, assert_same, save_onnx, save_pyfunc, save_sklearn, scale_graph
from support.values import Ranked, everything_in, holding

from mlflow_triton.errors import LoadFailed, ModelFailed
from mlflow_triton.runtime.worker.merging import Merger, ModelRequest

DAYS = pd.date_range("2024-01-01", periods=2)
SLOW = """
time.sleep(0.05)
if (model_input.x == -1).any():
    raise ValueError("minus one")
if (model_input.x == -2).any():
    os._exit(1)
import threadpoolctl
with open(os.path.join(params["log"], "calls"), "a") as log:
    print([len(model_input), max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())], file=log)
return (model_input.x * params["times"]).to_numpy()
"""


def test_requests_merge_only_with_their_own_params_and_fail_alone(client, name, tmp_path):
    example = (pd.DataFrame({"x": [1.0, 2.0]}), {"times": 1, "log": str(tmp_path)})
    options = {**THIS_PYTHON, "max_batch_size": 16, "max_queue_delay_us": 20_000, "threads": 1}
    client.create_deployment(name, save_pyfunc(tmp_path, SLOW, input_example=example), config=options)
    (tmp_path / "calls").unlink()

    def call(value):
        try:
            return client.predict(name, pd.DataFrame({"x": [float(value)]}), params={"times": 2 + value % 2})[
                "predictions"
            ].item()
        except ModelFailed as error:
            return str(error).split("\n")[0]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(call, range(24))) == [value * (2 + value % 2) for value in range(24)]
        assert list(pool.map(call, [1, -1, 3, 5])) == [3, "The model raised ValueError: minus one", 9, 15]
        answers = list(pool.map(call, [2, -2, 4]))
        assert (answers[::2], "worker died" in answers[1]) == ([4, 8], True)
    frame = pd.DataFrame({"x": np.arange(40.0)}, index=range(40, 0, -1))
    assert_same(client.predict(name, frame)["predictions"], np.arange(40.0))
    assert_same(client.predict(name, frame[:0])["predictions"], np.empty(0))
    rows, threads = zip(*map(json.loads, (tmp_path / "calls").read_text().splitlines()))
    assert (max(rows[:8]) > 1, max(rows), set(threads)) == (True, 16, {1})


def test_batching_is_on_only_where_rows_prove_independent(client, name, tmp_path, caplog):
    frame = pd.DataFrame({"x": [1.0, 2, 4]})
    centred = make_pipeline(FunctionTransformer(lambda x: x - x.mean()), LinearRegression()).fit(frame, frame.x)
    path = save_sklearn(tmp_path, centred, input_example=frame)
    with pytest.raises(LoadFailed, match="Row 0 of the input example gets another answer"):
        client.create_deployment(name, path, config={**THIS_PYTHON, "max_batch_size": 8})
    client.create_deployment(name, path, config=THIS_PYTHON)
    assert "not independent, so dynamic batching is off" in caplog.text
    assert client.predictor(name).describe().max_batch_size == 0


@pytest.mark.parametrize(("kind", "on"), [("sklearn", True), ("custom", False)])
def test_the_default_is_logged(client, name, tmp_path, capsys, kind, on):
    path = save_sklearn(tmp_path, LinearRegression().fit(X, [1])) if on else save_pyfunc(tmp_path, "return 1")
    client.create_deployment(name, path, config={"dry_run": True})
    plan = capsys.readouterr().out
    assert ("dynamic batching on" in plan, "dynamic_batching {" in plan) == (on, on)


def test_without_an_example_the_first_merges_are_checked():
    sizes = []

    def share(data, params):
        sizes.append(len(data))
        return data / data.sum()

    merger = Merger(share, 8, rows_independent=False)
    for _ in range(2):
        requests = [ModelRequest(np.array([1.0])), ModelRequest(np.array([3.0]))]
        merger.run(requests)
        assert [request.result.tolist() for request in requests] == [[1], [1]]
    assert sizes == [2, 1, 1, 1, 1]


def test_merging_keeps_each_callers_index_and_categories():
    def codes(data, params):
        return data.c.cat.codes

    frames = [
        pd.DataFrame({"c": pd.Categorical(["a"], order)}, index)
        for order in (["a", "b"], ["b", "a"])
        for index in (None, None, ["k"])
    ]
    requests = [ModelRequest(frame) for frame in frames]
    Merger(codes, 8, rows_independent=True).run(requests)
    assert_same([request.result for request in requests], [codes(frame, None) for frame in frames])


def test_the_knobs_reach_an_onnx_config(client, name, tmp_path):
    options = {"max_batch_size": 32, "max_queue_delay_us": 50, "max_queue_size": 7, "instances": 3, "device": "cpu"}
    path = save_onnx(tmp_path, scale_graph(2), input_example=np.tile(X, (3, 1)), save_as_external_data=False)
    client.create_deployment(name, path, config={**options, "threads": 2, "inter_op_threads": 4})
    config = client.predictor(name).describe().config
    queue, group = config["dynamic_batching"], config["instance_group"][0]
    found = (
        config["max_batch_size"],
        queue["max_queue_delay_microseconds"],
        queue["default_queue_policy"]["max_queue_size"],
    )
    assert (*found, group["count"], group["kind"]) == (32, 50, 7, 3, "KIND_CPU")
    keys = ("intra_op_thread_count", "inter_op_thread_count", "execution_mode")
    assert [config["parameters"][key]["string_value"] for key in keys] == ["2", "4", "1"]


@pytest.mark.parametrize(
    ("score", "inputs"),
    [
        (lambda data, _: np.ma.filled(data, 0), [np.ma.masked_equal([n], 2) for n in (1, 2)]),
        (lambda data, _: holding(Ranked(data), total=sum(data)), [[1], [2]]),
        (lambda data, _: [data.attrs["unit"]] * len(data), [holding(pd.Series([1]), attrs={"unit": u}) for u in "ab"]),
        (lambda data, _: data.index.to_numpy(), [pd.DataFrame({"x": [1.0]}, [day]) for day in DAYS]),
        (lambda data, _: [data.index.name] * len(data), [pd.Series([1], pd.Index([0], name=n)) for n in "ab"]),
    ],
    ids=["a mask", "a result's attribute", "attrs", "an index that the model reads", "index names"],
)
def test_merging_loses_nothing_that_a_caller_would_have_alone(score, inputs):
    requests = [ModelRequest(data) for data in inputs]
    Merger(score, 8, rows_independent=True).run(requests)
    assert everything_in([request.result for request in requests]) == everything_in(
        [score(data, None) for data in inputs]
    )
