"""The client alone: tensors through models that do nothing, beside tritonclient.http."""

from pathlib import Path

import numpy as np
import tritonclient.http as plain
from support.models import save_bundle
from support.servers import Triton, environment
from support.zoo import passthrough
from tritonclient.utils import deserialize_bytes_tensor

from mlflow_triton.transports import tensors

from . import timing


def run(triton: Triton, folder: Path) -> None:
    client, peer = triton.client(), plain.InferenceServerClient(triton.address)
    for kind in ("FP32", "BYTES"):
        files = passthrough(kind, {"in": (kind, [-1])}, {"out": (kind, [-1])})
        client.create_deployment(
            kind, save_bundle(folder, {path[len(kind) + 1 :]: text for path, text in files.items()})
        )
    with environment(TRITON_SHARED_MEMORY="off"):
        remote = triton.client()
        remote.server()

    def theirs(kind: str, array: np.ndarray) -> np.ndarray:
        return peer.infer(kind, [plain.InferInput("in", array.shape, kind).set_data_from_numpy(array)]).as_numpy("out")

    small, large = (np.random.default_rng(0).random(size, np.float32) for size in (16, 32 * 3 * 224 * 224))
    texts = np.array([f"customer {number}" for number in range(100_000)], object)
    calls = {
        "tritonclient.http": lambda: theirs("FP32", small),
        "mlflow-triton": lambda: client.predict("FP32", {"in": small})["outputs"]["out"],
    }
    timing.latency("16 floats through an identity model", calls)
    theirs_only = plain.InferInput("in", texts.shape, "BYTES")
    coding = {
        "mlflow-triton": lambda: tensors.to_array(
            "BYTES", texts.shape, *tensors.from_array("in", "BYTES", texts).parts
        ),
        "tritonclient": lambda: deserialize_bytes_tensor(theirs_only.set_data_from_numpy(texts)._get_binary_data()),
    }
    timing.latency("100,000 strings, encoded and decoded with no server", coding)
    for work, kind, array in (("19 MB in and out", "FP32", large), ("100,000 strings in and out", "BYTES", texts)):
        for where, ours in (("over a socket", remote), ("server on this host", client)):
            calls = {
                "mlflow-triton": lambda: ours.predict(kind, {"in": array})["outputs"]["out"],  # noqa: B023
                "tritonclient.http": lambda: theirs(kind, array),  # noqa: B023
            }
            timing.latency(f"{work}, {where}", calls)
