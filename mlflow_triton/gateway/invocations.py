"""The protocol of `mlflow models serve`. MLflow's own readers and checks decide what is taken, so that both agree."""

from __future__ import annotations

import copy
import dataclasses
import functools
import io
import json
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
from mlflow.exceptions import MlflowException
from mlflow.models.utils import _enforce_schema
from mlflow.pyfunc import scoring_server
from mlflow.types import Schema
from mlflow.utils.proto_json_utils import NumpyEncoder, _get_jsonable_obj

from ..errors import InvalidInput
from ..files import parquet
from ..inference import results
from ..inference.call import Call
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..schema import ModelKind
from . import bodies, sizes, tables
from .refusals import Refusal

JSON = "application/json"
CSV = "text/csv"
PARQUET = "application/vnd.apache.parquet"
_FORMS = ("dataframe_split", "dataframe_records", "instances", "inputs")
_BARE = ("messages", "prompt", "input")


@dataclasses.dataclass
class _Input:
    data: Any
    params: Any = None
    is_bare: bool = False
    """Whether the request has no wrapper, and so gets none around its answer."""
    is_checked: bool = False


class _Encoder(NumpyEncoder):
    def default(self, value: Any) -> Any:
        """MLflow's server fails on what its encoder lacks, such as a Decimal."""
        converted, is_known = self.try_convert(value)
        return converted if is_known else results.jsonable(value)


_dumps = _Encoder().encode


def answer(predictor: Predictor, content_type: str, body: bytes, call: Call) -> tuple[str, str | None]:
    """The reply's JSON, and the release."""
    model = predictor.describe()
    given = _read(_media_type(content_type), body, model)
    if model.model_kind.is_pyfunc and not given.is_checked and not model.traits.get("takes_list"):
        _check(given.data, _schema(model))
    if model.signature.get("params") or isinstance(given.params, dict):
        call = dataclasses.replace(call, params=given.params)
        bodies.check_params(call.params, model)
    result: Any = predictor.run(given.data, call)
    value = result["predictions"] if isinstance(result, dict) else _of_tensors(result, model, given.data)
    plain = _get_jsonable_obj(value)
    return _dumps(plain if given.is_bare else {"predictions": plain}), result.release


def _of_tensors(result: results.Outputs, model: ModelSpec, data: Any) -> Any:
    """As MLflow's wrapper of an ONNX model gives them."""
    arrays = {
        name: results.jsonable(each) if each.dtype == object else each for name, each in result["outputs"].items()
    }
    if isinstance(data, pd.DataFrame) and model.model_kind is ModelKind.ONNX:
        columns = {name: np.reshape(array, -1) for name, array in arrays.items()}
        if len(set(map(len, columns.values()))) == 1:
            return pd.DataFrame(columns)
    return arrays


def _media_type(content_type: str) -> str:
    media_type, *parameters = (part.strip() for part in content_type.split(";"))
    if any(each.lower() != "charset=utf-8" for each in parameters):
        raise Refusal(415, "The only parameter that Content-Type may have is charset=utf-8.")
    if media_type not in (JSON, CSV, PARQUET):
        raise Refusal(415, f"Content-Type must be {JSON}, {CSV} or {PARQUET}, and not {media_type!r}.")
    return media_type


def _read(media_type: str, body: bytes, model: ModelSpec) -> _Input:
    if media_type == JSON:
        return _from_json(bodies.json_object(body), model)
    if media_type == PARQUET:
        return _Input(_from_parquet(body))
    try:
        text = body.decode()
    except UnicodeDecodeError as error:
        raise Refusal(400, f"The body is not UTF-8: {error}") from None
    sizes.check_csv(body)
    return _Input(scoring_server.parse_csv_input(io.StringIO(text), _schema(model)))


def _from_parquet(body: bytes) -> pd.DataFrame:
    try:
        file = io.BytesIO(body)
        sizes.check(parquet.size_in_memory(file), "The table")
        return pd.read_parquet(file)
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise Refusal(400, f"The body is not a readable Parquet file: {error}") from None


def _from_json(document: dict[str, Any], model: ModelSpec) -> _Input:
    if any(key in document for key in _BARE):
        declared = {each["name"] for each in model.signature.get("params", ())}
        own = {key: document.pop(key) for key in declared & document.keys()}
        return _Input(document, own, is_bare=True)
    params = document.get("params")
    if model.traits.get("takes_list"):
        if "inputs" not in document:
            raise InvalidInput("This model has type hints, so its data must come under the key 'inputs'.")
        return _Input(document["inputs"], params)
    frame = tables.plain_frame(document, model.signature.get("inputs", []))
    if frame is not None:
        return _Input(frame, params, is_checked=True)
    forms = {key: document[key] for key in _FORMS if key in document}
    if len(forms) != 1:
        raise Refusal(400, f"The JSON must have exactly one of the keys {', '.join(_FORMS)}.")
    sizes.check_json(*next(iter(forms.items())))
    return _Input(scoring_server.infer_and_parse_data(forms, _schema(model)), params)


def _check(data: Any, schema: Schema | None) -> None:
    """A worker casts some inputs that MLflow's server refuses."""
    try:
        if schema is not None:
            _enforce_schema(copy.deepcopy(data), schema)
    except Exception as error:
        reason = error.message if isinstance(error, MlflowException) else f"{type(error).__name__}: {error}"
        raise InvalidInput(f"Failed to enforce schema of data. {reason}") from None


def _schema(model: ModelSpec) -> Schema | None:
    return _parsed_schema(json.dumps(model.signature["inputs"])) if model.signature.get("inputs") else None


_parsed_schema = functools.lru_cache(maxsize=256)(Schema.from_json)
