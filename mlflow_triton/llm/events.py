"""A model's stream as the events of a response."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from ..errors import ModelFailed
from . import items, replies
from .items import Json

_DELTA = "response.output_text.delta"
_ADDED = "response.output_item.added"
_DONE = "response.output_item.done"
_COMPLETED = "response.completed"
_ENDS = (_COMPLETED, "response.incomplete", "response.failed")
# An agent that passes a provider's events on has these too. We write them ourselves, once for each part.
_OURS = (
    *("response.created", "response.in_progress", "response.output_text.done"),
    *("response.content_part.added", "response.content_part.done"),
)


def of_whole(response: Json) -> Iterator[Json]:
    yield from ({"type": _DONE, "item": item} for item in response["output"])
    yield {"type": _COMPLETED, "response": response}


def from_chat(chunks: Iterable[Json]) -> Iterator[Json]:
    """The tool calls of `chunks` have their indexes."""
    item_id = items.new_id("msg_")
    calls: dict[int, Json] = {}
    extras: Json = {}
    for chunk in chunks:
        choice: Json = next((each for each in chunk["choices"] if not each.get("index")), {})
        extras.update(replies.response_extras(chunk, choice))
        delta = choice.get("delta") or {}
        if delta.get("content"):
            yield {"type": _DELTA, "item_id": item_id, "delta": delta["content"]}
        for piece in delta.get("tool_calls") or ():
            start = {"id": piece.get("id"), "function": {"name": piece["function"].get("name"), "arguments": ""}}
            calls.setdefault(piece["index"], start)["function"]["arguments"] += piece["function"].get("arguments") or ""
    yield from of_whole({"output": items.from_messages([{"tool_calls": list(calls.values())}]), **extras})


def from_chat_agent(chunks: Iterable[Json]) -> Iterator[Json]:
    extras: Json = {}
    for chunk in chunks:
        extras.update(replies.response_extras(chunk, chunk))
        for item in items.from_messages([chunk["delta"]]):
            if item.get("type") == "message":
                yield {"type": _DELTA, "item_id": item["id"], "delta": items.text_of(item)}
            elif "type" in item:
                yield {"type": _DONE, "item": item}
    yield {"type": _COMPLETED, "response": extras}


def completed(events: Iterable[Json], name: str) -> Iterator[Json]:
    """An agent need only yield its text and its items. OpenAI's clients also need the events around those."""
    response = _Response(name)
    for number, event in enumerate(response.events(iter(events))):
        yield {**event, "sequence_number": number}


class _Response:
    def __init__(self, name: str) -> None:
        self._envelope = replies.response_envelope(name)
        self._ending: Json = {}
        self._output: list[Json] = []
        self._positions: dict[str, int] = {}
        """Of the items that have begun and not ended, by id."""
        self._texts: dict[int, list[str]] = {}

    def events(self, given: Iterator[Json]) -> Iterator[Json]:
        first = list(itertools.islice(given, 1))  # so that a refusal of the request comes before any event
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": {**self._envelope, "status": "in_progress"}}
        for event in itertools.chain(first, given):
            if event.get("custom_outputs"):
                self._ending.setdefault("custom_outputs", {}).update(event["custom_outputs"])
            yield from self._for(event)
        for item_id, position in list(self._positions.items()):
            item = self._output[position]
            text = items.text_item("".join(self._texts[position]), item_id) if position in self._texts else item
            yield from self._end({"type": _DONE, "item": text})
        whole = replies.with_envelope(self._ending, self._envelope)
        whole.update(id=self._envelope["id"], output=self._output)
        yield {"type": f"response.{whole['status']}", "response": whole}

    def _for(self, event: Json) -> Iterator[Json]:
        kind = event["type"]
        if kind == _DELTA:
            yield from self._add_text(event)
        elif kind == _ADDED:
            yield from self._begin(event["item"])
        elif kind == _DONE:
            yield from self._end(event)
        elif kind in _ENDS:  # an agent that calls a provider several times passes several on
            self._ending.update({**event["response"], "status": event["response"].get("status") or kind.split(".")[1]})
        elif kind == "error":
            raise ModelFailed(f"The model reports a failure: {event.get('message')}")
        elif kind not in _OURS:
            position = self._positions.get(event.get("item_id", ""))
            yield event if position is None else {**event, "output_index": position}

    def _begin(self, item: Json) -> Iterator[Json]:
        if item.get("id") in self._positions:
            return
        position = self._positions[item.get("id", "")] = len(self._output)
        self._output.append(item)
        is_message = item.get("type") == "message"
        start = {**item, "status": "in_progress", "content": []} if is_message else item
        yield {"type": _ADDED, "output_index": position, "item": start}
        if is_message:
            self._texts[position] = []
            part = {"type": "output_text", "text": "", "annotations": []}
            yield {"type": "response.content_part.added", **self._place(item["id"]), "part": part}

    def _add_text(self, event: Json) -> Iterator[Json]:
        yield from self._begin(items.text_item("", event["item_id"]))
        place = self._place(event["item_id"])
        self._texts[place["output_index"]].append(event["delta"])
        yield {"logprobs": [], **event, **place}

    def _end(self, event: Json) -> Iterator[Json]:
        item = replies.finished_item({"id": items.new_id("item_"), **event["item"]})
        if item.get("type") == "message":
            self._adopt_deltas(item)
        yield from self._begin(item)
        position = self._positions[item["id"]]
        if item.get("type") == "message":
            text = items.text_of(item)
            if not self._texts[position]:
                yield from self._add_text({"type": _DELTA, "item_id": item["id"], "delta": text})
            place = self._place(item["id"])
            yield {"type": "response.output_text.done", **place, "text": text, "logprobs": []}
            yield {"type": "response.content_part.done", **place, "part": items.text_item(text)["content"][0]}
        del self._positions[item["id"]]
        self._output[position] = item
        yield {**event, "output_index": position, "item": item}

    def _adopt_deltas(self, message: Json) -> None:
        """Many agents give the finished message another id than its deltas. The caller must not get its text twice."""
        for item_id, position in list(self._positions.items()):
            is_same = position in self._texts and "".join(self._texts[position]) == items.text_of(message)
            if is_same and message["id"] not in self._positions:
                self._positions[message["id"]] = self._positions.pop(item_id)

    def _place(self, item_id: str) -> Json:
        return {"item_id": item_id, "output_index": self._positions[item_id], "content_index": 0}
