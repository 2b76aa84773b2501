"""A model that spends its time waiting, as on a remote service, beside `mlflow models serve`."""

from pathlib import Path

from support.models import save_pyfunc
from support.servers import Triton

from . import data, peers, timing


def run(triton: Triton, folder: Path) -> None:
    client, frame = triton.client(), data.floats(1, columns=1)
    model = save_pyfunc(folder, "time.sleep(0.5)\nreturn model_input['x0'].to_numpy() * 2", input_example=frame)
    client.create_deployment("waiting", model, config={"concurrency": 16})
    with peers.scoring_server(model) as server:
        calls = {
            "mlflow-triton, concurrency=16": lambda: client.predict("waiting", frame)["predictions"],
            "mlflow models serve": lambda: server(frame),
        }
        timing.check_answers(calls, frame["x0"] * 2)
        timing.throughput("a model that waits 0.5 s, 8 callers", calls, callers=8, seconds=3, rounds=3)
