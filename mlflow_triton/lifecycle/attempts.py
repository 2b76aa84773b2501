"""Laying a model out, and again in another way if its load shows that the first does not fit."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path

from .. import layouts, sources
from ..errors import CannotBatch, LoadFailed, NoBackend
from ..layouts.base import Layout, LayoutRequest
from ..options import Options
from ..record import CONFIG, Record, Release, content
from ..repositories.protocol import size_of
from ..runtime.redaction import printable
from . import checks
from .commit import Outcome, go_live, without_response_cache
from .target import Target

log = logging.getLogger(__name__)


def until_live(target: Target, record: Record, release: Release, job: LayoutRequest) -> Outcome:
    while True:  # only a load can show these, and each is put right once
        try:
            return _release(target, record, release, job)
        except (NoBackend, LoadFailed) as error:
            cannot_batch = isinstance(error, CannotBatch)
            if cannot_batch and job.options.max_batch_size is None:
                log.warning("The rows of %r are not independent, so dynamic batching is off.", record.name)
                job = dataclasses.replace(job, options=job.options.model_copy(update={"max_batch_size": 0}))
            elif release.details.get("backend") and not job.not_native and not cannot_batch:
                job = dataclasses.replace(job, not_native=_not_native(release.details["backend"], error))
            else:
                raise


def _not_native(backend: str, error: NoBackend | LoadFailed) -> str:
    if isinstance(error, NoBackend):
        return f"the server has no {backend} backend"
    return f"it failed on the {backend} backend ({error.message.splitlines()[0]})"


def config_digest(chosen: Options) -> str | None:
    """Of the file that the option `config` names, so that sync notices an edit."""
    return sources.digest({CONFIG: Path(chosen.config)}) if chosen.config and Path(chosen.config).is_file() else None


def _release(target: Target, record: Record, release: Release, job: LayoutRequest) -> Outcome:
    layout = layouts.lay_out(job, release.flavor)
    if release.flavor == "onnx" and layout.example is not None and not job.options.dry_run:
        checks.rehearse_onnx(job.source, layout.example)
    if job.options.config:
        layout.details["config_digest"] = config_digest(job.options)
    release.generated, release.details = layout.generated, layout.details
    if job.options.dry_run:
        layout.files = without_response_cache(record.name, layout.files)
        print(printable(_plan(record, release, layout)))
        return Outcome(record.model_copy(update={"releases": [release, *record.releases]}), dry_run=True)
    for note in layout.notes:
        log.info("%s: %s", record.name, note)
    return go_live(target, record, release, layout.files, layout)


def _plan(record: Record, release: Release, layout: Layout) -> str:
    lines = [
        f"Would {release.action} {record.name!r} from {release.resolved_uri} as {release.flavor}.",
        *layout.notes,
    ]
    lines += [f"Files in {record.triton_model_path}:"]
    lines += [f"  {path} ({size_of(path, source):,} bytes)" for path, source in sorted(layout.files.items())]
    config = content(layout.files, CONFIG)
    lines += [f"{CONFIG}:", config.decode(errors="replace") if config else "(none: Triton completes it)"]
    return "\n".join([*lines, "This was a dry run. Nothing was changed."])
