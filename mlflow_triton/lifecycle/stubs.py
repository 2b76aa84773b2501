"""The Python processes of an embedded server on this machine, which Triton calls stubs.

Triton 2.51 reports a model as ready after its stub has died. Only a request would show that, and we may not send a
made-up one to a user's model.
"""

from __future__ import annotations

import contextlib
import glob
import os
import sys
import time

import psutil

from ..layouts.base import EMBEDDED
from ..transports.protocol import Address, Json

_INSTANCE_NAME = 8  # its place among a stub's arguments
_REGIONS = "shm-region-prefix-name="
STARTING_S = 1.0
"""Triton makes a region a moment before it starts the stub."""


class Stubs:
    """It finds nothing for any other server."""

    def __init__(self, address: Address) -> None:
        self._server = _embedded_server(address)
        self.are_visible = self._server is not None
        self._living, self._has_dead = self._look()

    def dead(self, config: Json) -> int:
        """How many of a model's instances have lost their stub."""
        names = _instance_names(config)
        if not self._has_dead or names <= self._living.keys():
            return 0
        return len(names - self._look()[0].keys())  # it may have been loaded since we looked

    def memory_bytes(self, config: Json) -> int | None:
        total = 0
        for name in _instance_names(config) & self._living.keys():
            with contextlib.suppress(psutil.Error):
                stub = self._living[name]
                total += sum(each.memory_info().rss for each in (stub, *stub.children(recursive=True)))
        return total or None

    def remove_dead_regions(self) -> None:
        """Triton never unloads a dead stub that a request has reached, and so would keep its region's file for ever."""
        if self._has_dead and (unused := self._unused_regions()):
            time.sleep(STARTING_S)
            for region in unused & self._unused_regions():
                with contextlib.suppress(OSError):
                    os.unlink(region)

    def _unused_regions(self) -> set[str]:
        assert self._server
        prefixes = [word.partition(_REGIONS)[2] for word in _command_line(self._server) if _REGIONS in word]
        regions = glob.glob(f"/dev/shm/{glob.escape(prefixes[0])}*") if prefixes else []
        with contextlib.suppress(psutil.Error):
            used = " ".join(word for child in self._server.children() for word in _command_line(child))
            return {region for region in regions if os.path.basename(region) not in used}
        return set()

    def _look(self) -> tuple[dict[str, psutil.Process], bool]:
        """The living ones by their instance's name, and whether any has died. Triton leaves it a zombie.

        A stopped one counts as dead, since Triton can crash after it has sent such a one a request.
        """
        living = {}
        has_dead = False
        with contextlib.suppress(psutil.Error):
            for child in self._server.children() if self._server else ():
                words = [] if _is_stopped(child) else _command_line(child)
                has_dead = has_dead or not words
                if len(words) > _INSTANCE_NAME:
                    living[words[_INSTANCE_NAME]] = child
        return living, has_dead


def _embedded_server(address: Address) -> psutil.Process | None:
    if sys.platform != "linux" or address.host not in ("127.0.0.1", "localhost", "::1"):
        return None
    flags = {f"--id={EMBEDDED}", f"--{address.scheme}-port={address.port}"}
    found = [each for each in psutil.process_iter() if flags <= set(_command_line(each))]
    # It has a twin for a moment as it starts a stub, and another network namespace can use the same port.
    return found[0] if len(found) == 1 else None


def _command_line(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def _instance_names(config: Json) -> set[str]:
    groups = config.get("instance_group", ())
    return {f"{group['name']}_{number}" for group in groups for number in range(group["count"])}
