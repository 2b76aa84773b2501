"""Large tensors through system shared memory, when the server proves to be on this host.

The proof is that it can open a private file of a random name. If anything goes wrong, the socket is used instead.
"""

from __future__ import annotations

import atexit
import dataclasses
import math
import os
import weakref

import numpy as np

from ..errors import ConnectionLost, InvalidInput, ModelFailed, NotFound, Unavailable
from ..schema import DTYPES
from .protocol import Json, Output, Request, SharedMemoryTransport
from .regions import Region, RegionPool, padded
from .tensors import Tensor

FROM_BYTES = 1 << 20
_NO_ROOM = "shared memory size specified with the request for output '"


class SharedMemory:
    """Sends the requests for one server, the large ones through shared memory."""

    def __init__(self, transport: SharedMemoryTransport) -> None:
        self._transport = transport
        self._ratios: dict[str, dict[str, float]] = {}  # by model: each output's bytes for one byte of input
        self._pools: dict[int, RegionPool] = {}  # by process, since a forked child must leave its parent's alone
        release = weakref.finalize(self, _release_all, self._pools)
        atexit.register(release)  # before the interpreter takes the transport apart

    def close(self) -> None:
        pool = self._pools.pop(os.getpid(), None)
        if pool:
            pool.close()

    def infer(self, request: Request) -> dict[str, Output]:
        input_bytes = sum(tensor.size for tensor in request.inputs)
        ratios = self._ratios.get(request.model)
        outputs = None
        if input_bytes >= FROM_BYTES or (ratios and input_bytes * sum(ratios.values()) >= FROM_BYTES):
            expected = {name: padded(input_bytes * ratio) for name, ratio in (ratios or {}).items()}
            outputs = self._try_shared(request, expected)
        outputs = outputs or self._transport.infer(request)
        sizes = {
            name: out.array.nbytes for name, out in outputs.items() if out.array is not None and out.datatype != "BYTES"
        }
        if input_bytes and (ratios or sum(sizes.values()) >= FROM_BYTES):
            self._ratios[request.model] = {name: size / input_bytes for name, size in sizes.items()}
        return outputs

    def _try_shared(self, request: Request, expected: dict[str, int]) -> dict[str, Output] | None:
        """`expected` has the likely size of each output. None means that the request must take the socket."""
        wanted = request.outputs or {name: {} for name in request.all_outputs}
        # An output with parameters, such as a classification, has another size.
        rooms = {name: size for name, size in expected.items() if size >= FROM_BYTES and wanted.get(name) == {}}
        pool = self._pools.get(os.getpid()) or self._pools.setdefault(os.getpid(), RegionPool(self._transport))
        region = pool.take(sum(padded(tensor.size) for tensor in request.inputs) + sum(rooms.values()))
        if region is None:
            return None
        inputs, slots = _lay_out(region, request, rooms)
        try:
            asked = {**wanted, **slots} if slots else request.outputs
            outputs = self._transport.infer(dataclasses.replace(request, inputs=inputs, outputs=asked))
        except ConnectionLost:
            pool.retire(region)
            raise
        except (InvalidInput, NotFound, ModelFailed, Unavailable) as error:
            # Only Triton knows the region's name. It has restarted, or an output has outgrown its room.
            if region.name in error.message or (slots and error.message.startswith(_NO_ROOM)):
                pool.retire(region)
                return None
            pool.give_back(region)
            raise
        except BaseException:
            pool.retire(region)
            raise
        try:
            for name, slot in slots.items():
                if outputs[name].datatype == "BYTES":  # the model has been replaced
                    return None
                outputs[name].array = _copy_out(region, slot["shared_memory_offset"], outputs[name])
            return outputs
        finally:
            pool.give_back(region)


def _lay_out(region: Region, request: Request, rooms: dict[str, int]) -> tuple[list[Tensor], dict[str, Json]]:
    """Copy the inputs into the region. Returns them as they lie there, and a slot behind them for each output."""
    inputs = []
    offset = 0
    for tensor in request.inputs:
        position = offset
        for part in tensor.parts:
            region.bytes[position : position + len(part)] = np.frombuffer(part, np.uint8)
            position += len(part)
        inputs.append(dataclasses.replace(tensor, region=region.slot(offset, tensor.size)) if tensor.size else tensor)
        offset += padded(tensor.size)
    slots = {}
    for name, size in rooms.items():
        slots[name] = region.slot(offset, size)
        offset += size
    return inputs, slots


def _copy_out(region: Region, offset: int, output: Output) -> np.ndarray:
    array = np.frombuffer(region.bytes, DTYPES[output.datatype], math.prod(output.shape), offset)
    return array.reshape(output.shape).copy()


def _release_all(pools: dict[int, RegionPool]) -> None:
    if os.getpid() in pools:
        pools[os.getpid()].release_all()
