"""How much later a stream's first chunk arrives than in process."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import openai
from support.agents import save_agent
from support.gateways import Gateway
from support.models import THIS_PYTHON
from support.servers import Triton

from . import timing

_ROUNDS = 5
_STREAMS = 40
_REQUEST = {"messages": [{"role": "user", "content": "one two three four five"}]}


def _first_chunk_s(stream: Callable[[], Iterator[Any]]) -> float:
    start = time.perf_counter()
    chunks = stream()
    next(chunks)
    seconds = time.perf_counter() - start
    assert len(list(chunks)) == 5
    return seconds


def run(triton: Triton, folder: Path) -> None:
    model = save_agent(folder, "chat_model")
    http, grpc, local = triton.client(), triton.client(triton.grpc_address), mlflow.pyfunc.load_model(model)
    http.create_deployment("chat", model, config=THIS_PYTHON)
    with Gateway(triton.address) as gateway:
        api = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none")
        streams = {
            "in process": lambda: local.predict_stream(_REQUEST),
            "predict_stream, HTTP": lambda: http.predict_stream("chat", _REQUEST),
            "predict_stream, gRPC": lambda: grpc.predict_stream("chat", _REQUEST),
            "the openai client, through the gateway": lambda: api.chat.completions.create(
                model="chat", stream=True, **_REQUEST
            ),
        }
        times: dict[str, list[float]] = {name: [] for name in streams}
        for _ in range(_ROUNDS):
            for name, stream in streams.items():
                timing.wait_until_quiet()
                times[name] += [_first_chunk_s(stream) for _ in range(_STREAMS)]
    print("the first chunk of a ChatModel that does no work")
    for name, each in times.items():
        median, p95 = statistics.median(each) * 1e3, np.percentile(each, 95) * 1e3
        later = median - statistics.median(times["in process"]) * 1e3
        print(f"  {name:<56} median {median:6.2f} ms  p95 {p95:6.2f} ms  {later:+6.2f} ms", flush=True)
