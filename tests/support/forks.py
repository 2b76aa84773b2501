"""Real child processes that start at once, from a server that has imported MLflow already."""

import importlib
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import threading

# Our commands import these only once they need them, so each is named here.
PRELOADED = [
    "boto3",
    "mlflow.cli",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow_triton.batch",
    "mlflow_triton.cli",
    "mlflow_triton.deployments",
    "mlflow_triton.layouts.onnx",
    "mlflow_triton.sync",
    "onnx",
]
multiprocessing.set_forkserver_preload(PRELOADED)
_PROGRAMS = {"mlflow": ("mlflow.cli", "cli"), "mlflow-triton": ("mlflow_triton.cli", "main")}
_REAPING = threading.Lock()


class Process(multiprocessing.get_context("forkserver").Process):
    """Safe among threads. A start polls all other children, and the second reader of an exit code makes it 255."""

    def start(self):
        with _REAPING:
            super().start()

    def join(self, timeout=None):
        if multiprocessing.connection.wait([self.sentinel], timeout):
            with _REAPING:
                super().join()


def _main(words, variables, out, err):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a test run in the background inherits SIG_IGN
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = words
    module, function = _PROGRAMS[words[0]]
    getattr(importlib.import_module(module), function)(words[1:], words[0])


def spawn(words, env, out, err):
    """Start a command that appends to the files `out` and `err`."""
    variables = {**os.environ, **(env or {})}
    process = Process(target=_main, args=([str(word) for word in words], variables, out, err))
    process.start()
    return process


def cli(*words, env=None, check=True):
    """Run `mlflow` or `mlflow-triton` from its entry point, in a process of its own."""
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        process = spawn(words, env, out.name, err.name)
        process.join()
        done = subprocess.CompletedProcess(words, process.exitcode, out.read(), err.read())
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done
