"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shlex
import urllib.request
from pathlib import Path

import click
import mlflow.cli
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support.models import THIS_PYTHON, register, save_sklearn
from support.servers import environment

from mlflow_triton import cli, embedded
from mlflow_triton.sync import file as sync_file

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def test_the_python_and_curl_examples_run(registry, tmp_path, monkeypatch, capsys):
    frame = pd.DataFrame({"x": [1.0, 2.0]})
    model = LinearRegression().fit(frame, [10, 20])
    register(save_sklearn(tmp_path, model, input_example=frame, metadata={"triton_options": THIS_PYTHON}), "churn")
    registry.set_registered_model_alias("churn", "champion", "1")
    monkeypatch.chdir(tmp_path)
    frame.assign(id=["a", "b"]).to_csv("customers.csv", index=False)
    *first, last = blocks("README.md", "python")[0].splitlines()
    names = {"frame": frame}
    with environment(MLFLOW_TRITON_HOME=str(tmp_path / "home")):
        try:
            exec("\n".join(first), names)
            assert "[10. 20.]" in capsys.readouterr().out
            os.environ["TRITON_URL"] = names["client"].server().replicas[0].address.authority
            exec(blocks("docs/batch.md", "python")[0], names)
            assert pd.read_csv("scored/customers.csv.out").round().to_numpy().tolist() == [["a", 10], ["b", 20]]
            body = shlex.split(blocks("docs/encoding.md", "sh")[0])[-1]
            url = f"http://{os.environ['TRITON_URL']}/v2/models/churn/infer"
            with urllib.request.urlopen(url, body.encode()) as reply:
                assert round(json.loads(json.load(reply)["outputs"][0]["data"][0])["predictions"]["values"][0]) == 15
            exec(last, names)
            assert names["client"].list_deployments() == []
        finally:
            embedded.stop(tmp_path / "home")


def test_the_sync_file_reads(tmp_path):
    (tmp_path / "f").write_text(blocks("docs/sync.md", "yaml")[0])
    assert sync_file.read(tmp_path / "f").deployments["churn"].options.instances == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_and_flag_exists_and_each_link_leads_to_a_page(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith(("mlflow ", "mlflow-triton ")):
            program, *words = shlex.split(line.replace("[", "").replace("]", ""), comments=True)
            command = cli.main if program == "mlflow-triton" else mlflow.cli.cli
            while isinstance(command, click.Group):
                command = command.get_command(click.Context(command), words.pop(0))
            assert {word for word in words if word.startswith("-")} <= {
                flag for each in command.params for flag in each.opts
            }
    for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
        assert (page.parent / target).is_file(), target
