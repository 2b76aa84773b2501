"""The other servers, each with one model process."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import orjson
import pandas as pd
from support import gateways
from support.models import write_files
from support.servers import BIN, Service, eventually, free_port, status_of

from . import rest, v2
from .subjects import Subject

Callers = dict[str, Callable[[pd.DataFrame], np.ndarray]]

_PEERS_BIN = BIN.parent.with_name(".venv-mlserver") / "bin"
_NO_WARNINGS = {"PYTHONWARNINGS": "ignore"}  # a warning for each request would cost the peer time
_NATIVE_RUNTIMES = {
    "sklearn": "mlserver_sklearn.SKLearnModel",
    "xgboost": "mlserver_xgboost.XGBoostModel",
    "lightgbm": "mlserver_lightgbm.LightGBMModel",
}
_MLSERVER_SETTINGS = {
    "host": "127.0.0.1",
    "parallel_workers": 0,  # keeps the model in the server's process, which is fastest on few cores
    "debug": False,
    "metrics_endpoint": None,
    "gzip_enabled": False,
    "grpc_max_message_length": 1 << 28,
}
_BATCHING = {"max_batch_size": 32, "max_batch_time": 0.002}


def invocations(port: int) -> rest.Endpoint:
    """A caller of `mlflow models serve`, or of the gateway."""

    def encode(frame: pd.DataFrame) -> bytes:
        split = {"columns": list(frame), "data": frame.to_numpy().tolist()}
        return rest.post("/invocations", orjson.dumps({"dataframe_split": split}), "application/json")

    return rest.Endpoint(port, encode, lambda body, _: np.array(orjson.loads(body)["predictions"]))


@contextlib.contextmanager
def scoring_server(model: str, workers: int = 1) -> Iterator[rest.Endpoint]:
    with gateways.scoring_server(model, workers) as port:
        yield invocations(port)


@contextlib.contextmanager
def fastapi(subject: Subject) -> Iterator[rest.Endpoint]:
    def encode(frame: pd.DataFrame) -> bytes:
        if subject.text:
            return rest.post("/text", "\n".join(frame.to_numpy().ravel()).encode(), "text/plain")
        return rest.post("/numbers", frame.to_numpy().tobytes(), "application/octet-stream")

    port = free_port()
    words = [_PEERS_BIN / "uvicorn", "benchmarks.service:app", "--port", port, "--no-access-log"]
    words += ["--loop", "uvloop", "--http", "httptools"]
    answer_type = np.float32 if subject.text else np.int64
    with Service(words, f"http://127.0.0.1:{port}/", {"MODEL": str(subject.pickle), **_NO_WARNINGS}):
        yield rest.Endpoint(port, encode, lambda body, _: np.frombuffer(body, answer_type))


@contextlib.contextmanager
def mlserver(subject: Subject, folder: Path) -> Iterator[Callers]:
    """A caller for each of MLServer's set-ups, by its name."""
    native = {f"mlserver-{subject.library}": (_NATIVE_RUNTIMES[subject.library], subject.native_file or subject.pickle)}
    runtimes = {**native, "mlserver-mlflow": ("mlserver_mlflow.MLflowRuntime", Path(subject.bare_uri))}
    with contextlib.ExitStack() as stack:
        callers = stack.enter_context(_mlserver(subject, runtimes, folder / "mlserver", {}))
        if subject.library != "sklearn":  # these use OpenMP, whose threads can cost a small request more than they give
            single = stack.enter_context(_mlserver(subject, native, folder / "single", {"OMP_NUM_THREADS": "1"}))
            callers |= {f"{name}, one thread": caller for name, caller in single.items()}
        yield callers


@contextlib.contextmanager
def _mlserver(
    subject: Subject, runtimes: dict[str, tuple[str, Path]], root: Path, variables: dict[str, str]
) -> Iterator[Callers]:
    port = free_port(2)
    channel = grpc.insecure_channel(f"127.0.0.1:{port + 1}")
    files = {"settings.json": json.dumps({**_MLSERVER_SETTINGS, "http_port": port, "grpc_port": port + 1})}
    models = []
    callers: Callers = {}
    for runtime, (implementation, path) in runtimes.items():
        parameters = {"uri": str(path), "content_type": "str" if subject.text else "np"}
        finish = _to_labels if runtime == "mlserver-lightgbm" else np.asarray
        for suffix, batching in (("", {}), (", batching", _BATCHING)):
            model = f"model{len(models)}"
            models.append(model)
            settings = {"name": model, "implementation": implementation, "parameters": parameters, **batching}
            files[f"{model}/model-settings.json"] = json.dumps(settings)
            callers[f"{runtime}, REST{suffix}"] = v2.over_json(port, model, finish)
            callers[f"{runtime}, gRPC{suffix}"] = v2.over_grpc(channel, model, finish)

    url = f"http://127.0.0.1:{port}/v2"
    words = ["env", "-C", write_files(root, files), _PEERS_BIN / "mlserver", "start", "."]
    service = Service(words, f"{url}/health/live", {**_NO_WARNINGS, **variables})
    with gateways.with_children(service), channel:
        eventually(
            lambda: not service.alive() or all(status_of(f"{url}/models/{name}/ready") == 200 for name in models)
        )
        assert service.alive(), service.log.read_text()[-4000:]
        yield callers


def _to_labels(probabilities: np.ndarray) -> np.ndarray:
    """MLServer's runtime for LightGBM runs the booster, which gives no labels."""
    return (probabilities > 0.5).astype(np.int64)
