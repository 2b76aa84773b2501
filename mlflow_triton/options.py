"""The deployment options. The help, docs/options.md, validation and the record all come from this one declaration."""

from __future__ import annotations

import logging
import os
import re
import textwrap
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import ErrorDetails

from . import worker_options
from .errors import InvalidInput, unknown_name
from .runtime.addresses import S3_ADDRESS
from .runtime.redaction import redact
from .runtime.routing import SHADOW, Stage

log = logging.getLogger(__name__)

PATHS = ("config", "compile_data", "log_requests")
_NO_PATH = re.compile(r"|true|false|yes|no|on|off|none|0|1|\w{2,}:/.*", re.IGNORECASE | re.DOTALL)
MODEL_DEFAULTS = "triton_options"
"""The key in a model's metadata under which it can bring options of its own."""
MODEL_MAY_SET = (
    *("env", "max_batch_size", "max_queue_delay_us", "max_queue_size", "instances", "device", "gpus", "threads"),
    *("inter_op_threads", "tolerance", "timeout", "predict_timeout", "check_example", "version"),
    *("concurrency", "idle_timeout"),
)
"""The options that tune how a model is served. None makes this machine read a file or run the model's code."""
GATES = ("min_requests", "max_error_rate", "max_slowdown", "max_disagreement")
_NEVER_QUOTED = ("env_vars", "secrets", "model_config")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    env: str = Field(
        default="build",
        description="The environment of a pyfunc model. With build, the server installs the model's requirements. "
        "With packed, the wheels are shipped, for a server with no network. It can also be the path of a Python on "
        "the server.",
    )
    architecture: Literal["x86_64", "aarch64"] | None = Field(
        default=None, description="The server's processor for env=packed, x86_64 or aarch64. It is guessed if not set."
    )
    max_batch_size: int | None = Field(
        default=None,
        ge=0,
        lt=2**31,
        description="The most rows in one call of the model. 0 turns dynamic batching off. It is on by default "
        "for scikit-learn, XGBoost, LightGBM and CatBoost, and for ONNX models whose rows prove independent.",
    )
    max_queue_delay_us: int | None = Field(
        default=None,
        ge=0,
        lt=2**63,
        description="The microseconds that a request may wait for others to join its batch. By default, none.",
    )
    max_queue_size: int | None = Field(
        default=None,
        ge=0,
        lt=2**32,
        description="The requests that may wait for the model. Any more get 503. The default, 0, is no limit.",
    )
    instances: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="The copies of the model that run at once, on the CPU or on each GPU. By default, Triton decides: "
        "usually 1, and 2 for onnxruntime on the CPU.",
    )
    concurrency: int | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="The calls of a pyfunc model that run at once in one worker, each on a thread. By default, 16 for "
        "ChatModel, ChatAgent, ResponsesAgent and LangChain, and else 1.",
    )
    idle_timeout: float | None = Field(
        default=None,
        gt=0,
        le=1e6,
        description="The seconds without a request after which a pyfunc model's worker exits. The next request starts "
        "it again. By default, it stays.",
    )
    device: Literal["auto", "cpu", "gpu"] = Field(
        default="auto",
        description="Where the model runs: auto, cpu or gpu. With auto, scikit-learn and the like stay on the CPU, and "
        "other models use every GPU that the server has.",
    )
    gpus: list[Annotated[int, Field(ge=0, lt=2**31)]] | None = Field(
        default=None, min_length=1, description="The GPUs to use, as the server numbers them, such as 0,1."
    )
    threads: int | None = Field(
        default=None,
        ge=1,
        le=4096,
        description="The threads inside one operation. By default, the model's library decides.",
    )
    inter_op_threads: int | None = Field(
        default=None, ge=1, le=4096, description="The operations that run side by side."
    )
    compile: Literal["onnx", "auto"] | None = Field(
        default=None,
        description="With onnx, a scikit-learn, XGBoost, LightGBM or PyTorch model is converted, checked against "
        "its own answers, and served with no worker. With auto, it stays in a worker, which answers each size of "
        "request with the fastest engine that passes the check.",
    )
    compile_data: str | None = Field(
        default=None,
        description="A file of rows, or a request log, on which to check a compiled model instead of the input "
        "example.",
    )
    tolerance: float = Field(
        default=1e-4,
        ge=0,
        description="How far the numbers of a compiled model, or of a rollout's candidate, may differ. For a number "
        "larger than 1, it is a share of that number.",
    )
    env_vars: dict[str, str] | None = Field(
        default=None,
        description="Environment variables for this pyfunc model alone, as A=1,B=2 or a dict. They are stored in the "
        "record.",
    )
    secrets: dict[str, str] | None = Field(
        default=None,
        description="Variables whose values the server reads, as NAME=file:/path or NAME=env:VARIABLE. Only those "
        "references are stored.",
    )
    config_overrides: dict[str, Any] | None = Field(
        default=None,
        alias="model_config",  # pydantic keeps that name for itself
        description="Values that replace those of the model_config which the model was logged with, as JSON or a dict.",
    )
    rollout: str | None = Field(
        default=None,
        description="The stages that an update goes through, such as shadow,10,50. A number is the percentage of the "
        "requests that the candidate answers. By default, an update takes all requests at once.",
    )
    min_requests: int = Field(
        default=200, ge=1, le=10**9, description="The requests that a candidate must have seen in a stage to pass it."
    )
    max_error_rate: float = Field(
        default=0.01,
        ge=0,
        le=1,
        description="The share of those requests that may fail on the candidate and not on the live release.",
    )
    max_slowdown: float = Field(
        default=2, gt=0, description="The limit on the candidate's 95th percentile of time over the live release's."
    )
    max_disagreement: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="The share of the rows for which the candidate's answer may differ beyond tolerance. By default, "
        "there is no limit, since a new model should differ.",
    )
    log_requests: str | None = Field(
        default=None,
        description="A folder on the server, or an s3:// prefix, to which a pyfunc model's requests and answers are "
        "written as Parquet files.",
    )
    log_sample: float = Field(default=1, ge=0, le=1, description="The share of the requests that log_requests gets.")
    metrics: bool = Field(
        default=True, description="Count and time a pyfunc model's requests, for Triton's metrics port and status."
    )
    config: str | None = Field(
        default=None, description="The path of a config.pbtxt to use instead of the generated one."
    )
    timeout: float = Field(
        default=1800,
        gt=0,
        le=1e6,
        description="The seconds to wait for the load, which includes building the environment.",
    )
    predict_timeout: float = Field(
        default=120,
        gt=0,
        le=1e6,
        description="The seconds after which a pyfunc model counts as hung, and is restarted.",
    )
    check_example: bool = Field(default=True, description="Refuse a model that fails on its own input example.")
    show_example: bool = Field(
        default=True,
        description="Put the input example into the model's config, from which the gateway's /docs shows it. Every "
        "caller can then read it.",
    )
    overwrite: bool = Field(
        default=False,
        description="Let a create replace a model that was put into the repository by hand. The old model is kept for "
        "a rollback. An update does not keep this option.",
    )
    dry_run: bool = Field(default=False, description="Print and return the plan, and change nothing.")
    version: Any = Field(default=None, description="It is ignored. Scripts for NVIDIA's plugin pass it.")

    @field_validator("env_vars", mode="before")
    @classmethod
    def _read_variables(cls, given: Any) -> Any:
        return given if given is None else worker_options.variables(given)

    @field_validator("secrets", mode="before")
    @classmethod
    def _read_secrets(cls, given: Any, info: ValidationInfo) -> Any:
        references = given if given is None else worker_options.secret_references(given)
        if both := sorted((references or {}).keys() & (info.data.get("env_vars") or {}).keys()):
            raise ValueError(f"env_vars sets {both[0]} too")
        return references

    @field_validator("config_overrides", mode="before")
    @classmethod
    def _read_overrides(cls, given: Any) -> Any:
        return given if given is None else worker_options.config_overrides(given)

    @field_validator("gpus", mode="before")
    @classmethod
    def _split_gpus(cls, given: Any) -> Any:
        return str(given).strip("[], ").split(",") if isinstance(given, (str, int)) else given

    @field_validator("gpus")
    @classmethod
    def _order_gpus(cls, gpus: list[int] | None, info: ValidationInfo) -> list[int] | None:
        if gpus and info.data.get("device") == "cpu":
            raise ValueError("device=cpu uses no GPU. Reset one of the two, with gpus= or device=")
        return gpus and sorted(set(gpus))

    @field_validator("rollout", mode="before")
    @classmethod
    def _check_stages(cls, given: Any) -> Any:
        text = ",".join(map(str, given)) if isinstance(given, (list, tuple)) else str(given)
        words = re.findall(r"[^\s,;%'\"\[\]]+", text.lower())
        if given is None or not words:
            return None
        shares = words[1:] if words[0] == SHADOW else words
        if not all(re.fullmatch(r"[0-9]{1,3}", word) and 1 <= int(word) <= 100 for word in shares):
            raise ValueError(
                "write shadow, or whole percentages from 1 to 100, or both, as in shadow,10,50. An empty value turns "
                "rollouts off"
            )
        numbers = [int(word) for word in shares]
        if numbers != sorted(set(numbers)):
            raise ValueError("each percentage must be larger than the one before")
        return ",".join([*words[: len(words) - len(shares)], *map(str, numbers)])

    @field_validator("log_requests")
    @classmethod
    def _folder_or_s3(cls, address: str | None) -> str | None:
        if address and not (os.path.isabs(address) or S3_ADDRESS.fullmatch(address)):
            raise ValueError(
                "it must be a path or s3://bucket/prefix, and credentials go in the server's variables. An empty "
                "value turns the log off"
            )
        if address and (not address.isprintable() or redact(address) != address):
            raise ValueError("it holds a control character or a secret")
        return address

    @property
    def stages(self) -> list[Stage]:
        """Those of the option rollout."""
        return [SHADOW if word == SHADOW else int(word) for word in self.rollout.split(",")] if self.rollout else []

    def stored(self) -> dict[str, Any]:
        """What a later update inherits."""
        return self.model_dump(by_alias=True, exclude_unset=True, exclude={"dry_run", "overwrite", "version"})

    def effective(self) -> dict[str, Any]:
        """What shapes a release."""
        return self.model_dump(exclude={"dry_run", "overwrite", "version", "timeout", "rollout", *GATES})

    def of_rollout(self) -> dict[str, Any]:
        """What shapes the way to a release."""
        return self.model_dump(include={"rollout", *GATES})


