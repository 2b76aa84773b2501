"""The columns that a model takes, and where a file has them."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..inference.spec import ModelSpec
from ..runtime import DataError
from ..runtime.mlflow_types import COLUMN_DTYPES
from ..schema import DTYPES, ModelKind

_COLUMN_TYPES = {**COLUMN_DTYPES, "string": "text", "binary": "binary", "datetime": "datetime"}
_TENSOR_TYPES = {"object": "text", "str": "text", "bytes": "binary", "float16": "float32", "bfloat16": "float32"}


@dataclass(frozen=True)
class Column:
    name: Any
    """None if the model takes it by position."""
    type: str
    """A NumPy number type, "text", "binary", "datetime" or "json". It is empty if the model does not say."""
    required: bool = True

    def label(self, position: int) -> Any:
        return position if self.name is None else self.name


@dataclass(frozen=True)
class Columns:
    declared: tuple[Column, ...] = ()
    """Empty if the model does not say how many it takes."""
    matrix_type: str = ""
    """The type of all the columns, if they are sent as one array."""
    matrix_name: str | None = None

    @property
    def named(self) -> bool:
        return bool(self.declared) and self.declared[0].name is not None

    def for_lists(self) -> Columns:
        """The columns for a source that holds each row of the matrix as one list."""
        return Columns((Column(self.matrix_name, "json"),)) if self.matrix_type else self

    def model_input(self, frame: pd.DataFrame) -> Any:
        """Give a frame of these columns the form that the model takes."""
        if not self.matrix_type:
            return frame
        if self.matrix_type == "text" or all(dtype.kind != "O" for dtype in frame.dtypes):
            return frame.to_numpy() if self.matrix_name is None else {self.matrix_name: frame.to_numpy()}
        return frame if self.matrix_name is None or frame.shape[1] > 1 else frame.set_axis([self.matrix_name], axis=1)


def labels(columns: Iterable[Column]) -> list[Any]:
    return [column.label(position) for position, column in enumerate(columns)]


def of(model: ModelSpec) -> Columns:
    signature = model.signature.get("inputs", [])
    is_table = bool(signature) and signature[0]["type"] != "tensor"
    if is_table and (model.model_kind is not ModelKind.ONNX or "name" in signature[0]):
        return Columns(tuple(map(_signature_column, signature)))
    if model.model_kind.is_pyfunc:
        tensors = [
            (each.get("name"), each["tensor-spec"]["dtype"], each["tensor-spec"]["shape"], True) for each in signature
        ]
    else:
        tensors = [
            (each.name, DTYPES[each.datatype].name, each.shape, not each.optional) for each in model.inputs.values()
        ]
    declared = []
    for name, dtype, shape, required in tensors:
        cell_type = _TENSOR_TYPES.get(dtype, dtype)
        if len(tensors) == 1 and len(shape) == 2 and shape[1] != 1:
            return Columns((Column(None, cell_type),) * max(shape[1], 0), cell_type, name)
        is_scalar = all(size == 1 for size in shape[1:])
        declared.append(Column(name, cell_type if is_scalar else "json", required))
    return Columns(tuple(declared))


def _signature_column(entry: dict[str, Any]) -> Column:
    return Column(entry.get("name"), _COLUMN_TYPES.get(entry["type"], "json"), entry.get("required", True))


def without_case(name: object) -> str:
    return str(name).strip().casefold()


def _without_punctuation(name: object) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


@functools.lru_cache(maxsize=64)
def _index(normalise: Callable[[object], str], header: tuple[object, ...]) -> dict[str, list[int]]:
    """Cached, since each of the model's columns is looked for in each row that could be the header."""
    index: dict[str, list[int]] = {}
    for position, cell in enumerate(header):
        index.setdefault(normalise(cell), []).append(position)
    index.pop("", None)
    return index


def positions_of(name: object, header: Sequence[object]) -> list[int]:
    """Find a column by its exact name, or else whatever its case, spacing and punctuation."""
    for normalise in (str, without_case, _without_punctuation):
        if positions := _index(normalise, tuple(header)).get(normalise(name)):
            return positions
    return []


def find(name: object, header: Sequence[object]) -> int | None:
    positions = positions_of(name, header)
    if len(positions) > 1:
        raise DataError(f"The column {name!r} is there twice: {[header[position] for position in positions]}.")
    return positions[0] if positions else None


def match(wanted: Columns, header: Sequence[object], keep: Sequence[str]) -> tuple[dict[int, Column], dict[str, int]]:
    """Return the model's columns by their positions in the header, and the position of each kept column."""
    kept = {}
    for name in keep:
        position = find(name, header)
        if position is None:
            raise DataError(f"There is no column {name!r} to keep. The columns are {list(header)}.")
        kept[name] = position
    count = len(wanted.declared)
    if wanted.named:
        positions = {column: find(column.name, header) for column in wanted.declared}
        missing = [column.name for column, position in positions.items() if position is None and column.required]
        found = [(position, column) for column, position in positions.items() if position is not None]
        if not missing and len(dict(found)) == len(found):  # two names can match one column
            return dict(found), kept
        if count > 1 or len(header) - len(kept) != 1:  # a lone column may have any name
            needed = missing or labels(wanted.declared)
            raise DataError(f"The model needs the columns {needed}, but the file has {list(header)}.")
    free = [position for position in range(len(header)) if position not in kept.values() or len(header) == count]
    if not count:
        names = [None if wanted.matrix_type else name for name in header]
        return {position: Column(names[position], wanted.matrix_type) for position in free}, kept
    if len(free) > count:  # pandas' index, or a delimiter at the end of each line
        free = [position for position in free if not re.fullmatch(r"\s*|Unnamed: \d+", str(header[position]))]
    if len(free) != count:
        raise DataError(
            f"The model takes {count} columns by position, but the file has {len(free)}. Name any others with --keep."
        )
    return dict(zip(free, wanted.declared)), kept
