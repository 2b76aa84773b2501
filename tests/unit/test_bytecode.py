"""A new environment borrows compiled modules from another."""

import os
import py_compile
import subprocess
import sys

import pytest

from mlflow_triton.runtime.environments import bytecode

MINOR = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def own(tmp_path):
    """A package in an environment that has borrowed from another."""
    lent, own = tmp_path / "lender/package", tmp_path / "own/package"
    for folder in (lent, own):
        folder.mkdir(parents=True)
    for name in ("same.py", "other.py", "edited.py", "absent.py"):
        (lent / name).write_text("version = 1")
        os.utime(lent / name, (1e9, 1e9))
        py_compile.compile(lent / name, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    (own / "same.py").write_text("version = 1")
    for path in (own / "other.py", own / "edited.py", lent / "edited.py"):
        path.write_text("version = 2")
    bytecode.borrow(own.parent, lent.parent, MINOR)
    return own


def test_only_current_bytecode_of_the_same_source_is_taken(own):
    assert [path.name.partition(".")[0] for path in (own / "__pycache__").iterdir()] == ["same"]


def test_python_uses_it(own):
    log = subprocess.run([sys.executable, "-v", "-c", "import same"], cwd=own, capture_output=True, text=True).stderr
    assert f".pyc matches {own / 'same.py'}" in log
