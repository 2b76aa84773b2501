"""Text files in any common encoding, as blocks of whole UTF-8 lines."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ..runtime import BadInput
from .pieces import too_large

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip file or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
SAMPLE_BYTES = 1 << 18


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[:200:2].count(0), start[1:200:2].count(0)
    if max(even, odd) * 3 > len(start[:200]):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def chunks(file: BinaryIO, size: int) -> Iterator[bytes]:
    """The file with "\\n" line ends, without a byte order mark, and in an encoding that extends ASCII."""
    data = file.read(SAMPLE_BYTES)
    if data[:4] in _NOT_TEXT:
        raise BadInput(f"It is {_NOT_TEXT[data[:4]]}, not text. Save it as CSV, or name its type with --content-type.")
    encoding, held, lone_returns = _wide_encoding(data), b"", None
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    data = data.removeprefix(codecs.BOM_UTF8)
    while data or held:
        following = file.read(size)
        try:
            data = decoder.decode(data, not following).encode() if decoder else data
        except UnicodeError as error:
            raise BadInput(f"It starts as {encoding}, but does not go on so: {error}") from error
        data, held = held + data, b""
        if lone_returns is None:
            lone_returns = b"\n" not in data
        if b"\r" in data:
            if following and data.endswith(b"\r"):
                data, held = data[:-1], b"\r"
            data = data.replace(b"\r\n", b"\n")
            data = data.replace(b"\r", b"\n") if lone_returns else data
        yield data
        data = following


def blocks(
    source: Iterator[bytes], max_bytes: int, last_end: Callable[[bytes], int], line: int = 1
) -> Iterator[tuple[int, bytes]]:
    """Blocks of whole records, each with its first line's number. `last_end` finds where a block's last ends."""
    held = b""
    for data in source:
        held += data
        while len(held) > max_bytes:
            end = last_end(held[: max_bytes + 1])
            if not end:
                raise too_large(f"line {line}", max_bytes)
            block, held = held[:end], held[end:]
            yield line, block
            line += block.count(b"\n")
    if held:
        yield line, held


def last_line_end(block: bytes) -> int:
    return block.rfind(b"\n") + 1


def as_utf8(block: bytes, line: int = 1) -> bytes:
    """What is not UTF-8 is taken for Windows-1252, unless it holds both."""
    if block.isascii():
        return block
    try:
        block.decode()
    except UnicodeDecodeError as error:
        foreign = len(block) - len(block.decode(errors="ignore").encode())
        if len(_UTF8_LETTER.findall(block)) >= foreign or set(block) & {0x81, 0x8D, 0x8F, 0x90, 0x9D}:
            line += block.count(b"\n", 0, error.start)
            raise BadInput(f"At line {line}, the text is neither UTF-8 nor Windows-1252. Save it as UTF-8.") from error
        return block.decode("cp1252").encode()
    return block
