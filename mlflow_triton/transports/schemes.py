"""The transports, by the scheme of their addresses.

A new transport is a class that follows `Transport`, a row in SCHEMES, and a fixture in
tests/contracts/test_transport_contract.py. What else it can do is seen from the methods that it has.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..errors import NoMetadata
from ..settings import Settings
from .discovery import DNS
from .http import HttpTransport
from .protocol import Address, ControlTransport, Transport


@dataclass(frozen=True)
class Scheme:
    form: str
    """How an address is written, for error messages."""
    connect: Callable[[Address, Settings], Transport]
    default_port: int = 0
    """For an address that is a host and a port."""
    endpoint_pattern: str = ""
    """For an address that is the name of an endpoint instead."""
    grpc_scheme: str = ""
    """The scheme that `?grpc=PORT` stands for, if an address may end in that."""
    platform: str = "the platform"
    """Whose tools deploy models, if the transport is no `ControlTransport`."""


# gRPC and boto3 are slow to import, and google-auth is optional.
def _grpc(address: Address, settings: Settings) -> Transport:
    from .grpc import GrpcTransport

    return GrpcTransport(address, settings)


def _sagemaker(address: Address, settings: Settings) -> Transport:
    from .sagemaker import SageMakerTransport

    return SageMakerTransport(address, settings)


def _vertex(address: Address, settings: Settings) -> Transport:
    from .vertex import VertexTransport

    return VertexTransport(address, settings)


_HTTP_FORM = "[http://|https://]host[:port][/prefix]"
SCHEMES = {
    "http": Scheme(_HTTP_FORM, HttpTransport, default_port=80, grpc_scheme="grpc"),
    "https": Scheme(_HTTP_FORM, HttpTransport, default_port=443, grpc_scheme="grpcs"),
    "grpc": Scheme("grpc://host:port", _grpc, default_port=8001),
    "grpcs": Scheme("grpcs://host:port", _grpc, default_port=443),
    # `Server` connects to each of the name's addresses instead.
    DNS: Scheme("dns://host:port", HttpTransport, default_port=8000, grpc_scheme="grpc"),
    "sagemaker": Scheme("sagemaker://ENDPOINT", _sagemaker, endpoint_pattern=r"[A-Za-z0-9-]+/?", platform="SageMaker"),
    "vertex": Scheme(
        "vertex://projects/P/locations/L/endpoints/E",
        _vertex,
        endpoint_pattern=r"projects/[\w.:-]+/locations/[a-z0-9-]+/endpoints/[\w-]+",
        platform="Vertex AI",
    ),
}


def address_forms() -> str:
    """Every way to write an address, as part of a sentence."""
    *others, last = dict.fromkeys(scheme.form for scheme in SCHEMES.values())
    return f"{', '.join(others)} or {last}"


def connect(address: Address, settings: Settings) -> Transport:
    """The transport for an address. It opens no connection until its first call."""
    return SCHEMES[address.scheme].connect(address, settings)


def require_control(transport: Transport) -> ControlTransport:
    if not isinstance(transport, ControlTransport):
        platform = SCHEMES[transport.address.scheme].platform
        raise NoMetadata(f"{transport.address} can only predict. Deploy to it with {platform}'s own tools.")
    return transport
