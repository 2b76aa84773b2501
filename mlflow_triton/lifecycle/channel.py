"""The connection over which a replica is told to load and unload.

Triton runs an HTTP load on one of its HTTP threads, and the callers of every model on that thread wait for it.
An unload does the same while it waits for a load of its name. Over gRPC, each gets a thread of its own.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

from ..errors import TritonError
from ..settings import Settings
from ..transports import connect, grpc_port
from ..transports.http import HttpTransport
from ..transports.protocol import Address, ControlTransport, probe_control
from ..transports.schemes import require_control
from .target import Target

log = logging.getLogger(__name__)


@contextlib.contextmanager
def for_control(target: Target, replica: ControlTransport) -> Iterator[ControlTransport]:
    if replica not in target.grpc_addresses and isinstance(replica, HttpTransport):
        target.grpc_addresses[replica] = _working_grpc_address(replica, target.settings)
    address = target.grpc_addresses.get(replica)
    if address is None:
        yield replica
        return
    with _opened(address, target.settings) as channel:
        yield channel


def _opened(address: Address, settings: Settings) -> contextlib.AbstractContextManager[ControlTransport]:
    """Closed after each use, since a program that forks must not hold gRPC's threads."""
    return contextlib.closing(require_control(connect(address, settings)))


def _working_grpc_address(replica: HttpTransport, settings: Settings) -> Address | None:
    try:
        address = grpc_port.find(replica)
        if address:
            with _opened(address, settings) as channel:
                probe_control(channel, grpc_port.PROBE_TIMEOUT_S)
            return address
        reason = "No gRPC port of this server was found. Name it after the address, as in host:8000?grpc=8001."
    except TritonError as error:
        reason = f"Its gRPC port cannot be used: {error.message}"
    except (ImportError, RuntimeError) as error:  # tritonclient refuses an old grpcio, such as Flink's
        reason = f"gRPC cannot be used here: {error}"
    except (TypeError, ValueError):  # the error would show the header's value
        reason = "gRPC cannot carry one of TRITON_HEADERS."
    log.warning("Loads go to %s over HTTP, so its HTTP callers may wait for them. %s", replica.address, reason)
    return None
