"""SageMaker and Vertex AI, through the real server's own front ends. test_clouds.py runs this file.

Those front ends bind every address, so this runs only in a network namespace that has just loopback.
A proxy stands in for each cloud's gateway.
"""

import socket

import numpy as np
import pandas as pd
import pytest
from support import clouds
from support.models import THIS_PYTHON, assert_same, save_bundle, save_pyfunc, write_files
from support.servers import Triton, free_port
from support.zoo import ZOO

from mlflow_triton.errors import InvalidInput

TABLE = {"in_n": np.array([[2**53 + 1]]), "in_x": np.array([[0.3]]), "in_s": np.array([[b"\xff\0"]], object)}
FRAME = pd.DataFrame({"in_n": [2**53 + 1], "in_x": [0.3], "in_s": [b"\xff\0"]})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    interfaces = [name for _, name in socket.if_nameindex()]
    assert "lo" in interfaces
    assert "eth0" not in interfaces
    files = {path: text for path, text in ZOO.items() if path.startswith(("table/", "wide/"))}
    ports = {"sagemaker": free_port(), "vertex-ai": free_port()}
    flags = [flag for name, port in ports.items() for flag in (f"--allow-{name}=true", f"--{name}-port={port}")]
    variables = {
        "SAGEMAKER_TRITON_DEFAULT_MODEL_NAME": "table",
        "AIP_PREDICT_ROUTE": "/predict",
        "AIP_HEALTH_ROUTE": "/health",
    }
    with Triton(
        write_files(tmp_path_factory.mktemp("cloud"), files), *flags, "--vertex-ai-default-model=table", env=variables
    ) as triton:
        triton.fronts = {name: f"127.0.0.1:{port}" for name, port in ports.items()}
        yield triton


@pytest.fixture
def sagemaker(server):
    with clouds.sagemaker(server.fronts["sagemaker"], lambda request: request.forward("/invocations")):
        yield server.client(clouds.SAGEMAKER)


@pytest.fixture
def gateway(server, tmp_path):
    with clouds.vertex(server.fronts["vertex-ai"], lambda request: request.forward("/predict"), tmp_path) as front:
        yield front


@pytest.fixture
def vertex(server, gateway):
    return server.client(clouds.VERTEX)


@pytest.fixture(scope="module")
def table_uri(tmp_path_factory):
    files = {path.removeprefix("table/"): text for path, text in ZOO.items() if path.startswith("table/")}
    return save_bundle(tmp_path_factory.mktemp("table"), files)


def assert_table(result):
    expected = {name.replace("in", "out"): TABLE[name] for name in sorted(TABLE)}
    assert_same(dict(sorted(result["outputs"].items())), expected)


def test_sagemaker_takes_tensors_as_they_are(sagemaker):
    assert_table(sagemaker.predict("table", TABLE))


def test_sagemaker_cannot_shape_a_frame_without_the_model(sagemaker):
    with pytest.raises(InvalidInput, match="shape"):
        sagemaker.predict("table", FRAME)


def test_sagemaker_shapes_a_frame_by_the_model_uri(sagemaker, table_uri):
    assert_table(sagemaker.predict("table", FRAME, model_uri=table_uri))


def test_sagemaker_splits_rows_by_the_model_uri(sagemaker, table_uri):
    result = sagemaker.predict("table", {"in_n": range(2500), "in_x": range(2500)}, model_uri=table_uri)
    assert result["outputs"]["out_n"].ravel().tolist() == list(range(2500))


def test_vertex_gets_rows_in_requests_below_its_limit(vertex, gateway):
    data = np.arange(10**6, dtype=np.float32).reshape(1000, -1)
    assert_same(vertex.predict("wide", data.astype(float))["outputs"]["out"], data)
    assert max(len(request.body) for request in gateway.seen) < 1_500_000


def test_vertex_takes_json(vertex):
    assert vertex.predict("wide", [[1, 3]], top_k=1, binary=False)["outputs"]["out"]["index"].tolist() == [[1]]


def test_vertex_takes_no_compression(vertex):
    with pytest.raises(InvalidInput, match="does not decompress"):
        vertex.predict("wide", [[1, 3]], compression="gzip")


def test_vertex_fetches_one_token(vertex, gateway):
    vertex.predict("wide", [[1, 3]])
    vertex.predict("wide", [[1, 3]])
    assert [request.path for request in gateway.seen].count("/token") == 1


def test_sagemaker_serves_a_pyfunc_model(server, sagemaker, tmp_path):
    """It replaces the endpoint's model, so it comes last."""
    server.client().server().controlled()[0].unload("table", 30)
    (server.repository / "table").rename(tmp_path / "table")
    model = save_pyfunc(tmp_path, "return model_input")
    server.client().create_deployment("table", model, config=THIS_PYTHON)
    assert_same(sagemaker.predict("table", FRAME, model_uri=model)["predictions"], FRAME)
