"""The host's side of a release, with a real worker and without Triton."""

import queue
import sys

from mlflow_triton.layouts import pyfunc
from mlflow_triton.record import content
from mlflow_triton.runtime import codec, wire
from mlflow_triton.runtime.host import processes, supervisor
from mlflow_triton.runtime.host.jobs import Job

from .layouts import layout_request
from .models import write_files


def supervise(folder, model, **options):
    """The supervisor of a model, once its worker has loaded."""
    with layout_request(model, None, env=sys.executable, threads=1, **options) as request:
        files = pyfunc.lay_out(request).files
        write_files(folder, {path: content(files, path) for path in files})
    release = folder / "1" / request.release
    return supervisor.Supervisor(
        processes.Launcher(sys.executable, "m", release, processes.read_manifest(release), None)
    )


class Caller(Job):
    has_gone = False

    def __init__(self, data):
        super().__init__({"encoded": wire.pack_bytes(codec.dumps({"data": data}))})
        self._replies = queue.Queue()

    def deliver(self, reply, is_last):
        self._replies.put(reply)

    def is_cancelled(self):
        return self.has_gone

    def detach(self):
        return True

    def next(self):
        reply = self._replies.get(timeout=60)
        return codec.loads(reply["encoded"])["predictions"] if reply and "encoded" in reply else reply
