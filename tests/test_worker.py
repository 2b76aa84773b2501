"""A worker that prints, raises, dies or hangs."""

import os

import pandas as pd
import psutil
import pytest
from support.models import THIS_PYTHON, save_pyfunc
from support.servers import eventually

from mlflow_triton.errors import InvalidInput, LoadFailed, ModelFailed

MOODY = """
if model_input == "print":
    print("x" * 200_000)
    os.write(1, b"\\0\\xff")
    return sys.stdin.read()
if model_input == "raise":
    raise KeyError("no such customer")
if model_input == "die":
    os._exit(3)
if model_input.startswith("fork"):
    child = __import__("multiprocessing").get_context("fork").Process(target=time.sleep, args=(600,))
    child.start()
    open(model_input[5:], "w").write(str(child.pid))
    os._exit(4)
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
    return lambda what: client.predict("moody", what)["predictions"]


def test_printing_leaves_the_wire_alone(moody, triton):
    assert moody("print") == ""
    eventually(lambda: b"x" * 200_000 in triton.log.read_bytes())


def test_the_worker_does_not_inherit_the_servers_libraries(moody):
    assert moody("pid")[1] == os.environ.get("LD_LIBRARY_PATH", "")


def test_the_models_exception_reaches_the_caller_with_its_traceback(moody):
    with pytest.raises(ModelFailed, match=r"(?s)KeyError: 'no such customer'.*custom.py") as caught:
        moody("raise")
    assert caught.value.error_code == "INTERNAL_ERROR"


def test_a_result_that_cannot_be_sent_is_named(moody):
    with pytest.raises(ModelFailed, match="result cannot be returned.*lock"):
        moody("lock")


@pytest.mark.parametrize("what", ["raise", "lock"])
def test_the_worker_outlives_a_failed_request(moody, what):
    before = moody("pid")
    with pytest.raises(ModelFailed):
        moody(what)
    assert moody("pid") == before


@pytest.mark.parametrize(("what", "said"), [("die", r"died \(exit code 3\)"), ("hang", "did not answer in 3 s")])
def test_a_lost_worker_fails_its_request_and_is_replaced(moody, what, said):
    before = moody("pid")[0]
    with pytest.raises(ModelFailed, match=said):
        moody(what)
    assert moody("pid")[0] != before
    assert not psutil.pid_exists(before)


@pytest.mark.slow
def test_a_worker_killed_while_idle_is_replaced_before_any_request(moody):
    worker = psutil.Process(moody("pid")[0])
    host = worker.parent()
    worker.kill()
    eventually(lambda: [child for child in host.children() if child != worker])
    assert [moody("pid")[0]] == [child.pid for child in host.children()]


@pytest.mark.slow
def test_a_crash_is_noticed_though_a_child_holds_the_socket(moody, tmp_path):
    with pytest.raises(ModelFailed, match=r"died \(exit code 4\)"):
        moody(f"fork {tmp_path / 'child'}")
    eventually(lambda: not is_alive(int((tmp_path / "child").read_text())))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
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


def test_a_delete_ends_the_worker(moody, client):
    """It comes last, since the others share this deployment."""
    worker = moody("pid")[0]
    client.delete_deployment("moody")
    assert not psutil.pid_exists(worker)
