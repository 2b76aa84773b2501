"""`dns://`. A name with several addresses needs a hosts file of our own, and so a namespace."""

import pytest
from support.namespaces import run_inside

from mlflow_triton import TritonPlugin
from mlflow_triton.errors import InvalidInput


@pytest.mark.extended
def test_replicas_that_come_and_go(tmp_path):
    assert " passed" in run_inside("--mount", "dns_inside_namespace.py", tmp_path / "inside")


@pytest.mark.parametrize("address", ["a:8000/prefix", "a..b:8000", f"{'a' * 64}:8000", "a:8000?grpc=grpc://b:1"])
def test_an_address_that_cannot_stand_for_replicas_is_refused(address):
    with pytest.raises(InvalidInput, match="Write a DNS address as dns://host:port"):
        TritonPlugin(f"triton://dns://{address}")
