"""A new environment borrows compiled modules from another."""

import importlib.util
import os
import py_compile
from pathlib import Path

import pytest

from mlflow_triton.runtime.environments import bytecode


@pytest.fixture
def own(tmp_path):
    """The package of an environment that has borrowed from one with three compiled modules."""
    lent, own = tmp_path / "lender/package", tmp_path / "own/package"
    for folder in (lent, own):
        folder.mkdir(parents=True)
    for name in ("linked.py", "other.py", "absent.py"):
        (lent / name).write_text("version = 1")
        py_compile.compile(lent / name)
    os.link(lent / "linked.py", own / "linked.py")
    (own / "other.py").write_text("version = 2")
    bytecode.borrow(own.parent, lent.parent)
    return own


def test_only_the_very_same_file_gets_its_bytecode(own):
    assert list((own / "__pycache__").iterdir()) == [Path(importlib.util.cache_from_source(own / "linked.py"))]


def test_a_lender_that_has_gone_lends_nothing(own, tmp_path):
    bytecode.borrow(own.parent, tmp_path / "gone")
    assert len(list((own / "__pycache__").iterdir())) == 1
