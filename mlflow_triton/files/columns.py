"""The columns that a model takes, and where a file has them."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..inference.spec import ModelSpec
from ..runtime import DataError
from ..schema import DTYPES, ModelKind

_KINDS = {
    "boolean": "bool",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "string": "text",
    "binary": "binary",
    "datetime": "datetime",
}


@dataclass(frozen=True)
class Column:
    name: Any
    """None if the model takes it by position."""
    kind: str
    """A NumPy number type, "text", "binary", "datetime" or "json"."""
    required: bool = True


@dataclass(frozen=True)
class Columns:
    each: tuple[Column, ...] = ()
    """Empty if the model does not say how many it takes."""
    kind: str | None = None
    """Then the type of all of them, if it says that."""
    matrix: bool = False
    """Whether they are sent as one array."""
    key: str | None = None
    """That array's name."""

    @property
    def named(self) -> bool:
        return bool(self.each) and self.each[0].name is not None

    def for_lists(self) -> Columns:
        """For a source that holds each row of the matrix as one list."""
        return Columns((Column(self.key, "json"),)) if self.matrix else self

    def shaped(self, frame: pd.DataFrame) -> Any:
        """A frame of these columns, as the model takes it."""
        if not self.matrix or any(
            kind == "O" for kind in {dtype.kind for dtype in frame.dtypes} if self.kind != "text"
        ):
            return frame if self.key is None or frame.shape[1] > 1 else frame.set_axis([self.key], axis=1)
        return frame.to_numpy() if self.key is None else {self.key: frame.to_numpy()}


def of(model: ModelSpec) -> Columns:
    signature = model.signature.get("inputs", [])
    if (
        signature
        and signature[0]["type"] != "tensor"
        and (model.model_kind is not ModelKind.ONNX or "name" in signature[0])
    ):
        return Columns(
            tuple(
                Column(each.get("name"), _KINDS.get(each["type"], "json"), each.get("required", True))
                for each in signature
            )
        )
    tensors: list[tuple[Any, ...]]
    if not model.model_kind.is_pyfunc:
        tensors = [
            (each.name, DTYPES[each.datatype].name, each.shape, not each.optional) for each in model.inputs.values()
        ]
    else:
        tensors = [
            (each.get("name"), each["tensor-spec"]["dtype"], each["tensor-spec"]["shape"], True) for each in signature
        ]
    kinds = [
        {"object": "text", "str": "text", "bytes": "binary", "float16": "float32", "bfloat16": "float32"}.get(
            each[1], each[1]
        )
        for each in tensors
    ]
    if len(tensors) == 1 and len(tensors[0][2]) == 2 and tensors[0][2][1] != 1:
        name, _, shape, _ = tensors[0]
        return Columns((Column(None, kinds[0]),) * max(shape[1], 0), kinds[0], True, name)
    return Columns(
        tuple(
            Column(name, kind if all(dim == 1 for dim in shape[1:]) else "json", required)
            for (name, _, shape, required), kind in zip(tensors, kinds)
        )
    )


def _plain(name: object) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(name)).casefold())


def _folded(name: object) -> str:
    return str(name).strip().casefold()


@functools.lru_cache(maxsize=64)
def _places(same: Callable[[object], str], header: tuple[object, ...]) -> dict[str, list[int]]:
    """Cached, since each of the model's columns is looked for in each row that could be the header."""
    places: dict[str, list[int]] = {}
    for place, cell in enumerate(header):
        places.setdefault(same(cell), []).append(place)
    places.pop("", None)
    return places


def places_of(name: object, header: Sequence[object]) -> list[int]:
    """Where a column is: by its exact name, or else whatever its case, spacing and punctuation."""
    for same in (str, _folded, _plain):
        if places := _places(same, tuple(header)).get(same(name)):
            return places
    return []


def find(name: object, header: Sequence[object]) -> int | None:
    places = places_of(name, header)
    if len(places) > 1:
        raise DataError(f"The column {name!r} is there twice: {[header[place] for place in places]}.")
    return places[0] if places else None


def match(columns: Columns, header: Sequence[object], keep: Sequence[str]) -> tuple[dict[int, Column], dict[str, int]]:
    """The model's column at each place of the header, in the model's order, and the place of each kept one."""
    kept = {}
    for name in keep:
        place = find(name, header)
        if place is None:
            raise DataError(f"There is no column {name!r} to keep. The columns are {list(header)}.")
        kept[name] = place
    if columns.named:
        places = {column: find(column.name, header) for column in columns.each}
        missing = [column.name for column, place in places.items() if place is None and column.required]
        found = {place: column for column, place in places.items() if place is not None}
        if not missing and len(found) == sum(place is not None for place in places.values()):
            return found, kept
        if len(columns.each) > 1 or len(header) - len(kept) != 1:
            raise DataError(
                f"The model needs the columns {missing or [each.name for each in columns.each]}, "
                f"but the file has {list(header)}."
            )
    free = [place for place in range(len(header)) if place not in kept.values() or len(header) == len(columns.each)]
    if len(free) > len(columns.each) > 0:  # pandas' index, or a delimiter at the end of each line
        free = [place for place in free if not re.fullmatch(r"\s*|Unnamed: \d+", str(header[place]))]
    if columns.each and len(free) != len(columns.each):
        raise DataError(
            f"The model takes {len(columns.each)} columns by position, but the file has {len(free)}. Name any "
            "others with --keep."
        )
    return dict(
        zip(
            free,
            columns.each or [Column(None if columns.kind else header[place], columns.kind or "") for place in free],
        )
    ), kept
