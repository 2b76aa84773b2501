"""Completing an agent's events for OpenAI's clients, for the ways in which agents write them."""

import pytest

from mlflow_triton.errors import ModelFailed
from mlflow_triton.llm import Task, chunks, events
from mlflow_triton.llm.items import text_item


def delta(text, item_id="m"):
    return {"type": "response.output_text.delta", "item_id": item_id, "delta": text}


def done(item):
    return {"type": "response.output_item.done", "item": item}


PASSED_ON = [
    {"type": "response.created", "response": {}},
    {"type": "response.output_item.added", "output_index": 7, "item": {**text_item("", "m"), "content": []}},
    {"type": "response.content_part.added", "item_id": "m"},
    delta("ab"),
    {"type": "response.output_text.done", "item_id": "m"},
    done(text_item("ab", "m")),
    {"type": "response.completed", "response": {"output": []}},
]


@pytest.mark.parametrize(
    "given",
    [[delta("ab")], [done(text_item("ab"))], [delta("ab"), done(text_item("ab", "another id"))], PASSED_ON],
    ids=["only deltas", "only the item", "two ids", "a provider's events"],
)
def test_one_message_gives_each_event_once(given):
    whole = list(events.completed(given, "m"))
    assert [each["type"].removeprefix("response.") for each in whole] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert {each["output_index"] for each in whole[2:-1]} == {0}
    assert [item["content"][0]["text"] for item in whole[-1]["response"]["output"]] == ["ab"]


def test_a_chat_gets_the_texts_and_only_the_calls_that_are_open():
    made, left = (
        {"type": "function_call", "id": each, "call_id": each, "name": "f", "arguments": "{}"} for each in "ab"
    )
    given = [
        delta("Looking."),
        done(made),
        done({"type": "function_call_output", "call_id": "a"}),
        delta("Done.", "n"),
        done(left),
    ]
    *texts, last = (each["choices"][0] for each in chunks.from_events(events.completed(given, "m")))
    assert "".join(each["delta"]["content"] for each in texts) == "Looking.\n\nDone."
    assert [call["id"] for call in last["delta"]["tool_calls"]] == ["b"]
    assert last["finish_reason"] == "tool_calls"


def test_the_pieces_of_a_tool_call_are_joined():
    pieces = [{"id": "a", "function": {"name": "f", "arguments": '{"x"'}}, {"function": {"arguments": ": 1}"}}]
    given = chunks.numbered({"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces)
    *_, last = events.completed(events.from_chat(given), "m")
    assert [item["arguments"] for item in last["response"]["output"]] == ['{"x": 1}']


def test_a_role_and_a_tools_name_come_only_once():
    pieces = [{"id": "a", "function": {"name": "f", "arguments": text}} for text in ("{", "}")]
    given = ({"choices": [{"delta": {"role": "assistant", "tool_calls": [piece]}}]} for piece in pieces)
    assert [each["choices"][0]["delta"] for each in chunks.without_repeats(chunks.numbered(given))] == [
        {"role": "assistant", "tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": "}"}}]},
    ]


def test_an_agents_error_event_is_a_failure():
    with pytest.raises(ModelFailed, match="out of quota"):
        list(events.completed([delta("a"), {"type": "error", "message": "out of quota"}], "m"))


@pytest.mark.parametrize(
    ("choice", "reasons"),
    [
        ({"delta": {"content": "a"}}, [None, "stop"]),
        ({"delta": {"tool_calls": [{"id": "1"}]}}, [None, "tool_calls"]),
        ({"delta": {}, "finish_reason": "length"}, ["length"]),
    ],
)
def test_a_chat_ends_with_one_finish_reason(choice, reasons):
    given = list(chunks.own([{"id": "c", "choices": [choice]}], Task.CHAT))
    assert [each["choices"][0].get("finish_reason") for each in given] == reasons
    assert {each["id"] for each in given} == {"c"}
