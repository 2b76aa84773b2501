"""A real MLflow server on SQLite, and a real `mlflow-triton sync` beside it."""

import contextlib
import os
import urllib.request

import mlflow
import psutil
from cryptography.fernet import Fernet

from .servers import BIN, Service, free_port

SECRET = "a secret for the tests"


@contextlib.contextmanager
def mlflow_server(folder, port=None):
    port = port or free_port()
    words = [
        BIN / "mlflow",
        "server",
        "--backend-store-uri",
        f"sqlite:///{folder}/registry.db",
        "--port",
        port,
        "--workers",
        1,
    ]
    variables = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http,https",
        "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
        "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY": Fernet.generate_key().decode(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    with Service(
        [*words, "--artifacts-destination", folder / "artifacts"], f"http://127.0.0.1:{port}/health", variables
    ) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.url = f"http://127.0.0.1:{port}"
        server.client = mlflow.MlflowClient(server.url, server.url)
        try:
            yield server
        finally:
            for child in children:
                with contextlib.suppress(psutil.Error):
                    child.kill()


def add_version(client, name, path):
    """Upload a saved model, so that deploying it is a real download."""
    if not client.search_registered_models(f"name='{name}'"):
        client.create_registered_model(name)
    run = client.create_run("0").info
    client.log_artifacts(run.run_id, path, "model")
    return client.create_model_version(name, f"{run.artifact_uri}/model", run.run_id).version


class Sync(Service):
    def __init__(self, file, triton, registry_url, port):
        self.url = f"http://127.0.0.1:{port}"
        variables = {**triton.env, "MLFLOW_TRACKING_URI": registry_url, "MLFLOW_TRITON_WEBHOOK_SECRET": SECRET}
        super().__init__(["mlflow-triton", "sync", file, "--listen", f":{port}"], f"{self.url}/healthz", variables)

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"mlflow_triton_sync_{name}"))
