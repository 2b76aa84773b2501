"""The process that holds the model, in the model's own environment."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.machinery
import importlib.metadata
import json
import os
import signal
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .merging import Job

MAX_ERROR_CHARS = 8000


def main(release: str, descriptor: int) -> None:
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: a hung model would never see EOF
    _write_no_bytecode_under(release)
    sock = socket.socket(fileno=descriptor)
    sock.set_inheritable(False)
    from . import wire

    try:
        server = Server(release)
    except BaseException as error:
        wire.send(sock, {"error": _describe(error)})
        return
    gc.freeze()  # else each full collection walks every imported module, in the middle of a request
    wire.send(sock, {})
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            wire.send(sock, server.answer(wire.receive(sock)))


def _write_no_bytecode_under(folder: str) -> None:
    """New files in the repository make a polling server reload, and may belong to another user."""
    loader: Any = importlib.machinery.SourceFileLoader
    write = loader.set_data
    loader.set_data = lambda self, path, *a, **k: None if path.startswith(folder) else write(self, path, *a, **k)


def _describe(error: BaseException) -> str:
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return f"{type(error).__name__}: {str(error)[:MAX_ERROR_CHARS]}\n\n{trace[-MAX_ERROR_CHARS:]}"


class Server:
    def __init__(self, release: str) -> None:
        # Imported here so that a broken environment is reported over the wire.
        from . import example, merging, scoring

        with open(os.path.join(release, "manifest.json"), encoding="utf-8") as file:
            self.manifest = json.load(file)
        self.path = os.path.join(release, "model")
        self.score = scoring.Scorer(self.path, self.manifest["inputs"])
        max_rows = self.manifest["max_batch_size"]
        proven = self.manifest["check_example"] and example.check(self.score, self.path, max_rows > 0)
        self.merger = merging.Merger(self.score, max_rows, proven)

    def answer(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        jobs = [self._read(request) for request in requests]
        self.merger.run([job for job in jobs if job.error is None and job.result is None])
        return [self._write(job, request) for job, request in zip(jobs, requests)]

    def _read(self, request: dict[str, Any]) -> Job:
        from . import BadInput, codec, example, merging, tensors

        try:
            if "encoded" not in request:
                data = tensors.to_model_input(request["tensors"], self.manifest["inputs"], self.score.wants_list)
                given = json.loads(request["parameters"] or "{}")
                return merging.Job(data, {key: given[key] for key in self.score.param_names & set(given)} or None)
            body = codec.loads(request["encoded"])
            if isinstance(body, dict) and "example" in body:
                data, params = example.load(self.score.model, self.path)
                answer = None if data is None else self.score(data, body.get("params") or params)
                return merging.Job(result={"answer": answer})
            if isinstance(body, dict) and "mismatches" in body:
                return merging.Job(result=_mismatches(self.path))
            if not isinstance(body, dict) or "data" not in body or not isinstance(body.get("params") or {}, dict):
                raise BadInput('The request must be {"data": ..., "params": {...}}.')
            return merging.Job(body["data"], body.get("params"))
        except Exception as error:
            return merging.Job(error=BadInput(str(error)))

    def _write(self, job: Job, request: dict[str, Any]) -> dict[str, Any]:
        from . import RESPONSE, BadInput, codec, tensors

        if isinstance(job.error, BadInput):
            return {"error": str(job.error)[:MAX_ERROR_CHARS], "bad_input": True}
        if job.error is not None:
            return {"error": f"The model raised {_describe(job.error)}"}
        if "encoded" not in request:
            wanted = set(request["outputs"]) - {RESPONSE}
            typed = tensors.from_model_result(job.result, self.manifest["outputs"]) if wanted else None
            if typed:
                return {"tensors": {name: array for name, array in typed.items() if name in wanted}}
            if RESPONSE not in request["outputs"]:
                return {"error": f"The result does not fit the output signature. Ask for {RESPONSE!r} instead."}
        binary = "encoded" in request and codec.is_binary(request["encoded"])
        try:
            return {"encoded": codec.dumps({"predictions": job.result}, binary)}
        except Exception as error:
            return {"error": f"The model's result cannot be returned: {error}"}


def _mismatches(model: str) -> list[str]:
    """How this interpreter differs from the one that the model was logged with."""
    from packaging.requirements import InvalidRequirement, Requirement

    from .environments import requirement_lines

    found = []
    for line in requirement_lines(model):
        try:
            wanted = Requirement(line)
            if wanted.marker and not wanted.marker.evaluate():
                continue
            installed = importlib.metadata.version(wanted.name)
        except InvalidRequirement:
            continue
        except importlib.metadata.PackageNotFoundError:
            found.append(f"{wanted} is not installed")
            continue
        if not wanted.specifier.contains(installed, prereleases=True):
            found.append(f"{wanted.name} is {installed}, not {wanted.specifier}")
    return [*found, f"Python {sys.version_info[0]}.{sys.version_info[1]}"]
