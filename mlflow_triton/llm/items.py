"""One conversation in its two forms: the messages of chat completions, and the items of responses."""

from __future__ import annotations

import uuid
from typing import Any

from ..errors import InvalidInput

Json = dict[str, Any]
PARAGRAPH = "\n\n"
"""It parts the texts of an agent's messages, where a chat reply has room for only one."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_USAGE = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens", "total_tokens": "total_tokens"}


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


def plain_text(content: Any) -> Any:
    """A list of text parts as one text. Anything else stays, for the model's signature to judge."""
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content
    ):
        return "".join(part["text"] for part in content)
    return content


def text_of(item: Json) -> str:
    content = item.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def text_item(text: str, item_id: str | None = None) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": item_id or new_id("msg_"), "role": "assistant", "content": content}


def from_messages(messages: list[Json]) -> list[Json]:
    items: list[Json] = []
    for message in messages:
        role, content = message.get("role", "assistant"), plain_text(message.get("content"))
        if role == "tool":
            items.append({"type": "function_call_output", "call_id": message["tool_call_id"], "output": content or ""})
        elif role != "assistant":
            parts = [_input_part(part) for part in content] if isinstance(content, list) else content
            items.append({"role": role, "content": parts})
        elif content:
            items.append(text_item(content, message.get("id")))
        for call in message.get("tool_calls") or ():
            function = {key: call["function"][key] for key in ("name", "arguments")}
            items.append({"type": "function_call", "id": new_id("fc_"), "call_id": call["id"], **function})
    return items


def _input_part(part: Json) -> Json:
    if part["type"] == "image_url":
        return {"type": "input_image", "image_url": part["image_url"]["url"]}
    return {**part, "type": "input_text"} if part["type"] == "text" else part


def _chat_part(part: Json) -> Json:
    if part["type"] == "input_image":
        return {"type": "image_url", "image_url": {"url": part["image_url"]}}
    return {"type": "text", "text": part["text"]} if part["type"] in _TEXT_PARTS else part


def to_messages(items: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for item in items:
        kind = item.get("type", "message")
        if kind == "message":
            content = plain_text(item["content"])
            parts = [_chat_part(part) for part in content] if isinstance(content, list) else content
            messages.append({"role": item["role"], "content": parts})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            messages[-1].setdefault("tool_calls", []).append(tool_call(item))
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": plain_text(item["output"])})
        elif kind != "reasoning":
            raise InvalidInput(f"This model takes chat messages, which have no form for an item of the type {kind!r}.")
    return messages


def tool_call(item: Json) -> Json:
    return {"id": item["call_id"], "type": "function", "function": {key: item[key] for key in ("name", "arguments")}}


def open_calls(items: list[Json]) -> list[Json]:
    """The tool calls that are left to the caller. An agent also reports those that it has made itself."""
    answered = {item.get("call_id") for item in items if item.get("type") == "function_call_output"}
    return [
        tool_call(item) for item in items if item.get("type") == "function_call" and item["call_id"] not in answered
    ]


def chat_usage(usage: Json) -> Json:
    return {ours: usage.get(theirs) or 0 for ours, theirs in _USAGE.items()}


def response_usage(usage: Json) -> Json:
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    return {**{ours: usage.get(theirs) or 0 for theirs, ours in _USAGE.items()}, **details}
