"""Whether rollouts abort every bad candidate and promote every good one, under traffic and at the default gates."""

import collections
import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from mlflow.models import infer_signature
from support.models import THIS_PYTHON, save_pyfunc
from support.rollouts import plain_client
from support.servers import Triton

NAME = "price"
EXAMPLE = pd.DataFrame({"x": [-1.0]})
# A hung candidate keeps its memory until predict_timeout, which would be 120 s.
OPTIONS = {**THIS_PYTHON, "max_disagreement": 0.05, "tolerance": 0.01, "predict_timeout": 20}
GOOD = 20
PAUSE_S = 0.005
# Each passes its input example. `x` is a request's number, from 0 to 1.
FAULTS = {
    "raising": "raise KeyError(x)",
    "hanging": "time.sleep(3600)",
    "crashing": "os._exit(1)",
    "slow": "time.sleep(0.05)",
    "wrong": "return np.array([x + 5])",
}
# The share of the requests that a fault hits, and the stages that the candidate is given.
TRIALS = [(1, "shadow,10,50"), (0.2, "shadow,10,50"), (1, "10,50"), (0.2, "10,50")]


def _model(folder: Path, number: int, fault: str = "pass", share: float = 0) -> str:
    """Its answers differ from the other models' by less than the tolerance."""
    body = f"x = model_input['x'].iloc[0]\nif 0 <= x < {share}:\n    {fault}\nreturn np.array([x + {number} * 1e-4])"
    return save_pyfunc(folder, body, input_example=EXAMPLE, signature=infer_signature(EXAMPLE, np.zeros(1)))


@contextlib.contextmanager
def _traffic(triton: Triton) -> Iterator[collections.Counter[str]]:
    """One caller with our client, and one with NVIDIA's over each protocol. Yields the count of each outcome."""
    seen: collections.Counter[str] = collections.Counter()
    longest = [0.0]
    lock, done = threading.Lock(), threading.Event()

    def call(protocol: str | None) -> None:
        random = np.random.default_rng(len(protocol or ""))
        infer, client = protocol and plain_client(triton, protocol), triton.client()
        while not done.wait(PAUSE_S):
            x, start = random.random(), time.perf_counter()
            try:
                if infer:
                    answer = infer(NAME, {"x": np.array([[x]])}).as_numpy("output_0").item()
                else:
                    answer = client.predict(NAME, pd.DataFrame({"x": [x]}))["predictions"].item()
                outcome = "right" if abs(answer - x) < 0.01 else "wrong"
            except Exception as error:
                print(f"  A request failed: {error}", flush=True)
                outcome = "failed"
            with lock:
                seen[outcome] += 1
                longest[0] = max(longest[0], time.perf_counter() - start)

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call, protocol) for protocol in (None, "http", "grpc")]
        try:
            yield seen
        finally:
            done.set()
        for caller in callers:
            caller.result()
    seen["longest_ms"] = round(longest[0] * 1e3)


def _roll_out(triton: Triton, model: str, stages: str) -> dict:
    """The last status, with the callers' counts and the seconds from the first stage to the verdict."""
    client = triton.client()
    with _traffic(triton) as seen:
        client.update_deployment(NAME, model, config={"rollout": stages})
        start = time.perf_counter()
        while True:
            seconds = time.perf_counter() - start
            status = client.advance_rollout(NAME)
            if status["state"] != "running":
                break
            time.sleep(0.5)
    return {**status, "seen": seen, "seconds": seconds}


def _line(title: str, ends: list[dict], wanted: str) -> None:
    seen = sum((each["seen"] for each in ends), collections.Counter())
    print(
        f"  {title:<26} {sum(each['state'] == wanted for each in ends)} of {len(ends)} {wanted}"
        f" after a median of {statistics.median(each['seconds'] for each in ends):.0f} s;"
        f" {seen['failed']} of {seen['right'] + seen['wrong'] + seen['failed']:,} requests failed,"
        f" {seen['wrong']} got a wrong answer, and the longest took"
        f" {max(each['seen']['longest_ms'] for each in ends):,} ms",
        flush=True,
    )
    for each in ends:
        if each["state"] != wanted:
            print(f"    {each['state']} at {each['stage']}: {each['reason']}", flush=True)


def run(triton: Triton, folder: Path) -> None:
    triton.client().create_deployment(NAME, _model(folder, 0), config=OPTIONS)
    by_stages = collections.defaultdict(list)
    for title, fault in FAULTS.items():
        ends = [_roll_out(triton, _model(folder, 0, fault, share), stages) for share, stages in TRIALS]
        _line(title, ends, "aborted")
        for end in ends:
            by_stages[end["stages"][0]].append(end)
    _line("all bad, shadow first", by_stages["shadow"], "aborted")
    _line("all bad, canary first", by_stages[10], "aborted")
    _line("good", [_roll_out(triton, _model(folder, n), "shadow,10,50") for n in range(1, GOOD + 1)], "promoted")
