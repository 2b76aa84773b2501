"""Targets, addresses, credentials and folders, from the target URI and the environment."""

from __future__ import annotations

import base64
import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import platformdirs

from .errors import InvalidInput

LOCAL_TARGET = "triton:/local"
MAX_NAME_CHARS = 128
OUR_FILES = ".mlflow-triton."
"""How the names of our locks and archives start, at the root of a repository."""
KEY_HEADER = "mlflow-triton-key"
_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443}
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


def home() -> Path:
    return _folder("MLFLOW_TRITON_HOME", platformdirs.user_data_dir("mlflow-triton"))


def cache() -> Path:
    return _folder("MLFLOW_TRITON_CACHE", platformdirs.user_cache_dir("mlflow-triton"))


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def check_name(name: object, ours: bool = True) -> str:
    """Refuse a name that is no single folder. `ours` also asks for one that every Triton can load."""
    if not isinstance(name, str) or not name.strip():
        raise InvalidInput("Model name cannot be empty. Please enter a valid name to deploy.")
    if "/" in name or "\\" in name or name.strip() in (".", ".."):
        raise InvalidInput(f"Path traversal is not allowed in model's name: {name}")
    if not name.isprintable() or (ours and not re.fullmatch(rf"[A-Za-z0-9_.-]{{1,{MAX_NAME_CHARS}}}", name)):
        raise InvalidInput(
            f"{name!r} cannot name a model. Use up to {MAX_NAME_CHARS} letters, digits, '_', '.' and '-'."
        )
    if ours and name.lower().startswith(OUR_FILES):
        raise InvalidInput(f"{name!r} cannot name a model: our own files start with {OUR_FILES!r}. Choose another.")
    return name


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int = 0
    prefix: str = ""
    login: str | None = field(default=None, repr=False)
    grpc: Address | None = None
    """The same server's gRPC address, if it is known."""
    key: str | None = field(default=None, repr=False)
    """The embedded server's key to its restricted calls."""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority if self.port else self.host}{self.prefix}"


def _not_an_address(text: str) -> InvalidInput:
    login = " In a user name or password, write , / ? # @ as %2C %2F %3F %23 %40." if "@" in text else ""
    return InvalidInput(
        f"{text.rpartition('@')[2].partition('?')[0]!r} is not a server address. Write "
        "[http://|https://]host[:port][/prefix], grpc://host:port, grpcs://host:port, sagemaker://ENDPOINT or "
        f"vertex://projects/P/locations/L/endpoints/E.{login}"
    )


def parse_address(text: str) -> Address:
    text = text.strip()
    problem = _not_an_address(text)
    scheme, _, rest = text.partition("://") if "://" in text.partition("?")[0] else ("http", "", text)
    scheme = scheme.lower()
    if scheme == "sagemaker" and re.fullmatch(r"[A-Za-z0-9-]+/?", rest):
        return Address(scheme, rest.rstrip("/"))
    if scheme == "vertex" and re.fullmatch(r"projects/[\w.:-]+/locations/[a-z0-9-]+/endpoints/[\w-]+", rest):
        return Address(scheme, rest)
    try:
        url = urlsplit(f"//{rest}")
        port = url.port
    except ValueError:
        raise problem from None  # the cause could hold a password
    if scheme not in _PORTS or not url.hostname or not re.fullmatch(r"[\x21-\x7e]+", rest):
        raise problem
    # In "me:4711/x@host", the start of a password would be taken for the port. A prefix such as /@team is none.
    if ":" in url.netloc and re.search(r"[^/]@", rest[len(url.netloc) :]):
        raise problem
    login = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else None
    address = Address(scheme, url.hostname, port or _PORTS[scheme], url.path.rstrip("/"), login)
    if not url.query:
        return address
    named = re.fullmatch(r"grpc=(?:([0-9]{1,5})|(grpcs?://[^?]+))", url.query)
    if not named or not scheme.startswith("http"):
        raise InvalidInput(
            f"Only ?grpc=PORT or ?grpc=grpc[s]://host:port may follow an HTTP address, such as {address}."
        )
    host = address.authority.rpartition(":")[0]
    grpc = parse_address(named[2] or f"{scheme.replace('http', 'grpc')}://{host}:{named[1]}")
    return replace(address, grpc=replace(grpc, login=login))


