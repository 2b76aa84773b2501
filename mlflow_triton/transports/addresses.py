"""Target URIs, and the addresses of the replicas that they name."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from ..errors import InvalidInput

LOCAL_TARGET = "triton:/local"
_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443}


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


def address_text(target_uri: str, default: str) -> str:
    """The addresses of a target, as they were typed. The bare target `triton` stands for `default`."""
    if target_uri.rstrip(":/") == "triton":
        return default
    if not target_uri.startswith("triton:/"):
        shown = target_uri.rpartition("@")[2]
        raise InvalidInput(f"{shown!r} is not a target. Use triton, triton://ADDRESS or {LOCAL_TARGET}.")
    return target_uri.removeprefix("triton:/").removeprefix("/")


def _has_name_alone(address: str) -> bool:
    login = address.rpartition("://")[2].rpartition("@")[0]
    return bool(login) and ":" not in login


def parse_target(target_uri: str, default: str) -> list[Address] | None:
    """The replicas that a target names, or None for the embedded server."""
    if target_uri.rstrip("/") == LOCAL_TARGET:
        return None
    text = address_text(target_uri, default)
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
