"""What a client takes from its environment. docs/variables.md is generated from this declaration."""

from __future__ import annotations

import functools
import getpass
import json
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import platformdirs
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, field_validator

from .errors import InvalidInput, unknown_name

_ABOUT_THIS_PACKAGE = ("home", "user", "experiment", "webhook_secret", "gateway_token")
_LOGIN = {"token", "username", "password", "headers"}
_CERTIFICATE = {"client_cert", "client_key"}
_AWS_LOGIN = {"aws_profile", "aws_access_key_id", "aws_secret_access_key", "aws_session_token"}
_KEEPS_SPACES = ("username", "password", "webhook_secret")
_OWN_DEFAULTS: set[str] = set()

FullPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


def home() -> Path:
    """The folder of the embedded server, unless a client's settings name another."""
    return _folder("MLFLOW_TRITON_HOME", platformdirs.user_data_dir("mlflow-triton"))


def cache() -> Path:
    """The folder of downloads and environments. The whole process shares it, so it is no field of Settings."""
    return _folder("MLFLOW_TRITON_CACHE", platformdirs.user_cache_dir("mlflow-triton"))


def set_defaults(**variables: str) -> None:
    """Set those of MLflow's variables that the user has not, for this command alone."""
    for name in variables.keys() - os.environ.keys():
        os.environ[name] = variables[name]
        _OWN_DEFAULTS.add(name)


def without_defaults(variables: dict[str, str]) -> dict[str, str]:
    """The variables for a server, whose models must not depend on the command that happened to start it."""
    return {name: value for name, value in variables.items() if name not in _OWN_DEFAULTS}


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def _this_user() -> str:
    try:
        name = getpass.getuser()
    except (KeyError, OSError):  # a container can run under a user id that has no name
        name = f"uid {os.getuid()}"
    return f"{name}@{socket.gethostname()}"


