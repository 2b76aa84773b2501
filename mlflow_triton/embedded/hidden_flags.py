"""Starting a program with flags that other users cannot see.

Triton takes its keys only as flags, and everyone can read a process's command line. Only its owner can read its
environment. So each flag goes into the environment, as NAME=VALUE, with a blank in its place on the command line.
The program is then held at its first instruction while the two pointers to those strings are swapped.
"""

from __future__ import annotations

import ctypes
import logging
import os
import signal
import struct
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

_PTRACE_TRACEME = 0
_PTRACE_DETACH = 17
_POINTER = struct.Struct("P")


def start(command: list[str], flags: Mapping[str, str], env: dict[str, str], **popen: Any) -> subprocess.Popen[bytes]:
    try:
        return _start_hidden(command, flags, env, popen)
    except (OSError, subprocess.SubprocessError):
        log.warning("This system forbids ptrace, so its other users can read the server's key from the process list.")
    return subprocess.Popen([*command, *(f"{name}={value}" for name, value in flags.items())], env=env, **popen)


def _start_hidden(
    command: list[str], flags: Mapping[str, str], env: dict[str, str], popen: dict[str, Any]
) -> subprocess.Popen[bytes]:
    ptrace = ctypes.CDLL(None).ptrace

    def stop_at_start() -> None:
        if ptrace(_PTRACE_TRACEME, 0, None, None):
            raise OSError

    # Triton refuses these blanks, so a swap that did not happen cannot leave it with a known key.
    words = [*command, *(f"{name}=hidden" for name in flags)]
    child = subprocess.Popen(words, env={**flags, **env}, preexec_fn=stop_at_start, **popen)
    try:
        status = os.waitpid(child.pid, 0)[1]
        if not os.WIFSTOPPED(status) or os.WSTOPSIG(status) != signal.SIGTRAP:
            raise OSError
        _swap(child.pid, len(words), len(flags))
        if ptrace(_PTRACE_DETACH, child.pid, None, None):
            raise OSError
    except BaseException:
        child.kill()
        child.wait()
        raise
    return child


def _swap(pid: int, words: int, count: int) -> None:
    """Swap the last `count` arguments with the first variables.

    A new stack holds the number of arguments, a pointer to each, a null, and a pointer to each variable.
    """
    stack = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[25])  # startstack, in proc(5)
    arguments = stack + _POINTER.size * (1 + words - count)
    variables = stack + _POINTER.size * (2 + words)
    size = _POINTER.size * count
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        descriptor = memory.fileno()
        if os.pread(descriptor, _POINTER.size, stack) != _POINTER.pack(words):
            raise OSError
        blanks = os.pread(descriptor, size, arguments)
        secrets = os.pread(descriptor, size, variables)
        os.pwrite(descriptor, secrets, arguments)
        os.pwrite(descriptor, blanks, variables)
