"""A request in one of OpenAI's forms, as the input of a model whose task and signature may differ from that form."""

from __future__ import annotations

from typing import Any

from ..errors import InvalidInput
from ..inference.spec import ModelSpec
from . import items
from .items import Json
from .tasks import Task

_FOR_US = ("model", "stream", "stream_options", "encoding_format")
_NEEDS_STATE = ("previous_response_id", "conversation")
_NOTES = ("title", "default", "examples", "$schema")
"""Of a JSON schema. They do not change which arguments are valid."""


def for_model(body: Json, form: Task, task: Task, model: ModelSpec, streams: bool) -> tuple[Json, Json | None]:
    """The data and the params."""
    request = {key: value for key, value in body.items() if value is not None and key not in _FOR_US}
    if form.key not in request:
        raise InvalidInput(f"The request lacks {form.key!r}.")
    try:
        if form is Task.RESPONSES:
            request = _from_responses(request, task)
        elif form.chats:
            request = _from_chat(request, task)
        if task in (Task.CHAT, Task.CHAT_AGENT):
            request["messages"] = _fitted_messages(request["messages"], model)
            if "tools" in request:
                request["tools"] = _without_notes(request["tools"], _column(model, "tools"), "tools")
    except (LookupError, TypeError, AttributeError) as error:
        problem = f"{type(error).__name__}: {error}"
        raise InvalidInput(f"The request's {form.key!r} or 'tools' do not have OpenAI's form ({problem}).") from error
    if isinstance(request.get("stop"), str):
        request["stop"] = [request["stop"]]
    if streams:
        request["stream"] = True
    return _by_signature(request, model)


def _from_chat(request: Json, task: Task) -> Json:
    _check_list(request, "messages")
    limit = request.pop("max_completion_tokens", None) or request.pop("max_tokens", None)
    if limit is not None:
        request["max_output_tokens" if task is Task.RESPONSES else "max_tokens"] = limit
    if task is Task.RESPONSES:
        if not all("role" in each for each in request["messages"]):
            raise InvalidInput("Each of the request's 'messages' must have a 'role'.")
        request["input"] = items.from_messages(request.pop("messages"))
        if "tools" in request:
            request["tools"] = [_flat_tool(tool) for tool in request["tools"]]
        if isinstance(request.get("tool_choice"), dict):
            request["tool_choice"] = _flat_tool(request["tool_choice"])
    return request


def _from_responses(request: Json, task: Task) -> Json:
    for key in _NEEDS_STATE:
        if key in request:
            raise InvalidInput(f"No responses are stored, so {key} cannot be used. Send the whole conversation.")
    if isinstance(request["input"], str):
        request["input"] = [{"role": "user", "content": request["input"]}]
    _check_list(request, "input")
    if "instructions" in request:
        request["input"] = [{"role": "system", "content": request.pop("instructions")}, *request["input"]]
    if task is Task.RESPONSES:
        return request
    request["messages"] = items.to_messages(request.pop("input"))
    if "max_output_tokens" in request:
        request["max_tokens"] = request.pop("max_output_tokens")
    if "tools" in request:
        request["tools"] = [_nested_tool(tool) for tool in request["tools"]]
    if isinstance(request.get("tool_choice"), dict):
        request["tool_choice"] = _nested_tool(request["tool_choice"])
    return request


def _flat_tool(tool: Json) -> Json:
    return {"type": tool["type"], **tool.get(tool["type"], {})}


def _nested_tool(tool: Json) -> Json:
    fields = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": tool["type"], tool["type"]: fields}


def _check_list(request: Json, key: str) -> None:
    given = request[key]
    if not isinstance(given, list) or not given or not all(isinstance(each, dict) for each in given):
        raise InvalidInput(f"The request's {key!r} must be a list of objects, with at least one.")


def _column(model: ModelSpec, name: str) -> Json:
    return next((each for each in model.signature.get("inputs", ()) if each.get("name") == name), {})


def _without_notes(value: Any, declared: Json, path: str) -> Any:
    """pydantic writes them into each tool's schema, and a ChatModel's signature has no room for them."""
    if isinstance(value, list):
        return [_without_notes(each, declared.get("items", {}), f"{path}[{index}]") for index, each in enumerate(value)]
    if isinstance(value, dict) and "values" in declared:
        return {key: _without_notes(each, declared["values"], f"{path}.{key}") for key, each in value.items()}
    if isinstance(value, dict) and (known := declared.get("properties")):
        if extra := [key for key in value if key not in known and key not in _NOTES]:
            raise InvalidInput(
                f"The model's signature has no room for {path}.{extra[0]}. It takes only {', '.join(known)} there. "
                "Give each parameter one plain type, or use a ResponsesAgent, which takes any schema."
            )
        return {key: _without_notes(value[key], known[key], f"{path}.{key}") for key in value if key in known}
    return value


def _fitted_messages(messages: list[Json], model: ModelSpec) -> list[Json]:
    """Callers send a reply's message back with all its fields, and MLflow refuses one that the signature lacks."""
    column = _column(model, "messages")
    if "items" not in column:
        return messages
    tools = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls") or ()}
    fitted = []
    for message in messages:
        if message.get("tool_call_id") in tools:  # a ChatAgent insists on the tool's name
            message = {"name": tools[message["tool_call_id"]], **message}
        fitted.append(_declared_part(message, column["items"]))
    return fitted


def _declared_part(value: Any, declared: Json) -> Any:
    if declared["type"] == "object" and isinstance(value, dict):
        known = declared["properties"]
        return {
            key: _declared_part(each, known[key]) for key, each in value.items() if key in known and each is not None
        }
    if declared["type"] == "array" and isinstance(value, list):
        return [_declared_part(each, declared["items"]) for each in value]
    return items.plain_text(value) if declared["type"] == "string" else value


def _by_signature(request: Json, model: ModelSpec) -> tuple[Json, Json | None]:
    """As MLflow's own server does, this leaves out the fields that the model does not take."""
    columns = {each["name"]: each["type"] for each in model.signature.get("inputs", ()) if "name" in each}
    declared = {each["name"] for each in model.signature.get("params", ())}
    params = {key: value for key, value in request.items() if key in declared}
    data = {key: value for key, value in request.items() if key not in declared and (key in columns or not columns)}
    return {key: _typed(value, columns.get(key)) for key, value in data.items()}, params or None


def _typed(value: Any, kind: str | None) -> Any:
    """JSON writes a temperature of 0.0 as 0, which MLflow would refuse."""
    return float(value) if kind == "double" and type(value) is int and abs(value) < 2**53 else value
