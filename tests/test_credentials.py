"""Tokens, headers, certificates and AWS keys reach their server, and belong to one client."""

import json
import ssl

import numpy as np
import pytest
import trustme
from support import clouds
from support.models import factor_of, scaler
from support.proxy import proxy
from support.servers import Triton, environment
from support.stores import Bucket

from mlflow_triton.deployments import TritonPlugin
from mlflow_triton.errors import Denied, InvalidInput, Unavailable
from mlflow_triton.settings import Settings

LOGINS = ("Bearer t0ken", "Basic bWU6cEBzcw==")  # the second is me:p@ss


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    authority = trustme.CA()
    client = authority.issue_cert("client.example.org")
    authority.cert_pem.write_to_path(folder / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server")
    client.cert_chain_pems[0].write_to_path(folder / "cert")
    client.private_key_pem.write_to_path(folder / "key")
    return folder


@pytest.fixture(scope="module")
def server(pems, tmp_path_factory):
    """Over HTTP it wants a header for its repository and configs. Over gRPC it wants a certificate."""
    flags = [
        "--http-restricted-api=model-repository,model-config:admin-key=s3cret",
        "--grpc-use-ssl-mutual=true",
        f"--grpc-root-cert={pems / 'ca'}",
        f"--grpc-server-cert={pems / 'server'}",
        f"--grpc-server-key={pems / 'server'}",
    ]
    with Triton(tmp_path_factory.mktemp("repository"), *flags) as triton:
        yield triton


def gateway(server, pems, newest=ssl.TLSVersion.MAXIMUM_SUPPORTED):
    """It wants a certificate and a login, and has Triton under a prefix."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pems / "ca")
    context.load_cert_chain(pems / "server")
    context.verify_mode = ssl.CERT_REQUIRED
    context.maximum_version = newest

    def admit(request):
        if request.headers["Authorization"] not in LOGINS:
            request.reply(401, b"<h1>Log in</h1>")
            return
        assert request.path.startswith("/ml/triton/")
        request.relay(request.path.removeprefix("/ml/triton"))

    return proxy(server.address, admit, context)


@pytest.fixture(scope="module")
def good(server, pems):
    """The settings that are let in."""
    with gateway(server, pems) as front:
        yield {
            "url": f"https://{front.address}/ml/triton",
            "model_repo": str(server.repository),
            "headers": "admin-key=s3cret",
            "token": "t0ken",
            "ca_cert": str(pems / "ca"),
            "client_cert": str(pems / "cert"),
            "client_key": str(pems / "key"),
        }


@pytest.fixture(scope="module")
def deployed(good, tmp_path_factory):
    """It is deployed with the settings in the environment."""
    with environment(**{Settings.variable(field): value for field, value in good.items()}):
        TritonPlugin("triton").create_deployment("m", scaler(tmp_path_factory.mktemp("model"), "onnx", 2)[0])
    return "m"


def client_with(settings, **changes):
    return TritonPlugin("triton", settings=Settings(**{**settings, **changes}))


def test_a_model_is_deployed_and_called_through_the_gateway(good, deployed):
    assert factor_of(client_with(good), deployed) == 2


def test_a_password_does_for_a_token_and_a_call_needs_no_admin_key(good, deployed):
    assert factor_of(client_with(good, token=None, username="me", password="p@ss", headers={}), deployed) == 2


@pytest.mark.parametrize("login", [{"username": "me", "password": "p@ss"}, {"headers": {"Authorization": LOGINS[0]}}])
def test_a_passed_login_comes_before_one_in_the_variables_address(good, deployed, login):
    certificates = {field: good[field] for field in ("ca_cert", "client_cert", "client_key")}
    with environment(TRITON_URL=good["url"].replace("://", "://someone:else@")):
        assert factor_of(client_with(certificates, **login), deployed) == 2


def test_the_token_is_not_stored(server, deployed):
    assert [path for path in server.repository.rglob("*") if path.is_file() and b"t0ken" in path.read_bytes()] == []


@pytest.mark.parametrize(
    "wrong",
    [{"ca_cert": None}, {"token": "hunter2"}, {"headers": '{"admin-key": "hunter2"}'}],
    ids=["authority", "token", "header"],
)
def test_one_client_is_denied_while_another_is_let_in(good, deployed, wrong):
    admitted = client_with(good)
    admitted.list_deployments()
    with pytest.raises(Denied) as caught:
        client_with(good, **wrong).list_deployments()
    assert "hunter2" not in str(caught.value)
    assert [each["name"] for each in admitted.list_deployments()] == [deployed]


def test_https_denies_only_the_client_without_a_certificate(server, pems, good, deployed):
    # From TLS 1.3 on, the refusal comes after the handshake, and can be lost when the server closes.
    with gateway(server, pems, newest=ssl.TLSVersion.TLSv1_2) as front:
        url = f"https://{front.address}/ml/triton"
        assert factor_of(client_with(good, url=url), deployed) == 2
        with pytest.raises(Denied, match="TRITON_CLIENT_CERT"):
            factor_of(client_with(good, url=url, client_cert=None), deployed)


def test_grpcs_turns_away_only_the_client_without_a_certificate(server, good, deployed):
    url = server.grpc_address.replace("grpc", "grpcs")
    admitted = client_with(good, url=url)
    factor_of(admitted, deployed)
    with pytest.raises(Unavailable):
        factor_of(client_with(good, url=url, client_cert=None, client_key=None), deployed)
    assert factor_of(admitted, deployed) == 2


def test_a_token_with_a_line_break_is_refused_and_not_shown(good):
    with pytest.raises(InvalidInput, match="line break") as caught:
        client_with(good, token="hunter2\r\nHost: x").list_deployments()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("address", ["address", "grpc_address"])
def test_each_client_sends_its_own_headers(zoo, address):
    def team_seen(client):
        (said,) = client.predict("about", {"sleep": np.zeros(1)})["outputs"]["said"]
        return json.loads(said)[1]["x-team"]

    clients = [client_with({"url": getattr(zoo, address)}, headers={"x-team": team}) for team in ("red", "blue")]
    assert [team_seen(client) for client in clients * 2] == ["red", "blue"] * 2


def aws_clients(**settings):
    return [client_with(settings, aws_access_key_id=key, aws_secret_access_key="dummy") for key in ("red", "blue")]


def keys_used(front, action):
    front.seen.clear()
    action()
    return {request.headers["Authorization"].partition("Credential=")[2].partition("/")[0] for request in front.seen}


def test_each_client_signs_for_s3_with_its_own_key(zoo, s3_endpoint):
    bucket = Bucket(s3_endpoint)
    with proxy(s3_endpoint.removeprefix("http://")) as front:
        clients = aws_clients(url=zoo.address, model_repo=f"s3://{front.address}/{bucket.bucket}/models")
        assert [keys_used(front, client.list_deployments) for client in clients * 2] == [{"red"}, {"blue"}] * 2


def test_each_client_signs_for_sagemaker_with_its_own_key(zoo):
    def key_of(client):
        return keys_used(front, lambda: client.predict("rows", {"in": np.ones((1, 3), np.float32)}, binary=False))

    with clouds.sagemaker(zoo.address, lambda request: request.forward("/v2/models/rows/infer")) as front:
        assert [key_of(client) for client in aws_clients(url=clouds.SAGEMAKER) * 2] == [{"red"}, {"blue"}] * 2


def test_each_client_calls_vertex_ai_as_its_own_account(zoo, tmp_path):
    def client_of(account):
        key = json.loads((tmp_path / "account.json").read_text()) | {"client_email": account}
        (tmp_path / account).write_text(json.dumps(key))
        return client_with({"url": clouds.VERTEX}, vertex_key=tmp_path / account)

    def forward(request):
        tokens.append(request.headers["Authorization"].removeprefix("Bearer granted to "))
        return 200, b"", {}

    tokens = []
    with clouds.vertex(zoo.address, forward, tmp_path):
        for client in [client_of("red"), client_of("blue")] * 2:
            client.server().replicas[0].ready()
    assert tokens == ["red", "blue"] * 2


@pytest.mark.parametrize("content", [None, "no JSON", "{}"])
def test_a_key_file_for_vertex_ai_that_cannot_be_read(zoo, tmp_path, content):
    if content:
        (tmp_path / "key").write_text(content)
    with clouds.vertex(zoo.address, None, tmp_path), pytest.raises(Denied, match="no valid Google credentials"):
        client_with({"url": clouds.VERTEX}, vertex_key=tmp_path / "key").predict("rows", {"in": np.ones((1, 3))})
