"""The other servers, each with one model process, called as their own docs advise."""

import contextlib
import http.client
import json
import os
import threading
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import psutil
from support.servers import BIN, Service, free_port

Predict = Callable[[pd.DataFrame], np.ndarray]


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
