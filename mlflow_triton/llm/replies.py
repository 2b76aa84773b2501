"""A model's whole answer in each of OpenAI's forms."""

from __future__ import annotations

import base64
import time
from typing import Any

import numpy as np

from ..errors import ModelFailed
from ..inference.results import jsonable
from . import items
from .items import Json
from .tasks import Task

CUT_SHORT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
_OBJECTS = {Task.CHAT: "chat.completion", Task.COMPLETIONS: "text_completion"}
_RESULT_KEYS = {Task.CHAT_AGENT: "messages", Task.RESPONSES: "output", Task.EMBEDDINGS: "data"}


def unwrapped(result: Any) -> Any:
    """Flavors that take rows give a list, or a frame, with the one answer."""
    answer = jsonable(result)
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer


def own(result: Any, task: Task) -> Json:
    """The answer in the form of the model's own task."""
    answer = unwrapped(result)
    if isinstance(answer, str) and task in _OBJECTS:  # as a LangChain chain gives it
        said = {"text": answer} if task is Task.COMPLETIONS else {"message": {"role": "assistant", "content": answer}}
        return {"choices": [{"index": 0, **said, "finish_reason": "stop"}]}
    key = _RESULT_KEYS.get(task, "choices")
    if not isinstance(answer, dict) or not isinstance(answer.get(key), list):
        raise ModelFailed(f"The model's answer has no list {key!r}, which the task {task.value} calls for.")
    return answer


def envelope(form: Task, name: str, is_chunk: bool = False) -> Json:
    kind = "chat.completion.chunk" if is_chunk and form is Task.CHAT else _OBJECTS[form]
    prefix = "chatcmpl-" if form is Task.CHAT else "cmpl-"
    return {"id": items.new_id(prefix), "object": kind, "created": int(time.time()), "model": name}


def with_envelope(answer: Json, around: Json) -> Json:
    given = {key: value for key, value in answer.items() if value is not None}
    return {**around, **given, "object": around["object"], "model": around["model"]}


def as_chat(answer: Json, task: Task) -> Json:
    """Without its envelope."""
    if task is Task.CHAT:
        return answer
    response = as_response(answer, task)
    texts = [items.text_of(item) for item in response["output"] if item.get("type") == "message"]
    message: Json = {"role": "assistant", "content": items.PARAGRAPH.join(filter(None, texts))}
    if calls := items.open_calls(response["output"]):
        message = {**message, "content": message["content"] or None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": finish_reason(response, calls)}
    return {"choices": [choice], **chat_extras(response)}


def finish_reason(response: Json, open_calls: list[Json]) -> str:
    if response.get("error"):
        raise ModelFailed(f"The model reports a failure: {response['error'].get('message')}")
    if open_calls:
        return "tool_calls"
    return "length" if response.get("status") == "incomplete" else "stop"


def chat_extras(response: Json) -> Json:
    extras = {"usage": items.chat_usage(response["usage"])} if response.get("usage") else {}
    return {**extras, **_custom_outputs(response)}


def as_response(answer: Json, task: Task) -> Json:
    """Without its envelope."""
    if task is Task.RESPONSES:
        return answer
    if task is Task.CHAT_AGENT:
        return {"output": items.from_messages(answer["messages"]), **response_extras(answer, answer)}
    choice = answer["choices"][0]
    return {"output": items.from_messages([choice["message"]]), **response_extras(answer, choice)}


def response_extras(answer: Json, choice: Json) -> Json:
    extras = {"usage": items.response_usage(answer["usage"])} if answer.get("usage") else {}
    return {**extras, **(CUT_SHORT if choice.get("finish_reason") == "length" else {}), **_custom_outputs(answer)}


def _custom_outputs(answer: Json) -> Json:
    return {"custom_outputs": answer["custom_outputs"]} if answer.get("custom_outputs") else {}


def response_envelope(name: str) -> Json:
    """With the fields that OpenAI's clients require and a model may leave out."""
    settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    start = {"id": items.new_id("resp_"), "object": "response", "created_at": int(time.time()), "model": name}
    return {**start, "status": "completed", "output": [], **settings}


def finished_item(item: Json) -> Json:
    if item.get("type") != "message":
        return item
    parts = [{"annotations": [], **part} if part.get("type") == "output_text" else part for part in item["content"]]
    return {"status": "completed", **item, "content": parts}


def as_embeddings(answer: Json, name: str, encoding: str | None) -> Json:
    def written(vector: list[float]) -> Any:
        return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode() if encoding == "base64" else vector

    data = [
        {"object": "embedding", "index": index, **each, "embedding": written(each["embedding"])}
        for index, each in enumerate(answer["data"])
    ]
    return {"usage": {"prompt_tokens": 0, "total_tokens": 0}, **answer, "object": "list", "data": data, "model": name}
