"""Dynamic batching cannot change an answer, and the tuning options reach the right place."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.models import THIS_PYTHON, X, assert_same, save_onnx, save_pyfunc, save_sklearn, scale_graph

from mlflow_triton.errors import LoadFailed, ModelFailed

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


@pytest.fixture(scope="module")
def call_log(client, tmp_path_factory):
    """Deploys the model "slow". It writes the rows and the threads of each of its calls to this file."""
    folder = tmp_path_factory.mktemp("slow")
    example = (pd.DataFrame({"x": [1.0, 2.0]}), {"times": 1, "log": str(folder)})
    options = {**THIS_PYTHON, "max_batch_size": 16, "max_queue_delay_us": 20_000, "threads": 1}
    client.create_deployment("slow", save_pyfunc(folder, SLOW, input_example=example), config=options)
    return folder / "calls"


@pytest.fixture
def calls(call_log):
    """Gives the calls of the model since the test began."""
    call_log.write_text("")
    return lambda: pd.DataFrame(map(json.loads, call_log.read_text().splitlines()), columns=["rows", "threads"])


@pytest.fixture
def at_once(client, call_log):
    """Sends a request for each value, which is doubled if even and else tripled. Gives each answer or error."""

    def call(value):
        try:
            reply = client.predict("slow", pd.DataFrame({"x": [float(value)]}), params={"times": 2 + value % 2})
        except ModelFailed as error:
            return error.message.splitlines()[0]
        return reply["predictions"].item()

    with ThreadPoolExecutor(12) as pool:
        yield lambda values: list(pool.map(call, values))


def test_concurrent_requests_are_merged_and_keep_their_own_params(at_once, calls):
    assert at_once(range(24)) == [value * (2 + value % 2) for value in range(24)]
    assert calls().rows.max() > 1


def test_a_request_that_raises_fails_alone(at_once):
    assert at_once([1, -1, 3, 5]) == [3, "The model raised ValueError: minus one", 9, 15]


@pytest.mark.extended
def test_a_request_that_kills_the_worker_fails_alone(at_once):
    before, fatal, after = at_once([2, -2, 4])
    assert "worker died" in fatal
    assert [before, after] == [4, 8]


def test_a_request_above_the_limit_is_sent_in_parts(client, calls):
    frame = pd.DataFrame({"x": np.arange(40.0)}, index=range(40, 0, -1))
    assert_same(client.predict("slow", frame)["predictions"], np.arange(40.0))
    assert calls().rows.max() == 16


def test_no_rows_give_no_rows(client, call_log):
    assert_same(client.predict("slow", pd.DataFrame({"x": np.empty(0)}))["predictions"], np.empty(0))


def test_the_option_threads_reaches_the_models_libraries(at_once, calls):
    at_once([1])
    assert calls().threads.tolist() == [1]


@pytest.fixture
def centring(tmp_path):
    """A model whose answer for a row depends on the other rows."""
    frame = pd.DataFrame({"x": [1.0, 2, 4]})
    model = make_pipeline(FunctionTransformer(lambda x: x - x.mean()), LinearRegression()).fit(frame, frame.x)
    return save_sklearn(tmp_path, model, input_example=frame)


@pytest.mark.extended
def test_batching_that_was_asked_for_is_refused_if_rows_interact(client, name, centring):
    with pytest.raises(LoadFailed, match="Row 0 of the input example gets another answer"):
        client.create_deployment(name, centring, config={**THIS_PYTHON, "max_batch_size": 8})


@pytest.mark.slow
def test_batching_by_default_is_turned_off_if_rows_interact(client, name, centring, caplog):
    client.create_deployment(name, centring, config=THIS_PYTHON)
    assert "not independent, so dynamic batching is off" in caplog.text
    assert client.predictor(name).describe().max_batch_size == 0


def test_a_plan_says_that_scikit_learn_is_batched(client, name, tmp_path, capsys):
    client.create_deployment(name, save_sklearn(tmp_path, LinearRegression().fit(X, [1])), config={"dry_run": True})
    plan = capsys.readouterr().out
    assert "dynamic batching on" in plan
    assert "dynamic_batching {" in plan


def test_a_plan_says_that_a_custom_model_is_not_batched(client, name, tmp_path, capsys):
    client.create_deployment(name, save_pyfunc(tmp_path, "return 1"), config={"dry_run": True})
    plan = capsys.readouterr().out
    assert "dynamic batching off" in plan
    assert "dynamic_batching {" not in plan


@pytest.fixture(scope="module")
def onnx_config(client, tmp_path_factory):
    """The config with which Triton serves an ONNX model that has every tuning option set."""
    options = {"max_batch_size": 32, "max_queue_delay_us": 50, "max_queue_size": 7, "instances": 3, "device": "cpu"}
    folder = tmp_path_factory.mktemp("tuned")
    path = save_onnx(folder, scale_graph(2), input_example=np.tile(X, (3, 1)), save_as_external_data=False)
    client.create_deployment("tuned_onnx", path, config={**options, "threads": 2, "inter_op_threads": 4})
    return client.predictor("tuned_onnx").describe().config


@pytest.mark.slow
def test_the_batching_options_reach_an_onnx_config(onnx_config):
    assert onnx_config["max_batch_size"] == 32
    assert onnx_config["dynamic_batching"]["max_queue_delay_microseconds"] == 50
    assert onnx_config["dynamic_batching"]["default_queue_policy"]["max_queue_size"] == 7


def test_the_instance_options_reach_an_onnx_config(onnx_config):
    (group,) = onnx_config["instance_group"]
    assert group["count"] == 3
    assert group["kind"] == "KIND_CPU"


@pytest.mark.parametrize(
    ("key", "value"), [("intra_op_thread_count", "2"), ("inter_op_thread_count", "4"), ("execution_mode", "1")]
)
def test_the_thread_options_reach_an_onnx_config(onnx_config, key, value):
    assert onnx_config["parameters"][key]["string_value"] == value
