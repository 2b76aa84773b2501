"""Calls in the background, whose futures both threads and asyncio can wait for."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

MAX_CALLS = 32
T = TypeVar("T")


class AwaitableFuture(Future[T]):
    """A `concurrent.futures.Future` that asyncio can also await."""

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process: a fork inherits the pool, but not its threads."""
    return ThreadPoolExecutor(MAX_CALLS, "mlflow-triton")


def submit(call: Callable[[], T]) -> AwaitableFuture[T]:
    future: AwaitableFuture[T] = AwaitableFuture()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    _pool(os.getpid()).submit(run)
    return future
