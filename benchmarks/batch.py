"""`transform` on a million rows, and its memory on ten million."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.csv
from support.servers import BIN, Triton, command

from mlflow_triton.batch import transform

from . import data, peers, rest, score_csv, timing

ROWS = 1_000_000


def _peak_mb(words: list[object], variables: dict[str, str]) -> float:
    process, peak = psutil.Popen([*map(str, words)], env={**os.environ, **variables}, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        psutil.wait_procs([process], 0.02)
    assert process.returncode == 0
    return peak / 1e6


def run(triton: Triton, folder: Path) -> None:
    client, model, frame = triton.client(), data.logistic(folder), data.floats(ROWS).round(4)
    client.create_deployment("m", model)
    csv, parquet, output = folder / "rows.csv", folder / "rows.parquet", folder / "out"
    pyarrow.csv.write_csv(pa.Table.from_pandas(frame), csv)
    data.floats(ROWS).to_parquet(parquet)

    def ours(path: Path) -> None:
        (output / f"{path.name}.out").unlink(missing_ok=True)
        transform("m", path, output, target=f"triton://{triton.address}")

    def our_command() -> None:
        (output / f"{csv.name}.out").unlink(missing_ok=True)
        command("mlflow-triton", "transform", "m", "--input", csv, "--output", output, env=triton.env)

    def script_command() -> None:
        words = [sys.executable, "-m", "benchmarks.score_csv", Path(model, "model.pkl"), csv, folder / "script.csv"]
        subprocess.run(words, check=True)

    def mlflow_command() -> None:
        words = [BIN / "mlflow", "models", "predict", "-m", model, "-i", csv, "-t", "csv", "-o", folder / "theirs.json"]
        subprocess.run([*words, "--env-manager", "local"], check=True, capture_output=True)

    estimator = mlflow.sklearn.load_model(model)
    expected = estimator.predict(frame)

    def compare(how: str, script: Callable[[], None], call: Callable[[], None]) -> None:
        for score, result in ((script, folder / "script.csv"), (call, output / "rows.csv.out")):
            score()
            np.testing.assert_array_equal(pd.read_csv(result)["prediction"], expected)
        calls = {"pyarrow script": script, "mlflow-triton transform": call}
        timing.latency(f"{work}, {how}", calls, 0, rounds=3, check=False)

    work = f"a CSV of {ROWS:,} rows and 30 columns ({csv.stat().st_size >> 20} MB)"
    compare(
        "as calls in a warm process", lambda: score_csv.score(estimator, csv, folder / "script.csv"), lambda: ours(csv)
    )
    compare("as whole commands", script_command, our_command)

    with peers.scoring_server(model) as server:
        posted: list[np.ndarray] = []

        def in_pieces() -> None:
            posted.clear()
            with csv.open("rb") as file:
                header = file.readline()
                while piece := file.read(6 << 20) + file.readline():
                    posted.append(server.send(rest.post("/invocations", header + piece, "text/csv")))

        calls = {
            "mlflow-triton transform": lambda: ours(csv),
            "6 MB pieces to models serve": in_pieces,
            "mlflow models predict": mlflow_command,
        }
        timing.latency(f"{work}, beside MLflow", calls, 0, rounds=2, check=False)
    for theirs in (np.concatenate(posted), pd.read_json(folder / "theirs.json")["predictions"]):
        np.testing.assert_array_equal(theirs, expected)

    frames = [frame[start : start + 25_000] for start in range(0, ROWS, 25_000)]
    calls = {
        "transform of Parquet": lambda: ours(parquet),
        "predict on frames": lambda: [client.predict("m", each) for each in frames],
    }
    timing.latency(f"{ROWS:,} rows, in pieces of 6 MB", calls, 0, rounds=3, check=False)

    with (folder / "more.csv").open("wb") as more:
        header, _, body = csv.read_bytes().partition(b"\n")
        more.writelines([header, b"\n", *[body] * 10])
    for rows, path in ((ROWS, csv), (10 * ROWS, folder / "more.csv")):
        words = [BIN / "mlflow-triton", "transform", "m", "--input", path, "--output", folder / "measured"]
        print(f"  peak memory of the command on {rows:,} rows: {_peak_mb(words, triton.env):.0f} MB", flush=True)
