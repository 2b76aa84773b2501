"""Models that compile=onnx must take. Each function of SAMPLES saves one, and returns its path and rows to try."""

import functools

import mlflow
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Binarizer, KBinsDiscretizer, OneHotEncoder, StandardScaler

from .models import assert_same, new_path, save_sklearn

IRIS, SPECIES = load_iris(return_X_y=True, as_frame=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[SPECIES]
NUMBERS = ["age", "income", "balance"]


def assert_answers_as_the_original(predict, path, data):
    """On all the rows, and on a single one."""
    original = mlflow.pyfunc.load_model(path)
    for rows in (data, data[3:4]):
        got = predict(rows)
        expected = original.predict(rows)
        if expected.dtype.kind == "f":
            assert type(got) is type(expected)
            np.testing.assert_allclose(got, expected, atol=1e-4, strict=True)
        else:
            assert_same(got, expected)


def customers(count, seed):
    """A frame whose first five rows are complete, and a class for each row that depends on what is missing."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(40, 12, count).round(),
            "income": random.lognormal(10, 1, count).round(2),
            "balance": random.normal(size=count),
            "city": random.choice([f"city {number}" for number in range(30)], count),
        }
    )
    missing = (random.random((count, 3)) < 0.1) & (np.arange(count) >= 5)[:, None]
    score = (frame["age"] - 40) / 12 + frame["balance"] + 1.5 * missing.sum(axis=1) + random.normal(size=count)
    frame[NUMBERS] = frame[NUMBERS].mask(missing)
    return frame, np.digitize(score, [0, 1.5])


TRAINING, CLASSES = customers(1500, seed=0)
LIVE = customers(5000, seed=1)[0]
LIVE.loc[::50, "city"] = "a new city"
GAPPY_IRIS = IRIS.set_axis(list("abcd"), axis=1).copy()
GAPPY_IRIS.iloc[::7, 2] = np.nan


def text_column_and_probabilities(parent):
    import lightgbm

    frame = IRIS.assign(site=["north", "south", "east"] * 50)
    columns = make_column_transformer((OneHotEncoder(), ["site"]), (StandardScaler(), list(IRIS)))
    model = make_pipeline(columns, lightgbm.LGBMClassifier(n_estimators=1, num_leaves=2, verbose=-1)).fit(frame, NAMES)
    return save_sklearn(parent, model, input_example=frame, pyfunc_predict_fn="predict_proba"), frame


def _save_boosted_trees(parent, flavor, model):
    path = str(new_path(parent))
    flavor.save_model(model, path, input_example=GAPPY_IRIS[:20], pip_requirements=[])
    return path, GAPPY_IRIS


def xgboost_classifier(parent):
    import xgboost

    model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(GAPPY_IRIS, SPECIES)
    return _save_boosted_trees(parent, mlflow.xgboost, model)


def xgboost_booster(parent):
    import xgboost

    model = xgboost.train({"objective": "binary:logistic", "nthread": 1}, xgboost.DMatrix(GAPPY_IRIS, SPECIES == 1), 5)
    return _save_boosted_trees(parent, mlflow.xgboost, model)


def lightgbm_booster(parent):
    import lightgbm

    model = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(GAPPY_IRIS, SPECIES), 5)
    return _save_boosted_trees(parent, mlflow.lightgbm, model)


def _save_with_five_complete_rows(parent, last, method, **options):
    """The example shows none of the missing values and the new categories that the rows to try have."""
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["city"]), (numbers, NUMBERS), **options)
    model = make_pipeline(columns, last).fit(TRAINING, CLASSES)
    return save_sklearn(parent, model, input_example=TRAINING[:5], pyfunc_predict_fn=method), LIVE


def lightgbm_in_a_pipeline(parent, method):
    import lightgbm

    return _save_with_five_complete_rows(parent, lightgbm.LGBMClassifier(n_estimators=20, n_jobs=1, verbose=-1), method)


def xgboost_on_a_sparse_matrix(parent):
    import xgboost

    model = xgboost.XGBClassifier(n_estimators=20, n_jobs=1)
    return _save_with_five_complete_rows(parent, model, "predict_proba", sparse_threshold=1)


def histogram_boosting(parent):
    model = HistGradientBoostingClassifier(max_iter=10)
    return _save_with_five_complete_rows(parent, model, "predict_proba", sparse_threshold=0)


def forest_with_tied_votes(parent):
    return _save_with_five_complete_rows(parent, RandomForestClassifier(10, random_state=0), "predict")


def forest_with_two_outputs_and_missing_values(parent):
    forest = RandomForestClassifier(6, random_state=0).fit(TRAINING[NUMBERS], np.c_[CLASSES, CLASSES == 1])
    return save_sklearn(parent, forest, input_example=TRAINING[NUMBERS][:5]), LIVE[NUMBERS]


def values_beside_a_threshold(parent, step):
    frame = pd.DataFrame({"share": np.arange(11) * 0.1, "other": np.arange(11) / 10})
    model = make_pipeline(step, Ridge()).fit(frame, np.arange(11.0))
    return save_sklearn(parent, model, input_example=frame[-2:] - 0.05), frame


def text_in_any_script(parent):
    random = np.random.default_rng(0)
    words = ["good", "Bad", "École", "très", "a", "ПРИВЕТ", "it's"]
    frame = pd.DataFrame({"review": [" ".join(random.choice(words, 4)) for _ in range(200)]})
    columns = make_column_transformer((TfidfVectorizer(ngram_range=(1, 2)), "review"))
    model = make_pipeline(columns, LogisticRegression()).fit(frame, frame["review"].str.contains("très"))
    example = pd.DataFrame({"review": ["good Bad"]})
    return save_sklearn(parent, model, input_example=example, pyfunc_predict_fn="predict_proba"), frame


SAMPLES = {
    "text column and probabilities": text_column_and_probabilities,
    "xgboost classifier": xgboost_classifier,
    "xgboost booster": xgboost_booster,
    "lightgbm booster": lightgbm_booster,
    "lightgbm labels in a pipeline": functools.partial(lightgbm_in_a_pipeline, method="predict"),
    "lightgbm probabilities in a pipeline": functools.partial(lightgbm_in_a_pipeline, method="predict_proba"),
    "xgboost on a sparse matrix": xgboost_on_a_sparse_matrix,
    "histogram boosting": histogram_boosting,
    "forest with tied votes": forest_with_tied_votes,
    "forest with two outputs and missing values": forest_with_two_outputs_and_missing_values,
    "binarizer": functools.partial(values_beside_a_threshold, step=Binarizer(threshold=0.3)),
    "ordinal bins": functools.partial(
        values_beside_a_threshold, step=KBinsDiscretizer(10, strategy="uniform", encode="ordinal")
    ),
    "one-hot bins": functools.partial(
        values_beside_a_threshold,
        step=make_column_transformer((KBinsDiscretizer(5, strategy="uniform"), ["share"]), remainder="passthrough"),
    ),
    "text in any script": text_in_any_script,
}
