"""The other servers, each with one model process, called as their own docs advise."""

import contextlib
import http.client
import json
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from support.models import write_files
from support.servers import BIN, Service, eventually, free_port, status_of


def poster(port: int, path: str) -> Callable[..., dict]:
    """POST over one kept connection for each thread, which is the peers' best case."""
    local = threading.local()

    def post(body: str | bytes, content_type: str = "application/json") -> dict:
        for attempt in range(2):
            if attempt or not hasattr(local, "connection"):
                local.connection = http.client.HTTPConnection("127.0.0.1", port)
            with contextlib.suppress(ConnectionError):  # they close idle connections after 5 s
                local.connection.request("POST", path, body, {"Content-Type": content_type})
                reply = local.connection.getresponse()
                text = reply.read()
                assert reply.status == 200, text[:500]
                return json.loads(text)
        raise ConnectionError(f"port {port}")

    return post


@contextlib.contextmanager
def _with_children(service: Service) -> Iterator[None]:
    with service:
        children = psutil.Process(service.process.pid).children(recursive=True)
        try:
            yield
        finally:
            for child in children:
                with contextlib.suppress(psutil.Error):
                    child.kill()


@contextlib.contextmanager
def mlflow_serve(model: str) -> Iterator[Callable[..., dict]]:
    port = free_port()
    words = [BIN / "mlflow", "models", "serve", "-m", model, "--env-manager", "local", "-p", port, "-w", 1]
    with _with_children(Service(words, f"http://127.0.0.1:{port}/ping", {"PATH": f"{BIN}:{os.environ['PATH']}"})):
        yield poster(port, "/invocations")


def ask_mlflow(post: Callable[..., dict], frame: pd.DataFrame) -> np.ndarray:
    split = {"columns": list(frame), "data": frame.to_numpy().tolist()}
    return np.array(post(json.dumps({"dataframe_split": split}).encode())["predictions"])


@contextlib.contextmanager
def mlserver(models: dict[str, str], folder: Path) -> Iterator[Callable[[str, pd.DataFrame], np.ndarray]]:
    port = free_port(3)
    ports = {"http_port": port, "grpc_port": port + 1, "metrics_port": port + 2}
    # parallel_workers 0 keeps the model in the server's process, which is MLServer's fastest on few cores.
    files = {"settings.json": json.dumps({"host": "127.0.0.1", "debug": False, "parallel_workers": 0, **ports})}
    for name, uri in models.items():
        settings = {"name": name, "implementation": "mlserver_mlflow.MLflowRuntime", "parameters": {"uri": uri}}
        files[f"{name}/model-settings.json"] = json.dumps(settings)
    root = write_files(folder / "mlserver", files)
    words = ["env", "-C", root, BIN.parent.with_name(".venv-mlserver") / "bin/mlserver", "start", "."]
    posters = {name: poster(port, f"/v2/models/{name}/infer") for name in models}

    def predict(name: str, frame: pd.DataFrame) -> np.ndarray:
        columns = zip(frame.columns.tolist(), frame.to_numpy().T.tolist())
        inputs = [
            {"name": label, "shape": [len(frame), 1], "datatype": "FP64", "data": values} for label, values in columns
        ]
        body = json.dumps({"parameters": {"content_type": "pd"}, "inputs": inputs}).encode()
        return np.array(posters[name](body)["outputs"][0]["data"])

    with _with_children(Service(words, f"http://127.0.0.1:{port}/v2/health/live")):
        eventually(lambda: all(status_of(f"http://127.0.0.1:{port}/v2/models/{name}/ready") == 200 for name in models))
        yield predict
