"""Users' bytes as text, and users' text as something that is safe to print."""

from __future__ import annotations

import codecs
import io
import logging
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

import chardet

from .runtime import DataError, redaction

log = logging.getLogger(__name__)

SAMPLE_BYTES = 1 << 18
_WESTERN = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "cp1252"]
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp932", "cp949", "gb18030"]
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet (.xlsx, .ods) or a zip file",
    b"\xd0\xcf\x11\xe0": "a spreadsheet (.xls)",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"BZh91AY": "packed with bzip2",
    b"\xfd7zXZ": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with zstd",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")


def one_line(text: object) -> str:
    """One line, with what a terminal would act on spelt out, as in `\\x1b`."""
    return redaction.printable(str(text)).replace("\n", "\\n").replace("\t", "\\t")


def warn_about(name: object, message: str) -> None:
    log.warning("%s", one_line(f"{name}: {message}"))


def decode(content: bytes, name: object) -> str:
    """Return a whole file as text, or raise DataError. `name` is for the warning about a guessed code page."""
    parts = as_utf8(io.BytesIO(content), len(content), None, lambda message: warn_about(name, message))
    return b"".join(parts).decode()


def check_encoding(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise DataError(f"There is no encoding {encoding!r}. Use a name such as utf-8 or windows-1251.") from error
    return encoding


def as_utf8(
    file: BinaryIO, size: int, encoding: str | None, warn: Callable[[str], object], remedy: str = "save it as UTF-8"
) -> Iterator[bytes]:
    """The file in parts of whole characters, without a byte order mark."""
    data = file.read(SAMPLE_BYTES)
    mark = codecs.BOM_UTF8  # only the first part can start with one
    for magic, what in _NOT_TEXT.items():
        if data.startswith(magic):
            raise DataError(f"It is {what}, not text. Save or unpack it as CSV or JSON.")
    # UTF-16 and UTF-32 can pass for ASCII. Even where no letter of theirs has a NUL, each line end has.
    is_wide = 8 * data[:200].count(0) > len(data[:200]) or data.count(0) >= data.count(b"\n") > 1
    if not encoding and not is_wide:
        while data and data.isascii():  # the first letter that shows the encoding can come late
            yield data
            data = file.read(size)
            mark = b""
    more = file.read(SAMPLE_BYTES)
    data += more
    if not encoding:
        encoding = _guess(data, is_wide, is_whole_file=len(more) < SAMPLE_BYTES)
        if not encoding.lower().startswith("utf"):
            warn(f"It is not UTF-8, so it was read as {encoding}. If that is wrong, {remedy}.")
    decoder = codecs.getincrementaldecoder(check_encoding(encoding))()
    while data:
        following = file.read(size)
        try:
            part = decoder.decode(data, final=not following).encode()
        except UnicodeError as error:
            unread = len(following) + len(getattr(error, "object", data)) - getattr(error, "start", 0)
            raise DataError(
                f"At line {_line_at(file, file.tell() - unread)}, the text is not {encoding}. Please {remedy}."
            ) from error
        yield part.removeprefix(mark)
        data = following
        mark = b""


def _guess(sample: bytes, is_wide: bool, is_whole_file: bool) -> str:
    if not is_wide:
        try:
            codecs.utf_8_decode(sample, "strict", is_whole_file)
            return "utf-8"  # chardet would believe a `<meta charset>` in a cell
        except UnicodeDecodeError:
            sample = b"".join(line for line in sample.splitlines(True) if not line.isascii())[:SAMPLE_BYTES]
        stray_bytes = len(sample) - len(sample.decode(errors="ignore").encode())
        if stray_bytes <= len(_UTF8_LETTER.findall(sample)):
            return "utf-8"  # the decoder will name the line of the first stray byte
    # chardet takes a lone "é" or "€" for Cyrillic. Other scripts fill whole words, and "••••" is none.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    words = [run for run in runs if len(run) >= 4 and len(set(run)) >= 3]
    other_script = 3 * sum(map(len, words)) > sum(map(len, runs))
    candidates = _WESTERN + _OTHER_SCRIPTS if other_script else _WESTERN
    return chardet.detect(sample, include_encodings=candidates)["encoding"] or "utf-8"


def _line_at(file: BinaryIO, offset: int) -> int:
    file.seek(0)
    line = 1
    for start in range(0, offset, SAMPLE_BYTES):
        line += file.read(min(SAMPLE_BYTES, offset - start)).count(b"\n")
    return line
