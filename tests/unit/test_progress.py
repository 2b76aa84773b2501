"""What a slow step tells the user, in a log and on a terminal."""

import logging
import os
import pty
import subprocess
import sys

import pytest
from support.servers import eventually

from mlflow_triton import progress
from mlflow_triton.layouts import model_config
from mlflow_triton.lifecycle import load_progress
from mlflow_triton.runtime import phases


@pytest.fixture(autouse=True)
def info_is_logged(caplog):
    caplog.set_level(logging.INFO, "mlflow_triton")


def test_a_quick_step_says_nothing(caplog):
    with progress.step("Working"):
        pass
    assert caplog.messages == []


def test_a_slow_step_is_named_once(caplog):
    with progress.step("Working"):
        eventually(lambda: caplog.messages)
    assert caplog.messages == ["Working."]


def test_a_log_gets_a_line_for_each_phase_but_not_for_each_count(caplog):
    details = ["received 1 MB", "received 2 MB", "unpacking"]

    def detail():
        is_first_logged = len(caplog.messages) > 1
        if is_first_logged and len(details) > 1:
            del details[0]
        return details[0]

    with progress.step("Working", detail):
        eventually(lambda: "unpacking" in caplog.text)
    without_seconds = [message.partition(" (")[0] for message in caplog.messages]
    assert without_seconds == ["Working.", "Working: received 1 MB", "Working: unpacking"]


ON_A_TERMINAL = """
from mlflow_triton import logs, progress
logs.show_unless_configured()
with progress.step("Working", lambda: "half\\x1b[2Jway"):
    input()
"""


@pytest.fixture(scope="module")
def screen():
    """All that a step wrote to a terminal."""
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-c", ON_A_TERMINAL], stdin=subprocess.PIPE, stderr=theirs) as process:
        os.close(theirs)
        written = b""
        while written.count(b"half") < 2:
            written += os.read(ours, 4096)
        process.communicate(b"\n")
    written += os.read(ours, 65536)
    os.close(ours)
    return written.decode()


def test_a_terminal_keeps_only_the_line_that_names_the_step(screen):
    kept, redrawn = screen.split("\n")
    assert kept.endswith("mlflow-triton: Working.\r")
    assert redrawn.endswith("\r\x1b[K\r")


def test_a_terminal_shows_the_seconds_and_the_detail_as_text(screen):
    assert " s  half\\x1b[2Jway" in screen


WITH_ITS_OWN_STDERR = """
import logging, sys, types
from mlflow_triton import logs
logs.show_unless_configured()
sys.stderr = types.SimpleNamespace(write=sys.stdout.write, flush=sys.stdout.flush)
logging.getLogger("mlflow_triton").info("Working.")
"""


def test_a_stderr_that_can_only_write_gets_the_log():
    assert subprocess.check_output([sys.executable, "-c", WITH_ITS_OWN_STDERR]) == b"mlflow-triton: Working.\n"


def logged(capsys, name, release, phase):
    phases.reporter(name, release)(phase)
    return capsys.readouterr().err


@pytest.fixture
def log_file(tmp_path):
    return tmp_path / "server.log"


def test_the_follower_gives_the_last_phase_of_its_own_release(log_file, capsys):
    follower = load_progress.LogFollower(log_file, "r1")
    lines = [("m", "r1", "first"), ("m", "r1", "second"), ("m", "r10", "a later release's"), ("n", "r2", "another's")]
    log_file.write_text("".join(logged(capsys, *line) for line in lines))
    assert follower.phase() == "second"


def test_the_follower_passes_over_an_earlier_load(log_file, capsys):
    log_file.write_text(logged(capsys, "m", "r1", "loading the model"))
    assert load_progress.LogFollower(log_file, "r1").phase() == ""


def test_the_follower_waits_for_the_end_of_a_line(log_file, capsys):
    follower = load_progress.LogFollower(log_file, "r1")
    line = logged(capsys, "m", "r1", "loading the model")
    log_file.write_text(line[:-5])
    assert follower.phase() == ""
    log_file.write_text(line)
    assert follower.phase() == "loading the model"


def test_without_the_servers_log_a_load_shows_the_time_and_why_it_may_be_long(caplog):
    config = model_config.new()
    model_config.set_parameters(config, {model_config.KIND: "pyfunc", model_config.RELEASE: "r1"})
    with load_progress.reporting("Loading", None, config):
        eventually(lambda: len(caplog.messages) > 1)
    assert caplog.messages[1].startswith(f"Loading: {load_progress.FIRST_LOAD} (")
    assert caplog.messages[1].endswith(" s)")
