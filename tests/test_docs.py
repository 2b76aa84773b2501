"""The manual's examples run as they are pasted."""

import json
import os
import shlex
import subprocess
import sys
import urllib.request

import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support.manual import blocks
from support.models import THIS_PYTHON, save_sklearn
from support.servers import BIN, environment

from mlflow_triton import embedded


@pytest.fixture
def newcomer(tmp_path):
    """Runs a program in an empty folder, with no registry and no embedded server yet."""
    variables = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
    variables.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_TRITON_HOME=str(tmp_path / "home"))
    variables["PATH"] = f"{BIN}:{os.environ['PATH']}"

    def run(*words):
        return subprocess.run(words, cwd=tmp_path, env=variables, capture_output=True, text=True)

    yield run
    embedded.stop(tmp_path / "home")


@pytest.mark.extended
def test_the_readmes_python(newcomer):
    done = newcomer(sys.executable, "-c", blocks("README.md", "python")[0])
    assert done.stdout == "[0 1 2]\n", done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.extended
def test_the_tutorial(newcomer, tmp_path):
    for script in blocks("docs/tutorial.md", "python"):
        (tmp_path / script.split()[1]).write_text(script)
    exports = ""
    for line in "".join(blocks("docs/tutorial.md", "sh")).splitlines():
        if line.startswith("export "):
            exports += f"{line}\n"
            continue
        done = newcomer("bash", "-c", exports + line)
        assert done.returncode == int(line.endswith("# fails")), f"{line}\n{done.stderr}"
        assert "Traceback" not in done.stderr
        if "# prints " in line:
            assert done.stdout.startswith(line.partition("# prints ")[2].removesuffix("..."))


@pytest.fixture(scope="module")
def churn(triton, client, tmp_path_factory):
    """The deployment that the guides take for granted, which multiplies `x` by ten."""
    frame = pd.DataFrame({"x": [1.0, 2.0]})
    path = save_sklearn(tmp_path_factory.mktemp("churn"), LinearRegression().fit(frame, [10, 20]), input_example=frame)
    client.deploy(path, "churn", config=THIS_PYTHON)
    with environment(TRITON_URL=triton.address):
        yield


def test_the_transform_example(churn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "customers.csv").write_text("x,id\n1.0,a\n2.0,b\n")
    exec(blocks("docs/batch.md", "python")[0], {})
    assert pd.read_csv("scored/customers.csv.out").round().to_numpy().tolist() == [["a", 10], ["b", 20]]


def test_the_curl_example(churn, triton):
    body = shlex.split(next(each for each in blocks("docs/encoding.md", "sh") if "mlflow_request" in each))[-1]
    with urllib.request.urlopen(f"http://{triton.address}/v2/models/churn/infer", body.encode()) as reply:
        answer = json.loads(json.load(reply)["outputs"][0]["data"][0])
    assert answer["predictions"]["values"] == pytest.approx([15])
