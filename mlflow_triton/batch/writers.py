"""Tables of results as CSV, TSV, JSON Lines, JSON or Parquet."""

from __future__ import annotations

from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..errors import InvalidState
from ..inference.results import dumps

FORMATS = ("csv", "tsv", "jsonl", "json", "parquet")
_NUMBER = r"^ *[+-]?[.,]?[0-9][0-9.,]*([eE][+-]?[0-9]+)? *$"


class Writer:
    """Writes one file's results, piece by piece. A rejected record is a row without values."""

    def __init__(self, file: BinaryIO, kind: str, assemble_with: str | None, escape_formulas: bool = True) -> None:
        self._escape_formulas = escape_formulas
        self._file, self._kind, self._assemble_with = file, kind, assemble_with
        self._schema: pa.Schema | None = None
        self._waiting: list[tuple[pa.Table | None, int]] = []
        self._parquet: Any = None
        self._started = False
        self.header = True

    def write(self, kept: pa.Table | None, results: pa.Table | None, count: int) -> None:
        """`results` is None if every record was rejected."""
        if results is None and self._schema is None:
            self._waiting.append((kept, count))  # the columns are not known yet
            return
        if self._schema is None and results is not None:
            if self._kind in ("csv", "tsv"):
                self._widths = {name: _width(results[name]) for name in results.column_names}
            self._schema = pa.schema(
                [field.with_type(pa.string()) if pa.types.is_null(field.type) else field for field in results.schema]
            )
            for earlier, size in self._waiting:
                self.write(earlier, None, size)
        assert self._schema is not None
        if results is None:
            results = pa.table({field.name: pa.nulls(count, field.type) for field in self._schema})
        columns = (
            self._flat(results) if self._kind in ("csv", "tsv") else dict(zip(results.column_names, results.columns))
        )
        ids = dict(zip(kept.column_names, kept.columns)) if kept else {}
        table = pa.table(
            {**ids, **{f"{name}_out" if name in ids else name: column for name, column in columns.items()}}
        )
        {"parquet": self._write_parquet, "csv": self._write_csv, "tsv": self._write_csv}.get(
            self._kind, self._write_json
        )(table)
        self._started = self._started or count > 0

    def close(self) -> None:
        if self._schema is None:
            waiting, self._waiting = self._waiting, []
            for kept, count in waiting or [(None, 0)]:
                self.write(kept, pa.table({"prediction": pa.nulls(count)}), count)
        if self._parquet:
            self._parquet.close()
        if self._kind == "json" and not self._assemble_with:
            self._file.write(b"\n]\n" if self._started else b"[]\n")

    def abandon(self) -> None:
        """Else a Parquet writer would add its footer whenever it is collected."""
        if self._parquet:
            self._parquet.close()

    def _emit(self, lines: bytes) -> None:
        self._file.write(lines[:-1] if self._assemble_with == "none" else lines)

    def _flat(self, results: pa.Table) -> dict[str, Any]:
        """Lists of one length become columns."""
        if not set(results.column_names) <= set(self._widths):
            raise InvalidState("The model's results gain columns from record to record. Use --accept jsonl.")
        flat = {}
        for name, width in self._widths.items():
            column = results[name] if name in results.column_names else pa.nulls(len(results))
            if width and column.null_count < len(column) and _width(column) != width:
                raise InvalidState(f"The length of {name!r} differs from record to record. Use --accept jsonl.")
            parts = {f"{name}_{n}": pc.list_element(column, n) for n in range(width)} if width else {name: column}
            flat.update(parts)
        return flat

    def _write_csv(self, table: pa.Table) -> None:
        columns, labels = [*map(_as_cells, table.columns)], table.column_names
        if self._escape_formulas:
            columns, labels = [*map(_as_text, columns)], _as_text(pa.array(labels)).to_pylist()
        table = pa.table(columns, labels)
        if table.num_columns == 1 and table[0].null_count:  # readers skip an empty line, which would shift the rest
            table = pa.table([table[0].cast(pa.string()).fill_null("")], table.column_names)
        sink, delimiter = pa.BufferOutputStream(), "\t" if self._kind == "tsv" else ","
        if self.header and not self._file.tell():
            names = (
                '"' + name.replace('"', '""') + '"' if set(name) & {delimiter, ";", '"', "\n", "\r"} else name
                for name in table.column_names
            )
            sink.write(f"{delimiter.join(names)}\n".encode())
        pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False, delimiter=delimiter))
        self._emit(sink.getvalue().to_pybytes())

    def _write_json(self, table: pa.Table) -> None:
        lines = [dumps(row, ensure_ascii=False, separators=(",", ":")) for row in table.to_pylist()]
        if lines and self._kind == "jsonl":
            self._emit("\n".join([*lines, ""]).encode())
        elif lines and self._assemble_with:
            self._emit(f"[{','.join(lines)}]\n".encode())
        elif lines:
            self._file.write((("," if self._started else "[") + "\n" + ",\n".join(lines)).encode())

    def _write_parquet(self, table: pa.Table) -> None:
        if self._parquet is None:
            schema = pa.schema(
                [field.with_type(pa.string()) if pa.types.is_null(field.type) else field for field in table.schema]
            )
            self._parquet = pyarrow.parquet.ParquetWriter(self._file, schema)
        try:
            self._parquet.write_table(table.cast(self._parquet.schema))
        except (pa.ArrowException, ValueError) as error:
            raise InvalidState(f"The results change their columns or types ({error}). Use --accept jsonl.") from error


def _width(column: Any) -> int:
    """The length of a column's lists, if they are flat and all as long."""
    if (
        not pa.types.is_list(column.type)
        or pa.types.is_nested(column.type.value_type)
        or pa.types.is_string(column.type.value_type)
    ):
        return 0
    lengths = pc.min_max(pc.list_value_length(column)).as_py()
    return lengths["min"] or 0 if lengths["min"] == lengths["max"] else 0


def _as_cells(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return _as_cells(column.cast(column.type.value_type))
    if str(column.type) in ("large_string", "string_view"):
        return column.cast(pa.string())
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return pa.array([None if each is None else dumps(each) for each in column.to_pylist()], pa.string())
    return column


def _as_text(column: Any) -> Any:
    """Marks what a spreadsheet would run as a formula."""
    if not pa.types.is_string(column.type):
        return column
    starts = pc.match_substring_regex(column, r"^([\t\r\n]|\s*[=+\-@])")
    is_formula = pc.and_not(starts, pc.match_substring_regex(column, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
