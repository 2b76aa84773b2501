"""Starting the worker from inside Triton, and replacing it when it dies or hangs."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

from .. import CANNOT_BATCH, FORMAT, PACKAGE, ROWS_INTERACT, wire
from ..environments.interpreters import child_environment

# The first entry of the path is the working folder, which the model must not import from by accident.
_START_WORKER = (
    f"import sys; sys.path[0] = sys.argv[1] + '/{PACKAGE}.zip';"
    f"from {PACKAGE}.worker import main; del sys.path[0]; main.run(*sys.argv[1:])"
)
_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "TF_NUM_INTRAOP_THREADS",
)


class WorkerFailed(RuntimeError):
    """The worker did not load, died or hung. The text starts with our words, never with the model's."""


def read_manifest(release: Path) -> dict[str, Any]:
    manifest = json.loads((release / "manifest.json").read_bytes())
    found = manifest.get("format")
    if found not in range(1, FORMAT + 1):
        raise WorkerFailed(
            f"The release's manifest.json has format {found!r}, and the code beside it reads formats up to {FORMAT}. "
            "Deploy the model again."
        )
    return manifest


class Worker:
    """The process that holds one instance of the model. It gets one batch of requests at a time."""

    def __init__(self, python: str, name: str, release: Path, manifest: dict[str, Any], gpu: str | None) -> None:
        self._command = [python, "-u", "-c", _START_WORKER, str(release), name]
        self._load_timeout_s = manifest["load_timeout_s"]
        self._timeout_s = manifest["predict_timeout_s"]
        self._environment = _environment(python, manifest, gpu)
        self._spawn()
        self._wait_until_loaded()

    def _spawn(self) -> None:
        self._sock, worker_end = socket.socketpair()
        with worker_end:
            self._process = subprocess.Popen(
                [*self._command, str(worker_end.fileno())],
                pass_fds=[worker_end.fileno()],
                stdin=subprocess.DEVNULL,
                env=self._environment,
                preexec_fn=os.setpgrp,  # so that its own children can be stopped with it
            )
        self._loaded = False

    def _wait_until_loaded(self) -> None:
        reply = self._exchange(None, self._load_timeout_s, "timeout")
        if "cannot_batch" in reply:
            self.stop()
            raise WorkerFailed(f"{CANNOT_BATCH}: {ROWS_INTERACT}. {reply['cannot_batch']}")
        if "error" in reply:
            self.stop()
            raise WorkerFailed(f"The model did not load. {reply['error']}")
        self._loaded = True

    def _exchange(self, message: Any, timeout_s: float, option: str) -> Any:
        """Send the message, if there is one, and wait for a reply. `option` is the one that sets the timeout."""
        self._sock.settimeout(timeout_s)
        try:
            if message is not None:
                wire.send(self._sock, message)
            return wire.receive(self._sock)
        except socket.timeout:
            problem = f"did not answer in {timeout_s:g} s (the deployment option {option})"
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            code = self._process.returncode or 0
            problem = f"died ({signal.strsignal(-code)})" if code < 0 else f"died (exit code {code})"
        self.stop()
        raise WorkerFailed(f"The model's worker {problem}. The server's log has its output.")

    def answer(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            if self._process.poll() is not None:
                self.stop()
                self._spawn()
            if not self._loaded:
                self._wait_until_loaded()
        except WorkerFailed as error:
            return [{"error": str(error)}] * len(requests)
        try:
            return self._exchange(requests, self._timeout_s, "predict_timeout")
        except WorkerFailed as error:
            self._spawn()
            if len(requests) == 1:
                return [{"error": f"{error} It is being restarted."}]
        return [self.answer([request])[0] for request in requests]  # one by one, only the request at fault fails

    def stop(self, grace_s: float = 0) -> None:
        if self._sock.fileno() < 0:
            return
        self._sock.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_s)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _environment(python: str, manifest: dict[str, Any], gpu: str | None) -> dict[str, str]:
    variables = child_environment()
    variables["PATH"] = os.pathsep.join([os.path.dirname(python), variables.get("PATH", "")])
    variables.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    if manifest["threads"]:
        variables.update(dict.fromkeys(_THREAD_POOLS, str(manifest["threads"])))
    if manifest["inter_op_threads"]:
        variables["TF_NUM_INTEROP_THREADS"] = str(manifest["inter_op_threads"])
    if gpu is not None:
        # Triton counts only the devices that it was allowed to see.
        visible = variables.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(gpu)] if visible else gpu
    elif manifest["device"] == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    return variables
