"""Real servers on loopback, each stopped by its process id."""

import contextlib
import hashlib
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from mlflow_triton import Settings, TritonError, TritonPlugin
from mlflow_triton.embedded import install

from .forks import spawn

BIN = Path(sys.executable).parent


def free_port(count=1):
    """The first of some free ports in a row, below the range from which the kernel picks."""
    while True:
        first = random.SystemRandom().randrange(15000, 32000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def status_of(url):
    try:
        with urllib.request.urlopen(url, timeout=10) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def eventually(probe, seconds=60):
    """Call `probe` until its answer is true, and return that answer."""
    start = time.monotonic()
    while not (answer := probe()):
        waited = time.monotonic() - start
        assert waited < seconds, "it did not happen in time"
        time.sleep(min(0.05 + waited / 20, 0.5))  # probes take the cores from what they are waiting for
    return answer


@contextlib.contextmanager
def environment(**variables):
    assert threading.current_thread() is threading.main_thread(), "threads would restore each other's variables"
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for added in os.environ.keys() - before.keys():  # clear() would empty it under the servers' threads
            del os.environ[added]
        os.environ.update(before)


def command(*words, env=None, check=True, **options):
    """Run a program of this environment in a new interpreter. `forks.cli` is faster, where imports do not matter."""
    done = subprocess.run(
        [BIN / words[0], *map(str, words[1:])],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        **options,
    )
    if check:
        assert done.returncode == 0, done.stdout + done.stderr
    return done


def tree(folder):
    """Everything under a folder, with a digest of each file."""
    return {
        str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
        for path in Path(folder).rglob("*")
        if "__pycache__" not in path.parts  # Triton writes those
    }


class Service:
    """A program that answers on `url` once it is up."""

    def __init__(self, words, url, env=None):
        self.words = words
        self.probe = url
        self.variables = env or {}
        with tempfile.NamedTemporaryFile(suffix=".log", delete=False) as log:
            self.log = Path(log.name)

    def start(self):
        if self.words[0] == "mlflow-triton":
            child = spawn(self.words, self.variables, self.log, self.log)
            self.alive = child.is_alive
            self.wait = child.join
            self._exit_code = lambda: child.exitcode
        else:
            with self.log.open("ab") as output:
                words = [str(word) for word in self.words]
                env = {**os.environ, **self.variables}
                child = subprocess.Popen(words, env=env, stdout=output, stderr=output, stdin=subprocess.DEVNULL)
            self.alive = lambda: child.poll() is None
            self.wait = child.wait
            self._exit_code = child.poll
        self.process = child
        self._was_stopped = False
        eventually(lambda: not self.alive() or status_of(self.probe), 600)
        assert self.alive(), self.log.read_text()[-4000:]
        return self

    def stop(self):
        self._was_stopped = True
        self.process.terminate()
        self.wait(60)

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        """After a crash, the tests only see refused connections. The cause is in the log, which is about to go."""
        has_died = not self.alive() and not self._was_stopped
        self._stop_for_good()
        last_lines = self.log.read_text(errors="replace")[-6000:]
        self.log.unlink()
        assert not has_died, f"The server at {self.probe} exited by itself, with {self._exit_code()}:\n{last_lines}"

    def _stop_for_good(self):
        self.stop()


@contextlib.contextmanager
def moto_server():
    """Yields its endpoint."""
    port = free_port()
    with Service([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], f"http://127.0.0.1:{port}/moto-api/"):
        yield f"http://127.0.0.1:{port}"


class Triton(Service):
    """It refuses to start if any model in its repository is broken, as NVIDIA's container does."""

    def __init__(self, repository, *flags, env=None, host="127.0.0.1", port=None):
        self.repository = repository
        self.port = port or free_port(3)
        self.host = host
        self.address = f"{host}:{self.port}"
        self.grpc_address = f"grpc://{host}:{self.port + 1}"
        self.env = {"TRITON_URL": self.address, "TRITON_MODEL_REPO": str(repository)}
        words = ["mlflow-triton", "server", "run", "--repository", repository, "--port", self.port, "--host", host]
        super().__init__([*words, *flags], f"http://{self.address}/v2/health/live", env)

    def client(self, address=None):
        settings = Settings(url=self.env["TRITON_URL"], model_repo=self.env["TRITON_MODEL_REPO"])
        return TritonPlugin(f"triton://{address}" if address else "triton", settings)

    def process_of_triton(self):
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def ready(self):
        return status_of(f"http://{self.address}/v2/health/ready") == 200

    def delete_deployments(self):
        def delete(name):
            with contextlib.suppress(TritonError):  # such as the step of an ensemble, which goes next time
                client.delete_deployment(name, {"timeout": 20})

        with self.client() as client, ThreadPoolExecutor(32) as pool:
            list(pool.map(delete, [name for name in client.target().repository.names() if not name.startswith(".")]))

    def _stop_for_good(self):
        # An orderly exit takes seconds. When tritonserver is killed, `server run` clears up after it at once,
        # except for the copies that Triton has made of models on S3.
        if self.alive() and not str(self.repository).startswith("s3://"):
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self.process.pid).children():
                    child.kill()
            self.wait(60)
        self.stop()


def own_cache(folder):
    """The variables that give a server an empty cache, apart from the installation of Triton itself."""
    folder.mkdir(exist_ok=True)
    (folder / "server").symlink_to(install.ensure("").folder.parent)
    return {"MLFLOW_TRITON_CACHE": str(folder), "XDG_CACHE_HOME": str(folder / "none")}


class Elsewhere(Triton):
    """A server that someone else has started, whose repository is a folder here."""

    def __init__(self, address, repository):
        self.address = address.removeprefix("http://")
        self.repository = Path(repository)
        self.env = {"TRITON_URL": address, "TRITON_MODEL_REPO": repository}

    def __enter__(self):
        assert not any(self.repository.iterdir()), "the tests need an empty repository, which they leave full"
        return self

    def __exit__(self, *error):
        pass
