"""The guarantees of a release, on a disk and on S3.

Each load takes over a second. So a class's fixture makes a series of changes once, and notes what it sees on the way.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.killing import run
from support.models import (
    THIS_PYTHON,
    X,
    factor_of,
    graph,
    python_backend,
    save_bundle,
    save_onnx,
    save_pyfunc,
    scale_config,
    scale_graph,
    scaler,
)
from support.stores import Bucket, Disk, disk_only, traffic, unused_name

from mlflow_triton.errors import AlreadyExists, InvalidInput, LoadFailed, NotFound, TritonError

pytestmark = pytest.mark.starts_early


def extended(value):
    return pytest.param(value, marks=pytest.mark.extended)


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    """Calls a client's create or update with a scaling model. A `factor` of None gives one that does not load."""

    def call(verb, name, kind, factor, version=1):
        path, config = scaler(tmp_path_factory.mktemp("model"), kind, factor, version)
        result = verb(name, path, config=config)
        shutil.rmtree(path)  # so that no rollback can lean on the source
        return result

    return call


def state_of(site, name):
    return SimpleNamespace(files=site.store.snapshot(name), factor=factor_of(site.client(), name), ready=site.ready())


def error_of(function, *arguments):
    with pytest.raises(TritonError) as caught:
        function(*arguments)
    return caught.value


class TestChangesUnderTraffic:
    @pytest.fixture(scope="class", params=["onnx", extended("configured"), "bundle", "pyfunc"])
    @classmethod
    def seen(cls, request, site, deploy):
        kind = request.param
        client = site.client()
        name = unused_name()
        seen = SimpleNamespace()
        deploy(client.create_deployment, name, kind, 1, version=2)
        with traffic(client, name) as seen.factors:
            deploy(client.update_deployment, name, kind, 2, version=1)  # a bundle's old folder 2/ must not answer
            seen.updated = state_of(site, name)
            seen.error = error_of(deploy, client.update_deployment, name, kind, None, 3)
            seen.failed = state_of(site, name)
            client.rollback_deployment(name)
            seen.rolled_back = state_of(site, name)
        return seen

    def test_an_update_answers_once_it_returns(self, seen):
        assert seen.updated.factor == 2

    def test_a_model_that_does_not_load_is_refused(self, seen):
        assert isinstance(seen.error, LoadFailed)

    def test_a_failed_update_changes_nothing(self, seen):
        assert seen.failed == seen.updated

    def test_the_server_is_ready_after_a_failed_update(self, seen):
        assert seen.failed.ready

    def test_a_rollback_brings_the_earlier_model_back(self, seen):
        assert seen.rolled_back.factor == 1

    def test_only_the_two_good_releases_answer(self, seen):
        assert seen.factors == {1, 2}


@pytest.mark.slow
class TestChangesBetweenLayouts:
    LATER_KINDS = ("bundle", "onnx", "configured", "bundle", "onnx")

    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, site, deploy):
        """The release rN has the factor N."""
        client = site.client()
        name = unused_name()
        seen = SimpleNamespace(factors=[])
        deploy(client.create_deployment, name, "onnx", 1)
        seen.early_rollback = error_of(client.rollback_deployment, name)
        with traffic(client, name):
            seen.created = state_of(site, name)
            seen.error = error_of(deploy, client.update_deployment, name, "configured", None)
            seen.failed = state_of(site, name)
            for factor, kind in enumerate(cls.LATER_KINDS, 2):
                deploy(client.update_deployment, name, kind, factor)
                seen.factors.append(factor_of(client, name))
            seen.history = client.deployment_history(name)
            seen.files = site.store.snapshot(name)
            seen.third = next(row["release"] for row in seen.history if row["release"].startswith("r3-"))
            seen.rollback = client.rollback_deployment(name, to=seen.third)
            seen.after_rollback = factor_of(client, name)
            client.rollback_deployment(name)
            seen.after_second_rollback = factor_of(client, name)
        return seen

    def test_the_first_release_cannot_be_rolled_back(self, seen):
        assert isinstance(seen.early_rollback, NotFound)
        assert "no earlier release" in seen.early_rollback.message

    def test_a_failed_change_of_layout_changes_nothing(self, seen):
        assert isinstance(seen.error, LoadFailed)
        assert seen.failed == seen.created

    def test_each_layout_answers_in_its_turn(self, seen):
        assert seen.factors == [2, 3, 4, 5, 6]

    def test_the_history_has_the_last_five_releases(self, seen):
        assert [row["release"][:2] for row in seen.history] == ["r6", "r5", "r4", "r3", "r2"]

    def test_the_history_marks_the_live_release(self, seen):
        assert [row["live"] for row in seen.history] == [True, False, False, False, False]

    def test_the_files_of_an_older_release_are_removed(self, seen):
        assert [path for path in seen.files if "r1-" in path] == []

    def test_a_rollback_goes_to_the_release_that_it_names(self, seen):
        assert seen.rollback["release"] == seen.third
        assert seen.after_rollback == 3

    def test_a_second_rollback_undoes_the_first(self, seen):
        assert seen.after_second_rollback == 6


