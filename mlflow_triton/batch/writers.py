"""Tables of results as CSV, TSV, JSON Lines, JSON or Parquet."""

from __future__ import annotations

import abc
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..errors import InvalidState
from ..inference.results import dumps
from .tables import PREDICTION

_FORMULA_START = r"^([\t\r\n]|\s*[=+\-@])"
_NUMBER = r"^ *[+-]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)? *$"


class Writer(abc.ABC):
    """Writes one file's results, chunk by chunk. A rejected record is a row without values."""

    def __init__(self, file: BinaryIO, assemble_with: str | None, escape_formulas: bool) -> None:
        self.has_header = True
        self._file = file
        self._assemble_with = assemble_with
        self._escape_formulas = escape_formulas
        self._first_results: pa.Table | None = None
        self._waiting: list[tuple[pa.Table | None, int]] = []

    def write(self, kept: pa.Table | None, results: pa.Table | None, count: int) -> None:
        """`results` is None if every record was rejected."""
        if self._first_results is None:
            if results is None:
                self._waiting.append((kept, count))  # the columns are not known yet
                return
            self._first_results = results
            while self._waiting:
                earlier, size = self._waiting.pop(0)
                self.write(earlier, None, size)
        if results is None:
            schema = _with_text_for_null(self._first_results.schema)
            results = pa.table({field.name: pa.nulls(count, field.type) for field in schema})
        kept_columns = dict(zip(kept.column_names, kept.columns)) if kept else {}
        own = {f"{name}_out" if name in kept_columns else name: each for name, each in self._columns(results).items()}
        self._write_table(pa.table({**kept_columns, **own}))

    def finish(self) -> None:
        """Complete the output, after the last chunk."""
        if self._first_results is None:
            waiting = self._waiting or [(None, 0)]
            self._waiting = []
            for kept, count in waiting:
                self.write(kept, pa.table({PREDICTION: pa.nulls(count)}), count)

    def close(self) -> None:  # noqa: B027
        """Let go of the file, whether the output is complete or not."""

    def _columns(self, results: pa.Table) -> dict[str, Any]:
        return dict(zip(results.column_names, results.columns))

    @abc.abstractmethod
    def _write_table(self, table: pa.Table) -> None: ...

    def _write_lines(self, lines: bytes) -> None:
        self._file.write(lines[:-1] if self._assemble_with == "none" else lines)


class CsvWriter(Writer):
    delimiter = ","
    _widths: dict[str, int] | None = None

    def _columns(self, results: pa.Table) -> dict[str, Any]:
        """Lists of one length become columns."""
        if self._widths is None:
            self._widths = {name: _width(each) for name, each in super()._columns(self._first_results).items()}
        if not set(results.column_names) <= set(self._widths):
            raise InvalidState("The model's results gain columns from record to record. Use --accept jsonl.")
        flat = {}
        for name, width in self._widths.items():
            column = results[name] if name in results.column_names else pa.nulls(len(results))
            if not width:
                flat[name] = column
            elif column.null_count == len(column) or _width(column) == width:
                flat.update({f"{name}_{n}": pc.list_element(column, n) for n in range(width)})
            else:
                raise InvalidState(f"The length of {name!r} differs from record to record. Use --accept jsonl.")
        return flat

    def _write_table(self, table: pa.Table) -> None:
        columns = [_as_cells(column) for column in table.columns]
        names = table.column_names
        if self._escape_formulas:
            columns = [_without_formulas(column) for column in columns]
            names = _without_formulas(pa.array(names)).to_pylist()
        if len(columns) == 1 and columns[0].null_count:  # readers skip an empty line, which would shift the rest
            columns = [columns[0].cast(pa.string()).fill_null("")]
        sink = pa.BufferOutputStream()
        if self.has_header and not self._file.tell():
            sink.write(f"{self.delimiter.join(map(self._quoted, names))}\n".encode())
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=self.delimiter)
        pyarrow.csv.write_csv(pa.table(columns, names), sink, options)
        self._write_lines(sink.getvalue().to_pybytes())

    def _quoted(self, name: str) -> str:
        """pyarrow would quote every name, and the csv module no name with a semicolon."""
        return '"' + name.replace('"', '""') + '"' if set(name) & {self.delimiter, ";", '"', "\n", "\r"} else name


class TsvWriter(CsvWriter):
    delimiter = "\t"


class JsonLinesWriter(Writer):
    def _write_table(self, table: pa.Table) -> None:
        self._write_lines("".join(f"{record}\n" for record in _json_records(table)).encode())


class JsonWriter(Writer):
    """Writes one list, or with `assemble_with` one list for each reply."""

    def _write_table(self, table: pa.Table) -> None:
        records = _json_records(table)
        if records and self._assemble_with:
            self._write_lines(f"[{','.join(records)}]\n".encode())
        elif records:
            self._file.write(b",\n" if self._file.tell() else b"[\n")
            self._file.write(",\n".join(records).encode())

    def finish(self) -> None:
        super().finish()
        if not self._assemble_with:
            self._file.write(b"\n]\n" if self._file.tell() else b"[]\n")


class ParquetWriter(Writer):
    _parquet: pyarrow.parquet.ParquetWriter | None = None

    def _write_table(self, table: pa.Table) -> None:
        if self._parquet is None:
            self._parquet = pyarrow.parquet.ParquetWriter(self._file, _with_text_for_null(table.schema))
        try:
            self._parquet.write_table(table.cast(self._parquet.schema))
        except (pa.ArrowException, ValueError) as error:
            raise InvalidState(f"The results change their columns or types ({error}). Use --accept jsonl.") from error

    def close(self) -> None:
        """This writes the footer, which pyarrow would otherwise add whenever its writer is collected."""
        if self._parquet:
            self._parquet.close()


WRITERS: dict[str, type[Writer]] = {
    "csv": CsvWriter,
    "tsv": TsvWriter,
    "jsonl": JsonLinesWriter,
    "json": JsonWriter,
    "parquet": ParquetWriter,
}


def _with_text_for_null(schema: pa.Schema) -> pa.Schema:
    return pa.schema([field.with_type(pa.string()) if pa.types.is_null(field.type) else field for field in schema])


def _json_records(table: pa.Table) -> list[str]:
    return [dumps(row, ensure_ascii=False, separators=(",", ":")) for row in table.to_pylist()]


def _width(column: Any) -> int:
    """The length of a column's lists if they are flat, not of text, and all as long. Otherwise 0."""
    if not pa.types.is_list(column.type):
        return 0
    if pa.types.is_nested(column.type.value_type) or pa.types.is_string(column.type.value_type):
        return 0
    lengths = pc.unique(pc.list_value_length(column)).drop_null()
    return lengths[0].as_py() if len(lengths) == 1 else 0


def _as_cells(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return _as_cells(column.cast(column.type.value_type))
    if str(column.type) in ("large_string", "string_view"):
        return column.cast(pa.string())
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return pa.array([None if each is None else dumps(each) for each in column.to_pylist()], pa.string())
    return column


def _without_formulas(column: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not pa.types.is_string(column.type):
        return column
    is_formula = pc.and_not(pc.match_substring_regex(column, _FORMULA_START), pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
