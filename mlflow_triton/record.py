"""What we store beside a model: its record, the journal of a change in progress, and the changes that failed."""

from __future__ import annotations

import datetime as dt
import json
import re
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import Self

from .errors import InvalidInput, InvalidState
from .runtime.routing import Stage

FORMAT_VERSION = 1
ROLLOUT_FORMAT = 2
"""A record and a journal have it only during a rollout, which a reader of format 1 would take for an edit by hand."""
WEIGHTS_FORMAT = 3
"""A record has it if a release's weights are stored once. A writer of an earlier format would remove them."""
RECORD = "mlflow-meta.json"
JOURNAL = "mlflow-pending.json"
FAILURES = "failures.json"
CONFIG = "config.pbtxt"
ARCHIVE = "mlflow-releases"  # Triton guesses a backend from the first folder by name, so digits must lead
KEPT_RELEASES = 5
MAX_NAME_CHARS = 128
OUR_FILES = ".mlflow-triton."
"""How the names of our own files start, at the root of a repository."""
ROUTER = "mlflow_rollout"
"""How the names of a router's files start, in a version folder."""
LIVE = "live"
CANDIDATE = "candidate"
STREAMER = "streamer"

Files = dict[str, Path | bytes]
"""A model folder: the source or the content of each path. A path that ends in "/" is an empty folder."""

_RELEASE_PATH = re.compile(r"1/(r[0-9]+-[0-9a-f]{8})(/|\.py$)")
_ROUTER_PATH = re.compile(rf"[0-9]+/(__pycache__/)?{ROUTER}\.[^/]+")
_SIDE = re.compile(rf"{re.escape(OUR_FILES)}(.+)\.({LIVE}|{CANDIDATE}|{STREAMER})")
M = TypeVar("M", bound=BaseModel)


class EarlierChange(BaseModel):
    """A time at which a release was made live, before a rollback made it live again."""

    action: str
    deployed_at: str | None = None
    deployed_by: str | None = None


class Release(BaseModel):
    model_config = ConfigDict(frozen=True)

    id: str
    mlflow_model_uri: str
    flavor: str
    requested_flavor: str | None = None
    resolved_uri: str | None = None
    model_version: str | None = None
    model_id: str | None = None
    digest: str | None = None
    options: dict[str, Any] = {}
    deployed_at: str | None = None
    deployed_by: str | None = None
    action: str = "found"
    earlier_changes: list[EarlierChange] = []
    """The latest first."""
    generated: bool = False
    """Whether its files have a folder of their own, which its config selects."""
    fingerprint: str | None = None
    """Of the model's folder as we left it, to notice changes made by hand."""
    files_digest: str | None = None
    """Of the files that are kept for a rollback. Records of the first released version lack it."""
    weights_stamp: str | None = None
    """Changes with each write to its weights in the model's folder, if they are kept apart."""
    interface: dict[str, str] = {}
    details: dict[str, Any] = {}

    @property
    def uri(self) -> str:
        """Its model, as exactly as that is known."""
        return self.resolved_uri or self.mlflow_model_uri

    @property
    def weights(self) -> list[str]:
        """The ids under which its weights are kept apart from it, as layouts/weights.py gives them."""
        return self.details.get("weights", [])

    @property
    def is_found(self) -> bool:
        """Whether someone else wrote its files: NVIDIA's plugin, or a person."""
        return self.id.endswith("-found")


class Tally(BaseModel):
    """What one process of a router has seen, as runtime/router/tally.py counts it."""

    counts: dict[str, int] = {}
    live_steps: dict[int, int] = {}
    candidate_steps: dict[int, int] = {}
    gaps: dict[str, int] = {}
    last_error: str = ""


class StageRun(BaseModel):
    stage: Stage
    started_at: str
    tallies: dict[str, Tally] = {}
    """By process, so that a restart loses only what was not yet collected."""


class Router(BaseModel):
    """What stays the same through all stages."""

    config: str
    """Without its plan."""
    replaced_config: str | None
    """The live release's own."""
    version: int
    max_waiting: int
    max_rows: int
    ports: dict[str, list[dict[str, Any]]] | None


class Rollout(BaseModel):
    state: Literal["running", "promoted", "aborted"] = "running"
    live: str
    """The id of the release that the candidate is compared with."""
    candidate: Release
    runs: list[StageRun] = Field(min_length=1)
    """The stages so far, the current one last."""
    router: Router
    reason: str = ""
    ended_at: str | None = None
    is_held: bool = False
    """Whether sync must not try the aborted candidate again."""
    is_reported: bool = False
    run_id: str | None = None

    @property
    def stage(self) -> Stage:
        return self.runs[-1].stage


