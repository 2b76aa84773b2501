"""Building an environment: it happens once, says what it is doing, and fails in a few lines."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.packages import OWN, only_index, requiring, source_tree
from support.servers import eventually, free_port

from mlflow_triton import sources
from mlflow_triton.errors import InvalidInput
from mlflow_triton.layouts import wheels
from mlflow_triton.runtime import environments
from mlflow_triton.runtime.environments import failures, interpreters, needs


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    with only_index(tmp_path, monkeypatch) as index:
        yield index


def fill(folder, lock):
    folder.mkdir()
    (folder / "python").write_text("whole")


def test_an_interrupted_build_is_done_again(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/python").write_text("half-written")
    environments.once(tmp_path / "env", fill, "python")
    assert (tmp_path / "env/python").read_text() == "whole"


def test_a_racing_build_says_that_it_waits_and_then_builds_nothing(tmp_path):
    phases = []
    started = threading.Event()

    def fill_slowly(folder, lock):
        started.set()
        eventually(lambda: phases)
        fill(folder, lock)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(environments.once, tmp_path / "env", fill_slowly, "python")
        assert started.wait(60)
        environments.once(tmp_path / "env", lambda *_: pytest.fail("It was built twice."), "python", phases.append)
        first.result()
    assert phases == ["waiting for another load to build the same environment"]


def test_a_build_reports_its_phases(tmp_path):
    phases = []
    environments.build(requiring(tmp_path, "lib"), OWN, report=phases.append)
    assert phases == [f"finding Python {OWN}", "resolving the requirements", "installing 5 packages"]


def test_an_environment_that_exists_reports_nothing(tmp_path):
    phases = []
    environments.build(requiring(tmp_path, "lib"), OWN)
    environments.build(requiring(tmp_path, "lib"), OWN, report=phases.append)
    assert phases == []


def test_a_build_prints_nothing(tmp_path, capfd):
    environments.build(requiring(tmp_path, "lib"), OWN)
    assert "".join(capfd.readouterr()) == ""


def failure_of(model, minor=OWN):
    """The three lines of the error: what failed, why, and the remedy."""
    with pytest.raises(RuntimeError) as caught:
        environments.build(model, minor)
    what, why, remedy = str(caught.value).splitlines()
    return what, why, remedy


@pytest.mark.slow
@pytest.mark.parametrize(
    ("requirements", "cause"),
    [
        ("lib==3.0", "no version of lib==3.0"),
        ("missing", "missing was not found"),
        ("lib==1.0\nlib==2.0", "lib==1.0 and lib==2.0"),
        (f"lib==1.0 \\\n  --hash=sha256:{'0' * 64}", "Hash mismatch"),
    ],
    ids=["version", "package", "conflict", "hash"],
)
def test_requirements_that_cannot_be_met_give_the_cause_and_the_remedy(tmp_path, requirements, cause):
    what, why, remedy = failure_of(requiring(tmp_path, requirements))
    assert what == "Could not install the model's requirements:"
    assert cause in why
    assert remedy == failures.BAD_REQUIREMENTS


def test_a_package_that_does_not_build_gives_its_last_words_without_a_traceback(tmp_path):
    files = source_tree("own", tmp_path / "ran") | {"backend.py": "raise OSError('there is no compiler')"}
    _, why, _ = failure_of(requiring(tmp_path, ".", files))
    assert why.endswith("OSError: there is no compiler")
    assert "Traceback" not in why


def test_an_index_that_is_down_is_named_with_the_way_around_it(tmp_path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("PIP_INDEX_URL", f"http://{address}/simple")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    _, why, remedy = failure_of(requiring(tmp_path, "lib"))
    assert address in why
    assert "env=packed" in remedy


def test_a_missing_python_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    what, _, remedy = failure_of(requiring(tmp_path, "lib"), "3.99")
    assert what == "Could not find Python 3.99, which the model needs:"
    assert remedy == failures.NO_PYTHON


def test_wheels_that_cannot_be_packed_give_the_cause_and_the_remedy(tmp_path):
    model = requiring(tmp_path, "lib==3.0")
    with sources.fetch(sources.pin(str(model))) as source, pytest.raises(InvalidInput) as caught:
        wheels.collect(source, needs.read(model), OWN, "x86_64")
    _, why, remedy = caught.value.message.splitlines()
    assert "no version of lib==3.0" in why
    assert remedy == "env=packed needs a wheel for every requirement."


def test_pips_failure_is_summarised_too(tmp_path):
    with pytest.raises(RuntimeError) as caught:
        interpreters.run_pip([sys.executable, "-m", "pip", "download", "missing"], "download it")
    _, why = str(caught.value).splitlines()
    assert why.endswith("No matching distribution found for missing")


def error_that_shows(variable):
    with pytest.raises(RuntimeError) as caught:
        interpreters.run([sys.executable, "-c", f"import os; exit(os.environ[{variable!r}])"], "install")
    return str(caught.value)


def test_pips_index_reaches_uv_and_its_password_reaches_no_error(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter2@mirror.invalid/simple")
    assert "https://***@mirror.invalid/simple" in error_that_shows("UV_INDEX_URL")


def test_a_password_in_a_variable_of_uv_reaches_no_error(monkeypatch):
    monkeypatch.setenv("UV_INDEX_MINE_PASSWORD", "hunter2")
    assert error_that_shows("UV_INDEX_MINE_PASSWORD") == "Could not install:\n***\n"
