"""Helm, and a real kube-apiserver on etcd. `make .venv-kubernetes/.ready` installs them."""

import contextlib
import json
import secrets
import subprocess
from pathlib import Path

import requests
import trustme
import yaml

from .servers import Service, eventually, free_port

ROOT = Path(__file__).parent.parent.parent
TOOLS = ROOT / ".venv-kubernetes/bin"
CHART = ROOT / "deploy/helm/mlflow-triton"
REQUIRED = {"repository": "s3://bucket/models", "trackingUri": "http://mlflow:5000"}


def helm(*words, values=None, check=True):
    """It knows no cluster but the one that --kubeconfig names."""
    given = [] if values is None else ["--values=-"]
    done = subprocess.run(
        [TOOLS / "helm", *map(str, words), *given],
        input=json.dumps(values),
        env={"KUBECONFIG": "/dev/null", "HOME": "/nonexistent"},
        capture_output=True,
        text=True,
    )
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done


def rendered(**values):
    """The objects of the release `ml`, by their kind and name."""
    text = helm("template", "ml", CHART, values={**REQUIRED, **values}).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


class ApiServer:
    def __init__(self, folder, port, token):
        self.url = f"https://127.0.0.1:{port}"
        self.kubeconfig = folder / "kubeconfig"
        self._options = {"headers": {"Authorization": f"Bearer {token}"}, "verify": str(folder / "ca.pem")}
        config = {
            "clusters": [{"name": "t", "cluster": {"server": self.url, "certificate-authority": "ca.pem"}}],
            "users": [{"name": "t", "user": {"token": token}}],
            "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t"}}],
            "current-context": "t",
        }
        self.kubeconfig.touch(0o600)
        self.kubeconfig.write_text(json.dumps(config))

    def call(self, method, path, body=None):
        return requests.request(method, self.url + path, json=body, timeout=60, **self._options)

    def get(self, path):
        reply = self.call("GET", path)
        assert reply.ok, reply.text
        return reply.json()

    def is_ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.call("GET", "/readyz").ok


@contextlib.contextmanager
def api_server(folder):
    port, token = free_port(3), secrets.token_hex(16)
    store, peer = (f"http://127.0.0.1:{port + offset}" for offset in (1, 2))
    etcd = [TOOLS / "etcd", f"--data-dir={folder}/etcd", f"--listen-client-urls={store}", f"--listen-peer-urls={peer}"]
    etcd += [f"--advertise-client-urls={store}", f"--initial-advertise-peer-urls={peer}"]
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "token-auth-file": folder / "tokens.csv",
        "tls-cert-file": folder / "cert.pem",
        "tls-private-key-file": folder / "key.pem",
        "service-account-key-file": folder / "key.pem",
        "service-account-signing-key-file": folder / "key.pem",
        "service-account-issuer": "https://127.0.0.1",
    }
    api = ApiServer(folder, port, token)
    with Service([*etcd, f"--initial-cluster=default={peer}"], f"{store}/health"), (folder / "log").open("w") as log:
        words = [TOOLS / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
        process = subprocess.Popen(words, stdout=log, stderr=log)
        try:
            eventually(lambda: process.poll() is not None or api.is_ready(), 180)
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            yield api
        finally:
            process.kill()
            process.wait()
