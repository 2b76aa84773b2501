"""A worker that prints, raises, dies or hangs."""

import json
import os
import shutil
import sys

import pandas as pd
import psutil
import pytest
from support.models import THIS_PYTHON, save_pyfunc, write_files
from support.servers import eventually

from mlflow_triton.errors import InvalidInput, LoadFailed, ModelFailed
from mlflow_triton.layouts.pyfunc import runtime_files
from mlflow_triton.runtime import CANNOT_BATCH, ROWS_INTERACT
from mlflow_triton.runtime.host import supervisor

MOODY = """
if model_input == "print":
    print("x" * 200_000)
    os.write(1, b"\\0\\xff")
    return sys.stdin.read()
if model_input == "raise":
    raise KeyError("no such customer")
if model_input == "die":
    os._exit(3)
if model_input == "hang":
    time.sleep(600)
if model_input == "lock":
    return __import__("threading").Lock()
return [os.getpid(), os.environ.get("LD_LIBRARY_PATH", "")]
"""


@pytest.fixture(scope="module")
def moody(client, tmp_path_factory):
    path = save_pyfunc(tmp_path_factory.mktemp("moody"), MOODY)
    client.create_deployment("moody", path, config={**THIS_PYTHON, "predict_timeout": 3})
    yield lambda what: client.predict("moody", what)["predictions"]
    worker = client.predict("moody", "pid")["predictions"][0]
    client.delete_deployment("moody")
    assert not psutil.pid_exists(worker)


def test_printing_leaves_the_wire_alone(moody, triton):
    assert moody("print") == ""
    assert b"x" * 200_000 in triton.log.read_bytes()


def test_the_worker_does_not_inherit_the_servers_libraries(moody):
    assert moody("pid")[1] == os.environ.get("LD_LIBRARY_PATH", "")


def test_the_models_exception_reaches_the_caller_and_the_worker_lives_on(moody):
    before = moody("pid")
    with pytest.raises(ModelFailed, match=r"(?s)KeyError: 'no such customer'.*custom.py") as caught:
        moody("raise")
    assert caught.value.error_code == "INTERNAL_ERROR"
    with pytest.raises(ModelFailed, match="result cannot be returned.*lock"):
        moody("lock")
    assert moody("pid") == before


@pytest.mark.parametrize(("what", "said"), [("die", r"died \(exit code 3\)"), ("hang", "did not answer in 3 s")])
def test_a_lost_worker_fails_its_request_and_is_replaced(moody, what, said):
    before = moody("pid")[0]
    with pytest.raises(ModelFailed, match=said):
        moody(what)
    assert moody("pid")[0] != before
    assert not psutil.pid_exists(before)


def test_a_worker_killed_while_idle_costs_no_request(moody):
    before = moody("pid")[0]
    worker = psutil.Process(before)
    worker.kill()
    eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1)
    assert moody("pid")[0] != before


@pytest.mark.core
def test_a_failed_load_shows_the_traceback(client, triton, name, tmp_path):
    load = f"assert os.getpid() == {os.getpid()}, 'the weights are missing'"
    with pytest.raises(LoadFailed, match=r"(?s)the weights are missing.*in load_context"):
        client.create_deployment(name, save_pyfunc(tmp_path, "return 1", load=load), config=THIS_PYTHON)
    assert not (triton.repository / name).exists()
    assert triton.ready()


def test_a_reply_names_its_release(moody, client, triton):
    release = client.predictor("moody").ask_worker({"data": "pid"})["release"]
    assert (triton.repository / "moody" / "1" / release / "manifest.json").is_file()


@pytest.mark.parametrize("key", ["example", "mismatches"])
def test_a_request_with_data_is_always_scored(moody, client, key):
    assert client.predictor("moody").ask_worker({"data": "pid", key: True})["predictions"] == moody("pid")


def test_a_request_that_would_expand_is_refused_and_the_worker_lives_on(moody):
    before = moody("pid")
    with pytest.raises(InvalidInput, match="too small for a range"):
        moody(pd.DataFrame(index=range(10**10)))
    assert moody("pid") == before


def failed_load(folder, body):
    model = save_pyfunc(folder, body, input_example=pd.DataFrame({"x": [1.0, 2.0]}))
    manifest = {"format": 1, "inputs": [], "max_batch_size": 8, "check_example": True, "device": "cpu"}
    manifest |= {"load_timeout_s": 300, "predict_timeout_s": 60, "threads": 1, "inter_op_threads": None}
    code = {name: path.read_bytes() for name, path in runtime_files().items()}
    release = write_files(folder / "release", {**code, "manifest.json": json.dumps(manifest)})
    shutil.copytree(model, release / "model")
    with pytest.raises(supervisor.WorkerFailed) as caught:
        supervisor.Worker(sys.executable, "m", release, manifest, None)
    return str(caught.value)


def test_a_load_says_first_that_rows_interact(tmp_path):
    assert failed_load(tmp_path, "return model_input - model_input.mean()").startswith(CANNOT_BATCH)


def test_a_model_cannot_say_so_itself(tmp_path):
    error = failed_load(tmp_path, f"raise RuntimeError('{CANNOT_BATCH}: {ROWS_INTERACT}.')")
    assert error.startswith("The model did not load.")
