"""What a transport is given and what it offers, and how Triton's refusals become our errors."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np

from .. import errors
from .tensors import Tensor

CONTROL_TIMEOUT_S = 60.0
Json = dict[str, Any]
_TOO_LARGE = re.compile(
    r"([Rr]equest (JSON )?size of|Decompressed data size|(Raw input|(JSON i|I)nput '.*') has a byte_size)"
    r".* exceeds the maximum allowed .* Use --http-max-input-size to increase the limit\."
)


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    """A host, or the name of a cloud's endpoint."""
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


@dataclass(frozen=True, slots=True)
class CallExtras:
    """The timeout, headers and query of one call. A gateway may need the last two on every request of the call."""

    timeout_s: float = CONTROL_TIMEOUT_S
    headers: Mapping[str, str] | None = None
    query: Mapping[str, Any] | None = None


NO_EXTRAS = CallExtras()


@dataclass(slots=True)
class Request:
    model: str
    inputs: Sequence[Tensor]
    timeout_s: float
    version: str = ""
    outputs: Mapping[str, Json] = field(default_factory=dict)
    """The outputs to return, each with its parameters. Empty asks for all."""
    parameters: Json = field(default_factory=dict)
    id: str = ""
    headers: Mapping[str, str] | None = None
    query: Mapping[str, Any] | None = None
    compression: str | None = None
    binary: bool = True
    all_outputs: Sequence[str] = ()
    """The model's outputs, for a transport that has to name them."""


@dataclass(frozen=True, slots=True)
class StreamRequest:
    model: str
    inputs: Mapping[str, str]
    output: str
    extras: CallExtras


@dataclass(slots=True)
class Output:
    datatype: str
    shape: Sequence[int]
    array: np.ndarray | None
    """None if the server wrote it to shared memory."""


class Transport(Protocol):
    """Inference on one replica. It is safe in threads and after a fork, and it never repeats a call by itself."""

    address: Address
    max_body_bytes: int

    def infer(self, request: Request) -> dict[str, Output]: ...

    def config(self, model: str, version: str = "", extras: CallExtras = ...) -> Json:
        """The model's config. Raises NoMetadata if there is no route for it."""

    def metadata(self, model: str, version: str = "", extras: CallExtras = ...) -> Json:
        """The model's versions and tensors. Raises NoMetadata if there is no route for them."""

    def ready(self, timeout_s: float = ...) -> bool: ...

    def close(self) -> None:
        """Release the connections. A call in progress ends first, and a later call connects again."""


@runtime_checkable
class ControlTransport(Transport, Protocol):
    """A transport that can also list, load and unload models."""

    def server_metadata(self) -> Json: ...
    def index(self) -> list[Json]: ...
    def model_ready(self, model: str, timeout_s: float) -> bool: ...
    def statistics(self, timeout_s: float, model: str = "") -> list[Json]: ...
    def load(self, model: str, config: str, files: Mapping[str, bytes], timeout_s: float) -> None: ...
    def unload(self, model: str, timeout_s: float) -> None: ...


@runtime_checkable
class SharedMemoryTransport(Transport, Protocol):
    """A transport that can also pass tensors in shared memory, if the server is on this host."""

    def register_region(self, name: str, size: int, timeout_s: float) -> None: ...
    def unregister_region(self, name: str, timeout_s: float) -> None: ...


class Replies(Protocol):
    """The replies to one request, as they arrive. The request's timeout holds for each."""

    def __iter__(self) -> Iterator[bytes]: ...

    def cancel(self) -> None:
        """End the request on the server. Any thread may call it, and one that is reading then gets an error."""


@runtime_checkable
class StreamTransport(Transport, Protocol):
    """A transport that can also call a decoupled model whose inputs and output are single texts."""

    def stream(self, request: StreamRequest) -> Replies: ...


def probe_control(transport: ControlTransport, timeout_s: float) -> None:
    """Raise unless the server takes load calls. Unloading a model that it does not have changes nothing."""
    transport.unload(f"mlflow-triton-probe-{uuid.uuid4().hex}", timeout_s)


def refusal(status: int, text: str, address: Address) -> errors.TritonError:
    """The error for an HTTP status and Triton's text.

    The text may come from a model. So it decides the class only if it is a sentence of Triton's with its usual status.
    """
    if status in (400, 503) and text.startswith("explicit model load / unload is not allowed"):
        return errors.NoModelControl(f"Triton at {address} does not take load calls: {text}")
    if status in (401, 403):
        return errors.Denied(
            f"{address} refused access ({text}). Check TRITON_TOKEN, TRITON_USERNAME or TRITON_HEADERS."
        )
    if status == 413 or (status == 400 and _TOO_LARGE.fullmatch(text[:1000])):
        return errors.TooLarge(f"The request is too large for {address}: {text}")
    if status == 404 or (status in (400, 503) and text.startswith("Request for unknown model: '")):
        return errors.NotFound(f"{text} (at {address}). `mlflow-triton status -t TARGET` shows what is deployed.")
    if status == 504 or (status == 503 and text.endswith("Request timeout expired")):
        return errors.TimedOut(f"The request timed out at {address}: {text}")
    if status in (429, 503):
        return errors.Unavailable(f"{address} cannot take the request now: {text}")
    if status == 502:
        return errors.ConnectionLost(f"A proxy at {address} could not reach Triton: {text}")
    return errors.InvalidInput(text) if status == 400 else errors.ModelFailed(text)


def unreachable(address: Address, reason: object) -> errors.Unavailable:
    return errors.Unavailable(
        f"Cannot reach Triton at {address} ({reason}). Start it, correct the target or TRITON_URL, or use the target "
        "triton:/local, which starts a server for you."
    )


def timed_out(address: Address, timeout_s: float) -> errors.TimedOut:
    return errors.TimedOut(f"Triton at {address} did not answer in {timeout_s:g} s. Raise the timeout.")
