"""Each replica, restart and rollback gets the packages that a release was first loaded with."""

import contextlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.packages import OWN, lib_reporter, serving_index, wheel
from support.rollouts import staged
from support.servers import Triton, own_cache
from support.stores import DISK_AND_S3, Bucket, Disk

from mlflow_triton.errors import LoadFailed

pytestmark = pytest.mark.slow


def version_at(server, name):
    return server.client().predict(name, "?")["predictions"][0]


def empty(cache):
    for folder in ("environments", "uv-cache"):
        shutil.rmtree(cache / folder, ignore_errors=True)


@pytest.fixture(scope="module", params=DISK_AND_S3)
def pair(request, tmp_path_factory):
    """Two replicas with a cache each. The second one's index is ahead: it has lib 2.0 too."""
    folder = tmp_path_factory.mktemp("pair")
    store = Disk(folder / "models") if request.param == "disk" else Bucket(request.getfixturevalue("s3_endpoint"))
    with contextlib.ExitStack() as stack:
        servers = {}
        for which in ("first", "second"):
            index = stack.enter_context(serving_index())
            variables = {**index.variables, **own_cache(folder / which)}
            servers[which] = stack.enter_context(Triton(store.address, env=variables))
            servers[which].cache = folder / which
        index.add(wheel("lib", "2.0", origin="2.0"))
        client = servers["first"].client(",".join(each.address for each in servers.values()))
        client.create_deployment("m", lib_reporter(folder))
        yield SimpleNamespace(client=client, folder=folder, **servers)


def test_the_second_replica_gets_the_first_ones_packages(pair):
    assert version_at(pair.second, "m") == "1.0"


def test_the_lock_is_no_edit_by_hand(pair):
    assert not pair.client.update_deployment("m")["changed"]


def test_a_restart_on_an_empty_cache_gets_them(pair):
    pair.second.stop()
    empty(pair.second.cache)
    pair.second.start()
    assert version_at(pair.second, "m") == "1.0"


def test_an_update_of_options_keeps_them(pair):
    both = pair.second.client(f"{pair.second.address},{pair.first.address}")
    assert both.update_deployment("m", config={"threads": 1})["changed"]
    assert version_at(pair.second, "m") == "1.0"


def test_a_new_model_is_resolved_anew_and_a_rollback_on_an_empty_cache_gets_the_old_packages(pair):
    alone = pair.second.client()
    alone.update_deployment("m", lib_reporter(pair.folder, ["lib>0"]))
    assert version_at(pair.second, "m") == "2.0"
    empty(pair.second.cache)
    alone.rollback_deployment("m")
    assert version_at(pair.second, "m") == "1.0"


@pytest.mark.extended
@pytest.mark.parametrize("pair", ["s3"], indirect=True)
def test_a_candidate_is_locked_when_its_rollout_starts(pair):
    model = lib_reporter(pair.folder, ["lib>0.1"], "import lib\nreturn ['candidate ' + lib.ORIGIN]")
    pair.client.update_deployment("m", model, config=staged("shadow"))
    pair.second.client().promote_deployment("m")
    assert version_at(pair.second, "m") == "candidate 1.0"


@pytest.mark.extended
class TestConda:
    BODY = "import subprocess\nreturn [subprocess.getoutput('xmllint --version'), os.environ['XML_CATALOG_FILES']]"

    def model(self, folder, package, body=BODY):
        path = lib_reporter(folder, body=body)
        Path(path, "conda.yaml").write_text(f"channels: [conda-forge]\ndependencies: [python={OWN}, '{package}']")
        return path

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("conda")
        with (
            serving_index() as index,
            Triton(folder / "models", env=index.variables | own_cache(folder / "cache")) as one,
        ):
            one.variables["MLFLOW_TRITON_CONDA"] = "none"  # from its next start
            one.cache = folder / "cache"
            yield one

    def test_a_package_that_only_conda_names_is_installed_activated_and_locked(self, server, tmp_path):
        server.client().create_deployment("m", self.model(tmp_path, "libxml2"))
        answer = server.client().predict("m", "?")["predictions"]
        assert "using libxml" in answer[0]
        assert str(server.cache) in answer[1]
        (lock,) = server.repository.glob("m/1/*/environment.lock")
        assert '"libxml2=2.' in lock.read_text()

    def test_a_rollback_builds_it_from_the_lock(self, server, tmp_path):
        server.client().update_deployment("m", lib_reporter(tmp_path))
        empty(server.cache)
        server.client().rollback_deployment("m")
        assert "using libxml" in version_at(server, "m")

    def test_a_package_that_conda_lacks_is_named(self, server, tmp_path):
        with pytest.raises(LoadFailed, match=r"(?s)conda.yaml:.*└─ libxml2.*404.*MLFLOW_TRITON_CONDA to none"):
            server.client().create_deployment("other", self.model(tmp_path, "libxml2=404"))

    def test_a_server_without_conda_goes_without_and_warns(self, server, tmp_path, caplog):
        server.restart()
        server.client().create_deployment("plain", self.model(tmp_path, "gdal", "return [sys.base_prefix]"))
        assert str(server.cache) not in version_at(server, "plain")
        assert "conda.yaml names gdal, which will not be installed: the server has no micromamba" in caplog.text
