"""What is particular to SageMaker and Vertex AI. contracts/ has what they share with the other transports."""

import numpy as np
import pytest
from support import clouds
from support.namespaces import run_inside

from mlflow_triton.deployments import TritonPlugin
from mlflow_triton.embedded import install
from mlflow_triton.errors import ConnectionLost, InvalidState, TimedOut
from mlflow_triton.settings import Settings

TENSORS = {"in": np.ones((1, 3), np.float32)}


@pytest.mark.extended
def test_tritons_own_front_ends_in_a_network_namespace(tmp_path):
    install.ensure("")  # there is no network inside
    assert "9 passed" in run_inside("--net", "clouds_inside_namespace.py", tmp_path)


@pytest.mark.parametrize(
    ("said", "kind", "deliveries"),
    [
        ("Your invocation timed out while waiting for a response from container primary.", TimedOut, 1),
        ("Amazon SageMaker could not get a response from the my-endpoint endpoint.", ConnectionLost, 2),
    ],
    ids=["timeout", "no response"],
)
def test_a_container_that_gives_sagemaker_no_reply(said, kind, deliveries):
    with clouds.sagemaker(None, lambda request: (0, said.encode(), {})) as gateway, pytest.raises(kind, match=said):
        TritonPlugin(f"triton://{clouds.SAGEMAKER}").predict("m", TENSORS)
    assert len(gateway.seen) == deliveries


def test_a_deployment_to_sagemaker_is_refused(tmp_path):
    with clouds.sagemaker(None, None):
        client = TritonPlugin(f"triton://{clouds.SAGEMAKER}", settings=Settings(model_repo=str(tmp_path)))
        with pytest.raises(InvalidState, match="can only predict. Deploy to it with SageMaker's own tools"):
            client.create_deployment("m", "models:/m/1")
