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
    from .. import wire

    try:
        server = Server(release)
    except BaseException as error:
        wire.send(sock, {"error": _describe(error)})
        return
    if server.cannot_batch:
        wire.send(sock, {"cannot_batch": server.cannot_batch})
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
        from ..host import supervisor
        from . import example, merging, scoring

        self.manifest = supervisor.read_manifest(release)
        self.release_id, self.path = os.path.basename(release), os.path.join(release, "model")
        self.score = scoring.Scorer(self.path, self.manifest["inputs"])
        max_rows = self.manifest["max_batch_size"]
        checked = example.check(self.score, self.path, max_rows > 0) if self.manifest["check_example"] else None
        self.cannot_batch = checked and checked.cannot_batch
        self.merger = merging.Merger(self.score, max_rows, proven=bool(checked and checked.rows_independent))

    def answer(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        jobs = [self._read(request) for request in requests]
        self.merger.run([job for job in jobs if job.error is None and job.result is None])
        return [self._write(job, request) for job, request in zip(jobs, requests)]

    def _read(self, request: dict[str, Any]) -> Job:
        from .. import DataError
        from . import merging

        try:
            return self._read_encoded(request["encoded"]) if "encoded" in request else self._read_typed(request)
        except DataError as error:
            return merging.Job(error=error)
        except Exception as error:
            return merging.Job(error=DataError(f"The request cannot be read: {type(error).__name__}: {error}"))

    def _read_typed(self, request: dict[str, Any]) -> Job:
        from . import merging, tensors

        score, given = self.score, json.loads(request["parameters"] or "{}")
        data = tensors.to_model_input(request["tensors"], self.manifest["inputs"], score.wants_list, score.hinted)
        return merging.Job(data, {key: given[key] for key in score.param_names & set(given)} or None)

    def _read_encoded(self, message: Any) -> Job:
        from .. import DataError, codec
        from . import example, merging

        body = codec.loads(message, hinted=self.score.hinted)
        params = body.get("params") if type(body) is dict else None
        if type(body) is dict and (params is None or isinstance(params, dict) or not params):
            if "data" in body:
                return merging.Job(body["data"], params)
            if "example" in body:
                return merging.Job(result={"answer": example.blank_answer(self.score, self.path, params)})
            # Only the deployer of a release on a Python that we did not build has a reason to ask.
            if "mismatches" in body and self.manifest["env"] not in ("build", "packed"):
                return merging.Job(result=_mismatches(self.path))
        raise DataError('The request must be {"data": ..., "params": {...}}.')

    def _write(self, job: Job, request: dict[str, Any]) -> dict[str, Any]:
        """Each error starts with words of ours, since the client knows Triton's own refusals by how they start."""
        from .. import DataError

        if isinstance(job.error, DataError):
            return {"error": str(job.error)[:MAX_ERROR_CHARS], "bad_input": True}
        if job.error is not None:
            return {"error": f"The model raised {_describe(job.error)}"}
        try:
            return self._reply(job.result, request)
        except Exception as error:
            return {"error": f"The model's result cannot be returned: {str(error)[:MAX_ERROR_CHARS]}"}

    def _reply(self, result: Any, request: dict[str, Any]) -> dict[str, Any]:
        from .. import RESPONSE, codec
        from . import tensors

        is_typed = "encoded" not in request
        if is_typed:
            wanted = set(request["outputs"]) - {RESPONSE}
            typed = tensors.from_model_result(result, self.manifest["outputs"]) if wanted else None
            if typed:
                return {"tensors": {name: array for name, array in typed.items() if name in wanted}}
            if RESPONSE not in request["outputs"]:
                return {"error": f"The result does not fit the output signature. Ask for {RESPONSE!r} instead."}
        binary = not is_typed and codec.is_binary(request["encoded"])
        reply = {"predictions": result, "release": self.release_id}
        return {"encoded": codec.dumps(reply, binary, result=True, for_json=is_typed)}


def _mismatches(model: str) -> list[str]:
    """How this interpreter differs from the one that the model was logged with."""
    from packaging.requirements import InvalidRequirement, Requirement

    from ..environments.needs import requirement_lines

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
            found.append(f"{wanted.name}{wanted.specifier} is not installed")  # its URL may hold a token
            continue
        if not wanted.specifier.contains(installed, prereleases=True):
            found.append(f"{wanted.name} is {installed}, not {wanted.specifier}")
    return [*found, f"Python {sys.version_info[0]}.{sys.version_info[1]}"]
