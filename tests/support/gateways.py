"""A real gateway, and a real `mlflow models serve` to compare it with."""

import contextlib
import os

import psutil
import requests

from .servers import BIN, Service, free_port


class Gateway(Service):
    def __init__(self, address, *flags, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        target = f"triton://{address}" if address else "triton:/local"
        words = ["mlflow-triton", "gateway", "-t", target, "--listen", f":{self.port}", *flags]
        super().__init__(words, f"{self.url}/version", env)

    def post(self, path, **options):
        return requests.post(self.url + path, timeout=60, **options)

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=60, **options)


@contextlib.contextmanager
def with_children(service):
    with service:
        children = psutil.Process(service.process.pid).children(recursive=True)
        try:
            yield
        finally:
            for child in children:
                with contextlib.suppress(psutil.Error):
                    child.kill()


@contextlib.contextmanager
def scoring_server(model, workers=1):
    """Gives its port."""
    port = free_port()
    words = [BIN / "mlflow", "models", "serve", "-m", model, "--env-manager", "local", "-p", port, "-w", workers]
    with with_children(Service(words, f"http://127.0.0.1:{port}/ping", {"PATH": f"{BIN}:{os.environ['PATH']}"})):
        yield port