@pytest.mark.extended
def test_a_pyfunc_result_names_the_release_that_another_client_has_just_made(triton, name, deploy):
    ours = triton.client()
    theirs = triton.client()
    deploy(ours.create_deployment, name, "onnx", 1)
    ours.predict(name, {"INPUT0": X})
    deploy(theirs.update_deployment, name, "pyfunc", 2)
    ours.predict(name, {"INPUT0": X})
    third = deploy(theirs.update_deployment, name, "pyfunc", 3)["release"]
    result = ours.predict(name, {"INPUT0": X})
    assert result.release == third
    assert json.loads(result.to_json()) == {"predictions": {"OUTPUT0": [[3, 6, 9, 12]]}}


class TestAFailedCreate:
    @pytest.fixture(scope="class", params=["onnx", extended("bundle")])
    @classmethod
    def seen(cls, request, site, deploy):
        client = site.client()
        name = unused_name()
        seen = SimpleNamespace()
        seen.error = error_of(deploy, client.create_deployment, name, request.param, None, 4)
        seen.files = site.store.traces(name)
        seen.ready = site.ready()
        seen.retry = deploy(client.create_deployment, name, request.param, 2)
        seen.result = client.predict(name, {"INPUT0": X})
        return seen

    def test_it_says_that_the_load_failed(self, seen):
        assert isinstance(seen.error, LoadFailed)

    def test_it_leaves_no_file(self, seen):
        assert seen.files == {}

    def test_it_leaves_the_server_ready(self, seen):
        assert seen.ready

    def test_it_leaves_the_name_free(self, seen):
        assert seen.result["outputs"]["OUTPUT0"][0, 0] == 2

    def test_a_result_names_the_release_that_followed(self, seen):
        assert seen.result.attrs["release"] == seen.retry["release"]
        assert seen.result.release == seen.retry["release"]


def failing_on_its_example(parent, kind):
    """A model and its options."""
    if kind == "pyfunc":
        return save_pyfunc(parent, "raise ValueError('always')", input_example={"INPUT0": X}), THIS_PYTHON
    port = (TensorProto.FLOAT, ["n", 4])
    reshape = helper.make_node("Reshape", ["INPUT0", "shape"], ["OUTPUT0"])
    seven_rows = graph([reshape], {"INPUT0": port}, {"OUTPUT0": port}, {"shape": np.array([7, 4])})
    return save_onnx(parent, seven_rows, input_example=X, save_as_external_data=False), None


@disk_only
@pytest.mark.parametrize("kind", ["onnx", extended("pyfunc")])
def test_a_model_that_fails_on_its_own_example_never_answers(site, name, deploy, tmp_path, kind):
    client = site.client()
    deploy(client.create_deployment, name, "onnx", 1)
    path, config = failing_on_its_example(tmp_path, kind)
    before = state_of(site, name)
    with traffic(client, name) as factors, pytest.raises(LoadFailed, match="fails on its own input example"):
        client.update_deployment(name, path, config=config)
    assert state_of(site, name) == before
    assert factors == {1}


