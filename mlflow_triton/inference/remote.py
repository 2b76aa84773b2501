"""One model on a server: what it takes, and how a request reaches it within the server's limits."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ..errors import InvalidInput, NoMetadata, TooLarge, translated
from ..runtime import DataError, rows
from ..schema import ModelKind
from ..transports import Server
from ..transports.protocol import CallExtras, Json, Request
from ..transports.tensors import Tensor
from . import results, spec
from .call import Call
from .spec import ModelSpec

SPEC_LIFETIME_S = 5.0  # a backstop: most changes show at once, as a refusal or as other outputs
RELEASE_LIFETIME_S = 0.25  # a native backend's reply does not name its release, so only the config tells
CONCURRENT_CHUNKS = 4
Arrays = dict[str, np.ndarray]


class RemoteModel:
    def __init__(
        self,
        server: Server,
        name: str,
        version: str = "",
        model_uri: str | None = None,
        *,
        avoids_canaries: bool = False,
    ) -> None:
        self.server = server
        self.name = name
        self.version = version
        self.model_uri = model_uri
        self.avoids_canaries = avoids_canaries
        """Whether only the live release may answer during a rollout."""
        self._spec: ModelSpec | None = None
        self.rows_input: spec.RowsInput | None = None
        self._expires = 0.0
        self._max_bytes: float = min(replica.max_body_bytes for replica in server.replicas)

    @translated
    def describe(self, refresh: bool = False, timeout_s: float | None = None, call: Call | None = None) -> ModelSpec:
        """What the model takes and gives. The question goes with the headers and the timeout of `call`."""
        is_fixed = self._expires == math.inf
        if self._spec is not None and (is_fixed or (not refresh and time.monotonic() <= self._expires)):
            return self._spec
        call = call or Call()
        timeout_s = timeout_s or call.timeout or self.server.settings.timeout
        extras = CallExtras(timeout_s, call.headers, call.query_params)
        try:
            self._spec = self.server.call(
                lambda replica: spec.fetch(replica, self.name, self.version, extras), time.monotonic() + timeout_s
            )
            self.rows_input = spec.rows_input(self._spec)
            names_release = self._spec.release and self._spec.model_kind is not ModelKind.PYFUNC
            self._expires = time.monotonic() + (RELEASE_LIFETIME_S if names_release else SPEC_LIFETIME_S)
        except NoMetadata:
            self._spec = spec.from_model(self.name, self.model_uri) if self.model_uri else ModelSpec(self.name, {}, {})
            self._expires = math.inf
        return self._spec

    def forget(self) -> None:
        """Have the next call ask for the model's description again."""
        self._expires = 0.0

    def infer(self, model: ModelSpec, sent: list[Tensor], call: Call, wanted: dict[str, Json], params: Json) -> Arrays:
        """Send one request."""
        timeout_s = call.timeout or self.server.settings.timeout
        request = Request(
            model=self.name,
            inputs=sent,
            timeout_s=timeout_s,
            version=self.version,
            outputs=wanted,
            parameters={**params, **call.scheduling()},
            id=str(call.request_id or ""),
            headers=call.headers,
            query=call.query_params,
            compression=call.compression,
            binary=call.binary,
            all_outputs=tuple(model.outputs),
        )
        outputs = self.server.infer(request, time.monotonic() + timeout_s)
        return {name: output.array for name, output in outputs.items() if output.array is not None}

    def fits_in_one(self, array: np.ndarray, max_rows: int) -> bool:
        return len(array) <= (max_rows or math.inf) and array.nbytes <= self._max_bytes * 0.9

    def in_chunks(
        self,
        data: Any,
        max_rows: int,
        encode: Callable[[Any], list[Tensor]],
        send: Callable[[list[Tensor]], Any],
        max_bytes: float = math.inf,
    ) -> list[Any]:
        """The answers to as few chunks of rows as the limits allow, in order. `max_rows` 0 forbids splitting."""
        count = (rows.count(data) or 0) if max_rows else 0
        chunk_rows = max_rows
        max_bytes = min(max_bytes, self._max_bytes)
        if count <= max_rows:
            sent = encode(data)
            size = sum(tensor.size for tensor in sent)
            if count < 2 or size <= max_bytes * 0.9:
                try:
                    return [send(sent)]
                except TooLarge:
                    if count < 2:
                        raise
                    max_bytes = min(max_bytes, size // 2)
            chunks = max(2, math.ceil(size / (max_bytes * 0.85)))
            chunk_rows = math.ceil(count / chunks)

        def answer(start: int) -> list[Any]:
            try:
                chunk = rows.cut(data, start, start + chunk_rows, keep_index=True)
                return self.in_chunks(chunk, max_rows, encode, send, max_bytes)
            except (DataError, InvalidInput) as error:
                raise InvalidInput(results.renumbered(str(error), start)) from error

        pool = ThreadPoolExecutor(CONCURRENT_CHUNKS * len(self.server.replicas))
        try:
            answers = [each for part in pool.map(answer, range(0, count, chunk_rows)) for each in part]
        finally:
            pool.shutdown(cancel_futures=True)
        # A lower limit is believed only once smaller requests have passed.
        self._max_bytes = min(self._max_bytes, max_bytes)
        return answers
