"""Running a deployment call in a real process, which can be killed after a chosen number of steps.

A step is a change that has reached the repository or the server. Steps are seen where they leave the process: in
Python's audit events, in botocore's events and on gRPC's channels. So they do not depend on how our code is arranged.
"""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading

from mlflow.deployments import get_deploy_client

from mlflow_triton.repositories import open_repository
from mlflow_triton.settings import Settings

from .forks import Process

# A pyfunc model has many files, and its MLmodel stands for them all. A lock is no part of a deployment, and
# neither is the object that keeps an empty repository on S3, whose path is empty.
_NOT_A_STEP = re.compile(r"/model/(?!MLmodel$)|\.lock$|^$")
_S3_CHANGES = {"PutObject": "write", "CopyObject": "write", "DeleteObject": "remove", "DeleteObjects": "remove"}
_SERVER_CHANGES = {"RepositoryModelLoad": "load", "RepositoryModelUnload": "unload"}


@dataclasses.dataclass
class Run:
    steps: list = dataclasses.field(default_factory=list)
    """Those that were taken, such as "write NAME/config.pbtxt" and "load NAME"."""
    killed: bool = False
    error: Exception | None = None
    added_memory: int | None = None
    """In bytes, if the call succeeded."""


class _Steps:
    """Reports each step to the parent and waits for its answer. Kills this process after the last that is allowed."""

    def __init__(self, kill_after, parent):
        self._last = kill_after if isinstance(kill_after, str) else None
        self._left = math.inf if self._last else kill_after
        self._parent = parent
        self._lock = threading.RLock()  # uploads run in threads

    def take(self, action, path, finish=None):
        """`finish` makes the change, if it is only about to happen."""
        with self._lock:
            if _NOT_A_STEP.search(path) or not self._left:
                return
            step = f"{action} {path}"
            self._left = 0 if self._last and re.match(self._last, step) else self._left - 1
            self._parent.send(step)
            self._parent.recv()
            if not self._left:
                if finish:
                    finish()
                os.kill(os.getpid(), signal.SIGKILL)


def _watch_disk(steps, repository):
    def take(action, path, finish):
        # shutil.rmtree names what is inside a tree relative to it, so the removal of a whole tree is one step.
        if str(path).startswith(f"{repository}/"):
            steps.take(action, os.path.relpath(path, repository), finish)

    def on_event(event, arguments):
        """It is called before the change, even one that is going to fail."""
        if event == "os.rename":
            source, destination = arguments[:2]
            take("write", destination, lambda: os.replace(source, destination))
        elif event == "os.remove" and os.path.lexists(arguments[0]):
            take("remove", arguments[0], lambda: os.remove(arguments[0]))
        elif event == "os.rmdir" and os.path.isdir(arguments[0]) and not os.listdir(arguments[0]):
            take("remove", arguments[0], lambda: os.rmdir(arguments[0]))

    sys.addaudithook(on_event)


def _watch_s3(steps):
    import botocore.handlers

    def before(params, context, **_):
        context["changed_key"] = params["Delete"]["Objects"][0]["Key"] if "Delete" in params else params["Key"]

    def after(model, context, **_):
        steps.take(_S3_CHANGES[model.name], context["changed_key"].removeprefix("models/"))

    for operation in _S3_CHANGES:  # every new session registers these handlers
        botocore.handlers.BUILTIN_HANDLERS.append((f"before-parameter-build.s3.{operation}", before))
        botocore.handlers.BUILTIN_HANDLERS.append((f"after-call.s3.{operation}", after))


def _watch_server(steps, name):
    import grpc

    class Watcher(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, send, details, request):
            reply = send(details, request)
            action = _SERVER_CHANGES.get(details.method.rpartition("/")[2])
            if action and name in request.model_name:  # another name is a probe of the server's mode
                reply.exception()  # waits for the end of the call
                steps.take(action, request.model_name)
            return reply

    open_channel = grpc.insecure_channel
    grpc.insecure_channel = lambda *args, **kwargs: grpc.intercept_channel(open_channel(*args, **kwargs), Watcher())


def _child(variables, verb, arguments, kill_after, max_file_bytes, parent):
    os.environ.update(variables)
    if kill_after:
        steps = _Steps(kill_after, parent)
        _watch_disk(steps, variables["TRITON_MODEL_REPO"])
        _watch_s3(steps)
        _watch_server(steps, name=arguments[0])
    call = getattr(get_deploy_client("triton"), verb)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        call(*arguments)
    except Exception as error:
        parent.send(error)
    else:
        parent.send((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kb) * 1024)


def run(triton, verb, name, *arguments, kill_after=0, max_file_bytes=0, on_step=lambda step: None):
    """Call a method of the client in a process of its own.

    `kill_after` is a number of steps, or a pattern for the last step. With `math.inf`, the steps are only listed.
    The process waits while `on_step` runs: just before a change on a disk, and just after a call to S3 or Triton.
    """
    ours, theirs = multiprocessing.Pipe()
    variables = {**os.environ, **triton.env}
    if isinstance(kill_after, str):
        kill_after = kill_after.replace("NAME", re.escape(name))
    process = Process(target=_child, args=(variables, verb, (name, *arguments), kill_after, max_file_bytes, theirs))
    process.start()
    theirs.close()
    result = Run()
    with ours, contextlib.suppress(EOFError):
        while True:
            message = ours.recv()
            if isinstance(message, str):
                result.steps.append(message.replace(name, "NAME"))
                on_step(result.steps[-1])
                ours.send(None)
            elif isinstance(message, Exception):
                result.error = message
            else:
                result.added_memory = message
    process.join()
    result.killed = process.exitcode == -signal.SIGKILL
    if not result.killed:
        assert process.exitcode == 0
    return result


def in_process(triton, verb, *arguments):
    """The exception of a call in a process of its own, or None."""
    return run(triton, verb, *arguments).error


def die_holding_the_lock(address, name):
    with open_repository(address, Settings()).lock(name, 0):
        os.kill(os.getpid(), signal.SIGKILL)
