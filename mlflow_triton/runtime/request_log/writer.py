"""Gathering requests, and writing them as a Parquet file for each day."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
import traceback
import uuid
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from .. import wire
from ..codec import frames  # noqa: F401  An unload can remove our code before the last entries are read.
from ..errors import headline
from . import stores
from .format import DAY, DEPLOYMENT
from .tables import TableMaker

FILE_S = 30
FILE_BYTES = 64 << 20
CONVERT_BYTES = 4 << 20


class Writer:
    def __init__(
        self, channel: wire.Channel, name: str, release: str, manifest: dict[str, Any], signature: dict[str, Any]
    ) -> None:
        pa.set_cpu_count(1)
        self._channel = channel
        self._name = name
        self._release = release
        self._maker = TableMaker(release, manifest, signature)
        self._address = manifest["log_requests"]
        self._store = stores.open_store(self._address)
        self._entries: list[Any] = []
        self._entry_bytes = 0
        self._tables: list[Any] = []
        self.due = math.inf
        """When the oldest request must be written."""
        try:
            self._store.check()
        except OSError as error:
            self._report(0, 0, error)

    def add(self, entries: list[Any], size: int) -> None:
        self.due = min(self.due, time.monotonic() + FILE_S)
        self._entries += entries
        self._entry_bytes += size
        if self._entry_bytes >= CONVERT_BYTES:
            self._convert_waiting()
            if sum(table.nbytes for table in self._tables) >= FILE_BYTES:
                self.flush()

    def flush(self) -> None:
        self._convert_waiting()
        tables, self._tables = self._tables, []
        self.due = math.inf
        for _, alike in itertools.groupby(tables, lambda table: table.schema):
            table = pa.concat_tables(alike)
            days = table["time"].to_numpy().astype("datetime64[D]")
            for day in np.unique(days):
                self._write(table.filter(days == day), str(day))

    def _convert_waiting(self) -> None:
        entries, self._entries = self._entries, []
        self._entry_bytes = 0
        errors = self._convert(entries) if entries else []
        if errors:
            traceback.print_exception(type(errors[0]), errors[0], errors[0].__traceback__)
            self._report(0, len(errors), errors[0])

    def _convert(self, entries: list[Any]) -> list[Exception]:
        """Returns an error for each request that cannot be converted, which must not take the others with it."""
        try:
            self._tables.append(self._maker.table(entries))
        except Exception as error:
            if len(entries) == 1:
                return [error]
            half = len(entries) // 2
            return self._convert(entries[:half]) + self._convert(entries[half:])
        return []

    def _write(self, table: Any, day: str) -> None:
        requests = int((table["row"].to_numpy() == 0).sum())
        first = table["time"].to_numpy().min().astype("datetime64[us]").item()
        name = f"{first:%H%M%S.%f}-{self._release}-{uuid.uuid4().hex[:8]}.parquet"
        try:
            data = pa.BufferOutputStream()
            # Looking for repeats among measurements takes longer than all the rest.
            texts = [field.name for field in table.schema if field.type == pa.string()]
            pyarrow.parquet.write_table(table, data, use_dictionary=texts)
            self._store.write(f"{DEPLOYMENT}={self._name}/{DAY}={day}/{name}", data.getvalue())
        except (OSError, ValueError, pa.ArrowException) as error:
            self._report(0, requests, error)
        else:
            self._report(requests, 0, None)

    def _report(self, written: int, dropped: int, error: Exception | None) -> None:
        problem = headline(error) if error else ""
        if isinstance(error, OSError) and error.filename:  # without the file's name, which differs each time
            problem = f"{error.strerror}: {self._address}"
        with contextlib.suppress(OSError):  # the host has gone, and the other files must still be written
            self._channel.send(wire.STORED, (written, dropped, problem))
