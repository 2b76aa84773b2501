"""The options of one prediction."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from ..errors import InvalidInput, unknown_name
from ..transports.access import check_headers

_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers", "binary_data_output")


class CallOptions(TypedDict, total=False):
    """The options of one call. `TritonPlugin.predict` describes them."""

    outputs: str | Sequence[str] | None
    top_k: int | None
    request_id: str | None
    timeout: float | None
    priority: int | None
    headers: Mapping[str, str] | None
    query_params: Mapping[str, Any] | None
    compression: Literal["gzip", "deflate"] | None
    binary: bool


class PredictOptions(CallOptions, total=False):
    """The keyword arguments of `TritonPlugin.predict`, for the methods that pass them on."""

    params: Mapping[str, Any] | None
    model_version: str | int | None
    model_uri: str | None


@dataclasses.dataclass(slots=True)
class Call:
    params: Mapping[str, Any] | None = None
    outputs: Sequence[str] | None = None
    top_k: int | None = None
    request_id: str | None = None
    timeout: float | None = None
    priority: int | None = None
    headers: Mapping[str, str] | None = None
    query_params: Mapping[str, Any] | None = None
    compression: str | None = None
    binary: bool = True
    sequence: Mapping[str, Any] | None = None
    """The id and the flags of a step in a sequence."""
    route: str | None = None
    """The parameter that tells a rollout's router which release must answer."""

    def __post_init__(self) -> None:
        if self.params is not None and not isinstance(self.params, Mapping):
            raise InvalidInput(f"params must be a dict, not {type(self.params).__name__}.")
        _check_number("top_k", self.top_k, numbers.Integral, 1)
        _check_number("priority", self.priority, numbers.Integral, 0)
        _check_number("timeout", self.timeout, numbers.Real, 1e-3)
        if self.compression not in (None, "gzip", "deflate"):
            raise InvalidInput(f"compression must be 'gzip' or 'deflate', not {self.compression!r}.")
        if isinstance(self.outputs, str):
            self.outputs = [self.outputs]
        if self.headers:
            self.headers = check_headers(self.headers)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Call:
        for key in options:
            if key not in cls.__slots__:
                raise InvalidInput(unknown_name("option of predict", key, list(PredictOptions.__annotations__)))
        return cls(**options)

    def scheduling(self) -> dict[str, Any]:
        """The request parameters that Triton or a router reads, and not the model."""
        parameters = dict(self.sequence or ())
        if self.route:
            parameters[self.route] = True
        if self.priority:
            parameters["priority"] = int(self.priority)
        if self.timeout:  # so that a request that nobody waits for can leave the queue
            parameters["timeout"] = int(self.timeout * 1e6)
        return parameters

    def scalar_params(self) -> dict[str, Any]:
        """`params` for a model without a worker, as Triton's request parameters."""
        values = {
            key: item.item() if isinstance(item, np.generic) else item for key, item in (self.params or {}).items()
        }
        for key, value in values.items():
            if key in _RESERVED or str(key).startswith("triton_"):
                raise InvalidInput(
                    f"Triton reserves the param name {key!r}. Use the option of predict, or client.sequence."
                )
            if type(value) not in (bool, int, float, str):
                raise InvalidInput(f"The param {key!r} must be a bool, a number or a string for this model.")
        return values


def _check_number(name: str, value: Any, kind: type, least: float) -> None:
    if value is not None and not (isinstance(value, kind) and least <= value < 2**31):  # type: ignore[operator]
        raise InvalidInput(f"{name} must be a number of at least {least}, not {value!r}.")
