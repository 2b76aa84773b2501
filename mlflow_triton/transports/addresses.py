"""Target URIs, and the addresses of the replicas that they name."""

from __future__ import annotations

import dataclasses
import itertools
import re
from urllib.parse import unquote, urlsplit

from ..errors import InvalidInput
from .discovery import DNS
from .protocol import Address
from .schemes import SCHEMES, address_forms

LOCAL_TARGET = "triton:/local"
_HOST_NAME = re.compile(r"([\w:-]{1,63}(\.|$))+")


def _not_an_address(text: str) -> InvalidInput:
    without_secrets = text.rpartition("@")[2].partition("?")[0]
    hint = " In a user name or password, write , / ? # @ as %2C %2F %3F %23 %40." if "@" in text else ""
    return InvalidInput(f"{without_secrets!r} is not a server address. Write {address_forms()}.{hint}")


def parse_address(text: str) -> Address:
    text = text.strip()
    written = text if "://" in text.partition("?")[0] else f"http://{text}"
    name, _, rest = written.partition("://")
    name = name.lower()
    scheme = SCHEMES.get(name)
    if scheme is None or not re.fullmatch(scheme.endpoint_pattern or r"[\x21-\x7e]+", rest):
        raise _not_an_address(text)
    if scheme.endpoint_pattern:
        return Address(name, rest.rstrip("/"))
    try:
        url = urlsplit(f"//{rest}")
        port = url.port or scheme.default_port
    except ValueError:
        raise _not_an_address(text) from None  # the cause could hold a password
    # In "me:4711/x@host", the start of a password would be taken for the port. A prefix such as /@team is none.
    if not url.hostname or (":" in url.netloc and re.search(r"[^/]@", rest[len(url.netloc) :])):
        raise _not_an_address(text)
    if name == DNS and (url.path.strip("/") or not _HOST_NAME.fullmatch(url.hostname) or "://" in url.query):
        raise InvalidInput("Write a DNS address as dns://host:port, or as dns://host:port?grpc=PORT.")
    login = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else None
    address = Address(name, url.hostname, port, url.path.rstrip("/"), login)
    return _with_grpc(address, url.query) if url.query else address


def _with_grpc(address: Address, query: str) -> Address:
    grpc_scheme = SCHEMES[address.scheme].grpc_scheme
    named = re.fullmatch(r"grpc=(?:(?P<port>[0-9]{1,5})|(?P<address>grpcs?://[^?]+))", query)
    if not named or not grpc_scheme:
        raise InvalidInput(
            f"Only ?grpc=PORT or ?grpc=grpc[s]://host:port may follow an HTTP address, such as {address}."
        )
    host = address.authority.rpartition(":")[0]
    grpc = parse_address(named["address"] or f"{grpc_scheme}://{host}:{named['port']}")
    return dataclasses.replace(address, grpc=dataclasses.replace(grpc, login=address.login))


def address_text(target_uri: str, default: str) -> str:
    """The addresses of a target, as they were typed. The bare target `triton` stands for `default`."""
    if target_uri.rstrip(":/") == "triton":
        return default
    if not target_uri.startswith("triton:/"):
        shown = target_uri.rpartition("@")[2]
        raise InvalidInput(f"{shown!r} is not a target. Use triton, triton://ADDRESS or {LOCAL_TARGET}.")
    return target_uri.removeprefix("triton:/").removeprefix("/")


def _has_user_without_password(address: str) -> bool:
    login = address.rpartition("://")[2].rpartition("@")[0]
    return bool(login) and ":" not in login


def parse_target(target_uri: str, default: str) -> list[Address] | None:
    """The replicas that a target names, or None for the embedded server."""
    if target_uri.rstrip("/") == LOCAL_TARGET:
        return None
    text = address_text(target_uri, default)
    parts = text.strip(", ").split(",")
    # After a comma, "word@host" is the end of a password, unless the replica before it has no password either.
    for before, part in itertools.pairwise(parts):
        if _has_user_without_password(part) and "://" not in part and not _has_user_without_password(before):
            raise _not_an_address(text)
    try:
        return [parse_address(part) for part in parts]
    except InvalidInput:
        if len(parts) > 1 and "@" in text:  # the part at fault may be a piece of a password
            raise _not_an_address(text) from None
        raise
