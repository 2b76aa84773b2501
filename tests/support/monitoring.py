"""A deployment as its operator sees it: its metrics, its processes and its status."""

import contextlib
import json
import re
import urllib.request

import pandas as pd
import psutil
from prometheus_client.parser import text_string_to_metric_families

from .forks import cli
from .models import save_pyfunc

ROW = pd.DataFrame({"x": [1.0]})
RAISES, SLEEPS, DIES = (pd.DataFrame({"x": [value]}) for value in (-1.0, -2.0, -3.0))
BAD = pd.DataFrame({"y": ["a"]})
_FRAGILE = """
x = model_input["x"].to_numpy()
__import__("logging").getLogger("pricing").info("scoring %d rows", len(x))
if x[0] == -1:
    raise KeyError("no such customer")
if x[0] == -2:
    time.sleep(1.5)
if x[0] == -3:
    os._exit(3)
return x * {factor}
"""


def fragile(parent, factor=2, load=""):
    """It fails on the rows above, and does not load while `parent` holds a file named `broken`."""
    load = f"assert not os.path.exists('{parent}/broken'), 'the weights are gone'\n{load}"
    return save_pyfunc(parent, _FRAGILE.format(factor=factor), load=load, input_example=ROW)


def families(server):
    with urllib.request.urlopen(f"http://127.0.0.1:{server.port + 2}/metrics") as reply:
        return list(text_string_to_metric_families(reply.read().decode()))


def samples(server, **labels):
    every = (sample for family in families(server) for sample in family.samples)
    return [sample for sample in every if labels.items() <= sample.labels.items()]


def metric(server, name, **labels):
    return sum(sample.value for sample in samples(server, **labels) if sample.name == f"mlflow_triton_{name}")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _with_word(processes, is_wanted):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if any(map(is_wanted, process.cmdline())):
                found.append(process)
    return found


def stubs(server, name):
    everyone = psutil.Process(server.process.pid).children(recursive=True)
    return _with_word(everyone, lambda word: re.fullmatch(rf"{name}(_\d+)+", word))


def helpers(server, name, part="worker"):
    """`part` may also be "request_log"."""
    children = [child for stub in stubs(server, name) for child in stub.children()]
    return _with_word(children, lambda word: f".{part} import" in word)


def kill(process):
    process.kill()
    while is_alive(process):
        pass


def status(server, *words):
    return cli("mlflow-triton", "status", *words, env=server.env, check=False)


def usage(server, name):
    return json.loads(status(server, name, "--json").stdout)[0]["replicas"][0]["usage"]
