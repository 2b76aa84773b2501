"""Binary records: image files, and RecordIO files of images, JSON, CSV rows or SageMaker's protobuf."""

from __future__ import annotations

import base64
import functools
import itertools
import json
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from ..inference import images
from ..layouts.protobufs import message_class
from ..runtime import DataError
from . import json_files
from .chunks import Chunk, ReadOptions, Rows, too_large

MAGIC = struct.pack("<I", 0xCED7230A)
MAX_FEATURES = 1 << 24
_BYTES_PER_CHARACTER = 6  # of JSON numbers, once they are Python floats
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF")
_IMAGE_HEADER = struct.Struct("<IfQQ")  # MXNet's im2rec: the number of further labels, a label, two ids


class Images(list[Any]):
    """Decoded images, which are stacked when sent."""


class Record(NamedTuple):
    place: str
    payload: bytes
    as_json: str

    @property
    def size(self) -> int:
        """A sparse record counts as much as its dense row would in a CSV file."""
        return max(len(self.payload), 2 * self.as_json.count(","))


def records(file: BinaryIO, max_bytes: int) -> Iterator[bytes]:
    """A payload that holds the magic number is stored in parts, split there."""
    parts: list[bytes] = []
    number = 1
    while head := file.read(8):
        if len(head) < 8 or head[:4] != MAGIC:
            raise DataError(f"At record {number}, it is not RecordIO, or it is damaged.")
        flag, size = divmod(int.from_bytes(head[4:], "little"), 1 << 29)
        if size + sum(len(part) + 4 for part in parts) > max_bytes:
            raise too_large(f"record {number}", max_bytes)
        parts.append(file.read(size + -size % 4)[:size])
        if len(parts[-1]) < size:
            break
        if flag in (0, 3):
            yield MAGIC.join(parts)
            parts, number = [], number + 1
    if parts:
        raise DataError(f"It ends in the middle of record {number}.")


def pieces(file: BinaryIO, reading: ReadOptions) -> Iterator[Chunk]:
    source = records(file, reading.max_bytes)
    first = next(source, None)
    if first is None:
        return
    is_image = _image(first) is not None
    group: list[Record] = []
    size = 0
    most = images.format_of(reading.model, reading.scaling).batch if is_image else reading.max_records
    parse = _images if is_image else _values
    for number, payload in enumerate(itertools.chain([first], source), 1):
        record = Record(f"record {number}", payload, "" if is_image else _as_json(payload))
        if group and (size + record.size > reading.max_bytes or len(group) == most):
            yield functools.partial(parse, group, reading)
            group, size = [], 0
        group.append(record)
        size += record.size
    yield functools.partial(parse, group, reading)


def image_file(file: BinaryIO, reading: ReadOptions) -> Iterator[Chunk]:
    content = file.read(reading.max_bytes + 1)
    if len(content) > reading.max_bytes:
        raise too_large("record 1", reading.max_bytes)
    yield functools.partial(_images, [Record("record 1", content, "")], reading)


def _image(payload: bytes) -> bytes | None:
    labels = _IMAGE_HEADER.unpack_from(payload)[0] if len(payload) > _IMAGE_HEADER.size else 0
    return next(
        (each for each in (payload, payload[_IMAGE_HEADER.size + 4 * labels :]) if each.startswith(_IMAGE_STARTS)), None
    )


def _images(group: list[Record], reading: ReadOptions) -> Rows:
    form, good, bad = images.format_of(reading.model, reading.scaling), Images(), {}
    for row, (_, payload, _) in enumerate(group):
        try:
            good.append(form.read(_image(payload) or payload))
        except DataError as error:
            bad[row] = str(error)
    return Rows(len(group), good, lambda row: (group[row].place, ""), bad)


def _values(group: list[Record], reading: ReadOptions) -> Rows:
    found = json_files.from_records([(each.place, each.as_json) for each in group], reading)
    found.unpacked_bytes = sum(len(each.as_json) for each in group) * _BYTES_PER_CHARACTER
    found.bad = dict.fromkeys(
        found.bad, "It is not SageMaker's protobuf, JSON or a row of numbers that fits the model."
    )
    found.locate = lambda row: (group[row].place, base64.b64encode(group[row].payload).decode())
    return found


def _as_json(payload: bytes) -> str:
    if payload.lstrip()[:1] in (b"[", b"{") and payload[:1] != b"\n":
        return payload.decode(errors="replace")
    try:
        (feature,) = (each.value for each in record_class().FromString(payload).features if each.key == "values")
        ((_, tensor),) = feature.ListFields()
    except (DecodeError, ValueError):
        return f"[{payload.decode(errors='replace')}]"  # a CSV row of numbers reads as JSON
    if not tensor.shape or not (tensor.keys or not tensor.values):
        return json.dumps(list(tensor.values))
    if (
        tensor.shape[0] > MAX_FEATURES
        or len(tensor.keys) != len(tensor.values)
        or max(tensor.keys, default=0) >= tensor.shape[0]
    ):
        return ""
    dense = np.zeros(tensor.shape[0])
    dense[list(tensor.keys)] = list(tensor.values)
    return json.dumps(dense.tolist())


@functools.cache
def record_class() -> Any:
    """The part of SageMaker's Record message that holds features."""
    tensors = {"Float32": (2, "float"), "Float64": (3, "double"), "Int32": (7, "int32")}
    sparse = {"keys": (2, "uint64[]"), "shape": (3, "uint64[]")}
    return message_class(
        {
            "Record": {"features": (1, "Entry[]")},
            "Entry": {"key": (1, "string"), "value": (2, "Value")},
            "Value": {name.lower(): (number, name) for name, (number, _) in tensors.items()},
            **{name: {"values": (1, f"{kind}[]"), **sparse} for name, (_, kind) in tensors.items()},
        }
    )
