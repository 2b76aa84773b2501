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
from .chunks import Chunk, ReadOptions, Rows, grouped, too_large

MAGIC = struct.pack("<I", 0xCED7230A)
MAX_FEATURES = 1 << 24
_BYTES_PER_CHARACTER = 6  # of JSON numbers, once they are Python floats
_IMAGE_STARTS = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"RIFF")
_IMAGE_HEADER = struct.Struct("<IfQQ")  # MXNet's im2rec: the number of further labels, a label, two ids


class Images(list[Any]):
    """Decoded images, which are stacked when sent."""


class BinaryRecord(NamedTuple):
    location: str
    payload: bytes
    as_json: str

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
        if flag in (0, 3):  # a whole record, or its last part
            yield MAGIC.join(parts)
            parts = []
            number += 1
    if parts:
        raise DataError(f"It ends in the middle of record {number}.")


def read_chunks(file: BinaryIO, options: ReadOptions) -> Iterator[Chunk]:
    payloads = records(file, options.max_bytes)
    first = next(payloads, None)
    if first is None:
        return
    is_image = _image(first) is not None
    found = (
        BinaryRecord(f"record {number}", payload, "" if is_image else _as_json(payload))
        for number, payload in enumerate(itertools.chain([first], payloads), 1)
    )
    max_count = images.format_of(options.model, options.scaling).batch if is_image else options.max_records
    for group in grouped(found, BinaryRecord.size, options.max_bytes, max_count):
        yield functools.partial(_parse_images if is_image else _parse_values, group, options)


def read_image(file: BinaryIO, options: ReadOptions) -> Iterator[Chunk]:
    content = file.read(options.max_bytes + 1)
    if len(content) > options.max_bytes:
        raise too_large("record 1", options.max_bytes)
    yield functools.partial(_parse_images, [BinaryRecord("record 1", content, "")], options)


def _image(payload: bytes) -> bytes | None:
    """The image that a payload holds, with or without MXNet's header before it."""
    if payload.startswith(_IMAGE_STARTS):
        return payload
    labels = _IMAGE_HEADER.unpack_from(payload)[0] if len(payload) > _IMAGE_HEADER.size else 0
    rest = payload[_IMAGE_HEADER.size + 4 * labels :]
    return rest if rest.startswith(_IMAGE_STARTS) else None


def _parse_images(group: list[BinaryRecord], options: ReadOptions) -> Rows:
    image_format = images.format_of(options.model, options.scaling)
    rows = Rows(len(group), Images(), lambda row: (group[row].location, ""))
    for row, record in enumerate(group):
        try:
            rows.data.append(image_format.read(_image(record.payload) or record.payload))
        except DataError as error:
            rows.bad[row] = str(error)
    return rows


def _parse_values(group: list[BinaryRecord], options: ReadOptions) -> Rows:
    rows = json_files.parse_records([(record.location, record.as_json) for record in group], options)
    rows.unpacked_bytes = sum(len(record.as_json) for record in group) * _BYTES_PER_CHARACTER
    rows.bad = dict.fromkeys(rows.bad, "It is not SageMaker's protobuf, JSON or a row of numbers that fits the model.")
    rows.locate = lambda row: (group[row].location, base64.b64encode(group[row].payload).decode())
    return rows


def _as_json(payload: bytes) -> str:
    """A record's values as JSON text. It is not valid JSON if the record is bad."""
    if payload.lstrip()[:1] in (b"[", b"{") and payload[:1] != b"\n":
        return payload.decode(errors="replace")
    try:
        (feature,) = (each.value for each in record_class().FromString(payload).features if each.key == "values")
        ((_, tensor),) = feature.ListFields()
    except (DecodeError, ValueError):
        return f"[{payload.decode(errors='replace')}]"  # a CSV row of numbers reads as JSON
    if not tensor.shape or (tensor.values and not tensor.keys):
        return json.dumps(list(tensor.values))
    width = tensor.shape[0]
    if width > MAX_FEATURES or len(tensor.keys) != len(tensor.values) or max(tensor.keys, default=0) >= width:
        return ""
    dense = np.zeros(width)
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
