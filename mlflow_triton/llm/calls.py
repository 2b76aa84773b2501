"""Calling a deployment in one of OpenAI's forms, whole or streamed."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from ..errors import CannotStream, InvalidInput, ModelFailed, TritonError
from ..inference.call import Call
from ..inference.predictor import Predictor
from ..inference.streams import Stream
from . import chunks, events, replies, requests
from .items import Json
from .tasks import Task, task_of

_ROUTES = {Task.COMPLETIONS: "/v1/completions", Task.EMBEDDINGS: "/v1/embeddings"}


class LanguageModel:
    """One request in the form of the task `form`. Each kind of chat model takes both chats and responses."""

    def __init__(self, predictor: Predictor, form: Task, body: Json, call: Call) -> None:
        self.release: str | None = None
        """The one that answers, once there is an answer or a chunk."""
        self._predictor = predictor
        self._form = form
        self._body = body
        self._call = call
        self._model = predictor.describe(call=call)
        self._task = self._own_task()
        self._stream: Stream | None = None
        self._is_closed = False

    def _own_task(self) -> Task:
        model, form = self._model, self._form
        task = task_of(model)
        columns = [each.get("name") for each in model.signature.get("inputs", ())]
        if task is None and model.model_kind.is_pyfunc and (not columns or form.key in columns):
            return form
        if task is None:
            raise InvalidInput(
                f"{model.name!r} is no language model. Call /serving-endpoints/{model.name}/invocations."
            )
        if task is not form and not (task.chats and form.chats):
            route = _ROUTES.get(task, "/v1/chat/completions or /v1/responses")
            raise InvalidInput(f"{model.name!r} has the task {task.value}. Call {route}.")
        return task

    def whole(self) -> Json:
        return self.in_form(self.own_answer())

    def own_answer(self) -> Json:
        """In the form of the model's own task."""
        result: Any = self._predictor.run(*self._input(streams=False))
        self._answered_by(result.release)
        return replies.own(result["predictions"], self._task)

    def _answered_by(self, release: str | None) -> None:
        """An update may have brought another kind of chat model, which has taken the request all the same."""
        self.release = release
        if release and release != self._model.release and not self._model.rollout:
            self._model = self._predictor.describe(refresh=True, call=self._call)
            self._task = self._own_task()

    def in_form(self, answer: Json) -> Json:
        name = self._model.name
        with self._blaming_the_model():
            if self._form is Task.EMBEDDINGS:
                return replies.as_embeddings(answer, name, self._body.get("encoding_format"))
            if self._form is Task.RESPONSES:
                response = replies.as_response(answer, self._task)
                output = [replies.finished_item(item) for item in response["output"]]
                return replies.with_envelope({**response, "output": output}, replies.response_envelope(name))
            bare = replies.as_chat(answer, self._task) if self._form is Task.CHAT else answer
            return replies.with_envelope(bare, replies.envelope(self._form, name))

    def streamed(self) -> Generator[Json, None, None]:
        """A model that cannot stream gives its whole answer as one chunk."""
        name = self._model.name
        with self._blaming_the_model():
            given = self._open_stream()
            if self._form is Task.RESPONSES:
                yield from events.completed(
                    events.of_whole(self.whole()) if given is None else self._events(given), name
                )
                return
            if given is None:
                whole = self.whole()
                given = iter([chunks.of_whole(whole) if self._form is Task.CHAT else whole])
            elif self._task is not self._form:
                given = chunks.from_events(events.completed(self._events(given), name))
            around = replies.envelope(self._form, name, is_chunk=True)
            for chunk in chunks.without_repeats(chunks.numbered(given)):
                yield replies.with_envelope(chunk, around)

    def close(self) -> None:
        """Stop the stream. Any thread may call it."""
        self._is_closed = True
        if self._stream:
            self._stream.close()

    def _open_stream(self) -> Iterator[Json] | None:
        if not self._model.traits.get("streams"):
            return None
        try:
            stream = self._stream = self._predictor.stream(*self._input(streams=True))
            first = [] if self._is_closed else list(itertools.islice(stream, 1))
        except CannotStream:
            return None
        self._answered_by(stream.release)
        return chunks.own(itertools.chain(first, stream if first else ()), self._task)

    def _events(self, given: Iterator[Json]) -> Iterator[Json]:
        if self._task is Task.CHAT:
            return events.from_chat(chunks.numbered(given))
        return events.from_chat_agent(given) if self._task is Task.CHAT_AGENT else given

    def _input(self, streams: bool) -> tuple[Any, Call]:
        data, params = requests.for_model(self._body, self._form, self._task, self._model, streams)
        call = dataclasses.replace(self._call, params={**(params or {}), **(self._call.params or {})} or None)
        is_batch = self._model.traits.get("takes_list") and not streams
        return [data] if is_batch else data, call

    @contextlib.contextmanager
    def _blaming_the_model(self) -> Iterator[None]:
        try:
            yield
        except TritonError:
            raise
        except (LookupError, TypeError, AttributeError) as error:
            problem = f"{type(error).__name__}: {error}"
            raise ModelFailed(f"The model's answer does not fit the task {self._task.value} ({problem}).") from error
