"""The replicas behind `dns://` addresses, which come and go."""

from __future__ import annotations

import dataclasses
import socket
from collections.abc import Sequence

from ..errors import Unavailable
from .protocol import Address

DNS = "dns"
_NO_ADDRESS = (socket.EAI_NONAME, socket.EAI_NODATA)


def look_up(name: Address) -> list[Address]:
    """Each address that the name has now, which may be none. Raises if the resolver does not answer."""
    try:
        found = socket.getaddrinfo(name.host, name.port, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_ADDRESS:
            return []
        raise Unavailable(f"Cannot look up {name}: {error.strerror}. Check this machine's DNS.") from error
    # A replica that has both kinds of address must count once.
    of_one_kind = [each for each in found if each[0] == socket.AF_INET] or found
    return [_at(name, host) for host in sorted({str(each[4][0]) for each in of_one_kind})]


def _at(name: Address, host: str) -> Address:
    grpc = name.grpc and dataclasses.replace(name.grpc, host=host)
    return dataclasses.replace(name, scheme="http", host=host, grpc=grpc)


class Directory:
    """A resolver that fails leaves a name with the addresses that it last had."""

    def __init__(self, addresses: Sequence[Address]) -> None:
        self._found = {each: [] if each.scheme == DNS else [each] for each in addresses}
        self.names = [each for each in addresses if each.scheme == DNS]
        self._outage: Unavailable | None = None

    def current(self) -> list[Address]:
        self._outage = None
        for name in self.names:
            try:
                self._found[name] = look_up(name)
            except Unavailable as error:
                self._outage = error
        return list(dict.fromkeys(address for found in self._found.values() for address in found))

    def why_empty(self) -> Unavailable:
        return self._outage or Unavailable(
            f"{self.names[0]} has no address now. Check that name, and that a replica is ready."
        )
