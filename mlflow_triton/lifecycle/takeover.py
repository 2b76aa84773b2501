"""`overwrite=true`: a create over a folder that has no record."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from ..errors import NoModelControl
from ..options import Options
from ..record import JOURNAL, RECORD, Record, Release
from . import control, unloading
from .target import Target

log = logging.getLogger(__name__)


@contextlib.contextmanager
def recorded(target: Target, blank: Record, chosen: Options) -> Iterator[Record]:
    """Record what is in the folder as a release, so that the create is an update, with an update's guarantees.

    The record is written before anything else: a journal without a record would have the folder removed.
    """
    name, repository = blank.name, target.repository
    found = Release(id="r0-found", mlflow_model_uri=blank.triton_model_path, flavor="triton")
    record = blank.model_copy(update={"releases": [found]})
    if chosen.dry_run:
        yield record
        return
    idle = [replica for replica in target.replicas if control.serves(replica, name) is None]
    repository.put(name, {RECORD: record.dumps()})
    log.warning("Taking over %s. What is there is kept as the release %s.", record.triton_model_path, found.id)
    try:
        yield record
    except BaseException:
        if is_unfinished(target, name) and repository.read(name, JOURNAL) is None:
            repository.remove(name, [RECORD])
            for replica in idle:  # undoing an update loads the old release
                with contextlib.suppress(NoModelControl):
                    unloading.unload(target, replica, name, chosen.timeout)
        raise


def is_unfinished(target: Target, name: str) -> bool:
    """Whether the record is one that `recorded` wrote, and no release of ours has followed."""
    record = target.existing(name)
    return len(record.releases) == 1 and record.live.mlflow_model_uri == record.triton_model_path