FIELDS = {field.alias or name: field for name, field in Options.model_fields.items()}
"""By the names that users give."""


def is_path(key: str, value: object) -> bool:
    """Whether an option's value names a file or a folder, and is no URL or switch."""
    return key in PATHS and isinstance(value, str) and not _NO_PATH.fullmatch(value)


def parse(given: Mapping[str, Any] | None, inherited: Mapping[str, Any] | None = None) -> Options:
    """Read `-C key=value` pairs over those of the live release. An empty value resets an option."""
    if not isinstance(given or {}, Mapping):
        raise InvalidInput(f"config must be a dict of options, not {type(given).__name__}.")
    given = {key: os.fspath(item) if isinstance(item, os.PathLike) else item for key, item in (given or {}).items()}
    for key in given:
        if key not in FIELDS:
            raise InvalidInput(
                f"{unknown_name('option', key, list(FIELDS))} See `mlflow-triton deploy --list-options`."
            )
    if "version" in given and inherited is None:
        log.warning("The option 'version' is ignored. Put the version in the model URI: models:/NAME/VERSION.")
    for key in PATHS:
        if is_path(key, given.get(key)):
            given[key] = os.path.abspath(os.path.expanduser(given[key]))
    merged = {key: item for key, item in {**(inherited or {}), **given}.items() if item not in (None, "")}
    try:
        return Options(**merged)
    except ValidationError as error:
        # The cause would quote every value.
        raise InvalidInput(f"Bad option {'; '.join(map(_problem, error.errors()))}.") from None


