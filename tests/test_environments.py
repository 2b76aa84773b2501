"""A model's environment: built, packed, or the user's own."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import uv
import yaml
from support.models import save_pyfunc, write_files
from support.packages import OWN, only_index, requiring
from support.servers import BIN, Triton

from mlflow_triton.embedded import install
from mlflow_triton.errors import LoadFailed, without_traceback
from mlflow_triton.runtime import environments
from mlflow_triton.runtime.environments import interpreters

UV = uv.find_uv_bin()
REPORT = "import six\nreturn [six.__version__, '%d.%d' % sys.version_info[:2], sys.prefix]"


def reporter(parent, requirement, python=OWN):
    path = save_pyfunc(parent, REPORT, pip_requirements=[f"mlflow-skinny=={mlflow.__version__}", requirement])
    file = Path(path, "MLmodel")
    mlmodel = yaml.safe_load(file.read_text())
    mlmodel["flavors"]["python_function"]["python_version"] = f"{python}.0"
    file.write_text(yaml.safe_dump(mlmodel))
    return path


def deploy_at_once(client, name, *paths):
    """Gives each model's version of six, its version of Python, and its environment's folder."""
    names = [f"{name}_{number}" for number in range(len(paths))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(client.create_deployment, names, paths))
    return [client.predict(each, "?")["predictions"] for each in names]


def test_a_model_runs_with_the_versions_that_it_requires(client, name, tmp_path):
    client.create_deployment(name, reporter(tmp_path, "six==1.16.0"))
    assert client.predict(name, "?")["predictions"][0] == "1.16.0"


@pytest.mark.extended
def test_models_with_the_same_requirements_share_an_environment(client, name, tmp_path):
    first, second = deploy_at_once(client, name, reporter(tmp_path, "six==1.16.0"), reporter(tmp_path, "six==1.16.0"))
    assert second == first


@pytest.mark.extended
def test_conflicting_requirements_and_pythons_side_by_side(client, name, tmp_path):
    other = "3.10" if OWN == "3.12" else "3.12"
    old, new = deploy_at_once(client, name, reporter(tmp_path, "six==1.16.0"), reporter(tmp_path, "six==1.17.0", other))
    assert old[:2] == ["1.16.0", OWN]
    assert new[:2] == ["1.17.0", other]


@pytest.fixture(scope="module")
def failed_build(client, tmp_path_factory):
    """The error of a model whose requirement does not exist."""
    with pytest.raises(LoadFailed) as caught:
        client.create_deployment("unbuildable", reporter(tmp_path_factory.mktemp("unbuildable"), "six==0.0.404"))
    return caught.value.message


@pytest.mark.slow
def test_a_failed_build_gives_the_cause_and_the_remedy_in_three_lines(failed_build):
    what, why, remedy = without_traceback(failed_build).splitlines()
    assert what.endswith("Could not install the model's requirements:")
    assert "six==0.0.404" in why
    assert remedy.startswith("Correct the model's requirements")


def test_the_phases_of_a_build_are_in_the_servers_log(failed_build, triton):
    phases = re.findall(r"Z unbuildable/\S+ INFO loading: (.*)", triton.log.read_text(errors="replace"))
    assert phases[-2:] == [f"finding Python {OWN}", "resolving the requirements"]


@pytest.mark.slow
def test_a_python_that_the_server_lacks_is_refused(client, name, tmp_path):
    with pytest.raises(LoadFailed, match="env=/no/python is not a Python on the server"):
        client.create_deployment(name, str(requiring(tmp_path, "")), config={"env": "/no/python"})


@pytest.mark.slow
def test_another_interpreter_is_used_with_a_warning(client, name, tmp_path, caplog):
    client.create_deployment(name, reporter(tmp_path, "six==1.10.0", "3.9"), config={"env": sys.executable})
    assert client.predict(name, "?")["predictions"][2] == sys.prefix
    assert "not ==1.10.0" in caplog.text
    assert f"it is Python {OWN}, not 3.9" in caplog.text


@pytest.mark.extended
def test_a_server_refuses_wheels_for_another_architecture(client, name, tmp_path, monkeypatch):
    own = os.uname().machine
    foreign = "aarch64" if own == "x86_64" else "x86_64"
    options = {"env": "packed", "architecture": foreign}
    refusal = f"wheels are for {foreign}.* Set architecture={own}"
    with only_index(tmp_path, monkeypatch), pytest.raises(LoadFailed, match=refusal):
        client.create_deployment(name, str(requiring(tmp_path, "")), config=options)


@pytest.mark.extended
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


@pytest.mark.extended
def test_a_user_without_a_home_builds_once_and_a_new_container_needs_no_index(tmp_path):
    """As under `docker run --user`, with the cache on a volume."""
    cache = write_files(tmp_path / "cache", {".keep": ""})
    (cache / "server").symlink_to(install.ensure("").folder.parent)
    usual = interpreters.installer_environment()
    (cache / "uv-cache").symlink_to(usual.get("UV_CACHE_DIR") or interpreters.run([UV, "cache", "dir"], "").strip())
    variables = {name: text for name, text in usual.items() if name.startswith("UV_") and not name.endswith("_DIR")}
    variables |= {"HOME": os.devnull, "XDG_CACHE_HOME": "", "UV_CACHE_DIR": "", "MLFLOW_TRITON_CACHE": str(cache)}
    variables["PATH"] = os.pathsep.join([str(BIN), os.defpath])
    body = "path = os.path.expanduser('~/weights')\nopen(path, 'w').close()\nreturn [path]"
    model = save_pyfunc(tmp_path, body, pip_requirements=[f"mlflow-skinny=={mlflow.__version__}"])
    with Triton(tmp_path / "repository", env=variables) as triton:
        triton.client().create_deployment("m", model)
    with Triton(tmp_path / "repository", env={**variables, "UV_OFFLINE": "1", "MLFLOW_TRITON_UV": "false"}) as triton:
        assert triton.client().predict("m", "?")["predictions"] == [str(cache / "home/weights")]


@pytest.mark.extended
def test_a_model_with_only_conda_yaml_serves(client, name, tmp_path):
    path = reporter(tmp_path, "six==1.16.0")
    Path(path, "requirements.txt").unlink()
    client.create_deployment(name, path)
    assert client.predict(name, "?")["predictions"][0] == "1.16.0"


LOG_A_MODEL = """
import sys, mlflow, pandas
from sklearn.linear_model import LinearRegression
frame = pandas.DataFrame({"x": [1.0, 2.0, 3.0]})
mlflow.sklearn.save_model(
    LinearRegression().fit(frame, [2, 4, 6]), sys.argv[1], input_example=frame,
    pip_requirements=["mlflow==" + mlflow.__version__, "scikit-learn==" + sys.modules["sklearn"].__version__,
                      "numpy==" + sys.modules["numpy"].__version__],
)
"""


@pytest.mark.extended
@pytest.mark.parametrize(("version", "day", "dated"), [("2.9.2", "2024-01-10", True), ("2.14.3", "2024-07-20", False)])
def test_a_model_logged_by_an_old_mlflow_serves(client, name, tmp_path, version, day, dated):
    """One was logged back then. The other is logged today, in an environment from back then."""
    needs = requiring(tmp_path, f"mlflow=={version}", day=day)
    subprocess.run([environments.build(needs, "3.11"), "-c", LOG_A_MODEL, "model"], cwd=tmp_path, check=True)
    if dated:
        file = tmp_path / "model/MLmodel"
        file.write_text(yaml.safe_dump({**yaml.safe_load(file.read_text()), "utc_time_created": f"{day} 08:00:00.1"}))
    client.create_deployment(name, str(tmp_path / "model"))
    assert client.predict(name, pd.DataFrame({"x": [5.0]}))["predictions"] == pytest.approx([10])
