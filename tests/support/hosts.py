"""The host's side of a release, with a real worker and without Triton."""

import sys

from mlflow_triton.layouts import pyfunc
from mlflow_triton.record import content
from mlflow_triton.runtime.host import processes, supervisor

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
