"""Reaching the deployment that a caller names, and reading the request by the signature that is live."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from mlflow.exceptions import MlflowException

from ..errors import InvalidInput, NotFound, TritonError
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..llm import task_of
from ..record import OUR_FILES, check_name
from ..runtime import DataError
from ..session import Session
from .refusals import Refusal

T = TypeVar("T")
Answer = tuple[str, str | None]
"""The reply's JSON, and the release."""
_MAX_NAME_CHARS = 255  # of a folder


def call(session: Session, name: str, action: Callable[[Predictor], T]) -> T:
    """The action runs again if it has refused the request by a description that an update has outdated."""

    def attempt(predictor: Predictor) -> T:
        try:
            model = predictor.describe()
        except TritonError:
            session.drop(name)
            raise
        try:
            return action(predictor)
        except (DataError, MlflowException) as error:
            is_refusal = isinstance(error, InvalidInput) or not isinstance(error, TritonError)
            if not is_refusal or predictor.describe(refresh=True) == model:
                raise
        return action(predictor)

    if _is_for_callers(name):
        try:
            return session.with_predictor(name, attempt)
        except NotFound:
            session.drop(name)
    raise Refusal(404, f"There is no deployment {name!r}.")


def predict(session: Session, name: str, answer: Callable[[Predictor], Answer]) -> Answer:
    """An answer is dropped if its request was read by the types of an earlier release."""

    def by_live_signature(predictor: Predictor) -> Answer:
        model = predictor.describe()
        text, release = answer(predictor)
        if release == model.release or model.rollout or _reads_alike(model, predictor.describe(refresh=True)):
            return text, release
        return answer(predictor)

    return call(session, name, by_live_signature)


def _reads_alike(old: ModelSpec, new: ModelSpec) -> bool:
    """A language model's request is not cast, and its tools must not run twice."""
    return task_of(new) is not None or old.signature == new.signature


def _is_for_callers(name: str) -> bool:
    try:
        check_name(name, ours=False)
    except InvalidInput:
        return False
    return len(name) <= _MAX_NAME_CHARS and not name.lower().startswith(OUR_FILES)  # as a rollout's candidate does
