"""Which task a model has, and a request in one of OpenAI's forms as the input of a model of the other."""

import pytest
from mlflow.types.llm import CHAT_MODEL_INPUT_SCHEMA

from mlflow_triton.errors import InvalidInput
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


def test_a_tool_that_a_chat_model_cannot_take_is_named():
    parameters = {"type": "object", "properties": {"unit": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    request = {**AS_CHAT, "tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}
    with pytest.raises(InvalidInput, match=r"no room for tools\[0\].function.parameters.properties.unit.anyOf"):
        requests.for_model(request, Task.CHAT, Task.CHAT, model_with(inputs=CHAT_MODEL_INPUT_SCHEMA.to_dict()), False)


def test_a_message_without_a_role_is_refused():
    with pytest.raises(InvalidInput, match="must have a 'role'"):
        requests.for_model({"messages": [{"content": "hi"}]}, Task.CHAT, Task.RESPONSES, model_with(), streams=False)


@pytest.mark.parametrize(("kind", "task"), [("array", Task.CHAT), ("long", None)])
def test_a_column_that_counts_messages_makes_no_chat_model(kind, task):
    assert task_of(model_with(inputs=[{"name": "messages", "type": kind}])) is task