class Record(BaseModel):
    name: str
    triton_model_path: str
    releases: list[Release]
    """The live one first, then the others by when they were last live."""
    serial: int = 0
    rolled_back_from: str | None = None
    """The resolved URI of the last create or update, if a rollback has replaced it."""
    managed_by: str | None = None
    rollout: Rollout | None = None
    """The latest."""

    @property
    def running_rollout(self) -> Rollout | None:
        return self.rollout if self.rollout and self.rollout.state == "running" else None

    @property
    def format_version(self) -> int:
        if any(release.weights for release in self.kept):
            return WEIGHTS_FORMAT
        return ROLLOUT_FORMAT if self.running_rollout else FORMAT_VERSION

    @property
    def kept(self) -> list[Release]:
        """The releases whose files are archived."""
        candidates = [self.running_rollout.candidate] if self.running_rollout else []
        return [*self.releases, *candidates]

    @property
    def live(self) -> Release:
        return self.releases[0]

    def with_release(self, release: Release) -> Record:
        """The record with `release` in place of the one that has its id."""
        releases = [release if each.id == release.id else each for each in self.releases]
        return self.model_copy(update={"releases": releases})

    def dumps(self) -> bytes:
        nvidia = {
            "name": self.name,
            "triton_model_path": self.triton_model_path,
            "mlflow_model_uri": self.live.mlflow_model_uri,
            "flavor": self.live.flavor,
        }
        fields = self.model_dump(exclude=None if self.rollout else {"rollout"})
        return json.dumps({**nvidia, "format_version": self.format_version, **fields}, indent=2).encode()

    @classmethod
    def loads(cls, data: bytes, where: str) -> Record:
        fields = _parse(data, where, WEIGHTS_FORMAT)
        if "format_version" not in fields:  # written by NVIDIA's plugin
            found = {key: str(fields[key]) for key in ("mlflow_model_uri", "flavor") if key in fields}
            fields = {"triton_model_path": "", **fields, "releases": [{"id": "r0-found", **found}]}
        record = _validate(cls, fields, where)
        if not record.releases:
            raise InvalidState(f"{where} lists no release. Restore it, or delete the deployment.")
        return record


class NewerFormat(InvalidState):
    """A stored file is not damaged, but this version cannot read it, and must not replace it."""


class Failure(BaseModel):
    """An update, a rollback or a rollout that did not go live."""

    action: str
    model_uri: str
    error: str = ""
    attempted_at: str
    attempted_by: str
    times: int = 1
    """How often it failed in this way, with nothing else between."""
    live_release: str


class _JsonFile(BaseModel):
    format_version: int = FORMAT_VERSION
    newest_format: ClassVar[int] = FORMAT_VERSION

    def dumps(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2).encode()

    @classmethod
    def loads(cls, data: bytes, where: str) -> Self:
        return _validate(cls, _parse(data, where, cls.newest_format), where)


class Failures(_JsonFile):
    """A deployment's failed attempts, the latest first. They lie outside its folder, which a failure must not alter."""

    attempts: list[Failure] = []


class Journal(_JsonFile):
    """Enough to finish or undo a change. The record tells which: writing it is the commit."""

    new: str | None = None
    new_files: list[str] = []
    old: str | None = None
    old_files: list[str] = []
    old_config: str | None = None
    overwrites: bool = False
    is_of_rollout: bool = False
    newest_format: ClassVar[int] = ROLLOUT_FORMAT

    def model_post_init(self, context: Any) -> None:
        if self.is_of_rollout:
            self.format_version = ROLLOUT_FORMAT


def check_name(name: object, ours: bool = True) -> str:
    """Refuse a name that is no single folder. `ours` also asks for one that every Triton can load."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidInput("Model name cannot be empty. Please enter a valid name to deploy.")
    if "/" in name or "\\" in name or name.strip() in (".", ".."):
        hint = ". Give the deployment's name, and not its model's URI." if ":/" in name else ""
        raise InvalidInput(f"Path traversal is not allowed in model's name: {name}{hint}")
    if not name.isprintable() or (ours and not re.fullmatch(rf"[A-Za-z0-9_.-]{{1,{MAX_NAME_CHARS}}}", name)):
        raise InvalidInput(
            f"{name!r} cannot name a model. Use up to {MAX_NAME_CHARS} letters, digits, '_', '.' and '-'."
        )
    if ours and name.lower().startswith(OUR_FILES):
        raise InvalidInput(f"{name!r} cannot name a model: our own files start with {OUR_FILES!r}. Choose another.")
    return name


def release_of(path: str) -> str | None:
    """The release whose own folder holds this path of a model's folder, if there is one."""
    found = _RELEASE_PATH.match(path)
    return found[1] if found else None


def is_router_file(path: str) -> bool:
    return _ROUTER_PATH.fullmatch(path) is not None


def side_name(name: str, role: str) -> str:
    """The name of a model beside a deployment: its STREAMER, or its LIVE or CANDIDATE release during a rollout."""
    return f"{OUR_FILES}{name}.{role}"


def deployment_of(model: str) -> str:
    """The deployment whose side a model is, or else the model itself."""
    found = _SIDE.fullmatch(model)
    return found[1] if found else model


def shown_name(model: str) -> str:
    """For a message."""
    found = _SIDE.fullmatch(model)
    if found is None:
        return repr(model)
    return f"the {found[2]}{'' if found[2] == STREAMER else ' release'} of {found[1]!r}"


def content(files: Files, path: str) -> bytes | None:
    source = files.get(path)
    return source if source is None or isinstance(source, bytes) else source.read_bytes()


def config_text(config: bytes | None) -> str | None:
    """A config as a journal or a record holds it, whatever its encoding."""
    return None if config is None else config.decode(errors="surrogateescape")


def config_bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="surrogateescape")


def now() -> str:
    return dt.datetime.now(dt.timezone.utc).isoformat(timespec="seconds")


def _parse(data: bytes, where: str, newest: int) -> dict[str, Any]:
    try:
        fields = dict(json.loads(data))
        newer = fields.get("format_version", 0) > newest
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidState(f"{where} is damaged ({error}). Restore it, or delete the deployment.") from error
    if newer:
        raise NewerFormat(f"{where} was written by a newer mlflow-triton. Upgrade this one.")
    return fields


def _validate(kind: type[M], fields: dict[str, Any], where: str) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise InvalidState(f"{where} is damaged ({problem}). Restore it, or delete the deployment.") from error
