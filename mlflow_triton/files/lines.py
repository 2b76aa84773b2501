"""Text files as blocks of whole UTF-8 lines."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import BinaryIO

import numpy as np

from .. import text
from .chunks import ReadOptions, too_large

Block = tuple[int, bytes]
"""The number of its first line, and whole records."""


def normalised(file: BinaryIO, options: ReadOptions) -> Iterator[bytes]:
    """The file in parts, as UTF-8 with "\\n" line ends."""
    held = b""  # a "\r" whose "\n" may start the next part
    remedy = "name its encoding with --encoding, or save it as UTF-8"
    for number, data in enumerate(text.as_utf8(file, options.max_bytes, options.encoding, options.warn, remedy)):
        if number == 0:
            ends_lines_with_returns = b"\n" not in data
        data = held + data
        held = b"\r" if data.endswith(b"\r") else b""
        if b"\r" in data:
            data = data.removesuffix(held).replace(b"\r\n", b"\n")
            if ends_lines_with_returns:
                data = data.replace(b"\r", b"\n")
        yield data
    if held:
        yield b"\n"


def blocks(
    source: Iterator[bytes], options: ReadOptions, last_end: Callable[[bytes], int], line: int = 1
) -> Iterator[Block]:
    """Cut text into blocks of the size of a chunk. `last_end` finds where the last whole record of some bytes ends."""
    held = b""
    while True:
        while len(held) <= options.max_bytes and (data := next(source, None)) is not None:
            held += data
        if not held:
            return
        end = len(held) if len(held) <= options.max_bytes else last_end(held[: options.max_bytes + 1])
        if not end:
            raise too_large(f"line {line}", options.max_bytes)
        block, held = held[:end], held[end:]
        count = block.count(b"\n")
        if count <= options.max_records:
            yield line, block
        else:
            yield from _split(line, block, options.max_records, last_end)
        line += count


def _split(line: int, block: bytes, max_lines: int, last_end: Callable[[bytes], int]) -> Iterator[Block]:
    line_ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    start = 0
    for limit in line_ends[max_lines - 1 : -1 : max_lines]:
        if size := last_end(block[start:limit]):
            yield line, block[start : start + size]
            line += block.count(b"\n", start, start + size)
            start += size
    yield line, block[start:]


def last_line_end(block: bytes) -> int:
    return block.rfind(b"\n") + 1
