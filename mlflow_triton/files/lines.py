"""Text files as blocks of whole UTF-8 lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from .. import text
from .chunks import ReadOptions, too_large

Block = tuple[int, bytes]
"""Whole records, after the number of their first line."""


def chunks(file: BinaryIO, reading: ReadOptions) -> Iterator[bytes]:
    """The file as UTF-8 with "\\n" line ends."""
    held, lone_returns = b"", None
    remedy = "name its encoding with --encoding, or save it as UTF-8"
    for data in text.as_utf8(file, reading.max_bytes, reading.encoding, reading.warn, remedy):
        data, held = held + data, b""
        if lone_returns is None:
            lone_returns = b"\n" not in data
        if b"\r" in data:
            if data.endswith(b"\r"):
                data, held = data[:-1], b"\r"
            data = data.replace(b"\r\n", b"\n")
            data = data.replace(b"\r", b"\n") if lone_returns else data
        yield data
    if held:
        yield b"\n"


def blocks(
    source: Iterator[bytes], reading: ReadOptions, last_end: Callable[[bytes], int], line: int = 1
) -> Iterator[Block]:
    """`last_end` finds where the last whole record of some bytes ends."""
    held = b""
    while True:
        while len(held) <= reading.max_bytes and (data := next(source, None)) is not None:
            held += data
        if not held:
            return
        end = len(held) if len(held) <= reading.max_bytes else last_end(held[: reading.max_bytes + 1])
        if not end:
            raise too_large(f"line {line}", reading.max_bytes)
        block, held = held[:end], held[end:]
        count = block.count(b"\n")
        if count <= reading.max_records:
            yield line, block
            line += count
            continue
        for part in _split(block, reading.max_records, last_end):
            yield line, part
            line += part.count(b"\n")


def _split(block: bytes, max_lines: int, last_end: Callable[[bytes], int]) -> Iterator[bytes]:
    line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    start = 0
    for limit in line_ends[max_lines - 1 : -1 : max_lines]:
        if size := last_end(block[start:limit]):
            yield block[start : start + size]
            start += size
    yield block[start:]


def last_line_end(block: bytes) -> int:
    return block.rfind(b"\n") + 1
