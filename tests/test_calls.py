"""The options of predict, sequences, threads and forks, over HTTP and gRPC."""

import asyncio
import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.models import X, assert_same, factor_of, save_onnx, scale_graph, scaler

from mlflow_triton.errors import InvalidInput, LoadFailed, NotFound, TimedOut

SCORES = np.array([[0.25, 0.5, 0.125], [3, 1, 2]], np.float32)


def test_params_id_headers_and_priority_reach_the_server(caller):
    params = {"a": 1, "b": "é", "c": True}
    said = caller.predict(
        "about", [0], params=params, request_id="id-7", priority=1, headers={"x-team": "ml"}, timeout=9
    )
    assert json.loads(said["outputs"]["said"].item()) == ["id-7", {**params, "x-team": "ml"}]


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compression_with_chosen_outputs(caller, compression):
    result = caller.predict(
        "table", {"in_n": [1], "in_x": [2]}, outputs=["out_x"], compression=compression, model_version=1
    )
    assert result.to_json() == '{"outputs":{"out_x":[[2.0]]}}'


def test_an_unknown_version(caller):
    with pytest.raises(NotFound):
        caller.predict("rows", SCORES, model_version=2)


def test_json_tensors(zoo):
    data = {"in_n": [2**53 + 1], "in_x": [0.1 + 0.2], "in_s": ["é"]}
    assert_same(*(zoo.client().predict("table", data, binary=each)["outputs"].to_dict() for each in (False, True)))


def test_bytes_that_are_no_text_cannot_go_as_json(zoo):
    with pytest.raises(InvalidInput, match="cannot travel as JSON"):
        zoo.client().predict("types", {"in_BYTES": [b"\xff"]}, binary=False)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"topk": 1}, "nearest is 'top_k'"),
        ({"top_k": 0}, "at least 1"),
        ({"outputs": ["x"]}, r"has the outputs \['out'\]"),
        ({"compression": "zip"}, "'gzip' or 'deflate'"),
        ({"headers": {"a": "b\r\nc: d"}}, "line break"),
        ({"params": {"a": [1]}}, "must be a bool"),
        ({"params": {"priority": 1}}, "reserves"),
    ],
)
def test_bad_options(zoo, options, said):
    with pytest.raises(InvalidInput, match=said):
        zoo.client().predict("rows", SCORES, **options)


def test_top_k_ranks_each_row_with_or_without_a_batch_dimension(caller):
    best = caller.predict("rows", SCORES, top_k=2)
    assert best["outputs"]["out"].tolist() == [
        [(0.5, 1, "dog: small"), (0.25, 0, "cat")],
        [(3, 0, "cat"), (2, 2, "owl")],
    ]
    assert json.loads(best.to_json())["outputs"]["out"][1][0] == {"score": 3, "index": 0, "label": "cat"}
    assert caller.predict("matrix", SCORES, top_k=2)["outputs"]["out"]["index"].tolist() == [[1, 0], [0, 2]]


def test_a_timeout_leaves_the_client_usable(caller):
    with pytest.raises(TimedOut):
        caller.predict("about", [0.5], timeout=0.1, request_id="late")
    assert b"fresh" in caller.predict("about", [0], request_id="fresh")["outputs"]["said"].item()


def step(sequence, value, **options):
    """Add to the sequence's total. Returns that, and the number of sequences that are open."""
    return [array.item() for array in sequence.predict([value], **options)["outputs"]]


def test_sequences_keep_their_state_apart(caller):
    with caller.sequence("total") as first, caller.sequence("total") as second:
        answers = [step(first, 1), step(second, 10), step(first, 2), step(second, 20)]
    assert answers == [[1, 1], [10, 2], [3, 2], [30, 2]]


def test_a_refused_step_starts_nothing(caller):
    with caller.sequence("total") as sequence:
        with pytest.raises(InvalidInput):
            step(sequence, 0.5)
        assert step(sequence, 1) == [1, 1]


def test_an_error_in_the_block_ends_the_sequence(caller):
    with pytest.raises(ZeroDivisionError), caller.sequence("total") as abandoned:
        step(abandoned, 1)
        raise ZeroDivisionError
    with caller.sequence("total", sequence_id=5) as sequence:
        assert step(sequence, 4, end=True) == [4, 0]


def test_a_model_without_state_has_no_sequences(caller):
    with pytest.raises(InvalidInput, match="no sequence_batching"):
        caller.sequence("rows")


def test_futures_serve_threads_and_asyncio(caller):
    async def both():
        return await asyncio.gather(
            caller.predict_async("rows", SCORES), caller.predict_async("none", SCORES), return_exceptions=True
        )

    good, bad = asyncio.run(both())
    assert_same(good["outputs"]["out"], caller.predict_async("rows", SCORES).result()["outputs"]["out"])
    assert isinstance(bad, NotFound)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_one_client_in_threads_and_after_a_fork(caller):
    def own_answers(seed):
        for number in range(30):
            data = np.full((1, 3 if number else 300_000), seed * 100 + number, np.float32)
            assert_same(caller.predict_async("wide", data).result(30)["outputs"]["out"], data)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(own_answers, range(6)))
    children = [
        multiprocessing.get_context("fork").Process(target=own_answers, args=[n], daemon=True) for n in range(3)
    ]
    for child in children:
        child.start()
    own_answers(9)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0, 0]


@pytest.mark.slow
def test_new_inputs_that_someone_else_deploys_are_followed(triton, client, name, tmp_path):
    other = triton.client()
    other.deploy(scaler(tmp_path, "onnx", 2)[0], name)
    assert factor_of(client, name) == 2
    other.deploy(save_onnx(tmp_path, scale_graph(3, width=2)), name)
    assert client.predict(name, X[:, :2])["outputs"]["OUTPUT0"].tolist() == [[3, 6]]


@pytest.mark.extended
def test_a_change_of_kind_that_someone_else_makes_is_followed(triton, client, name, tmp_path):
    other = triton.client()
    other.deploy(scaler(tmp_path, "onnx", 2)[0], name)
    assert factor_of(client, name) == 2
    path, config = scaler(tmp_path, "pyfunc", 4)
    other.deploy(path, name, config=config)
    assert factor_of(client, name) == 4
    other.rollback_deployment(name)
    assert factor_of(client, name) == 2


@pytest.mark.slow
def test_a_deployment_over_grpc(triton, name, tmp_path):
    client = triton.client(triton.grpc_address)
    with pytest.raises(LoadFailed):
        client.create_deployment(name, scaler(tmp_path, "bundle", None)[0])
    client.create_deployment(name, scaler(tmp_path, "bundle", 2)[0])
    assert client.get_deployment(name)["state"] == "READY"
    client.delete_deployment(name)
    assert triton.ready()