class TestADryCreate:
    @pytest.fixture
    def plan(self, site, name, tmp_path):
        path, _ = scaler(tmp_path, "onnx", 2)
        return site.client().create_deployment(name, path, config={"dry_run": "true"})["plan"]

    def test_it_writes_nothing(self, site, name, plan):
        assert site.store.traces(name) == {}

    def test_it_prints_the_files(self, capsys, plan):
        assert "/model.onnx (" in capsys.readouterr().out

    def test_it_prints_the_config(self, capsys, plan):
        assert 'backend: "onnxruntime"' in capsys.readouterr().out


@disk_only
class TestUpdatesAndOptions:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, site, tmp_path_factory):
        folder = tmp_path_factory.mktemp("models")
        client = site.client()
        name = unused_name()
        path, _ = scaler(folder, "onnx", 2)

        def stored_and_loaded():
            return site.store.snapshot(name), client.predictor(name).describe(refresh=True).config

        seen = SimpleNamespace()
        client.create_deployment(name, path, config={"instances": 2})
        seen.created = stored_and_loaded()
        seen.same = client.update_deployment(name, path)
        seen.after_same = stored_and_loaded()
        seen.dry = client.update_deployment(name, config={"instances": "2", "threads": 3, "dry_run": True})
        seen.after_dry = stored_and_loaded()
        wider = save_onnx(folder, scale_graph(2, width=5))
        seen.dry_wider = client.update_deployment(name, wider, config={"dry_run": True})
        seen.wider = client.update_deployment(name, wider, config={"threads": 1})
        seen.options = client.get_deployment(name)["options"]
        return seen

    def test_an_update_to_the_same_model_changes_nothing(self, seen):
        assert not seen.same["changed"]
        assert seen.after_same == seen.created

    def test_a_dry_update_changes_nothing(self, seen):
        assert not seen.dry["changed"]
        assert seen.after_dry == seen.created

    def test_an_update_reports_a_changed_interface(self, seen):
        assert seen.wider["interface_changes"][0] == "input INPUT0 was FP32 [-1, 4], and is now FP32 [-1, 5]"

    def test_a_dry_update_foresees_the_same_changes(self, seen):
        assert seen.dry_wider["interface_changes"] == seen.wider["interface_changes"]

    def test_a_dry_update_of_options_alone_foresees_none(self, seen):
        assert seen.dry["interface_changes"] == []

    def test_an_update_inherits_the_options_that_it_does_not_give(self, seen):
        assert seen.options == {"instances": 2, "threads": 1}


@pytest.mark.slow
class TestSeveralProcessesAtOnce:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, site, tmp_path_factory):
        """Three create one name. Those that lose then update it."""
        name = unused_name()
        paths = {factor: scaler(tmp_path_factory.mktemp("model"), "bundle", factor)[0] for factor in (1, 2, 3)}

        def errors_of(verb, factors):
            with ThreadPoolExecutor() as pool:
                runs = {factor: pool.submit(run, site, verb, name, paths[factor]) for factor in factors}
            return {factor: each.result().error for factor, each in runs.items()}

        seen = SimpleNamespace()
        seen.creates = errors_of("create_deployment", paths)
        seen.factor = factor_of(site.client(), name)
        seen.updates = errors_of("update_deployment", [factor for factor, error in seen.creates.items() if error])
        seen.history = site.client().deployment_history(name)
        return seen

    def test_only_the_create_whose_model_answers_succeeds(self, seen):
        assert [factor for factor, error in seen.creates.items() if error is None] == [seen.factor]

    def test_the_other_creates_are_told_that_it_exists(self, seen):
        assert [type(error) for error in seen.creates.values() if error] == [AlreadyExists, AlreadyExists]

    def test_updates_take_turns(self, seen):
        assert list(seen.updates.values()) == [None, None]
        assert [row["release"][:2] for row in seen.history] == ["r3", "r2", "r1"]


class TestAFolderWithoutARecord:
    @pytest.fixture
    def files(self, site, name):
        model = scale_graph(9).SerializeToString()
        site.store.write({f"{name}/config.pbtxt": scale_config(), f"{name}/1/model.onnx": model})
        return site.store.snapshot(name)

    def test_a_create_is_refused(self, site, name, deploy, files):
        with pytest.raises(AlreadyExists, match="no record of ours.*overwrite=true"):
            deploy(site.client().create_deployment, name, "onnx", 1)
        assert site.store.snapshot(name) == files

    def test_a_delete_leaves_it_alone(self, site, name, files):
        site.client().delete_deployment(name)
        assert site.store.snapshot(name) == files

    def test_it_is_not_listed(self, site, name, files):
        assert name not in [row["name"] for row in site.client().list_deployments()]


