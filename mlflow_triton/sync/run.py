"""Running sync: once, or until it is stopped."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time

from mlflow.exceptions import MlflowException

from ..errors import translated
from ..settings import Settings
from . import file as sync_file
from .metrics import Metrics
from .reconcile import Reconciler
from .result import Result
from .webhooks import SECRET_VARIABLE

log = logging.getLogger(__name__)

TICK_S = 0.25


@translated
def run_once(
    path: str | os.PathLike[str],
    target: str | None = None,
    dry_run: bool = False,
    take_over: bool = False,
    *,
    settings: Settings | None = None,
) -> list[Result]:
    """Make the server match a sync file, in one pass.

    Args:
        path: The sync file.
        target: The target, in place of the file's own.
        dry_run: Report what would be done, and change nothing.
        take_over: Make this file the owner of the deployments that it names, even if another file owns them.
        settings: The credentials, the repository and the defaults. Without it, they are read from the environment.

    Returns:
        A result for each deployment that the file names or prunes. A deployment that fails raises nothing: its
        result has the error, and `in_step` is false.

    Raises:
        InvalidInput: The file or the target is not valid. A mistake in the file comes with its line.
        NotFound: There is no such file.
        InvalidState: No repository is set.
        Unavailable: The repository cannot be reached.
    """
    file = sync_file.read(path)
    reconciler = Reconciler(target or file.target, settings or Settings(), dry_run=dry_run, take_over=take_over)
    with contextlib.closing(reconciler):
        return reconciler.run(file)


@translated
def run_forever(
    path: str | os.PathLike[str],
    target: str | None = None,
    listen: str | None = None,
    stop: threading.Event | None = None,
    *,
    settings: Settings | None = None,
) -> None:
    """Keep the server matching a sync file, with a pass at each interval, webhook and edit of the file.

    Once it has started, it logs each failure and goes on. After a broken edit, it keeps the last good file.

    Args:
        path: The sync file.
        target: The target, in place of the file's own.
        listen: The `HOST:PORT` on which to receive webhooks, and to serve `/healthz` and `/metrics`.
        stop: Set it to make this function return, once the change in progress has finished.
        settings: As for `run_once`. Webhooks must be signed with its `webhook_secret`.

    Raises:
        InvalidInput: The file or the target is not valid at the start, or `listen` is no free address.
        NotFound: There is no such file at the start.
    """
    settings = settings or Settings()
    loop = _Loop(path, target, settings, stop or threading.Event())
    with contextlib.ExitStack() as stack:
        if listen:
            from . import listener  # FastAPI is slow to import

            if not settings.webhook_secret:
                log.warning("%s is not set, so every webhook will be refused.", SECRET_VARIABLE)
            stack.enter_context(listener.serving(listen, settings.webhook_secret, loop.wake.set, loop.metrics))
        loop.run()


class _Loop:
    def __init__(
        self, path: str | os.PathLike[str], target: str | None, settings: Settings, stop: threading.Event
    ) -> None:
        self._path = path
        self._target = target
        self._settings = settings
        self._stop = stop
        self._stamp = _stamp(path)
        self._file = sync_file.read(path)
        self._reconciler = Reconciler(target or self._file.target, settings, stop=stop)
        self._last_error: str | None = None
        self.wake = threading.Event()
        self.metrics = Metrics()
        self.metrics.file_valid.set(True)

    def run(self) -> None:
        try:
            while not self._stop.is_set():
                self.wake.clear()  # any number of webhooks during a pass make one more pass
                self._read_if_edited()
                self._make_pass()
                self._wait()
        finally:
            self._reconciler.close()

    def _read_if_edited(self) -> None:
        stamp = _stamp(self._path)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            self._file = sync_file.read(self._path)
        except MlflowException as error:
            log.warning("Keeping the last good file. %s", error.message)
            self.metrics.file_valid.set(False)
            return
        self.metrics.file_valid.set(True)
        if not self._target and self._file.target != self._reconciler.target_uri:
            self._reconciler.close()
            self._reconciler = Reconciler(self._file.target, self._settings, stop=self._stop)

    def _make_pass(self) -> None:
        try:
            self.metrics.record(self._reconciler.run(self._file))
            self._last_error = None
        except MlflowException as error:
            self.metrics.passes.labels("failed").inc()
            if error.message != self._last_error:
                log.warning("%s", error.message)
            self._last_error = error.message

    def _wait(self) -> None:
        due = time.monotonic() + self._file.interval_s
        self._stop.wait(TICK_S)  # so that a burst of webhooks makes few passes
        while time.monotonic() < due and not self._stop.is_set() and _stamp(self._path) == self._stamp:
            if self.wake.wait(TICK_S):
                return


def _stamp(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """Something that changes with each edit of the file."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns
