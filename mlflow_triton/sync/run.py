"""Making a server follow the model registry, as a sync file says."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time

import mlflow
from mlflow.exceptions import MlflowException

from ..errors import InvalidInput, InvalidState, translated
from . import file as sync_file
from .reconcile import Reconciler, Result

log = logging.getLogger(__name__)

SECRET = "MLFLOW_TRITON_WEBHOOK_SECRET"
EVENTS = ["model_version.created", "model_version_alias.created", "model_version_alias.deleted"]
TICK_S = 0.25
FilePath = str | os.PathLike[str]


@translated
def run_once(path: FilePath, target: str | None = None, dry_run: bool = False, take_over: bool = False) -> list[Result]:
    """One pass. Everything is in step if each result's `in_step` is true.

    `take_over` makes this file the owner of the deployments that it names, even if another file owns them.
    """
    file = sync_file.read(path)
    return Reconciler(target or file.target, dry_run, take_over=take_over).run(file)


@translated
def run_forever(
    path: FilePath, target: str | None = None, listen: str | None = None, stop: threading.Event | None = None
) -> None:
    """Reconcile at each interval, webhook and edit of the file, until `stop` is set."""
    from . import listener
    from .metrics import Metrics

    stop, wake, metrics = stop or threading.Event(), threading.Event(), Metrics()
    stamp, file = _stamp(path), sync_file.read(path)
    reconciler, complaint = Reconciler(target or file.target, stop=stop), None
    metrics.file_valid.set(True)
    if listen and not os.environ.get(SECRET):
        log.warning("%s is not set, so every webhook will be refused.", SECRET)
    with (
        listener.serving(listen, os.environ.get(SECRET, ""), wake.set, metrics) if listen else contextlib.nullcontext()
    ):
        while not stop.is_set():
            wake.clear()  # any number of webhooks during a pass make one more pass
            if stamp != (stamp := _stamp(path)):
                try:
                    file = translated(sync_file.read)(path)
                    metrics.file_valid.set(True)
                except MlflowException as error:
                    log.warning("Keeping the last good file. %s", error.message)
                    metrics.file_valid.set(False)
            if reconciler.target_uri != (target or file.target):
                reconciler = Reconciler(target or file.target, stop=stop)
            try:
                metrics.record(reconciler.run(file))
                complaint = None
            except MlflowException as error:
                metrics.passes.labels("failed").inc()
                if complaint != (complaint := error.message):
                    log.warning("%s", complaint)
            due = time.monotonic() + file.interval_s
            stop.wait(TICK_S)
            while time.monotonic() < due and not stop.is_set() and _stamp(path) == stamp and not wake.wait(TICK_S):
                pass


def _stamp(path: FilePath) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


@translated
def register_webhook(url: str) -> str:
    """Have the MLflow server call a running sync at `url`. Repeating this renews the secret. Returns the id."""
    client, secret = mlflow.MlflowClient(), os.environ.get(SECRET)
    if not secret:
        raise InvalidInput(f"Set {SECRET} to a long random text, here and for `mlflow-triton sync`.")
    if not hasattr(client, "create_webhook"):
        raise InvalidState("Webhooks need MLflow 3.3 or later. Without them, sync still polls.")
    page = client.list_webhooks()
    while not (known := [each for each in page if each.url == url]) and page.token:
        page = client.list_webhooks(page_token=page.token)
    if known:
        return client.update_webhook(known[0].webhook_id, events=EVENTS, secret=secret).webhook_id
    return client.create_webhook("mlflow-triton-sync", url, EVENTS, secret=secret).webhook_id