@pytest.mark.slow
class TestNamesThatStartAlike:
    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, site, deploy):
        client = site.client()
        name = unused_name()
        seen = SimpleNamespace()
        for neighbour in (f"{name}_v2", f"{name}.r1-x"):
            deploy(client.create_deployment, neighbour, "bundle", 1)
        seen.neighbours = site.store.snapshot(name)
        deploy(client.create_deployment, name, "bundle", 1)
        seen.listed = [row["name"].replace(name, "NAME") for row in client.list_deployments() if name in row["name"]]
        site.store.write({f"{name}/1/extra{number}": b"" for number in range(1005)})  # S3 lists and deletes by 1,000
        client.delete_deployment(name)
        seen.after_delete = site.store.snapshot(name)
        client.delete_deployment(name)
        seen.after_second_delete = site.store.snapshot(name)
        return seen

    def test_each_is_listed(self, seen):
        assert seen.listed == ["NAME", "NAME.r1-x", "NAME_v2"]

    def test_a_delete_removes_all_of_its_own_files_and_no_others(self, seen):
        assert seen.after_delete == seen.neighbours

    def test_a_second_delete_removes_nothing(self, seen):
        assert seen.after_second_delete == seen.neighbours


def with_a_link_outside(parent):
    path = Path(scaler(parent, "bundle", 1)[0])
    (path / "model/1/data").symlink_to(parent / "secret")
    return str(path)


def with_its_data_outside(parent):
    path = Path(scaler(parent, "bundle", 1)[0])
    (path / "MLmodel").write_text("flavors: {triton: {data: ../..}}")
    return str(path)


def with_its_weights_outside(parent):
    model = scale_graph(1)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../../secret")
    return save_onnx(parent, scale_graph(1), {"model.onnx": model.SerializeToString()})


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (with_a_link_outside, "leads out of it"),
        (with_its_data_outside, "lies outside it"),
        (with_its_weights_outside, "lies outside it"),
    ],
)
def test_an_artifact_cannot_lead_outside_itself(client, triton, name, tmp_path, save, message):
    (tmp_path / "secret").write_text("secret")
    with pytest.raises(InvalidInput, match=message):
        client.create_deployment(name, save(tmp_path))
    assert not (triton.repository / name).exists()


def as_nvidias_plugin_writes(name, flavor):
    """The files of a model with the factor 7."""
    record = {"name": name, "triton_model_path": f"/models/{name}", "mlflow_model_uri": "models:/gone/1"}
    model = scale_graph(7).SerializeToString()
    files = {"mlflow-meta.json": json.dumps({**record, "flavor": flavor}), "1/model.onnx": model}
    if flavor == "onnx":
        files["config.pbtxt"] = f'name: "{name}"\nbackend: "onnxruntime"\ndefault_model_filename: "model.onnx"\n'
    else:
        files["config.pbtxt"] = scale_config(name)
        files["2/model.onnx"] = model
    return {f"{name}/{path}": content for path, content in files.items()}


