"""SageMaker and Vertex AI, through the real server's own front ends. test_clouds.py runs this file.

Those front ends bind every address, so this runs only in a network namespace that has just loopback.
A proxy stands in for each cloud's gateway.
"""

import json
import socket

import numpy as np
import pandas as pd
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support.models import THIS_PYTHON, assert_same, save_bundle, save_pyfunc, write_files
from support.proxy import proxy
from support.servers import Triton, environment, free_port
from support.zoo import ZOO

from mlflow_triton.errors import ConnectionLost, InvalidInput, InvalidState, TimedOut

ENDPOINT = "projects/p/locations/europe-west4/endpoints/12"
TABLE = {"in_n": np.array([[2**53 + 1]]), "in_x": np.array([[0.3]]), "in_s": np.array([[b"\xff\0"]], object)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    assert "lo" in dict(map(reversed, socket.if_nameindex())) and "eth0" not in dict(
        map(reversed, socket.if_nameindex())
    )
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


def assert_table(result):
    assert_same(
        dict(sorted(result["outputs"].items())), {key.replace("in", "out"): TABLE[key] for key in sorted(TABLE)}
    )


def test_sagemaker(server, tmp_path):
    def gateway(request):
        assert request.path == "/endpoints/my-endpoint/invocations"
        assert request.headers["Authorization"].startswith("AWS4-HMAC-SHA256 Credential=testing/")
        status, body, headers = request.forward("/invocations")
        if status != 200:
            body = json.dumps({"OriginalStatusCode": status, "OriginalMessage": body.decode()}).encode()
            status, headers = 424, {"x-amzn-ErrorType": "ModelError"}
        request.reply(status, body, headers)

    with proxy(server.fronts["sagemaker"], gateway) as front, environment(AWS_ENDPOINT_URL=f"http://{front.address}"):
        client = server.client("sagemaker://my-endpoint")
        assert_table(client.predict("table", TABLE))
        frame = pd.DataFrame({"in_n": [2**53 + 1], "in_x": [0.3], "in_s": [b"\xff\0"]})
        with pytest.raises(InvalidInput, match="shape|batch"):
            client.predict("table", frame)
        model = save_bundle(tmp_path, {path[6:]: text for path, text in ZOO.items() if path.startswith("table/")})
        assert_table(client.predict("table", frame, model_uri=model))
        many = client.predict("table", {"in_n": range(2500), "in_x": range(2500)}, model_uri=model)
        assert many["outputs"]["out_n"].ravel().tolist() == list(range(2500))
        with pytest.raises(InvalidState, match="can only predict"):
            client.create_deployment("new", model)

        server.client().server().replicas[0].unload("table", 30)
        (server.repository / "table").rename(tmp_path / "table")
        model = save_pyfunc(tmp_path, "return model_input")
        server.client().create_deployment("table", model, config=THIS_PYTHON)
        assert_same(client.predict("table", frame, model_uri=model)["predictions"], frame)


def test_sagemakers_own_failures(server):
    def gateway(request):
        body = {"OriginalStatusCode": 0, "Message": f'Received server error (0) from primary with message "{said}"'}
        request.reply(424, json.dumps(body).encode(), {"x-amzn-ErrorType": "ModelError"})

    with proxy(server.fronts["sagemaker"], gateway) as front, environment(AWS_ENDPOINT_URL=f"http://{front.address}"):
        client = server.client("sagemaker://my-endpoint")
        said = "Your invocation timed out while waiting for a response from container primary."
        with pytest.raises(TimedOut, match="timed out while waiting"):
            client.predict("inference", TABLE)
        assert len(front.seen) == 1
        said = "Amazon SageMaker could not get a response from the my-endpoint endpoint."
        with pytest.raises(ConnectionLost, match="could not get a response"):
            client.predict("inference", TABLE)


def test_vertex_ai(server, tmp_path):
    def gateway(request):
        if request.path == "/token":
            return request.reply(200, b'{"access_token": "granted", "expires_in": 3600}')
        assert (request.path, request.headers["Authorization"]) == (f"/v1/{ENDPOINT}:rawPredict", "Bearer granted")
        assert len(request.body) < 1_500_000
        return request.reply(*request.forward("/predict"))

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with proxy(server.fronts["vertex-ai"], gateway) as front:
        account = {
            "type": "service_account",
            "project_id": "p",
            "client_email": "test@p.example",
            "private_key": key.decode(),
            "token_uri": f"http://{front.address}/token",
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        variables = {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json"), "NO_GCE_CHECK": "true"}
        with environment(TRITON_VERTEX_URL=front.address, **variables):
            client, data = server.client(f"vertex://{ENDPOINT}"), np.arange(10**6, dtype=np.float32).reshape(1000, -1)
            assert_same(client.predict("wide", data.astype(float))["outputs"]["out"], data)
            assert client.predict("wide", [[1, 3]], top_k=1, binary=False)["outputs"]["out"]["index"].tolist() == [[1]]
            with pytest.raises(InvalidInput, match="does not decompress"):
                client.predict("wide", [[1, 3]], compression="gzip")
    assert [path for path, *_ in front.seen].count("/token") == 1
