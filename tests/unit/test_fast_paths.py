"""A fast path gives the model's own bits, refuses what the model refuses, and is not used on any doubt."""

import functools

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from mlflow.models import infer_signature
from sklearn import ensemble, linear_model, preprocessing
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline, make_union
from support.models import assert_same, new_path, save_sklearn

from mlflow_triton.layouts import ports
from mlflow_triton.runtime.worker import estimators, fast_paths
from mlflow_triton.runtime.worker.scoring import Scorer

pytestmark = [pytest.mark.core, pytest.mark.filterwarnings("ignore")]

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 5)), columns=list("abcde"))
AMOUNT = (FRAME.a + FRAME.b * FRAME.c).to_numpy()
TWO = (AMOUNT > 0).astype(int)
THREE = np.digitize(AMOUNT, [-0.5, 0.5])
WORDS = np.array(["low", "middle", "high"])[THREE]
FEW = {"n_estimators": 8}


def scaled(model):
    return make_pipeline(preprocessing.StandardScaler(), model)


def stopped_early():
    model = xgboost.XGBRegressor(n_estimators=50, learning_rate=1, early_stopping_rounds=3)
    return model.fit(FRAME[:200], AMOUNT[:200], eval_set=[(FRAME[200:], AMOUNT[200:])], verbose=False)


MODELS = {
    "logistic": (lambda: scaled(linear_model.LogisticRegression()).fit(FRAME, TWO), "predict"),
    "logistic chances": (lambda: scaled(linear_model.LogisticRegression()).fit(FRAME, TWO), "predict_proba"),
    "three words": (lambda: linear_model.LogisticRegression().fit(FRAME, WORDS), "predict"),
    "three chances": (lambda: linear_model.LogisticRegression().fit(FRAME, THREE), "predict_proba"),
    "linear": (
        lambda: make_pipeline(preprocessing.MinMaxScaler(), linear_model.LinearRegression()).fit(FRAME, AMOUNT),
        "predict",
    ),
    "ridge with two targets": (lambda: linear_model.Ridge().fit(FRAME, FRAME[["a", "b"]].to_numpy()), "predict"),
    "imputed": (lambda: make_pipeline(SimpleImputer(), linear_model.Ridge()).fit(FRAME, AMOUNT), "predict"),
    "lasso": (lambda: linear_model.Lasso(0.01).fit(FRAME, AMOUNT), "predict"),
    "elastic net": (lambda: linear_model.ElasticNet(0.01).fit(FRAME, AMOUNT), "predict"),
    "forest": (lambda: ensemble.RandomForestClassifier(**FEW).fit(FRAME, WORDS), "predict"),
    "forest regressor": (lambda: ensemble.RandomForestRegressor(**FEW).fit(FRAME, AMOUNT), "predict"),
    "extra trees": (lambda: ensemble.ExtraTreesClassifier(max_depth=3, **FEW).fit(FRAME, TWO), "predict_proba"),
    "extra trees regressor": (lambda: ensemble.ExtraTreesRegressor(**FEW).fit(FRAME, AMOUNT), "predict"),
    "xgboost": (lambda: xgboost.XGBClassifier(**FEW).fit(FRAME, TWO), "predict"),
    "xgboost chances": (lambda: scaled(xgboost.XGBClassifier(**FEW)).fit(FRAME, THREE), "predict_proba"),
    "xgboost stopped early": (stopped_early, "predict"),
    "xgboost booster": (lambda: xgboost.train({}, xgboost.DMatrix(FRAME, AMOUNT), 8), "predict"),
    "lightgbm": (lambda: lightgbm.LGBMClassifier(verbose=-1, **FEW).fit(FRAME, WORDS), "predict"),
    "lightgbm regressor": (lambda: lightgbm.LGBMRegressor(verbose=-1, **FEW).fit(FRAME, AMOUNT), "predict"),
    "lightgbm booster": (lambda: lightgbm.train({"verbose": -1}, lightgbm.Dataset(FRAME, AMOUNT), 8), "predict"),
}


def load(folder, model, method="predict", data=FRAME):
    """The worker's scorer with its fast path, and the model as it is locally."""
    signature = infer_signature(data)
    if isinstance(model, (xgboost.Booster, lightgbm.Booster)):
        path = str(new_path(folder))
        flavor = mlflow.xgboost if isinstance(model, xgboost.Booster) else mlflow.lightgbm
        flavor.save_model(model, path, signature=signature, pip_requirements=[])
    else:
        path = save_sklearn(folder, model, signature=signature, pyfunc_predict_fn=method)
    score = Scorer(path, ports.from_signature(signature.inputs.to_dict(), "input"))
    score.shortcut = fast_paths.checked(score, path)
    return score, mlflow.pyfunc.load_model(path)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return type(error).__name__


@pytest.fixture(scope="module", params=MODELS)
def loaded(request, tmp_path_factory):
    fit, method = MODELS[request.param]
    return load(tmp_path_factory.mktemp("fast"), fit(), method)


