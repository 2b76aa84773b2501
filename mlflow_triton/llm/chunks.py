"""A model's stream as the chunks of a chat completion, or of a text completion."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from . import items, replies
from .items import Json
from .tasks import Task


def own(chunks: Iterable[Any], task: Task) -> Iterator[Json]:
    """The chunks in the form of the model's own task. A model may also yield bare text."""
    given = (_of_text(each, task) if isinstance(each, str) else each for each in map(replies.unwrapped, chunks))
    return _finished(given, task) if task in (Task.CHAT, Task.COMPLETIONS) else given


def _of_text(text: str, task: Task) -> Json:
    if task is Task.CHAT:
        return _chunk({"role": "assistant", "content": text})
    return {"choices": [{"index": 0, "text": text, "finish_reason": None}]}


def _finished(chunks: Iterable[Json], task: Task) -> Iterator[Json]:
    """Callers wait for each choice's `finish_reason`, which a model need not give."""
    due: dict[int, str | None] = {}
    same: Json = {}
    for chunk in chunks:
        same = {"id": chunk["id"]} if chunk.get("id") else same
        for choice in chunk["choices"]:
            index = choice.get("index", 0)
            due.setdefault(index, "stop")
            if choice.get("finish_reason"):
                due[index] = None
            elif due[index] and choice.get("delta", {}).get("tool_calls"):
                due[index] = "tool_calls"
        yield chunk
    empty: Json = {"delta": {}} if task is Task.CHAT else {"text": ""}
    if choices := [{"index": index, **empty, "finish_reason": reason} for index, reason in due.items() if reason]:
        yield {**same, "choices": choices}


def _chunk(delta: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def of_whole(answer: Json) -> Json:
    """A whole chat completion as its only chunk."""
    choices = [{**choice, "delta": choice["message"]} for choice in answer["choices"]]
    return {**answer, "choices": [{key: each[key] for key in each if key != "message"} for each in choices]}


def numbered(chunks: Iterable[Json]) -> Iterator[Json]:
    """OpenAI's clients join the pieces of a tool call by its index, which MLflow's chunks lack."""
    indexes: dict[str | None, int] = {}
    latest = 0
    for chunk in chunks:
        for choice in chunk["choices"]:
            for call in choice.get("delta", {}).get("tool_calls") or ():
                latest = indexes.setdefault(call["id"], len(indexes)) if call.get("id") else latest
                call.setdefault("index", latest)
        yield chunk


def without_repeats(chunks: Iterable[Json]) -> Iterator[Json]:
    """MLflow's chunks each name the role and the tool call. OpenAI's clients would join those as they join the text."""
    begun: set[tuple[int, int | None]] = set()

    def has_begun(choice: Json, call: int | None = None) -> bool:
        key = (choice.get("index", 0), call)
        was_there = key in begun
        begun.add(key)
        return was_there

    for chunk in chunks:
        for choice in chunk["choices"]:
            delta = choice.get("delta", {})
            if delta.get("role") and has_begun(choice):
                del delta["role"]
            for call in delta.get("tool_calls") or ():
                if call.get("id") and has_begun(choice, call["index"]):
                    del call["id"]
                    call["function"].pop("name", None)
        yield chunk


def from_events(events: Iterable[Json]) -> Iterator[Json]:
    """`events` are complete, as `events.completed` gives them. Only their end tells which tool calls are open."""
    speaking = None
    for event in events:
        if event["type"] == "response.output_text.delta" and event["delta"]:
            gap = "" if speaking in (None, event["item_id"]) else items.PARAGRAPH
            role = {"role": "assistant"} if speaking is None else {}
            speaking = event["item_id"]
            yield _chunk({**role, "content": gap + event["delta"]})
        elif "response" in event and event["response"]["status"] != "in_progress":
            response = event["response"]
            calls = items.open_calls(response["output"])
            delta = {**({"role": "assistant"} if speaking is None else {}), **({"tool_calls": calls} if calls else {})}
            yield {**_chunk(delta, replies.finish_reason(response, calls)), **replies.chat_extras(response)}
