"""A deployment as an endpoint of its own name, which is what MLflow's evaluation and its judges call."""

from __future__ import annotations

import dataclasses
from typing import Any

from ..inference import json_requests
from ..inference.call import Call
from ..inference.predictor import Predictor
from ..inference.results import Outputs, Predictions
from ..inference.spec import ModelSpec
from ..inference.streams import Stream
from .calls import LanguageModel
from .tasks import Task, task_of

_WRAPPERS = {"dataframe_split", "dataframe_records", "instances", "inputs"}


class Endpoint(dict[str, Any]):
    """A deployment as an endpoint. It is a dict whose keys are also attributes, since MLflow reads it both ways.

    Attributes:
        name: The deployment.
        task: `llm/v1/chat` for every chat model and agent, `llm/v1/completions`, `llm/v1/embeddings`, or None.
        endpoint_type: The same.
        release: The release that is loaded, if its config names one.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def endpoint_of(model: ModelSpec) -> Endpoint:
    task = task_of(model)
    name = task and (Task.CHAT if task.chats else task).value
    return Endpoint(name=model.name, task=name, endpoint_type=name, release=model.release)


def predict(predictor: Predictor, inputs: Any, call: Call) -> Predictions | Outputs:
    model = predictor.describe(call=call)
    task = task_of(model)
    keys = set(inputs) if isinstance(inputs, dict) else set()
    form = _form_of(inputs, task)
    if form is None:
        columns = {each.get("name") for each in model.signature.get("inputs", ())} | model.inputs.keys()
        if keys & (_WRAPPERS - columns) and keys <= {*_WRAPPERS, "params"}:
            inputs, params = json_requests.interpret(inputs, model)
            call = dataclasses.replace(call, params=call.params or params)
        return predictor.run(inputs, call)
    language_model = LanguageModel(predictor, form, inputs, call)
    answer = language_model.own_answer()
    bare = Predictions(answer if form is task else {**answer, **language_model.in_form(answer)})
    bare.release = language_model.release
    return bare


def stream(predictor: Predictor, inputs: Any, call: Call) -> Stream:
    task = task_of(predictor.describe(call=call))
    form = _form_of(inputs, task)
    if form is None or form is task:
        return predictor.stream(inputs, call)
    return Stream(LanguageModel(predictor, form, inputs, call))


def _form_of(inputs: Any, task: Task | None) -> Task | None:
    """None unless it is a request in one of OpenAI's forms that the model takes."""
    if task is None or not isinstance(inputs, dict):
        return None
    form = Task.CHAT if task.chats and "messages" in inputs else task
    return form if form.key in inputs else None
