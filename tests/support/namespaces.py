"""Running a file of tests in a Linux namespace of its own, which needs no privilege."""

import subprocess
import sys
from pathlib import Path

# A new network's loopback is down. Bringing it up by SIOCSIFFLAGS needs no `ip` command.
_INSIDE = """
import fcntl, socket, struct, sys, pytest
if sys.argv[1] == "--net":
    fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
sys.exit(pytest.main(sys.argv[2:]))
"""


def run_inside(namespace, file, folder):
    """Returns what pytest printed, if the tests pass."""
    tests = Path(__file__).parent.parent / file
    words = [sys.executable, "-c", _INSIDE, namespace, tests, "-q", "--tb=short", f"--basetemp={folder}"]
    done = subprocess.run(["unshare", "--map-root-user", namespace, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
