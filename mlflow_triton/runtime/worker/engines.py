"""`compile=auto`: other engines for a model are checked against it, timed beside it, and chosen by a request's size."""

from __future__ import annotations

import bisect
import contextlib
import importlib.util
import os
import time
import warnings
from pathlib import Path
from typing import Any, Callable, TypedDict

import numpy as np
import pandas as pd

from .. import codec, recipes
from ..constants import ENGINE_GRAPH, ENGINE_SAMPLES, MODEL_ITSELF
from ..errors import headline
from . import estimators, fast_paths, samples
from .estimators import Doubt
from .scoring import Scorer

Engine = Callable[[Any], Any]
"""It takes what `Scorer.prepare` gives. If it raises, the model itself answers."""

SIZES = (1, 4, 16, 64, 256, 1024, 4096, 16384)
MAX_TIMED_CELLS = 4_000_000
LONG_CALL_S = 0.1
"""Larger sizes are not timed once the quickest engine takes this long."""
MARGIN = 0.8
"""The share of the model's own time that an engine must stay below. Timings are not exact."""
MARGIN_WITH_MORE_CPU = 0.5
"""The same for an engine that uses more CPU time than the model. Its lead shrinks when the cores are busy."""
CLOSE = 1.1
"""The engine of the size before stays, unless it takes this many times as long as another."""
ROWS_TO_COMPARE = 2000
TIE = 1e-5


class LeftOut(Exception):
    """The reason why an engine cannot be built."""


class Timings(TypedDict):
    sizes: list[int]
    seconds: list[dict[str, float]]
    """For each size, the time of each engine."""
    chosen: list[str]
    """For each size."""
    left_out: dict[str, str]
    """The reason for each engine that cannot be used."""


def choose(
    score: Scorer, model: str, folder: Path, wanted: dict[str, Any], timings: Timings | None
) -> tuple[Any, Timings]:
    """The shortcut that picks an engine for each request. With an earlier worker's timings, nothing is measured."""
    builders = _builders(score, folder, wanted)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the odd values that we try
        if timings is None:
            engines, timings = _measure(score, model, folder, wanted, builders)
        else:
            engines = {name: build() for name, build in builders.items() if name in timings["chosen"]}
    own = score.shortcut
    chosen = [engines.get(name) for name in timings["chosen"]]
    if not any(chosen):
        return own, timings
    limits = [2 * size for size in timings["sizes"][:-1]]  # half way to the next size

    def shortcut(data: Any) -> Any:
        engine = chosen[bisect.bisect_left(limits, len(data))]
        if engine:
            with contextlib.suppress(Exception):
                return engine(data)
        if own is None:
            raise Doubt
        return own(data)

    return shortcut, timings


def _builders(score: Scorer, folder: Path, wanted: dict[str, Any]) -> dict[str, Callable[[], Engine]]:
    builders: dict[str, Callable[[], Engine]] = {}
    if wanted["recipe"]:
        threads = int(os.environ.get("OMP_NUM_THREADS") or 0)
        builders["onnxruntime on one thread"] = lambda: _onnxruntime(folder, wanted["recipe"], 1)
        if threads != 1:
            builders["onnxruntime on all threads"] = lambda: _onnxruntime(folder, wanted["recipe"], threads)
    if wanted["onedal"] and score.numbers:
        builders["oneDAL"] = lambda: _onedal(*fast_paths.raw_model(score))
    return builders


def _onnxruntime(folder: Path, recipe: recipes.Recipe, threads: int) -> Engine:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Triton needs the cores too
    session = onnxruntime.InferenceSession(str(folder / ENGINE_GRAPH), options, ["CPUExecutionProvider"])
    return lambda data: recipes.run(session, data, recipe)


def _onedal(model: Any, method: str) -> Engine:
    """Only for XGBoost, whose splits are float32 as oneDAL's are. LightGBM's would be rounded."""
    if not importlib.util.find_spec("daal4py"):
        raise LeftOut("the model's environment lacks scikit-learn-intelex")
    import daal4py.mb

    if os.environ.get("OMP_NUM_THREADS"):
        daal4py.daalinit(int(os.environ["OMP_NUM_THREADS"]))
    if not np.isnan(getattr(model, "missing", np.nan)):
        raise LeftOut("the model has a missing value of its own")
    converted = daal4py.mb.convert_model(estimators.xgboost_trees(model))

    def values(matrix: np.ndarray) -> np.ndarray:
        matrix = np.ascontiguousarray(estimators.finite_or_missing(matrix), np.float32)
        if not converted.is_classifier_:
            return converted.predict(matrix)
        chances = converted.predict_proba(matrix)
        best = chances if chances.shape[1] == 2 else np.partition(chances, -2)[:, -2:]
        if (np.abs(best[:, 1] - best[:, 0]) < TIE).any():  # rounding would pick the label
            raise Doubt
        return np.ascontiguousarray(chances[:, 1]) if chances.shape[1] == 2 else chances

    return estimators.xgboost_methods(model, values)[method]


