"""Finished requests as a table, with a row for each of their rows.

Requests that look alike are joined and converted at once. What the typed columns cannot hold is kept as JSON.
"""

from __future__ import annotations

import collections
import json
from typing import Any

import numpy as np
import pyarrow as pa

from .. import ROWS, rows
from ..redaction import printable, redact
from ..worker import tensors
from . import entries, fields
from .entries import Tensors
from .format import DAY, DEPLOYMENT, FORMAT, INPUTS_JSON, METADATA, OUTCOME, OUTPUTS_JSON

_FIRST = {
    "time": pa.timestamp("us", "UTC"),
    "request_id": pa.string(),
    "row": pa.int64(),
    "release": pa.string(),
    "registry_version": pa.string(),
    "latency_seconds": pa.float64(),
    OUTCOME: pa.string(),
    "error": pa.string(),
}
_LAST = {"params": pa.string(), INPUTS_JSON: pa.string(), OUTPUTS_JSON: pa.string()}
_ABSENT = object()


class _Side:
    """The inputs or the outputs."""

    def __init__(self, signature: list[dict[str, Any]], ports: list[tensors.Port], is_output: bool) -> None:
        self.fields = fields.from_signature(signature)
        self._ports = [{**port, "required": False} for port in ports]
        self._is_exact = is_output or not signature
        self._is_settled = bool(signature) and not is_output  # an output signature can be wrong

    def rows_of(self, value: Any) -> Any:
        return value if type(value) is Tensors else fields.as_rows(value, self.fields)

    def settle(self, value: Any) -> None:
        """The first answered request decides the columns, unless the signature fits it."""
        if self._is_settled or type(value) is Tensors:  # tensors have the signature's types
            self._is_settled = True
            return
        value = self.rows_of(value)
        if rows.count(value):
            self._is_settled = True
            if self._converted([value]) is None:
                self.fields = fields.from_value(value)

    def columns(self, values: list[Any], counts: list[int]) -> tuple[list[Any], list[bool]]:
        """The arrays, and for each value whether they hold it. They have nulls in the place of one that they do not."""
        groups = collections.defaultdict(list)
        for position, value in enumerate(values):
            groups[_key(value)].append(position)
        parts: list[list[Any]] = []
        order: list[int] = []
        are_held = [False] * len(values)
        waiting = [(group, key is not None) for key, group in groups.items()]
        while waiting:
            group, may_fit = waiting.pop()
            arrays = self._converted([values[position] for position in group]) if may_fit else None
            if arrays is None and may_fit and len(group) > 1 and self.fields:
                waiting += [(group[len(group) // 2 :], True), (group[: len(group) // 2], True)]
                continue
            size = sum(counts[position] for position in group)
            parts.append(arrays or [pa.nulls(size, field.stored_type) for field in self.fields])
            order += group
            for position in group if arrays else ():
                are_held[position] = True
        joined = [pa.concat_arrays(column) for column in zip(*parts)]
        if len(parts) > 1:
            back = np.argsort(np.repeat(order, np.take(counts, order)), kind="stable")
            joined = [array.take(back) for array in joined]
        return joined, are_held

    def _converted(self, values: list[Any]) -> list[Any] | None:
        try:
            joined = self._joined(values)
            arrays = fields.arrays(joined, self.fields, self._is_exact)
        except fields.MISFIT:
            return None
        return arrays if {*map(len, arrays)} == {rows.count(joined)} else None

    def _joined(self, values: list[Any]) -> Any:
        if type(values[0]) is not Tensors:
            return rows.join(values) if len(values) > 1 else values[0]
        arrays = entries.joined(values)
        return arrays[ROWS] if arrays.keys() == {ROWS} else tensors.to_model_input(arrays, self._ports, False, ())


def _count(value: Any) -> int | None:
    return value.count if type(value) is Tensors else rows.count(value)


def _key(value: Any) -> Any:
    """What values share that can be joined, or None for one that is absent."""
    if type(value) is Tensors:
        return value.key
    if type(value) is np.ndarray:
        return value.dtype, value.shape[1:]
    if value is _ABSENT:
        return None
    try:
        key = type(value), rows.structure(value)
        hash(key)
    except fields.MISFIT:
        return id(value)
    return key


class TableMaker:
    def __init__(self, release: str, manifest: dict[str, Any], signature: dict[str, Any]) -> None:
        self._release = release
        self._registry_version = manifest["registry_version"]
        self._sample = manifest["log_sample"]
        self._param_names = {each["name"] for each in signature["params"]}
        self._inputs = _Side(signature["inputs"], manifest["inputs"], is_output=False)
        self._outputs = _Side(signature["outputs"], manifest["outputs"], is_output=True)

    def table(self, finished: list[Any]) -> Any:
        """`finished` holds the fields of the host's `Finished`, but for the last."""
        ids, ended, seconds, outcomes, messages, replies = zip(*finished)
        data, params = zip(*[entries.request_of(message, self._param_names) for message in messages])
        results = [_ABSENT if "error" in reply else entries.result_of(reply) for reply in replies]
        first_answered = next((place for place, result in enumerate(results) if result is not _ABSENT), None)
        if first_answered is not None:
            self._inputs.settle(data[first_answered])
            self._outputs.settle(results[first_answered])

        counts, input_rows, output_rows = zip(*map(self._aligned, outcomes, data, results))
        inputs, inputs_held = self._inputs.columns(list(input_rows), list(counts))
        outputs, outputs_held = self._outputs.columns(list(output_rows), list(counts))

        requests = np.repeat(np.arange(len(finished)), counts)
        row = np.arange(len(requests)) - np.repeat(np.cumsum(counts) - counts, counts)
        first_rows = pa.array(requests, mask=row > 0)  # a long text stands once

        def on_each_row(values: Any, kind: Any) -> Any:
            return pa.array(values, kind).take(requests)

        def on_first_row(texts: list[str | None]) -> Any:
            return pa.array(texts, pa.string()).take(first_rows)

        first = [
            on_each_row(((np.array(ended) - seconds) * 1e6).astype(np.int64), _FIRST["time"]),
            on_each_row(ids, pa.string()),
            pa.array(row),
            pa.repeat(self._release, len(row)),
            pa.repeat(pa.scalar(self._registry_version, pa.string()), len(row)),
            on_each_row(seconds, pa.float64()),
            on_each_row(outcomes, pa.string()),
            on_first_row([_headline(reply["error"]) if "error" in reply else None for reply in replies]),
        ]
        last = [
            on_first_row([_json(each) if each else None for each in params]),
            on_first_row([None if is_held else _json(each) for each, is_held in zip(data, inputs_held)]),
            on_first_row([None if is_held else _json(each) for each, is_held in zip(results, outputs_held)]),
        ]
        return pa.Table.from_arrays([*first, *inputs, *outputs, *last], schema=self._schema())

    def _aligned(self, outcome: str, data: Any, result: Any) -> tuple[int, Any, Any]:
        """The number of rows, and the inputs and the outputs if they have that many."""
        data = self._inputs.rows_of(data)
        count = _count(data)
        if outcome == "bad_input" or not count:
            return 1, _ABSENT, _ABSENT
        if result is _ABSENT:
            return count, data, _ABSENT
        result = self._outputs.rows_of(result)
        return count, data, result if _count(result) == count else _ABSENT

    def _schema(self) -> Any:
        taken = {DEPLOYMENT, DAY, *_FIRST, *_LAST}
        outputs = _names(self._outputs.fields, "output", taken)
        inputs = _names(self._inputs.fields, "input", taken)
        typed = zip([*inputs, *outputs], [field.stored_type for field in self._inputs.fields + self._outputs.fields])
        own_names = [None if field.name is None else str(field.name) for field in self._inputs.fields]
        about = json.dumps({"format": FORMAT, "sample": self._sample, "inputs": dict(zip(inputs, own_names))})
        return pa.schema([*_FIRST.items(), *typed, *_LAST.items()], {METADATA: about})


def _names(of: list[fields.Field], side: str, taken: set[str]) -> list[str]:
    """An input keeps its own name if that is free. DuckDB does not tell names apart by their case."""
    names = []
    for position, field in enumerate(of):
        if field.name is None:
            name = side if len(of) == 1 else f"{side}_{position}"
        else:
            name = str(field.name) if side == "input" and isinstance(field.name, str) else f"{side}_{field.name}"
        while not name or name.casefold() in taken:
            name = f"{side}_{name}"
        taken.add(name.casefold())
        names.append(name)
    return names


def _headline(error: str) -> str:
    """The server's log has the traceback."""
    return printable(redact(error.partition("\n\nTraceback (most recent call last):")[0]))


def _json(value: Any) -> str | None:
    if value is _ABSENT:
        return None
    try:
        return fields.as_json(entries.joined([value]) if type(value) is Tensors else value)
    except fields.MISFIT:
        return json.dumps(repr(value))