@pytest.mark.slow
class TestADeploymentOfNvidiasPlugin:
    FLAVOR = "onnx"

    @pytest.fixture(scope="class")
    @classmethod
    def seen(cls, site, deploy):
        client = site.client()
        name = unused_name()
        seen = SimpleNamespace()
        site.store.write(as_nvidias_plugin_writes(name, cls.FLAVOR))
        seen.unloaded = client.get_deployment(name)
        client.server().replicas[0].load(name, json.dumps({"backend": "onnxruntime"}), {}, 60)
        seen.loaded = client.get_deployment(name)
        seen.found = state_of(site, name)
        with traffic(client, name):
            seen.error = error_of(deploy, client.update_deployment, name, "onnx", None)
            seen.failed = state_of(site, name)
            deploy(client.update_deployment, name, "onnx", 2)
            seen.updated = state_of(site, name)
            client.rollback_deployment(name)
        seen.rolled_back = state_of(site, name)
        seen.status_after_rollback = client.get_deployment(name)
        client.delete_deployment(name)
        seen.after_delete = site.store.traces(name)
        return seen

    def test_its_record_is_read(self, seen):
        assert seen.unloaded["mlflow_model_uri"] == "models:/gone/1"

    def test_it_is_unavailable_before_its_load(self, seen):
        assert seen.unloaded["state"] == "UNAVAILABLE"
        assert seen.unloaded["reason"] == "not loaded"

    def test_it_answers_after_its_load(self, seen):
        assert seen.loaded["state"] == "READY"
        assert seen.found.factor == 7

    def test_a_failed_update_changes_nothing(self, seen):
        assert isinstance(seen.error, LoadFailed)
        assert seen.failed == seen.found

    def test_it_can_be_updated(self, seen):
        assert seen.updated.factor == 2

    def test_a_rollback_returns_to_it(self, seen):
        assert seen.rolled_back.factor == 7
        assert seen.status_after_rollback["mlflow_model_uri"] == "models:/gone/1"

    def test_a_delete_leaves_no_file(self, seen):
        assert seen.after_delete == {}


@disk_only
@pytest.mark.extended
class TestAReadyMadeDeploymentOfNvidiasPlugin(TestADeploymentOfNvidiasPlugin):
    FLAVOR = "triton"


def test_nvidias_name_with_a_space_is_refused_where_the_load_would_hang(client, triton, name, deploy):
    spaced = f"{name} v2"
    Disk(triton.repository).write(as_nvidias_plugin_writes(spaced, "onnx"))
    with pytest.raises(InvalidInput, match="because of the space"):
        deploy(client.update_deployment, spaced, "onnx", 2)
    client.delete_deployment(spaced)


@pytest.mark.slow
def test_an_edit_by_hand_is_kept_as_a_release(site, name, deploy):
    client = site.client()
    deploy(client.create_deployment, name, "bundle", 1)
    site.store.write({f"{name}/1/model.py": python_backend("outputs = {'OUTPUT0': inputs['INPUT0'] * 50}")})
    deploy(client.update_deployment, name, "bundle", 2)
    client.rollback_deployment(name)
    assert factor_of(client, name) == 50


@pytest.mark.extended
def test_a_large_model_is_not_held_in_memory(site, name, tmp_path):
    path = save_bundle(tmp_path, {"config.pbtxt": scale_config(), "1/model.onnx": scale_graph(1).SerializeToString()})
    with open(f"{path}/model/1/weights", "wb") as file:
        file.truncate(250 << 20)
    created = run(site, "create_deployment", name, path)
    site.client().delete_deployment(name)
    assert created.error is None
    assert created.added_memory < 200e6


@pytest.mark.parametrize(("record", "reason"), [("{", "is damaged"), ('{"format_version": 4}', "newer mlflow-triton")])
def test_a_record_that_cannot_be_read_is_listed_and_can_be_deleted(site, name, record, reason):
    site.store.write({f"{name}/mlflow-meta.json": record})
    client = site.client()
    (row,) = (each for each in client.list_deployments() if each["name"] == name)
    client.delete_deployment(name)
    assert reason in row["reason"]
    assert site.store.traces(name) == {}


def test_a_bucket_can_be_named_without_its_endpoint(s3_endpoint, triton, monkeypatch):
    store = Bucket(s3_endpoint)
    store.write(as_nvidias_plugin_writes("in_the_bucket", "onnx"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setitem(triton.env, "TRITON_MODEL_REPO", f"s3://{store.bucket}/models/")
    assert [row["name"] for row in triton.client().list_deployments()] == ["in_the_bucket"]


@pytest.mark.extended
def test_all_that_the_tests_above_have_left_restarts(site, name, deploy):
    deploy(site.client().create_deployment, name, "onnx", 4)
    recorded = {row["name"]: row["release"] for row in site.client().list_deployments()}
    site.restart()
    served = {row["name"]: row["replicas"][0]["release"] for row in site.client().list_deployments()}
    assert served == recorded
    assert site.ready()
    assert factor_of(site.client(), name) == 4
