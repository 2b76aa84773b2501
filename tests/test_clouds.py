import subprocess
import sys
from pathlib import Path

from mlflow_triton.embedded import install

# Brings loopback up (SIOCSIFFLAGS), which needs no `ip` command, and runs pytest.
INSIDE = """
import fcntl, socket, struct, sys, pytest
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_sagemaker_and_vertex_ai_in_a_network_namespace(tmp_path):
    install.ensure("")  # there is no network inside
    tests = Path(__file__).with_name("clouds_inside_namespace.py")
    words = [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        "-c",
        INSIDE,
        tests,
        "-q",
        "--tb=short",
        f"--basetemp={tmp_path}",
    ]
    done = subprocess.run(words, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
