"""The models and frames of the benchmarks."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.models import save_sklearn


def floats(rows: int, columns: int = 30) -> pd.DataFrame:
    return pd.DataFrame(
        np.random.default_rng(0).normal(size=(rows, columns)), columns=[f"x{n}" for n in range(columns)]
    )


def labels(frame: pd.DataFrame) -> np.ndarray:
    return (frame["x0"] + frame["x1"] * frame["x2"] > 0).to_numpy(np.int64)


def pinned(*packages: str) -> list[str]:
    return [f"{package}=={version(package)}" for package in packages]


def save(folder: Path, model: object, example: pd.DataFrame) -> str:
    return save_sklearn(folder, model, input_example=example, pip_requirements=pinned("scikit-learn"))


def linear() -> Pipeline:
    return make_pipeline(StandardScaler(), LogisticRegression())


def logistic(folder: Path, columns: int = 30) -> str:
    frame = floats(2000, columns)
    return save(folder, linear().fit(frame, labels(frame)), frame[:5])


def mixed(rows: int) -> pd.DataFrame:
    random, frame = np.random.default_rng(1), floats(rows, 6)
    words = random.choice(["late", "parcel", "broken", "thanks", "refund", "great", "slow", "price"], (rows, 6))
    frame = frame.mask(random.random(frame.shape) < 0.1)
    return frame.assign(note=[*map(" ".join, words)], plan=random.choice(np.array(["free", "team", None]), rows))


def text_pipeline(folder: Path) -> str:
    frame = mixed(2000)
    columns = make_column_transformer(
        (TfidfVectorizer(), "note"), (OneHotEncoder(), ["plan"]), remainder=SimpleImputer()
    )
    return save(folder, make_pipeline(columns, LogisticRegression()).fit(frame, labels(frame)), frame.dropna()[:5])
