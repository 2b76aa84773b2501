"""The chart's pods under traffic, while one of three replicas is killed, one is added and an alias moves."""

import collections
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import requests
from support.packages import lib_reporter, serving_index
from support.pods import Cluster, Pod
from support.registry import add_version, mlflow_server
from support.servers import Triton, eventually, moto_server
from support.stores import Bucket

CALLERS = 8
CALM_S = 10


def run(triton: Triton, folder: Path) -> None:
    with mlflow_server(folder) as registry, moto_server() as s3, serving_index() as index:
        for version in (1, 2):
            add_version(registry.client, "m", lib_reporter(folder, body=f"return [{version}]"))
        registry.client.set_registered_model_alias("m", "champion", "1")
        values = {"repository": Bucket(s3).address, "trackingUri": registry.url, "triton": {"env": index.variables}}
        with Cluster(folder, deployments={"m": "models:/m@champion"}, sync={"intervalSeconds": 2}, **values) as cluster:
            replicas = [cluster.start("triton") for _ in range(3)]
            cluster.wait_until_published(*replicas)
            sync, gateway = cluster.start("sync"), cluster.start("gateway")
            eventually(lambda: "m: create" in sync.logs() and gateway.is_ready(), 300)
            first_release = _release(replicas[0])
            with _Traffic(f"{gateway.url('http')}/serving-endpoints/m/invocations") as traffic:
                time.sleep(CALM_S)
                started = time.monotonic()
                replicas.pop(0).kill()
                registry.client.set_registered_model_alias("m", "champion", "2")
                replicas.append(cluster.start("triton"))
                cluster.wait_until_published(replicas[-1])
                added_s = time.monotonic() - started
                eventually(lambda: "m: update models:/m/2" in sync.logs(), 300)
                eventually(lambda: first_release not in map(_release, replicas), 300)
                settled = time.monotonic()
                time.sleep(CALM_S)
            print(f"{CALLERS} callers through the gateway. At once: a replica is killed, one is added, the alias moves")
            traffic.report({"before": (0, started), "meanwhile": (started, settled), "after": (settled, np.inf)})
            print(f"  the new replica was ready after {added_s:.0f} s, and all agreed after {settled - started:.0f} s")
            print(f"  releases at the end: {[_release(pod) for pod in replicas]}")
            assert not traffic.failures, traffic.failures[:3]
            assert len({_release(pod) for pod in replicas}) == 1


def _release(pod: Pod) -> str:
    config = requests.get(f"{pod.url('http')}/v2/models/m/config", timeout=60).json()
    return config["parameters"]["mlflow_triton_release"]["string_value"]


class _Traffic:
    """Each caller sends its next request as soon as it has an answer, and never repeats one."""

    def __init__(self, url: str) -> None:
        self.answers: list[tuple[float, float, int]] = []
        self.failures: list[str] = []
        self._url = url
        self._done = threading.Event()
        self._pool = ThreadPoolExecutor(CALLERS)

    def _call(self) -> None:
        with requests.Session() as session:
            while not self._done.is_set():
                start = time.monotonic()
                try:
                    reply = session.post(self._url, json={"inputs": [1]}, timeout=30)
                    reply.raise_for_status()
                    self.answers.append((start, time.monotonic() - start, reply.json()["predictions"][0]))
                except requests.RequestException as error:
                    self.failures.append(f"{error} {error.response.text if error.response is not None else ''}")

    def __enter__(self) -> "_Traffic":
        self._callers = [self._pool.submit(self._call) for _ in range(CALLERS)]
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        for caller in self._callers:
            caller.result()

    def report(self, phases: dict[str, tuple[float, float]]) -> None:
        for phase, (start, end) in phases.items():
            _, seconds, versions = zip(*(each for each in self.answers if start <= each[0] < end))
            median, p99, worst = np.percentile(seconds, [50, 99, 100]) * 1e3
            print(
                f"  {phase:<10} {len(seconds):7,} requests  median {median:6.1f} ms  p99 {p99:6.1f} ms  "
                f"worst {worst:6.0f} ms  by version {dict(collections.Counter(versions))}"
            )
        print(f"  failed requests: {len(self.failures)} of {len(self.failures) + len(self.answers):,}")
