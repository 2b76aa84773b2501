"""Running a deployment call in a real process that is killed after a chosen number of steps."""

import os
import resource
import signal
import sys

from mlflow.deployments import get_deploy_client

from .forks import PROCESSES


def _is_step(frame, event, callee):
    """A step is each change that reaches a disk, a bucket or the server."""
    code = frame.f_code
    if event == "c_return":
        path = str(frame.f_locals.get("relative"))
        if ("_runtime/" in path or "/model/" in path) and not path.endswith("/MLmodel"):
            return False  # a worker's release has dozens of files, and one stands for them all
        return (
            callee.__name__ in ("replace", "rmdir")
            and callee.__module__ == "posix"
            and "repositories" in code.co_filename
        )
    if event != "return" or "mlflow_triton" not in code.co_filename:
        return False
    if code.co_name in ("_upload", "_delete"):
        return bool(frame.f_locals.get("objects") or frame.f_locals.get("keys") or frame.f_locals.get("path"))
    return code.co_name == "load" and "transports" in code.co_filename


def _child(variables, verb, arguments, steps, max_file_bytes, results):
    def count(*what):
        nonlocal steps
        steps -= _is_step(*what)
        if not steps:
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ.update(variables)
    call = getattr(get_deploy_client("triton"), verb)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    if steps:
        sys.setprofile(count)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        call(*arguments)
        results.send((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10)
    except Exception as error:
        results.send(error)


def in_process(triton, verb, *arguments, kill_after=0, max_file_bytes=0):
    """Returns None if the process was killed, else its exception or the bytes of memory that the call added."""
    ours, theirs = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(
        target=_child, args=({**os.environ, **triton.env}, verb, arguments, kill_after, max_file_bytes, theirs)
    )
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return ours.recv() if process.exitcode == 0 else None
