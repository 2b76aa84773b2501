"""Which ONNX models get dynamic batching without being asked, and what the note says of the others."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node as node
from support.layouts import config_of, layout_request
from support.models import X, graph, save_onnx, scale_config, scale_graph

from mlflow_triton import layouts
from mlflow_triton.errors import InvalidInput
from mlflow_triton.lifecycle import onnx_batching

FLOAT = TensorProto.FLOAT
ROWS = (FLOAT, ["n", 4])


@pytest.fixture
def decided(tmp_path):
    def decide(model, beside=None, example=None, **options):
        path = save_onnx(tmp_path, model, beside, input_example=example)
        with layout_request(path, **options) as request:
            layout = layouts.lay_out(request, "onnx")
            onnx_batching.apply_default(request, layout)
        return layout

    return decide


def assert_off(layout, reason):
    assert config_of(layout).max_batch_size == 0
    assert reason in layout.notes[-1]


def merged_rows(layout):
    (rows,) = config_of(layout).dynamic_batching.preferred_batch_size
    return rows


def x_to_y(*nodes, x=ROWS, y=ROWS, **weights):
    return graph(nodes, {"x": x}, {"y": y}, {name: np.asarray(value) for name, value in weights.items()})


def test_a_network_with_weights_beside_it_is_batched(decided):
    weights = np.random.default_rng(0).normal(size=(4, 900)).astype(np.float32)
    steps = [node("MatMul", ["x", "w"], ["h"]), node("Softmax", ["h"], ["y"], axis=1)]
    assert merged_rows(decided(x_to_y(*steps, y=(FLOAT, ["n", 900]), w=weights))) == 1024


def test_rows_may_lie_along_another_dimension_inside_the_graph(decided):
    steps = [node("Transpose", ["x"], ["t"]), node("Softmax", ["t"], ["s"], axis=0), node("Transpose", ["s"], ["y"])]
    assert "batching is on" in decided(x_to_y(*steps)).notes[-1]


def widened(width):
    steps = [node("Tile", ["x", "times"], ["wide"]), node("Gather", ["wide", "first"], ["y"], axis=1)]
    return x_to_y(*steps, times=[1, width // 4], first=[0, 1, 2, 3])


def test_large_rows_are_merged_in_smaller_batches(decided):
    assert merged_rows(decided(widened(3 << 15))) == 341  # of 384 KB each


def test_very_large_rows_are_not_merged(decided):
    assert_off(decided(widened(10 << 20)), "more than 32 MB of memory")


BACKWARDS = {"start": [-1], "stop": [-(2**31)], "axes": [0], "step": [-1]}
INTERACTING = {
    "normalised over the batch": x_to_y(node("Softmax", ["x"], ["y"], axis=0)),
    "rows in reverse": x_to_y(node("Slice", ["x", *BACKWARDS], ["y"]), **BACKWARDS),
    "only for rare values": x_to_y(
        node("ReduceMax", ["x"], ["largest"]),
        node("Max", ["largest", "floor"], ["scale"]),
        node("Div", ["x", "scale"], ["y"]),
        floor=np.float32(1e6),
    ),
    "behind a threshold": x_to_y(
        node("Slice", ["x", *BACKWARDS], ["other"]),
        node("Greater", ["other", "limit"], ["over"]),
        node("Where", ["over", "limit", "x"], ["y"]),
        limit=np.float32(1e6),
        **BACKWARDS,
    ),
}


@pytest.mark.parametrize("case", INTERACTING)
def test_rows_that_interact_are_not_batched(decided, case):
    assert_off(decided(INTERACTING[case]), "can depend on the other rows")


def test_an_example_of_equal_rows_is_no_evidence(decided):
    centred = x_to_y(node("ReduceMean", ["x"], ["mean"], axes=[0]), node("Sub", ["x", "mean"], ["y"]))
    assert_off(decided(centred, example=np.tile(X, (4, 1))), "can depend on the other rows")


def test_a_graph_that_drops_the_rows_of_a_long_batch_is_not_batched(decided):
    first_hundred = x_to_y(node("Slice", ["x", "start", "stop"], ["y"]), start=[0], stop=[100])
    assert_off(decided(first_hundred), "depends on the number of rows")


def test_equal_answers_are_no_evidence(decided):
    assert_off(decided(scale_graph(0)), "no rows were found")


def test_an_example_gives_the_evidence_that_generated_rows_cannot(decided):
    ids = (TensorProto.INT64, ["n", 1])
    steps = [node("Sub", ["x", "first"], ["index"]), node("Gather", ["table", "index"], ["y"])]
    lookup = x_to_y(*steps, x=ids, y=ids, first=5000, table=[7, 8, 9])
    assert "batching is on" in decided(lookup, example=np.array([[5000], [5002]])).notes[-1]


def test_rows_that_the_graph_cannot_compute_refuse_nothing(decided):
    """Dividing an integer by zero kills some versions of ONNX Runtime."""
    whole = (TensorProto.INT64, ["n", 4])
    model = x_to_y(node("Sub", ["x", "x"], ["zero"]), node("Div", ["x", "zero"], ["y"]), x=whole, y=whole)
    assert_off(decided(model), "batching is off")


def test_random_numbers_are_not_batched(decided):
    assert_off(decided(x_to_y(node("RandomNormalLike", ["x"], ["y"]))), "draws random numbers")


def test_a_running_sum_of_rare_values_is_not_batched(decided):
    steps = [node("Sub", ["x", "limit"], ["shifted"]), node("Relu", ["shifted"], ["excess"])]
    steps += [node("CumSum", ["excess", "axis"], ["total"]), node("Add", ["x", "total"], ["y"])]
    assert_off(decided(x_to_y(*steps, axis=0, limit=np.float32(1000))), "may add up values of other rows")


def test_dynamic_quantisation_is_not_batched(decided):
    parts = ["bytes", "scale", "zero"]
    model = x_to_y(node("DynamicQuantizeLinear", ["x"], parts), node("DequantizeLinear", parts, ["y"]))
    assert_off(decided(model), "takes its scale from all rows")


def test_inputs_that_must_have_the_same_rows_are_batched(decided):
    model = graph([node("Concat", ["a", "b"], ["y"], axis=1)], {"a": ROWS, "b": ROWS}, {"y": (FLOAT, ["n", 8])})
    assert "batching is on" in decided(model).notes[-1]


def test_an_input_that_can_be_one_row_for_all_is_not_batched(decided):
    model = graph([node("Add", ["a", "b"], ["y"])], {"a": ROWS, "b": ROWS}, {"y": ROWS})
    assert_off(decided(model), "different numbers of rows")


def test_inputs_with_unrelated_rows_are_not_batched(decided):
    steps = [node("Concat", ["a", "b"], ["y"], axis=1), node("Concat", ["c", "d"], ["z"], axis=1)]
    model = graph(steps, dict.fromkeys("abcd", ROWS), dict.fromkeys("yz", (FLOAT, ["n", 8])))
    assert_off(decided(model), "different numbers of rows")


@pytest.mark.parametrize(
    ("shape", "reason"),
    [(["n"], "from [rows] to [rows, 1]"), ([1, 4], "no free first dimension"), (["n", "length"], "any size")],
    ids=["rank 1", "fixed rows", "rows of any size"],
)
def test_shapes_that_rule_batching_out(decided, shape, reason):
    assert_off(decided(x_to_y(node("Neg", ["x"], ["y"]), x=(FLOAT, shape), y=(FLOAT, shape))), reason)


def test_a_model_with_labels_keeps_the_shape_of_its_top_classes(decided):
    assert_off(decided(scale_graph(2), {"labels.txt": "a\nb\nc\nd\n"}), "top classes")


def test_a_large_model_is_not_evaluated(decided):
    assert_off(decided(scale_graph(2), {"padding.bin": bytes(64 << 20)}), "more than 64 MB")


def test_a_dry_run_says_that_it_has_not_decided(decided):
    assert_off(decided(scale_graph(2), dry_run=True), "A dry run evaluates no graph")


def test_a_max_batch_size_of_zero_is_respected(decided):
    assert_off(decided(scale_graph(2), max_batch_size=0), "dynamic batching off")


def test_an_own_config_is_respected(decided):
    text = scale_config(dims="[-1, 4]").replace("max_batch_size: 8", "")
    assert decided(scale_graph(2), {"config.pbtxt": text}).files["config.pbtxt"] == text.encode()


def test_a_queue_delay_needs_a_max_batch_size(decided):
    """Once the delay has passed, Triton merges beyond the preferred size."""
    with pytest.raises(InvalidInput, match="Set max_batch_size"):
        decided(scale_graph(2), max_queue_delay_us=100)