def test_the_table_computes_the_answer(loaded):
    score, local = loaded
    model, method = fast_paths.raw_model(score)
    *first, last = [step for _, step in getattr(model, "steps", [(None, model)])]
    matrix = np.asfortranarray(FRAME[:20])
    for step in first:
        matrix = estimators.TABLE[estimators.name_of(step)](step)["transform"](matrix)
    assert_same(estimators.TABLE[estimators.name_of(last)](last)[method](matrix), local.predict(FRAME[:20]))


@pytest.mark.parametrize("count", [1, 300])
def test_the_fast_path_passes_its_check_and_gives_the_local_bits(loaded, count):
    score, local = loaded
    assert_same(score.shortcut(np.ascontiguousarray(FRAME[:count])), local.predict(FRAME[:count]))


@settings(max_examples=15)
@given(arrays(float, st.tuples(st.integers(1, 3), st.just(5)), elements=st.floats(-3, 3) | st.floats()))
def test_any_numbers_are_answered_or_refused_as_they_are_locally(loaded, matrix):
    score, local = loaded
    assert_same(outcome(score.rows, matrix, None), outcome(local.predict, pd.DataFrame(matrix, columns=FRAME.columns)))


def test_every_row_of_the_table_is_tested():
    fitted = [fit() for fit, _ in MODELS.values()]
    steps = [step for model in fitted for _, step in getattr(model, "steps", [(None, model)])]
    assert set(map(estimators.name_of, steps)) == set(estimators.TABLE)


@pytest.mark.parametrize(
    "data",
    [FRAME.astype("float32"), FRAME.assign(b=THREE, c=TWO == 1), FRAME.to_numpy(), (FRAME * 9).astype("int32")],
    ids=["float32", "several types", "a tensor", "integers"],
)
@pytest.mark.parametrize("model", [scaled(linear_model.Ridge()), xgboost.XGBRegressor(**FEW)], ids=["ridge", "xgboost"])
def test_other_numbers_have_a_fast_path_too(tmp_path, model, data):
    score, local = load(tmp_path, model.fit(data, AMOUNT), data=data)
    assert_same(score.shortcut(score.prepare(data)), local.predict(data))


def test_steps_that_are_not_in_the_table_run_their_own_code(tmp_path):
    model = make_pipeline(SimpleImputer(add_indicator=True), PCA(3), "passthrough", linear_model.Ridge()).fit(
        FRAME, AMOUNT
    )
    score, local = load(tmp_path, model)
    gaps = FRAME.mask(FRAME > 1)
    assert_same(score.shortcut(score.prepare(gaps)), local.predict(gaps))


class Doubled(linear_model.Ridge):
    def predict(self, data):
        return 2 * super().predict(data)


def test_a_subclass_keeps_its_own_arithmetic(tmp_path):
    score, local = load(tmp_path, scaled(Doubled()).fit(FRAME, AMOUNT))
    assert_same(score(FRAME, None), local.predict(FRAME))


def test_a_model_that_computes_otherwise_than_the_table_keeps_its_answers(tmp_path):
    model = xgboost.XGBClassifier(objective="multi:softmax", **FEW).fit(FRAME, THREE)
    score, local = load(tmp_path, model)
    assert_same(score(FRAME, None), local.predict(FRAME))


def test_a_pipeline_that_passes_frames_on_has_no_fast_path(tmp_path):
    model = scaled(linear_model.Ridge()).set_output(transform="pandas").fit(FRAME, AMOUNT)
    assert load(tmp_path, model)[0].shortcut is None


def test_a_model_that_refuses_the_signatures_columns_has_no_fast_path(tmp_path):
    model = linear_model.Ridge().fit(FRAME, AMOUNT)
    assert load(tmp_path, model, data=FRAME[list("bacde")])[0].shortcut is None


TEXT = pd.Series(["text"]).dtype
MIXED = FRAME[["a", "b"]].mask(FRAME.c > 1, axis=0).assign(visits=THREE, note=np.char.add(WORDS, " price"), size=WORDS)
MIXED["plan"] = pd.Series(WORDS[::-1], dtype=TEXT).mask(FRAME.d > 1)


def encoder(**options):
    return preprocessing.OneHotEncoder(**options)


def imputed():
    return make_pipeline(SimpleImputer(strategy="median"), preprocessing.StandardScaler())


COLUMNS = {
    "dense": lambda: make_column_transformer(
        (TfidfVectorizer(), "note"), (encoder(), ["plan", "size"]), remainder=SimpleImputer()
    ),
    "sparse": lambda: make_column_transformer(
        (imputed(), [0, 1]), (encoder(handle_unknown="ignore"), ["size", "plan"]), sparse_threshold=1
    ),
    "passed through": lambda: make_column_transformer(
        ("passthrough", ["visits"]), (encoder(sparse_output=False), ["size"]), ("drop", ["a"]), (imputed(), [])
    ),
    "their own code": lambda: make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="most_frequent"), encoder(drop="first")), ["plan"]),
        (encoder(), ["visits"]),
        (imputed(), make_column_selector(dtype_include="number")),
    ),
}