def address_text(target_uri: str) -> str:
    """The addresses of a target, as they were typed."""
    if target_uri.rstrip(":/") == "triton":
        return os.environ.get("TRITON_URL", "").strip() or "localhost:8000"
    if not target_uri.startswith("triton:/"):
        shown = target_uri.rpartition("@")[2]
        raise InvalidInput(f"{shown!r} is not a target. Use triton, triton://ADDRESS or {LOCAL_TARGET}.")
    return target_uri.removeprefix("triton:/").removeprefix("/")


def _has_name_alone(address: str) -> bool:
    login = address.rpartition("://")[2].rpartition("@")[0]
    return bool(login) and ":" not in login


def addresses(target_uri: str) -> list[Address] | None:
    """The replicas that a target names, or None for the embedded server."""
    if target_uri.rstrip("/") == LOCAL_TARGET:
        return None
    text = address_text(target_uri)
    parts = text.strip(", ").split(",")
    # After a comma, "word@host" is the end of a password, unless the replica before it also has a name alone.
    for before, part in itertools.pairwise(parts):
        if _has_name_alone(part) and "://" not in part and not _has_name_alone(before):
            raise _not_an_address(text)
    try:
        return [parse_address(part) for part in parts]
    except InvalidInput:
        if len(parts) > 1 and "@" in text:  # the part at fault may be a piece of a password
            raise _not_an_address(text) from None
        raise


@dataclass(frozen=True)
class Access:
    """How to reach and authenticate to a server."""

    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_cert: str | None = None
    client_cert: str | None = None
    client_key: str | None = None

    @classmethod
    def from_environment(cls, address: Address) -> Access:
        get = os.environ.get
        headers = _extra_headers(get("TRITON_HEADERS", "").strip())
        login = address.login or (get("TRITON_USERNAME") and f"{get('TRITON_USERNAME')}:{get('TRITON_PASSWORD', '')}")
        if get("TRITON_TOKEN"):
            headers["Authorization"] = f"Bearer {get('TRITON_TOKEN', '').strip()}"
        elif login:
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        if address.key:
            headers[f"triton-grpc-protocol-{KEY_HEADER}" if address.scheme == "grpc" else KEY_HEADER] = address.key
        files = [_file(name) for name in ("TRITON_CA_CERT", "TRITON_CLIENT_CERT", "TRITON_CLIENT_KEY")]
        return cls(check_headers(headers), *files)


def _file(variable: str) -> str | None:
    path = os.path.expanduser(os.environ.get(variable, ""))
    if path and not os.path.isfile(path):
        raise InvalidInput(f"{variable} must be the path of a PEM file, and no such file exists.")
    return path or None


def _extra_headers(text: str) -> dict[str, str]:
    try:
        if text.startswith("{"):
            return dict(json.loads(text))
        pairs = (item.split("=", 1) for item in text.split(",") if item.strip())
        return {name.strip(): value.strip() for name, value in pairs}
    except ValueError:
        raise InvalidInput('TRITON_HEADERS must be name=value,name=value or {"name": "value"}.') from None


def check_headers(headers: Mapping[str, object]) -> dict[str, str]:
    for position, (name, value) in enumerate(headers.items(), 1):
        if not (_HEADER_NAME.fullmatch(str(name)) and _HEADER_VALUE.fullmatch(str(value))):
            raise InvalidInput(f"Header {position} has a line break or another character that HTTP forbids.")
        if str(name).lower() in ("content-length", "transfer-encoding", "inference-header-content-length"):
            raise InvalidInput(f"The header {name} is set from the body, and cannot be given.")
    return {str(name): str(value) for name, value in headers.items()}


def number(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        value = float(text) if text else default
    except ValueError:
        value = 0
    if not 0 < value < float("inf"):
        raise InvalidInput(f"{variable} must be a positive number, not {text!r}.")
    return value
