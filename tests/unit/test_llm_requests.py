"""Which task a model has, and a request in one of OpenAI's forms as the input of a model of the other."""

import pytest

from mlflow_triton.inference.spec import ModelSpec
from mlflow_triton.llm import Task, requests, task_of
from mlflow_triton.schema import ModelKind

AS_CHAT = {
    "messages": [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": "data:,"}}],
        }
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"title": "F"}}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
AS_RESPONSE = {
    "input": [
        {
            "role": "user",
            "content": [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": "data:,"}],
        }
    ],
    "tools": [{"type": "function", "name": "f", "parameters": {"title": "F"}}],
    "tool_choice": {"type": "function", "name": "f"},
}


def model_with(**signature):
    return ModelSpec("m", {}, {}, model_kind=ModelKind.PYFUNC, signature=signature)


def test_images_tools_and_a_forced_tool_are_translated_both_ways():
    assert requests.for_model(AS_CHAT, Task.CHAT, Task.RESPONSES, model_with(), streams=False) == (AS_RESPONSE, None)
    assert requests.for_model(AS_RESPONSE, Task.RESPONSES, Task.CHAT, model_with(), streams=False) == (AS_CHAT, None)


@pytest.mark.parametrize(("kind", "task"), [("array", Task.CHAT), ("long", None)])
def test_a_column_that_counts_messages_makes_no_chat_model(kind, task):
    assert task_of(model_with(inputs=[{"name": "messages", "type": kind}])) is task
