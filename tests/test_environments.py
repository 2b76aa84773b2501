"""A model's environment: built, packed, or the user's own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pytest
import yaml
from support.models import save_pyfunc
from support.servers import BIN, Triton

from mlflow_triton.embedded import install
from mlflow_triton.errors import LoadFailed
from mlflow_triton.runtime import environments, interpreters

OWN = f"{sys.version_info[0]}.{sys.version_info[1]}"
REPORT = "import six\nreturn [six.__version__, '%d.%d' % sys.version_info[:2], sys.prefix]"


def reporter(parent, requirement, python=OWN):
    path = save_pyfunc(parent, REPORT, pip_requirements=[f"mlflow-skinny=={mlflow.__version__}", requirement])
    file = Path(path, "MLmodel")
    mlmodel = yaml.safe_load(file.read_text())
    mlmodel["flavors"]["python_function"]["python_version"] = f"{python}.0"
    file.write_text(yaml.safe_dump(mlmodel))
    return path


def test_conflicting_requirements_and_pythons_side_by_side(client, name, tmp_path):
    other = "3.10" if OWN == "3.12" else "3.12"
    models = {
        f"{name}_old": reporter(tmp_path, "six==1.16.0"),
        f"{name}_twin": reporter(tmp_path, "six==1.16.0"),
        f"{name}_new": reporter(tmp_path, "six==1.17.0", other),
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(client.create_deployment, models, models.values()))
    old, twin, new = (client.predict(each, "?")["predictions"] for each in models)
    assert (old[:2], new[:2]) == (["1.16.0", OWN], ["1.17.0", other])
    assert twin == old


def test_the_installers_error_is_shown(client, name, tmp_path):
    with pytest.raises(LoadFailed, match=r"(?s)install the model's requirements.*six==0\.0\.404"):
        client.create_deployment(name, reporter(tmp_path, "six==0.0.404"))


def test_another_interpreter_is_used_with_a_warning(client, name, tmp_path, caplog):
    path = reporter(tmp_path, "six==1.10.0", "3.9")
    with pytest.raises(LoadFailed, match="env=/no/python is not a Python on the server"):
        client.create_deployment(name, path, config={"env": "/no/python"})
    client.create_deployment(name, path, config={"env": sys.executable})
    assert client.predict(name, "?")["predictions"][2] == sys.prefix
    assert "not ==1.10.0" in caplog.text
    assert f"it is Python {OWN}, not 3.9" in caplog.text


@pytest.mark.parametrize("env", ["build", "packed"])
def test_a_server_with_pip_and_nothing_of_ours(tmp_path, env):
    """As in NVIDIA's container. For packed, every installer is also cut off from its index and cache."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pip").symlink_to(BIN / "pip")
    (tmp_path / f"bin/python{OWN}").symlink_to(Path(sys.executable).resolve())
    variables = {"PATH": str(tmp_path / "bin"), "MLFLOW_TRITON_UV": "", "MLFLOW_TRITON_CACHE": str(tmp_path / "cache")}
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/server").symlink_to(install.ensure("").folder.parent)
    if env == "packed":
        variables |= {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "uv-cache"), "PIP_NO_INDEX": "1"}
    with Triton(tmp_path / "repository", env=variables) as triton:
        triton.client().create_deployment("m", reporter(tmp_path, "six==1.16.0"), config={"env": env})
        version, _, prefix = triton.client().predict("m", "?")["predictions"]
    assert version == "1.16.0"
    assert Path(prefix).is_relative_to(tmp_path / "cache")
    assert (tmp_path / "cache/uv/bin/uv").exists()


def test_an_interrupted_build_is_done_again_and_racing_builds_run_once(tmp_path):
    folder, builds = tmp_path / "env", []
    folder.mkdir()
    (folder / "python").write_text("half-written")

    def make(target, lock):
        builds.append(target)
        target.mkdir()
        (target / "python").write_text("whole")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: environments.once(folder, make, "python"), range(8)))
    assert (builds, (folder / "python").read_text()) == ([folder], "whole")


def test_pips_index_reaches_uv_and_its_password_reaches_no_error(monkeypatch):
    monkeypatch.delenv("UV_INDEX_URL", raising=False)
    monkeypatch.setenv("PIP_INDEX_URL", "https://me:hunter2@mirror.invalid/simple")
    with pytest.raises(RuntimeError, match=r"https://\*\*\*@mirror.invalid/simple"):
        interpreters.run([sys.executable, "-c", "import os; exit(os.environ['UV_INDEX_URL'])"], "install")
