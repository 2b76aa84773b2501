"""Servers as teams really run them: replicas, TLS, restricted calls, and the other control modes."""

import json
import ssl

import pytest
import trustme
from support.forks import cli
from support.models import factor_of, python_backend, register, save_bundle, scale_config, scaler
from support.proxy import proxy
from support.servers import Triton, environment, eventually, tree
from support.stores import traffic

from mlflow_triton.errors import Denied, InvalidInput, LoadFailed, NoModelControl, TimedOut, Unavailable


def test_replicas_load_in_turn_and_all_roll_back_if_one_fails(tmp_path):
    repository = tmp_path / "repository"
    with Triton(repository) as first, Triton(repository, env={"PICKY": "1"}) as second:
        target = f"triton://{first.address},{second.address}"
        client = first.client(target.removeprefix("triton://"))

        def factors():
            return [factor_of(server.client(), "m") for server in (first, second)]

        def run(*words):
            return cli("mlflow-triton", *words, "-t", target, env=first.env).stdout

        register(scaler(tmp_path, "onnx", 1)[0], "replicated")
        client.create_deployment("m", "models:/replicated/latest")
        client.update_deployment("m", scaler(tmp_path, "onnx", 2)[0])
        code = "import os; assert 'PICKY' not in os.environ\n" + python_backend(
            "outputs = {'OUTPUT0': inputs['INPUT0'] * 3}"
        )
        picky = save_bundle(tmp_path, {"config.pbtxt": scale_config(backend="python"), "1/model.py": code})
        with traffic(client, "m"), pytest.raises(LoadFailed, match=second.address):
            client.update_deployment("m", picky)
        assert factors() == [2, 2]

        assert run("rollback", "m").startswith("m is at release r1-")
        assert factors() == [1, 1]
        live = json.loads(run("history", "m", "--json"))[0]
        assert (live["resolved_uri"], live["model_version"], live["action"]) == (
            "models:/replicated/1",
            "1",
            "rollback",
        )

        second.stop()
        assert client.get_deployment("m")["state"] == "DEGRADED"
        assert [line.split()[1] for line in run("status").splitlines()] == ["STATE", "READY", "UNREACHABLE"]
        before = tree(repository)
        with pytest.raises(Unavailable, match=second.address):
            client.rollback_deployment("m")
        assert (tree(repository), [factor_of(client, "m") for _ in range(3)]) == (before, [1, 1, 1])


def test_tls_with_client_certificates_auth_extra_headers_and_a_prefix(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode, own = ssl.CERT_REQUIRED, authority.issue_cert("client.example.org")
    good = {"TRITON_HEADERS": "admin-key=s3cret", "TRITON_TOKEN": "t0ken"}
    for variable, pem in {
        "CA_CERT": authority.cert_pem,
        "CLIENT_CERT": own.cert_chain_pems[0],
        "CLIENT_KEY": own.private_key_pem,
    }.items():
        pem.write_to_path(str(tmp_path / variable))
        good[f"TRITON_{variable}"] = str(tmp_path / variable)

    def gate(request):
        if request.headers["Authorization"] not in ("Bearer t0ken", "Basic bWU6cEBzcw=="):
            return request.reply(401, b"<h1>Log in</h1>")
        assert request.path.startswith("/ml/triton/")
        return request.reply(*request.forward(request.path.removeprefix("/ml/triton")))

    restricted = "--http-restricted-api=model-repository,model-config:admin-key=s3cret"
    server = authority.issue_cert("127.0.0.1")
    server.private_key_and_cert_chain_pem.write_to_path(str(tmp_path / "server"))
    grpcs = ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={good['TRITON_CA_CERT']}"]
    grpcs += [f"--grpc-server-{part}={tmp_path / 'server'}" for part in ("cert", "key")]
    with Triton(tmp_path / "repository", restricted, *grpcs) as triton, proxy(triton.address, gate, context) as front:

        def with_settings(action, **changes):
            with environment(**{**good, **changes}):
                return action(triton.client(f"https://{front.address}/ml/triton"))

        with_settings(lambda client: client.create_deployment("m", scaler(tmp_path, "onnx", 2)[0]))
        with environment(**good):
            assert factor_of(triton.client(triton.grpc_address.replace("grpc", "grpcs")), "m") == 2
        basic = {"TRITON_TOKEN": "", "TRITON_USERNAME": "me", "TRITON_PASSWORD": "p@ss", "TRITON_HEADERS": ""}
        assert with_settings(lambda client: factor_of(client, "m"), **basic) == 2
        for variable, wrong in {
            "CA_CERT": "",
            "TOKEN": "hunter2",
            "HEADERS": '{"admin-key": "hunter2"}',
            "CLIENT_CERT": "",
        }.items():
            with pytest.raises((Denied, Unavailable) if variable == "CLIENT_CERT" else Denied, match="^(?!.*hunter2)"):
                with_settings(lambda client: client.list_deployments(), **{f"TRITON_{variable}": wrong})
        with pytest.raises(InvalidInput, match="^(?!.*hunter2).*line break"):
            with_settings(lambda client: client.list_deployments(), TRITON_TOKEN="hunter2\r\nHost: x")
    assert not any(b"t0ken" in path.read_bytes() for path in triton.repository.rglob("*") if path.is_file())


def test_poll_mode(tmp_path):
    with Triton(tmp_path / "repository", "--model-control-mode=poll", "--repository-poll-secs=1") as triton:
        client = triton.client()
        client.create_deployment("m", scaler(tmp_path, "onnx", 1)[0])
        with traffic(client, "m"), environment(TRITON_CONTROL_MODE="poll"):
            for kind in ("onnx", "configured"):
                client.update_deployment("m", scaler(tmp_path, kind, len(kind))[0])
                assert factor_of(client, "m") == len(kind)
                before = tree(triton.repository)
                with pytest.raises((LoadFailed, TimedOut)):
                    client.update_deployment("m", scaler(tmp_path, kind, None)[0], config={"timeout": 6})
                assert (tree(triton.repository), factor_of(client, "m")) == (before, len(kind))
            assert (triton.repository / "m/config.pbtxt").read_text() == scale_config()
            client.rollback_deployment("m")
            assert factor_of(client, "m") == 4
        client.delete_deployment("m")
        assert tree(triton.repository) == {}
        eventually(triton.ready)


def test_none_mode_is_refused_before_anything_is_written(tmp_path):
    with Triton(tmp_path / "repository", "--model-control-mode=none") as triton:
        with pytest.raises(NoModelControl, match="--model-control-mode=explicit") as caught:
            triton.client().create_deployment("m", scaler(tmp_path, "onnx", 1)[0])
        assert (caught.value.error_code, tree(triton.repository)) == ("INVALID_STATE", {})