def _measure(
    score: Scorer, model: str, folder: Path, wanted: dict[str, Any], builders: dict[str, Callable[[], Engine]]
) -> tuple[dict[str, Engine], Timings]:
    timings = Timings(sizes=[], seconds=[], chosen=[], left_out={})
    engines = {}
    cases = [(data, _own_answer(score, data)) for data in _samples(score, model, folder)] if builders else []
    for name, build in builders.items():
        try:
            engine = build()
            problem = _problem(engine, score, cases, wanted["tolerance"])
        except LeftOut as reason:
            problem = str(reason)
        except Exception as error:
            problem = headline(error)[:300]
        if problem:
            timings["left_out"][name] = problem
        else:
            engines[name] = engine
    if not engines:
        return engines, timings

    typical = next(data for data, answer in cases if answer is not None)
    chosen = MODEL_ITSELF
    for size in SIZES:
        positions = np.arange(size) % len(typical)
        data = typical[positions] if type(typical) is np.ndarray else typical.iloc[positions].reset_index(drop=True)
        seconds, cpu_seconds = _time({MODEL_ITSELF: score.prepared, **engines}, data)
        if MODEL_ITSELF not in seconds:
            break
        chosen = pick(seconds, cpu_seconds, chosen)
        timings["sizes"].append(size)
        timings["seconds"].append(seconds)
        timings["chosen"].append(chosen)
        if min(seconds.values()) > LONG_CALL_S or 4 * data.size > MAX_TIMED_CELLS:
            break
    return engines, timings


def pick(seconds: dict[str, float], cpu_seconds: dict[str, float], previous: str) -> str:
    """The engine for one size of request. `previous` is that of the size before."""

    def beats_model(name: str) -> bool:
        margin = MARGIN_WITH_MORE_CPU if cpu_seconds[name] > cpu_seconds[MODEL_ITSELF] else MARGIN
        return seconds[name] < margin * seconds[MODEL_ITSELF]

    better = list(filter(beats_model, seconds))
    quickest = min(better, key=seconds.__getitem__, default=MODEL_ITSELF)
    return previous if previous in better and seconds[previous] < CLOSE * seconds[quickest] else quickest


def _samples(score: Scorer, model: str, folder: Path) -> list[Any]:
    """Those on which the converter has compared, since this machine may compute otherwise, and some of our own."""
    stored = codec.loads((folder / ENGINE_SAMPLES).read_bytes()) if (folder / ENGINE_SAMPLES).exists() else []
    own = samples.matrices(score, model, ROWS_TO_COMPARE) if score.numbers else []
    return own + [data for data in map(score.prepare, stored) if data is not None]


def _own_answer(score: Scorer, data: Any) -> Any:
    try:
        return score.prepared(data.copy())
    except Exception:
        return None


def _problem(engine: Engine, score: Scorer, cases: list[tuple[Any, Any]], tolerance: float) -> str | None:
    model, method = fast_paths.raw_model(score)
    gives_labels = method == "predict" and hasattr(model, "classes_")
    answered = False
    for data, expected in cases:
        try:
            got = engine(data.copy())
        except Exception:
            continue
        if expected is None:
            return "it answers rows that the model refuses"
        if type(got) is not type(expected):
            return f"it cannot give the model's {type(expected).__name__}"
        if not _is_close(got, expected, 0 if gives_labels else tolerance):
            return f"its answers differ from the model's, and tolerance={tolerance:g}"
        answered = True
    return None if answered else "it answers none of the rows that it was tried on"


def _is_close(got: Any, expected: Any, tolerance: float) -> bool:
    if not isinstance(expected, (np.ndarray, pd.DataFrame)):
        return False
    got, expected = np.asarray(got), np.asarray(expected)
    if got.dtype != expected.dtype or got.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return got.tolist() == expected.tolist()
    # An answer near zero can be a sum of large terms, and keeps their rounding.
    floor = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0) / 10)
    return bool(np.allclose(got, expected, rtol=tolerance, atol=tolerance * floor, equal_nan=True))


def _time(engines: dict[str, Engine], data: Any) -> tuple[dict[str, float], dict[str, float]]:
    """The least time and CPU time of each engine that answers, over turns. Another load may be using the machine."""
    seconds: dict[str, float] = {}
    cpu_seconds: dict[str, float] = {}
    for turn in range(9):
        for name, engine in engines.items():
            if turn > 1 and seconds.get(name, np.inf) * turn > LONG_CALL_S:
                continue
            cpu_start = time.process_time()
            start = time.perf_counter()
            with contextlib.suppress(Exception):
                engine(data)
                seconds[name] = min(seconds.get(name, np.inf), time.perf_counter() - start)
                cpu_seconds[name] = min(cpu_seconds.get(name, np.inf), time.process_time() - cpu_start)
    return seconds, cpu_seconds