class Settings(BaseModel):
    """The address, the credentials and the defaults of one client.

    Each field that you do not pass is read from its environment variable, once, when the object is made. If you
    pass any part of a login, no other part of it is taken from the environment. A pickle holds only the fields that
    you passed, and the others are read where it is opened.

    Raises:
        InvalidInput: A field is unknown, or its value is not valid.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    url: str = Field(
        default="localhost:8000",
        repr=False,
        description="The address of the target `triton`. Commas separate replicas.",
    )
    model_repo: str | None = Field(
        default=None,
        description="The server's model repository as this machine sees it: a folder or an `s3://` address. "
        "Predicting needs none.",
    )
    token: str | None = Field(default=None, repr=False, description="A bearer token. It replaces a user name.")
    username: str | None = Field(default=None, description="The user name for basic authentication.")
    password: str | None = Field(default=None, repr=False, description="The password for basic authentication.")
    headers: dict[str, str | bool | int | float] = Field(
        default={},
        repr=False,
        description="Headers for every call. The variable holds `name=value,name=value` or a JSON object.",
    )
    ca_cert: FullPath | None = Field(default=None, description="A PEM file with the authority that signed the server.")
    client_cert: FullPath | None = Field(default=None, description="A PEM file with the client's certificate.")
    client_key: FullPath | None = Field(default=None, description="A PEM file with the client's unencrypted key.")
    timeout: float = Field(default=300, gt=0, description="The seconds that a prediction may take, with its retries.")
    shared_memory: bool = Field(
        default=True, description="Whether large tensors may use shared memory. `off`, `0` or `false` forbids it."
    )
    control_mode: Literal["explicit", "poll", "none"] | None = Field(
        default=None, description="Set it to `poll` if the server polls its repository, since Triton does not say so."
    )
    vertex_url: str | None = Field(default=None, repr=False, description="A dedicated or private host for Vertex AI.")
    vertex_key: FullPath | None = Field(
        default=None,
        description="A service account's key file for Vertex AI. Without it, Google's default credentials apply.",
    )
    aws_profile: str | None = Field(
        default=None,
        description="The AWS profile for the repository, a transform's files and SageMaker. Without it or the keys "
        "below, boto3's usual sources apply.",
    )
    aws_access_key_id: str | None = Field(default=None, description="The AWS key id for the same.")
    aws_secret_access_key: str | None = Field(default=None, repr=False, description="The secret of that key.")
    aws_session_token: str | None = Field(default=None, repr=False, description="The session token of that key.")
    aws_region: str | None = Field(default=None, description="The AWS region for the same.")
    home: FullPath = Field(
        default_factory=home,
        description="The folder of the embedded server, with its repository and its log. The default is "
        "`~/.local/share/mlflow-triton`.",
    )
    user: str = Field(
        default_factory=_this_user,
        max_length=200,
        description="Whom the history names for a change. The default is `USER@HOST`.",
    )
    experiment: str | None = Field(
        default=None,
        description="The MLflow experiment that gets a run for each rollout. The default is `mlflow-triton rollouts`.",
    )
    webhook_secret: str | None = Field(
        default=None, repr=False, description="The secret with which MLflow signs its webhooks to sync."
    )
    gateway_token: str | None = Field(
        default=None, repr=False, description="The bearer token that the gateway requires of its callers."
    )

    if not TYPE_CHECKING:  # type checkers keep the signature that pydantic derives from the fields

        def __init__(self, **given: Any) -> None:
            try:
                super().__init__(**{**_from_environment(given), **given})
            except ValidationError as error:
                raise _bad_setting(error, given) from None  # the cause would show a secret's value
            self.model_fields_set.intersection_update(given)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Settings, **self.model_dump(exclude_unset=True)), ()

    @staticmethod
    def variable(field: str) -> str:
        """The environment variable of a field."""
        return f"{'MLFLOW_' if field in _ABOUT_THIS_PACKAGE else ''}TRITON_{field.upper()}"

    def aws_session(self) -> dict[str, str | None]:
        """The arguments of a boto3 session."""
        keys = self.model_dump(include=_AWS_LOGIN - {"aws_profile"})
        return {**keys, "profile_name": self.aws_profile, "region_name": self.aws_region}

    @field_validator("model_repo", mode="before")
    @classmethod
    def _path_as_text(cls, given: Any) -> Any:
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @field_validator("headers", mode="before")
    @classmethod
    def _parse_headers(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        try:
            if given.startswith("{"):
                return json.loads(given)
            pairs = (item.split("=", 1) for item in given.split(",") if item.strip())
            return {name.strip(): value.strip() for name, value in pairs}
        except ValueError:
            raise InvalidInput('TRITON_HEADERS must be name=value,name=value or {"name": "value"}.') from None

    @field_validator("shared_memory", mode="before")
    @classmethod
    def _on_unless_off(cls, given: Any) -> Any:
        return given.lower() not in ("off", "0", "false") if isinstance(given, str) else given

    @field_validator("control_mode", mode="before")
    @classmethod
    def _lower_case(cls, given: Any) -> Any:
        return given.lower() if isinstance(given, str) else given


def _from_environment(given: dict[str, Any]) -> dict[str, str]:
    """The fields whose variables are set. An empty variable counts as unset."""
    left_out = {field for login in (_LOGIN, _CERTIFICATE, _AWS_LOGIN) if login & given.keys() for field in login}
    if re.search(r"[^/]@", str(given.get("url"))):  # a login in the address
        left_out |= _LOGIN
    found = {}
    for field in Settings.model_fields.keys() - left_out:
        text = os.environ.get(Settings.variable(field), "")
        if text.strip():
            found[field] = text if field in _KEEPS_SPACES else text.strip()
    return found


def _bad_setting(error: ValidationError, given: dict[str, Any]) -> InvalidInput:
    first = error.errors()[0]
    field = str(first["loc"][0])
    if field not in Settings.model_fields:
        return InvalidInput(unknown_name("setting", field, list(Settings.model_fields)))
    source = f"The setting {field}" if field in given else Settings.variable(field)
    value = f", not {first['input']!r}" if Settings.model_fields[field].repr else ""
    return InvalidInput(f"{source} is not valid: {first['msg']}{value}.")


class Address:
    """Holds the fields of an address in a client that version 1.0 pickled, which names this class."""