@pytest.fixture(scope="module", params=COLUMNS)
def by_columns(request, tmp_path_factory):
    model = make_pipeline(COLUMNS[request.param](), linear_model.LogisticRegression()).fit(MIXED, TWO)
    return load(tmp_path_factory.mktemp("columns"), model, "predict_proba", MIXED)


@pytest.mark.parametrize("count", [1, 2, 300])
def test_a_column_transformer_passes_its_check_and_gives_the_local_bits(by_columns, count):
    score, local = by_columns
    assert_same(score.shortcut(MIXED[:count]), local.predict(MIXED[:count]))


NUMBER = st.floats(-3, 3) | st.floats()
WORD = st.sampled_from(["low", "high", "LOW", "nan", "", None, np.nan])


@settings(max_examples=25)
@given(st.lists(st.tuples(NUMBER, NUMBER, st.integers(0, 3), WORD, WORD, WORD), min_size=1, max_size=2))
def test_any_mixed_rows_are_answered_or_refused_as_they_are_without_the_fast_path(by_columns, rows):
    score, local = by_columns
    frame = pd.DataFrame(rows, columns=MIXED.columns)
    frame = frame.assign(**{name: pd.Series(frame[name], dtype=TEXT) for name in ("note", "size", "plan")})
    assert_same(outcome(score, frame, None), outcome(local.get_raw_model().predict_proba, frame))


def test_a_column_transformer_of_numbers_has_a_fast_path(tmp_path):
    columns = make_column_transformer((imputed(), ["a", "c"]), remainder="passthrough")
    score, local = load(tmp_path, make_pipeline(columns, linear_model.Ridge()).fit(FRAME, AMOUNT))
    assert_same(score.shortcut(FRAME.to_numpy()), local.predict(FRAME))


def test_a_column_transformer_of_text_alone_has_a_fast_path(tmp_path):
    texts = MIXED[["note", "size"]]
    columns = make_column_transformer((TfidfVectorizer(), "note"), (encoder(), ["size"]))
    score, local = load(tmp_path, make_pipeline(columns, linear_model.Ridge()).fit(texts, AMOUNT), data=texts)
    assert_same(score.shortcut(texts), local.predict(texts))


def test_columns_that_are_chosen_by_a_mask_have_no_fast_path(tmp_path):
    columns = make_column_transformer((imputed(), [True, False, True, False, False]))
    assert load(tmp_path, make_pipeline(columns, linear_model.Ridge()).fit(FRAME, AMOUNT))[0].shortcut is None


def test_a_column_transformer_with_the_users_own_code_has_no_fast_path(tmp_path):
    columns = make_column_transformer((preprocessing.FunctionTransformer(lambda frame: frame * 2), ["a"]))
    assert load(tmp_path, make_pipeline(columns, linear_model.Ridge()).fit(FRAME, AMOUNT))[0].shortcut is None


def refuse_generated_rows(matrix):
    if len(matrix) != len(FRAME):
        raise SystemExit("which no handler catches")
    return matrix


@pytest.mark.parametrize(
    "first",
    [preprocessing.StandardScaler(), make_column_transformer((imputed(), ["a", "b"]))],
    ids=["a scaler", "columns"],
)
def test_a_later_step_of_the_users_gets_no_generated_rows(tmp_path, first):
    own = make_union(preprocessing.FunctionTransformer(refuse_generated_rows))
    score, local = load(tmp_path, make_pipeline(first, own, linear_model.Ridge()).fit(FRAME, AMOUNT))
    assert_same(score.shortcut(FRAME.to_numpy()), local.predict(FRAME))


def test_a_step_that_works_in_place_does_not_hide_what_the_model_refuses(tmp_path):
    model = make_pipeline(preprocessing.RobustScaler(copy=False), ensemble.RandomForestRegressor(**FEW))
    score, _ = load(tmp_path, model.fit(FRAME * 1e3, AMOUNT))
    with pytest.raises(ValueError, match="too large"):
        score.rows(np.full((1, 5), 1e43), None)


def scale_by_reciprocal(mean, scale, data):
    return ((np.asarray(data) - mean) * (1 / scale).astype(np.float32)).astype(np.float32)


def test_a_step_whose_last_bits_differ_is_found_though_trees_follow(tmp_path):
    """As under scikit-learn 1.7, which rounds float32 otherwise. Only real values lie exactly on the splits."""
    whole = (FRAME * 900).round().astype("float32")
    scaler = preprocessing.StandardScaler().fit(whole)
    scaler.transform = functools.partial(scale_by_reciprocal, scaler.mean_, scaler.scale_)
    trees = xgboost.XGBClassifier(**FEW).fit(scaler.transform(whole), TWO)
    score, local = load(tmp_path, make_pipeline(scaler, trees), "predict_proba", whole)
    assert_same(score.shortcut(whole.to_numpy()), local.predict(whole))
