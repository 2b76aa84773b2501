"""Having one replica serve the configs that the repository stores. It takes no lock, and writes nothing."""

from __future__ import annotations

import dataclasses
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor

from mlflow.exceptions import MlflowException

from .. import options
from ..errors import InvalidState, translated
from ..layouts import model_config
from ..lifecycle import control, routers, sides, streamers
from ..lifecycle.target import Target
from ..record import CANDIDATE, CONFIG, JOURNAL, LIVE, RECORD, STREAMER, Record, Release, deployment_of, side_name
from ..repositories import stored
from ..runtime import routing
from ..transports.protocol import CONTROL_TIMEOUT_S, Json

log = logging.getLogger(__name__)

LOADS_AT_ONCE = 4
FIRST_PAUSE_S = 5.0
LONGEST_PAUSE_S = 300.0
_UNKNOWN = "unknown"
"""The mark of a load whose release no record tells. It matches none, so the model is loaded again once one does."""


@dataclasses.dataclass
class Gap:
    """A deployment whose committed release the replica does not serve."""

    release: str
    load: Future[None] | None = None
    error: MlflowException | None = None
    pause_s: float = 0.0
    retry_at: float = 0.0


class Loads:
    def __init__(self, target: Target) -> None:
        self._target = target
        (self._replica,) = target.server.controlled()
        self._pool = ThreadPoolExecutor(LOADS_AT_ONCE)
        self._folders: set[str] = set()
        self._in_doubt: set[str] = set()
        self.deployments: set[str] = set()
        self.gaps: dict[str, Gap] = {}

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def has_news(self) -> bool:
        return any(gap.load and gap.load.done() for gap in self.gaps.values())

    def compare(self, first: set[str]) -> None:
        """Find the gaps, and start a load for each that is due. Those of the names in `first` start first."""
        survey = self._target.repository.survey()
        records = {name: self._record(name, each.record) for name, each in survey.items()}
        self._folders = set(survey)
        self.deployments = {name for name, record in records.items() if record}
        self.gaps = {name: gap for name, gap in self.gaps.items() if name in self.deployments}
        for name in sorted(self.deployments, key=lambda name: (name not in first, name)):
            record = records[name]
            assert record
            gap = self.gaps.get(name)
            if gap and gap.load and not gap.load.done():
                continue
            if self._is_in_step(record):
                self.gaps.pop(name, None)
                continue
            if gap is None or gap.release != record.live.id:
                gap = self.gaps[name] = Gap(record.live.id)
            is_due = gap.load is None and time.monotonic() >= gap.retry_at
            gap.load = self._pool.submit(self._close, name, gap) if is_due else None

    def _record(self, name: str, data: bytes | None) -> Record | None:
        try:
            return stored.parsed(self._target.repository, name, data)
        except InvalidState:  # its model may be whole, and other replicas may be serving it
            unknown = Release(id=_UNKNOWN, mlflow_model_uri="", flavor="")
            return Record(name=name, triton_model_path="", releases=[unknown])

    def _is_in_step(self, record: Record) -> bool:
        served = control.live_config(self._replica, record.name)
        if record.live.id == _UNKNOWN:
            return bool(served)
        is_live = model_config.parameter(served, model_config.RELEASE) == record.live.id
        if not is_live or routers.is_off_stage(served, record) or record.name in self._in_doubt:
            return False
        models = (side_name(record.name, role) for role in _needed_sides(record))
        return all(control.serves(self._replica, model) is not None for model in models)

    def _close(self, name: str, gap: Gap) -> None:
        try:
            self._load_all(name)
            gap.error = None
        except MlflowException as error:
            if gap.error is None or gap.error.message != error.message:
                log.warning("%s", error.message)
            gap.error = error
            gap.pause_s = min(gap.pause_s * 2, LONGEST_PAUSE_S) or FIRST_PAUSE_S
        gap.retry_at = time.monotonic() + (gap.pause_s or FIRST_PAUSE_S)

    @translated
    def _load_all(self, name: str) -> None:
        """In this order of reads, a release that a change has loaded here is seen with its journal or its record."""
        is_serving = control.serves(self._replica, name) is not None
        repository = self._target.repository
        is_changing = repository.read(name, JOURNAL) is not None
        record = self._record(name, repository.read(name, RECORD))
        if record is None or (is_changing and is_serving):
            return
        for role in _needed_sides(record):
            self._load(record, side_name(name, role), None)
        try:
            if record.running_rollout:
                self._load(record, side_name(name, CANDIDATE), None)
        except MlflowException as error:  # the router answers without it, and the rollout counts that against it
            log.warning("%s", error.message)
        if control.serves(self._replica, name) is None or self._target.record(name) == record:
            self._load(record, name, None if is_changing else record.live.id)

    def _load(self, record: Record, model: str, release: str | None) -> None:
        """Without a release, it is the one that the stored config names."""
        before = self._stamps(record, model)
        text = self._target.repository.read(model, CONFIG)
        stored_mark = model_config.parse(text or b"", CONFIG).parameters[model_config.RELEASE].string_value
        release = release or stored_mark or _UNKNOWN
        served = control.live_config(self._replica, model)
        config = control.marked(model, release, text, is_start=not served)
        if model in self._in_doubt or not _is_served(served, config):
            control.load(self._target, self._replica, config, options.parse(None, record.live.options).timeout)
            log.info("Loaded %s of %r.", release, model)
            self._in_doubt.discard(model)
            if self._stamps(record, model) != before:
                self._in_doubt.add(model)

    def _stamps(self, record: Record, model: str) -> dict[str, str]:
        """A user's own folder is replaced in place, maybe by a change that begins and is undone during our load."""
        if record.live.generated or model != record.name:
            return {}
        stamps = self._target.repository.stamps(model)
        return {path: stamp for path, stamp in stamps.items() if "__pycache__" not in path}

    def orphans(self) -> set[str]:
        """The models of ours that are loaded, and have no folder. A router that is still loaded needs its sides."""
        without_folder = control.loaded(self._replica) - self._folders
        unknown = {each for each in without_folder if deployment_of(each) not in self.gaps}
        # A create may have come since the survey.
        return {
            each for each in unknown if control.serves(self._replica, each) and not self._target.repository.files(each)
        }

    def unload(self, model: str) -> None:
        log.info("Unloading %r, which has been deleted.", model)
        sides.unload_at_once(self._target, self._replica, model, CONTROL_TIMEOUT_S)


def _needed_sides(record: Record) -> list[str]:
    needs = {STREAMER: streamers.can_stream(record.live), LIVE: record.running_rollout is not None}
    return [role for role, is_needed in needs.items() if is_needed]


def _is_served(served: Json, config: model_config.ModelConfig) -> bool:
    wanted = {key: each.string_value for key, each in config.parameters.items()}
    return all(model_config.parameter(served, key) == wanted.get(key) for key in (model_config.RELEASE, routing.PLAN))
