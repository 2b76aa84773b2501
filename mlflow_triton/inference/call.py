"""The options of one prediction."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InvalidInput, unknown_name
from ..transports.access import check_headers
from ..transports.protocol import Asker

_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "headers", "binary_data_output")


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

    @classmethod
    def of(cls, params: Mapping[str, Any] | None, options: dict[str, Any]) -> Call:
        if params is not None and not isinstance(params, Mapping):
            raise InvalidInput(f"params must be a dict, not {type(params).__name__}.")
        if not options:
            return cls(params)
        for key in options.keys() - set(cls.__slots__):
            raise InvalidInput(unknown_name("option of predict", key, ["model_version", *cls.__slots__]))
        call = cls(params, **options)
        for key, kind, least in (
            ("top_k", numbers.Integral, 1),
            ("priority", numbers.Integral, 0),
            ("timeout", numbers.Real, 1e-3),
        ):
            value = getattr(call, key)
            if value is not None and not (isinstance(value, kind) and least <= float(value) < 2**31):
                raise InvalidInput(f"{key} must be a number of at least {least}, not {value!r}.")
        if call.compression not in (None, "gzip", "deflate"):
            raise InvalidInput(f"compression must be 'gzip' or 'deflate', not {call.compression!r}.")
        call.outputs = [call.outputs] if isinstance(call.outputs, str) else call.outputs
        call.headers = call.headers and check_headers(call.headers)
        return call

    @property
    def asker(self) -> Asker:
        return Asker(self.headers, self.query_params)

    def scheduling(self) -> dict[str, Any]:
        """The request parameters that Triton itself reads."""
        parameters = dict(self.sequence or ())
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
