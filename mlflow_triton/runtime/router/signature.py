"""What a router needs to know of the output signature that two pyfunc releases share."""

from __future__ import annotations

from typing import Any

from .. import COLUMNS_KEY, RELEASE, REQUEST, RESPONSE
from ..mlflow_types import COLUMN_DTYPES
from . import values
from .calls import Answer, Request

DOES_NOT_FIT = "Its result does not fit the output signature."


class OutputSignature:
    def __init__(self, entries: list[dict[str, Any]], config: dict[str, Any]) -> None:
        pairs = list(zip(entries, config["output"]))  # a config starts with one output for each entry
        self.in_json = {output["name"] for entry, output in pairs if entry["type"] not in ("tensor", *COLUMN_DTYPES)}
        """The outputs whose cells are encoded values."""
        self._names = {str(entry["name"]) for entry in entries if entry.get("name") is not None}

    def fits(self, request: Request, answer: Answer) -> bool:
        """A worker does not refuse a result that does not fit. It replies in the encoding."""
        encoded = next((tensor for tensor in answer.tensors if tensor.name() == RESPONSE), None)
        if encoded is None:
            return True
        asks_encoded = COLUMNS_KEY in request.parameters or any(each.name() == REQUEST for each in request.inputs)
        if not asks_encoded and not request.outputs <= {RESPONSE, RELEASE}:
            return False
        if not self._names:
            return True
        result = values.read(encoded.as_numpy().item())["predictions"]
        record = result[0] if isinstance(result, list) and result else result
        return not isinstance(record, dict) or record.keys() >= self._names
