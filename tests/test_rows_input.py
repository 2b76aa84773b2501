"""`mlflow_rows`: all columns of numbers in one tensor."""

from concurrent.futures import ThreadPoolExecutor

import mlflow
import numpy as np
import pandas as pd
import pytest
import tritonclient.http as plain
from mlflow.models import infer_signature
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.layouts import config_of, lay_out
from support.models import THIS_PYTHON, assert_same, save_pyfunc, save_sklearn

from mlflow_triton.errors import ModelFailed
from mlflow_triton.inference.adapters import ADAPTERS
from mlflow_triton.inference.call import Call

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(20_000, 8)), columns=list("abcdefgh"))
PAIR = pd.DataFrame({"a": [1, 2], "b": [30, 40]})


def call_plainly(triton, name, parameters=None, **tensors):
    inputs = [
        plain.InferInput(key, array.shape, plain.np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for key, array in tensors.items()
    ]
    with plain.InferenceServerClient(triton.address) as http:
        return http.infer(name, inputs, parameters=parameters)


@pytest.mark.core
class TestAModelWithAFastPath:
    @pytest.fixture(scope="class")
    def local(self, client, tmp_path_factory):
        pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(FRAME, FRAME.a > FRAME.b)
        signature = infer_signature(FRAME, pipeline.predict_proba(FRAME))
        options = {"signature": signature, "input_example": FRAME[:3], "pyfunc_predict_fn": "predict_proba"}
        path = save_sklearn(tmp_path_factory.mktemp("rows"), pipeline, **options)
        client.create_deployment("rows", path, config=THIS_PYTHON)
        return mlflow.pyfunc.load_model(path)

    @pytest.mark.parametrize("count", [1, 7, 20_000])
    def test_a_plain_client_gets_the_local_bits(self, triton, local, count):
        reply = call_plainly(triton, "rows", mlflow_rows=FRAME[:count].to_numpy())
        assert_same(reply.as_numpy("output_0"), local.predict(FRAME[:count]))

    @pytest.mark.parametrize("count", [1, 7, 20_000])
    @pytest.mark.parametrize("order", "CF")
    def test_our_client_gets_the_local_bits(self, client, local, count, order):
        frame = pd.DataFrame(np.array(FRAME[:count], order=order), columns=FRAME.columns, copy=False)
        assert_same(client.predict("rows", frame)["predictions"], local.predict(frame))

    def test_merged_callers_get_their_own_rows(self, triton, local):
        def call(row):
            return call_plainly(triton, "rows", mlflow_rows=FRAME[row : row + 1].to_numpy()).as_numpy("output_0")

        with ThreadPoolExecutor(16) as pool:
            answers = np.concatenate(list(pool.map(call, range(200))))
        np.testing.assert_allclose(answers, local.predict(FRAME[:200]), rtol=1e-9, atol=1e-15)

    @pytest.mark.parametrize(("value", "said"), [(np.nan, "contains NaN"), (np.inf, "contains infinity")])
    def test_the_model_still_refuses_in_its_own_words(self, client, local, value, said):
        with pytest.raises(ModelFailed, match=said):
            client.predict("rows", FRAME[:2].assign(c=value))

    def test_a_column_beside_it_is_refused(self, triton, local):
        with pytest.raises(plain.InferenceServerException, match=r"\[400\].*send no other input"):
            call_plainly(triton, "rows", mlflow_rows=np.ones((1, 8)), a=np.ones((1, 1)))


class TestACustomModel:
    @pytest.fixture(scope="class")
    def echo(self, client, tmp_path_factory):
        path = save_pyfunc(tmp_path_factory.mktemp("echo"), "return model_input", input_example=PAIR)
        client.create_deployment("rows_echo", path, config=THIS_PYTHON)
        return "rows_echo"

    def test_it_gets_the_signatures_columns(self, triton, echo):
        assert call_plainly(triton, echo, mlflow_rows=PAIR.to_numpy()).as_numpy("b").tolist() == [[30], [40]]

    def test_a_plain_client_can_send_column_by_column(self, triton, echo):
        reply = call_plainly(triton, echo, {"mlflow_by_columns": True}, mlflow_rows=PAIR.to_numpy().T)
        assert reply.as_numpy("b").tolist() == [[30], [40]]

    @pytest.mark.parametrize(
        "frame",
        [PAIR, PAIR + 2**60, PAIR[1:], PAIR.rename_axis("id"), PAIR.set_axis(["x", "y"])],
        ids=["plain", "large integers", "a later index", "a named index", "labels"],
    )
    def test_our_client_loses_nothing(self, client, echo, frame):
        assert_same(client.predict(echo, frame)["predictions"], frame)

    @pytest.mark.slow
    def test_an_update_that_reorders_the_columns_does_not_swap_their_values(self, triton, echo, tmp_path):
        caller = triton.client()
        caller.predict(echo, PAIR)
        predictor = caller.predictor(echo)
        known = predictor.describe()
        triton.client().update_deployment(
            echo, save_pyfunc(tmp_path, "return model_input", input_example=PAIR[["b", "a"]])
        )
        assert_same(ADAPTERS[known.model_kind](predictor, known, PAIR, Call())["predictions"], PAIR[["b", "a"]])


@pytest.mark.parametrize(
    "frame",
    [PAIR.assign(b=0.5), PAIR.astype(str), PAIR.astype(bool), PAIR.rename(columns={"a": "mlflow_rows"})],
    ids=["two types", "text", "booleans", "a column of that name"],
)
def test_other_signatures_have_no_such_tensor(tmp_path, frame):
    config = config_of(lay_out(save_pyfunc(tmp_path, "return 1", signature=infer_signature(frame))))
    assert [each.name for each in config.input] == [*frame, "mlflow_request"]
