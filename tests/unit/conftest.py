"""These tests start no server and no registry."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def registry():
    """In place of the registry that the other tests get."""


def _refused():
    pytest.fail("A test under tests/unit starts no server. Move it up to tests/.")


triton = pytest.fixture(_refused, scope="session", name="triton")
zoo = pytest.fixture(_refused, scope="session", name="zoo")
s3_endpoint = pytest.fixture(_refused, scope="session", name="s3_endpoint")
