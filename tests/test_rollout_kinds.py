"""Rollouts of each kind of release, from one kind to another, and those that are refused."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import Schema, TensorSpec
from sklearn.linear_model import LinearRegression
from support.models import (
    THIS_PYTHON,
    X,
    assert_same,
    factor_of,
    python_backend,
    save_bundle,
    save_onnx,
    save_pyfunc,
    save_sklearn,
    scale_config,
    scale_graph,
    scaler,
    write_files,
)
from support.monitoring import metric, samples
from support.proxy import proxy
from support.rollouts import factors, figures_at, plain_client, quick, run_to_its_end, staged
from support.servers import eventually
from support.stores import Disk, traffic, unused_name

from mlflow_triton.errors import InvalidInput, ModelFailed, TimedOut

pytestmark = pytest.mark.starts_early
slow = pytest.mark.slow
ROWS = pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
PRICING = """
if model_input["a"][0] == -1:
    raise KeyError("no such customer")
if model_input["a"][0] == -2 and {factor} == 2:
    os._exit(3)
if model_input["a"][0] == -3 * {factor} or model_input["a"][0] == -3:
    return pd.DataFrame({{"renamed": model_input["a"]}})
return pd.DataFrame({{"price": model_input["a"] * params["rate"], "band": ["low", "band {factor}"]}})
"""


def pricing(parent, factor, rows=ROWS):
    """The releases differ in the label of the second row."""
    signature = infer_signature(rows, pd.DataFrame({"price": [1.0], "band": ["low"]}), {"rate": 1.0})
    return save_pyfunc(parent, PRICING.format(factor=factor), signature=signature)


def tensor_scaler(parent, factor):
    """A pyfunc model with the tensors of the ONNX one."""
    inputs, outputs = (Schema([TensorSpec(np.dtype("f"), (-1, 4), name)]) for name in ("INPUT0", "OUTPUT0"))
    body = f"return {{'OUTPUT0': model_input['INPUT0'] * {factor}}}"
    return save_pyfunc(parent, body, signature=ModelSignature(inputs, outputs))


@pytest.fixture(scope="module")
def pyfunc(client, tmp_path_factory):
    """A canary that answers all requests, and whose answers are compared."""
    folder, name = tmp_path_factory.mktemp("pyfunc"), unused_name()
    live = client.create_deployment(name, pricing(folder, 1), config=THIS_PYTHON)["release"]
    result = client.update_deployment(name, pricing(folder, 2), config=staged("100"))
    return SimpleNamespace(name=name, live=live, candidate=result["rollout"]["candidate"])


@slow
class TestPyfunc:
    def test_our_client_gets_the_candidates_frame(self, client, pyfunc):
        result = client.predict(pyfunc.name, ROWS, params={"rate": 0.5})
        assert_same(result["predictions"], pd.DataFrame({"price": [0.5, 1.0], "band": ["low", "band 2"]}))
        assert result.release == pyfunc.candidate

    @pytest.mark.parametrize("protocol", ["http", "grpc"])
    def test_a_plain_client_gets_it_too_with_a_param_that_is_a_float(self, triton, pyfunc, protocol):
        columns = {name: column.to_numpy().reshape(-1, 1) for name, column in ROWS.items()}
        infer = plain_client(triton, protocol)
        reply = infer(pyfunc.name, columns, ["price", "mlflow_release"], parameters={"rate": 0.25})
        assert reply.as_numpy("price").tolist() == [[0.25], [0.5]]
        assert reply.as_numpy("mlflow_release").item().decode() == pyfunc.candidate

    def test_frames_are_compared_by_row(self, client, pyfunc):
        before = client.rollout_status(pyfunc.name)["figures"]
        client.predict(pyfunc.name, ROWS)
        eventually(lambda: client.rollout_status(pyfunc.name)["figures"]["rows_compared"] > before["rows_compared"])
        after = client.rollout_status(pyfunc.name)["figures"]
        assert after["rows_compared"] - before["rows_compared"] == 2
        assert after["rows_differing"] - before["rows_differing"] == 1

    def test_errors_keep_their_class(self, client, pyfunc):
        with pytest.raises(InvalidInput, match="missing inputs"):
            client.predict(pyfunc.name, ROWS[["a"]])
        with pytest.raises(ModelFailed, match="^The model raised KeyError"):
            client.predict(pyfunc.name, -ROWS)

    def test_a_result_that_breaks_the_output_signature_is_a_failure(self, triton, client, pyfunc):
        assert client.predict(pyfunc.name, ROWS - 7).release == pyfunc.live
        assert plain_client(triton, "http")(pyfunc.name, {"mlflow_rows": (ROWS - 7).to_numpy()}).as_numpy("price").size
        assert client.rollout_status(pyfunc.name)["figures"]["errors"] == 2

    def test_it_is_none_if_the_live_release_breaks_it_too(self, client, pyfunc):
        assert [client.predict(pyfunc.name, ROWS - 4).release for _ in range(2)] == [pyfunc.live, pyfunc.candidate]
        assert client.rollout_status(pyfunc.name)["figures"]["errors"] == 2

    def test_asking_for_the_status_is_no_request(self, client, pyfunc):
        before = client.rollout_status(pyfunc.name)
        assert client.get_deployment(pyfunc.name)["state"] == "READY"
        assert client.rollout_status(pyfunc.name) == before

    def test_the_metrics_name_the_deployment_and_each_release(self, triton, client, pyfunc):
        client.predict(pyfunc.name, ROWS)
        for release in (pyfunc.live, pyfunc.candidate):
            eventually(lambda: metric(triton, "requests_total", deployment=pyfunc.name, release=release))  # noqa: B023

    def test_the_live_release_answers_when_the_candidates_worker_crashes(self, client, pyfunc):
        assert client.predict(pyfunc.name, ROWS - 3).release == pyfunc.live
        assert "died" in client.rollout_status(pyfunc.name)["figures"]["last_error"]

    def test_an_abort_leaves_only_the_live_releases_metrics(self, triton, client, pyfunc):
        client.rollback_deployment(pyfunc.name)
        eventually(lambda: not samples(triton, deployment=pyfunc.name, release=pyfunc.candidate))
        assert samples(triton, deployment=pyfunc.name, release=pyfunc.live)


@slow
def test_from_onnx_to_pyfunc_and_back(triton, client, name, tmp_path):
    infer = plain_client(triton, "grpc")
    client.create_deployment(name, scaler(tmp_path, "onnx", 1)[0], config=staged("shadow,100", **THIS_PYTHON))
    for factor, model in ((2, tensor_scaler(tmp_path, 2)), (3, scaler(tmp_path, "onnx", 3)[0])):
        client.update_deployment(name, model)
        assert set(factors(client, name, 10)) == {factor - 1}
        assert figures_at(client, name, 10)["rows_differing"] == 10
        assert client.advance_rollout(name)["stage"] == 100
        assert infer(name).as_numpy("OUTPUT0")[0, 0] == factor
        eventually(lambda: client.predict(name, {"INPUT0": X}).release == client.rollout_status(name)["candidate"])
        assert factor_of(client, name) == factor
        with traffic(triton.client(), name) as answers:
            client.promote_deployment(name)
        assert answers == {factor}


@slow
def test_a_compiled_release(client, name, tmp_path):
    options = staged("shadow", compile="onnx", max_disagreement=0, tolerance=0.01, instances=1, **THIS_PYTHON)
    for slope in (2, 2.001):
        model = save_sklearn(tmp_path, LinearRegression().fit(ROWS, ROWS["a"] * slope), input_example=ROWS)
        client.deploy(model, name, config=options)
    assert run_to_its_end(client, name, lambda: client.predict(name, ROWS))["state"] == "promoted"
    np.testing.assert_allclose(client.predict(name, ROWS)["predictions"], [2.001, 4.002], atol=1e-5)


@slow
def test_a_deployment_of_nvidias_plugin_with_no_config(triton, client, name, tmp_path):
    record = f'{{"name": "{name}", "mlflow_model_uri": "models:/old/1", "flavor": "onnx"}}'
    write_files(
        triton.repository / name, {"1/model.onnx": scale_graph(1).SerializeToString(), "mlflow-meta.json": record}
    )
    plain_client(triton, "grpc").client.load_model(name)
    client.update_deployment(name, scaler(tmp_path, "onnx", 2)[0], config=staged("100"))
    assert factor_of(client, name) == 2
    client.promote_deployment(name)
    client.rollback_deployment(name)
    assert factor_of(client, name) == 1
    assert not (triton.repository / name / "config.pbtxt").exists()


@pytest.fixture(scope="module")
def plain(client, tmp_path_factory):
    name = unused_name()
    client.create_deployment(name, quick(tmp_path_factory.mktemp("plain"), 1))
    return name


def with_labels(parent):
    config = scale_config(backend="python").replace('"OUTPUT0"', '"OUTPUT0" label_filename: "labels.txt"')
    return save_bundle(
        parent, {"config.pbtxt": config, "labels.txt": "a\nb\nc\nd", "1/model.py": python_backend("pass")}
    )


REFUSED = {
    "takes sequences": lambda parent: quick(parent, 2, extra="sequence_batching {}"),
    "is decoupled": lambda parent: quick(parent, 2, extra="model_transaction_policy {decoupled: true}"),
    r"input INPUT0 was FP32 \[-1, 4\], and is now FP32 \[-1, 5\]": lambda parent: save_onnx(parent, scale_graph(2, 5)),
    r"input INPUT0 \(FP32 \[-1, 4\]\) is gone": lambda parent: scaler(parent, "pyfunc", 2)[0],
    "class labels": with_labels,
}


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_split_is_refused_before_anything_is_written(triton, client, plain, tmp_path, reason, dry_run):
    before = Disk(triton.repository).snapshot(plain)
    with pytest.raises(InvalidInput, match=f"cannot be split for a rollout: .*{reason}.*-C rollout="):
        client.update_deployment(plain, REFUSED[reason](tmp_path), config=staged("10", dry_run=dry_run))
    assert Disk(triton.repository).snapshot(plain) == before


def test_a_dry_run_names_the_stages_and_the_gates(client, plain, tmp_path):
    plan = client.update_deployment(plain, quick(tmp_path, 2), config=staged("shadow,10", dry_run=True))["plan"]
    assert plan["notes"][-1].startswith("Goes live only through its stages: rollout=shadow,10, min_requests=10,")
    assert client.rollout_status(plain)["state"] == "none"


def test_new_gates_alone_make_no_release(client, plain):
    result = client.update_deployment(plain, config=staged("10"))
    assert not result["changed"]
    assert "rollout" not in result


@slow
def test_columns_in_another_order_are_refused(client, name, tmp_path):
    client.create_deployment(name, pricing(tmp_path, 1), config=THIS_PYTHON)
    with pytest.raises(InvalidInput, match="in another order"):
        client.update_deployment(name, pricing(tmp_path, 2, ROWS[["b", "a"]]), config=staged("10"))


@slow
def test_a_deployment_that_cannot_serve_is_updated_at_once(client, name, tmp_path, caplog):
    client.create_deployment(name, quick(tmp_path, 1, spoilt_by=tmp_path / "spent"), config=staged("shadow"))
    (tmp_path / "spent").touch()
    client.server().replicas[0].unload(name, 60)
    eventually(lambda: client.get_deployment(name)["state"] == "UNAVAILABLE")
    assert client.update_deployment(name, quick(tmp_path, 2))["changed"]
    assert "skips its rollout" in caplog.text


def test_a_question_that_times_out_is_no_reason_to_skip_the_rollout(triton, client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1), config=staged("shadow"))
    timeouts = [(504, b"")]

    def handle(request):
        request.reply(*(timeouts.pop() if timeouts and request.path.endswith("/config") else request.forward()))

    with proxy(triton.address, handle) as front, pytest.raises(TimedOut):
        triton.client(front.address).update_deployment(name, quick(tmp_path, 2))
    assert factor_of(client, name) == 1


@slow
def test_one_that_was_only_unloaded_gets_its_rollout_and_calls_are_split_for_both(client, name, tmp_path):
    client.create_deployment(name, quick(tmp_path, 1), config=staged("100"))
    client.server().replicas[0].unload(name, 60)
    eventually(lambda: client.get_deployment(name)["state"] == "UNAVAILABLE")
    assert client.update_deployment(name, quick(tmp_path, 2), config={"max_batch_size": 2})["rollout"]
    assert client.predict(name, {"INPUT0": X.repeat(8, axis=0)})["outputs"]["OUTPUT0"][:, 0].tolist() == [2] * 8
