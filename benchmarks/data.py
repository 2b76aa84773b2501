"""The models and frames of the benchmarks."""

from pathlib import Path

import numpy as np
import pandas as pd
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.models import save_sklearn


def floats(rows: int, columns: int = 30) -> pd.DataFrame:
    return pd.DataFrame(
        np.random.default_rng(0).normal(size=(rows, columns)), columns=[f"x{n}" for n in range(columns)]
    )


def labels(frame: pd.DataFrame) -> np.ndarray:
    return (frame["x0"] + frame["x1"] * frame["x2"] > 0).to_numpy(np.int64)


def save(folder: Path, model: object, example: pd.DataFrame) -> str:
    return save_sklearn(folder, model, input_example=example, pip_requirements=[f"scikit-learn=={sklearn.__version__}"])


def logistic(folder: Path, columns: int = 30) -> str:
    frame = floats(2000, columns)
    return save(folder, make_pipeline(StandardScaler(), LogisticRegression()).fit(frame, labels(frame)), frame[:5])
