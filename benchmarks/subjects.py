"""The models that are served beside MLServer and the FastAPI service."""

import inspect
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import lightgbm
import mlflow
import numpy as np
import pandas as pd
import xgboost
from huggingface_hub import hf_hub_download
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from support.models import new_path, save_pyfunc, save_sklearn

from . import data, encoder

# Our options besides the defaults, by their names in the table.
VARIANTS: dict[str, dict[str, object]] = {
    "compile=auto": {"compile": "auto"},
    "compile=onnx": {"compile": "onnx", "instances": 1},
    "max_batch_size=32": {"max_batch_size": 32},
}


@dataclass
class Subject:
    title: str
    uri: str  # the MLflow model that we deploy, whose signature names each column
    # The same model for the peers, without a signature or column names, so that they can take one unchecked tensor.
    bare_uri: str
    predict: Callable[[pd.DataFrame], np.ndarray]  # the model's own answers
    frames: dict[str, pd.DataFrame]  # the requests by name, of which the first is also sent under load
    variants: list[str]
    library: str = "sklearn"  # as in the name of MLServer's native runtime
    native_file: Path | None = None  # what that runtime loads, if not the pickle
    text: bool = False

    @property
    def pickle(self) -> Path:
        return Path(self.bare_uri, "model.pkl")


def _classifier(
    folder: Path, title: str, estimator: Any, variants: list[str], save: Callable[..., str] = data.save
) -> Subject:
    frame = data.floats(2000)
    bare = clone(estimator).fit(frame.to_numpy(), data.labels(frame))
    uri = save(folder, estimator.fit(frame, data.labels(frame)), frame[:200])
    frames = {"1 row": data.floats(1), "10,000 rows": data.floats(10_000)}
    return Subject(title, uri, save_sklearn(folder, bare), estimator.predict, frames, variants)


def _save_xgboost(folder: Path, estimator: Any, example: pd.DataFrame) -> str:
    uri = str(new_path(folder))
    requirements = data.pinned("scikit-learn", "xgboost-cpu")
    mlflow.xgboost.save_model(estimator, uri, input_example=example, pip_requirements=requirements)
    return uri


def _save_lightgbm(folder: Path, estimator: Any, example: pd.DataFrame) -> str:
    uri = str(new_path(folder))
    requirements = data.pinned("scikit-learn", "lightgbm")
    mlflow.lightgbm.save_model(
        estimator, uri, input_example=example, pip_requirements=requirements, serialization_format="cloudpickle"
    )
    return uri


def _linear(folder: Path) -> Subject:
    return _classifier(folder, "Scaler + logistic regression", data.linear(), ["compile=onnx"])


def _xgboost(folder: Path) -> Subject:
    estimator = xgboost.XGBClassifier(n_estimators=300)
    subject = _classifier(folder, "XGBoost", estimator, ["compile=auto", "compile=onnx"], _save_xgboost)
    file = folder / "model.ubj"
    mlflow.sklearn.load_model(subject.bare_uri).save_model(file)
    return replace(subject, library="xgboost", native_file=file)


def _lightgbm(folder: Path) -> Subject:
    estimator = lightgbm.LGBMClassifier(n_estimators=300, verbose=-1)
    subject = _classifier(folder, "LightGBM", estimator, ["compile=auto"], _save_lightgbm)
    file = folder / "model.bst"
    estimator.booster_.save_model(file)
    return replace(subject, library="lightgbm", native_file=file)


def _forest(folder: Path) -> Subject:
    return _classifier(folder, "Random forest", RandomForestClassifier(random_state=0), ["compile=auto"])


def _embedder(folder: Path) -> Subject:
    names = {"graph": "onnx/model.onnx", "vocabulary": "tokenizer.json"}
    # The hub's cache holds links, which MLflow does not take as artifacts.
    files = {key: shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), folder) for key, name in names.items()}
    model = encoder.Encoder(**files)
    frame = pd.DataFrame({"text": ["The parcel came two days late, and one of the glasses in it was broken."]})
    uri = save_pyfunc(
        folder,
        "return self.encoder.predict(model_input['text'].tolist())",
        load="self.encoder = Encoder(**context.artifacts)",
        preamble=inspect.getsource(encoder),
        artifacts=files,
        input_example=pd.DataFrame({"text": ["Thanks.", "Where is my refund?"]}),
        pip_requirements=data.pinned("onnxruntime", "tokenizers"),
    )
    cloudpickle.register_pickle_by_value(encoder)  # MLServer cannot import this package
    return Subject(
        "Sentence embedder",
        uri,
        save_sklearn(folder, model),  # the runtimes for scikit-learn call `predict` of whatever the pickle holds
        lambda frame: model.predict(frame["text"].tolist()),
        {"1 sentence": frame},
        ["max_batch_size=32"],
        text=True,
    )


BUILDERS = {"linear": _linear, "xgboost": _xgboost, "lightgbm": _lightgbm, "forest": _forest, "embedder": _embedder}
