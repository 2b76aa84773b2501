"""Which kind of language model a deployment is."""

from __future__ import annotations

import enum

from ..inference.spec import ModelSpec


class Task(enum.Enum):
    """The values are those of MLflow's metadata."""

    CHAT = "llm/v1/chat"
    CHAT_AGENT = "agent/v2/chat"
    RESPONSES = "agent/v1/responses"
    COMPLETIONS = "llm/v1/completions"
    EMBEDDINGS = "llm/v1/embeddings"

    @property
    def chats(self) -> bool:
        return self in (Task.CHAT, Task.CHAT_AGENT, Task.RESPONSES)

    @property
    def key(self) -> str:
        """The one field that its requests must have."""
        if self is Task.COMPLETIONS:
            return "prompt"
        return "input" if self in (Task.RESPONSES, Task.EMBEDDINGS) else "messages"


_BY_NAME = {"agent/v1/chat": Task.CHAT, **{task.value: task for task in Task}}
_LISTS = ("array", "any")


def task_of(model: ModelSpec) -> Task | None:
    """The signature tells for a model without the metadata, and for a release of an earlier version."""
    if not model.model_kind.is_pyfunc:
        return None
    if named := _BY_NAME.get(model.traits.get("task", "")):
        return named
    inputs, outputs = (
        {each.get("name"): each["type"] for each in model.signature.get(side, ())} for side in ("inputs", "outputs")
    )
    if inputs.get("messages") in _LISTS:
        return Task.CHAT_AGENT if outputs.get("messages") in _LISTS else Task.CHAT
    if "prompt" in inputs and outputs.get("choices") in _LISTS:
        return Task.COMPLETIONS
    if inputs.get("input") in _LISTS and "max_output_tokens" in inputs:
        return Task.RESPONSES
    return Task.EMBEDDINGS if "input" in inputs and outputs.get("data") in _LISTS else None
