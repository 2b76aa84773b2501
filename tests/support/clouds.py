"""Proxies on loopback that stand in for the gateways of SageMaker and Vertex AI.

`forward` takes an admitted request to Triton, and returns the status, the body and the headers of its reply.
"""

import contextlib
import json
import urllib.parse

import google.auth.jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from .proxy import proxy

SAGEMAKER = "sagemaker://my-endpoint"
VERTEX_ENDPOINT = "projects/p/locations/europe-west4/endpoints/12"
VERTEX = f"vertex://{VERTEX_ENDPOINT}"


@contextlib.contextmanager
def sagemaker(upstream, forward):
    def gateway(request):
        assert request.path == "/endpoints/my-endpoint/invocations"
        assert request.headers["Authorization"].startswith("AWS4-HMAC-SHA256 Credential=")
        status, body, headers = forward(request)
        if status == 200:
            request.reply(status, body, headers)
            return
        message = f'Received server error ({status}) from primary with message "{body.decode()}"'
        wrapped = {"OriginalStatusCode": status, "OriginalMessage": body.decode(), "Message": message}
        request.reply(424, json.dumps(wrapped).encode(), {"x-amzn-ErrorType": "ModelError"})

    with proxy(upstream, gateway) as front, pytest.MonkeyPatch.context() as variables:
        variables.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", f"http://{front.address}")
        yield front


@contextlib.contextmanager
def vertex(upstream, forward, folder):
    def gateway(request):
        if request.path == "/token":
            (assertion,) = urllib.parse.parse_qs(request.body.decode())["assertion"]
            account = google.auth.jwt.decode(assertion, verify=False)["iss"]
            request.reply(200, json.dumps({"access_token": f"granted to {account}", "expires_in": 3600}).encode())
            return
        assert request.path == f"/v1/{VERTEX_ENDPOINT}:rawPredict"
        assert request.headers["Authorization"].startswith("Bearer granted to ")
        request.reply(*forward(request))

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with proxy(upstream, gateway) as front, pytest.MonkeyPatch.context() as variables:
        account = {
            "type": "service_account",
            "project_id": "p",
            "client_email": "test@p.example",
            "private_key": key.decode(),
            "token_uri": f"http://{front.address}/token",
        }
        (folder / "account.json").write_text(json.dumps(account))
        variables.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(folder / "account.json"))
        variables.setenv("NO_GCE_CHECK", "true")
        variables.setenv("TRITON_VERTEX_URL", front.address)
        yield front