def _problem(error: ErrorDetails) -> str:
    key = error["loc"][0]
    given = key if key in _NEVER_QUOTED else f"{key}={error['input']!r}"
    return f"{given}: {error['msg'].removeprefix('Value error, ')}"


def over_model_defaults(chosen: Options, metadata: Mapping[str, Any]) -> Options:
    """A model can tune how it is served, but not make this machine read a file or run its code."""
    given = (metadata.get(MODEL_DEFAULTS) if isinstance(metadata, Mapping) else None) or {}
    if not isinstance(given, Mapping):
        raise InvalidInput(f"The model's metadata must have a dict under {MODEL_DEFAULTS}. Log it again.")
    defaults = dict(given)
    forbidden = sorted(defaults.keys() & FIELDS.keys() - set(MODEL_MAY_SET))
    if forbidden or (chosen.compile and "env" in defaults and "env" not in chosen.stored()):
        raise InvalidInput(f"The model's metadata sets {forbidden or ['env']}, which only you can. Log it without.")
    if chosen.max_batch_size == 0:
        defaults = {
            key: value for key, value in defaults.items() if key not in ("max_batch_size", "max_queue_delay_us")
        }
    if chosen.device == "cpu" or chosen.gpus:
        defaults = {key: value for key, value in defaults.items() if key not in ("device", "gpus")}
    return parse({**defaults, **chosen.stored(), "dry_run": chosen.dry_run})


def describe() -> str:
    paragraphs = []
    for name, field in FIELDS.items():
        default = "" if field.default is None else f" Default: {str(field.default).lower()}."
        text = f"{field.description}{default}"
        paragraphs.append(textwrap.fill(text, 100, initial_indent=f"  {name:<20}", subsequent_indent=" " * 22))
    return "\n".join(paragraphs)
