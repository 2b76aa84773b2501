"""`mlflow-triton prune`, beside a running server."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from support.forks import cli
from support.models import write_files
from support.packages import OWN, lib_reporter, serving_index, wheel
from support.servers import Triton, environment, eventually, own_cache, tree

from mlflow_triton import sources

pytestmark = pytest.mark.slow
LARGE = 3_000_000
BODY = "return [sys.prefix]"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`m` keeps two releases with an environment each. That of `gone`, which has a large package, is used by none."""
    folder = tmp_path_factory.mktemp("prune")
    cache = own_cache(folder / "cache")
    with serving_index() as index, Triton(folder / "models", env=index.variables | cache) as server:
        index.add(wheel("large", "1.0", origin="x" * LARGE))
        client = server.client()
        site = SimpleNamespace(server=server, client=client, index=index, cache=folder / "cache", folders={})
        for which, name, package in (("kept", "m", "lib"), ("live", "m", "lib>0"), ("gone", "gone", "large")):
            client.deploy(lib_reporter(folder, [package], BODY), name)
            site.folders[which] = site.cache / client.predict(name, "?")["predictions"][0]
        client.delete_deployment("gone")
        site.variables = {**server.env, **cache}
        yield site


def prune(site, *flags, **variables):
    return json.loads(cli("mlflow-triton", "prune", "--json", *flags, env={**site.variables, **variables}).stdout)


def size_on_disk(folder):
    files = (os.lstat(os.path.join(parent, name)) for parent, _, names in os.walk(folder) for name in names)
    return sum({each.st_ino: each.st_size for each in files}.values())


@pytest.fixture(scope="module")
def pruned(site):
    before = tree(site.cache / "environments"), tree(site.cache / "uv-cache")
    found = SimpleNamespace(plan=prune(site, "--dry-run"))
    found.plan_changed = before != (tree(site.cache / "environments"), tree(site.cache / "uv-cache"))
    found.text = cli("mlflow-triton", "prune", "--dry-run", env=site.variables).stdout
    size = size_on_disk(site.cache)
    found.done = prune(site)
    found.freed = size - size_on_disk(site.cache)
    return found


def test_a_dry_run_changes_nothing_and_foretells_the_real_one(pruned):
    assert not pruned.plan_changed
    assert pruned.plan == pruned.done


def test_only_the_environment_that_no_kept_release_uses_goes(site, pruned):
    assert pruned.done["environments"] == [site.folders["gone"].name]
    assert [which for which, folder in site.folders.items() if folder.exists()] == ["kept", "live"]


def test_its_download_goes_too_and_counts_once(site, pruned):
    assert pruned.freed > LARGE
    assert pruned.done["environment_bytes"] + pruned.done["download_bytes"] == pytest.approx(pruned.freed, rel=0.01)
    assert "Would free 3." in pruned.text


def test_a_rollback_then_needs_no_index(site, pruned):
    site.index.asked.clear()
    site.client.rollback_deployment("m")
    assert site.client.predict("m", "?")["predictions"] == [str(site.folders["kept"])]
    assert site.index.asked == []


def test_an_environment_stays_while_a_model_of_another_repository_is_loaded_from_it(site, pruned, tmp_path):
    unused = eventually(lambda: prune(site, "--dry-run", TRITON_MODEL_REPO=str(tmp_path))["environments"])
    assert unused == [site.folders["live"].name]  # the rollback has unloaded it


def test_a_download_stays_while_its_process_lives(site, pruned):
    with environment(**site.variables), sources.scratch_folder() as in_use:
        write_files(in_use, {"model": "weights"})
        abandoned = shutil.copytree(in_use, in_use.with_name("abandoned"))
        assert prune(site)["download_bytes"] == len("weights")
        assert (in_use / "model").exists()
    assert not abandoned.exists()


def test_an_unfinished_build_and_an_old_unmarked_download_go(site, pruned):
    left = write_files(
        site.cache, {f"environments/py{OWN}-killed/bin/python": "", "downloads/old/x": "", "downloads/new/x": ""}
    )
    for path in (left / "downloads/old/x", left / "downloads/old"):
        os.utime(path, (0, 0))
    assert prune(site)["environments"] == [f"py{OWN}-killed"]
    assert os.listdir(left / "downloads") == ["new"]


def test_the_environments_of_version_1_stay_while_one_of_its_releases_may_use_them(site, pruned, tmp_path):
    record = json.loads((site.server.repository / "m/mlflow-meta.json").read_text())
    for release in record["releases"]:
        del release["details"]["environment"]
    write_files(tmp_path, {"models/m/mlflow-meta.json": json.dumps(record)})
    write_files(tmp_path / "cache/environments", {f"py{OWN}-old/.complete": "", "py3.9-old/.complete": ""})
    variables = {"TRITON_MODEL_REPO": str(tmp_path / "models"), "MLFLOW_TRITON_CACHE": str(tmp_path / "cache")}
    assert prune(site, **variables)["environments"] == ["py3.9-old"]


@pytest.mark.parametrize(("record", "said"), [(None, "needs the model repository"), ("{", "is damaged")])
def test_nothing_goes_if_the_kept_releases_are_not_known(tmp_path, record, said):
    write_files(tmp_path, {"cache/environments/py3.9-old/.complete": "", "models/m/mlflow-meta.json": record or ""})
    variables = {"MLFLOW_TRITON_CACHE": str(tmp_path / "cache"), "MLFLOW_TRITON_HOME": str(tmp_path / "home")}
    variables["TRITON_MODEL_REPO"] = str(tmp_path / "models") if record else ""
    assert said in cli("mlflow-triton", "prune", env=variables, check=False).stderr
    assert (tmp_path / "cache/environments/py3.9-old").exists()
