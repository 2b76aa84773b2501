"""Which release scores a transform's rows. Most replies do not say, so the server is asked before and after."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from mlflow.exceptions import MlflowException

from ..errors import InvalidState
from ..inference.predictor import Predictor
from ..inference.spec import ModelSpec
from ..layouts import model_config
from ..session import Session
from ..transports.protocol import Address, Transport

T = TypeVar("T")

MAX_ATTEMPTS = 10


class Load(NamedTuple):
    """What a replica has loaded."""

    release: str
    mark: str | None
    """New at each load, so it also shows an update that was rolled back."""


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class Replicas:
    """Gives work to one replica at a time, since replicas serve different releases during a change."""

    def __init__(self, session: Session, name: str) -> None:
        self._session = session
        self._name = name
        self.has_seen_rollout = False
        self._by_address: dict[Address, Predictor] = {}

    def describe(self) -> ModelSpec:
        self._session.server()  # follows the embedded server to its new port after a restart
        return self._describe(self._session.predictor(self._name))

    def _describe(self, predictor: Predictor) -> ModelSpec:
        model = predictor.describe(refresh=True)
        self.has_seen_rollout |= model.rollout is not None
        return model

    def live_release(self) -> str:
        _, load = self._next()
        return load.release

    def on_one_release(self, work: Callable[[Predictor], T]) -> tuple[T, str]:
        """The result, and the release that gave all of it. Work that a load interrupts is done again."""

        def is_unchanged(predictor: Predictor, before: Load, attempt: int) -> bool:
            after = self._load(predictor)
            # Behind a load balancer the marks can differ each time, since they are those of other servers.
            return after == before or (attempt > 1 and after.release == before.release)

        for attempt in range(MAX_ATTEMPTS):
            predictor, before = self._next()
            try:
                result = work(predictor)
            except MlflowException:
                if is_unchanged(predictor, before, attempt):
                    raise
            else:
                if is_unchanged(predictor, before, attempt):
                    return result, before.release
        raise InvalidState(f"{self._name!r} was loaded anew during each of {MAX_ATTEMPTS} attempts at the same rows.")

    def _next(self) -> tuple[Predictor, Load]:
        """The next replica that answers, and what it serves."""

        def ask(predictor: Predictor) -> tuple[Predictor, Load]:
            return predictor, self._load(predictor)

        def ask_replica(replica: Transport) -> tuple[Predictor, Load]:
            if replica.address not in self._by_address:
                self._by_address[replica.address] = Predictor(server.only(replica), self._name, avoids_canaries=True)
            return ask(self._by_address[replica.address])

        server = self._session.server()  # follows the embedded server to its new port after a restart
        return server.call(ask_replica) if server.has_replicas else ask(self._session.predictor(self._name))

    def _load(self, predictor: Predictor) -> Load:
        model = self._describe(predictor)
        if model.release:
            return Load(model.release, model_config.parameter(model.config, model_config.LOAD))
        with contextlib.suppress(MlflowException):  # a user's own config loses its mark at a restart
            return Load(self._session.target().existing(self._name).live.id, None)
        config = dict(model.config)
        with contextlib.suppress(MlflowException):
            config["versions"] = predictor.server.call(lambda replica: replica.metadata(self._name)).get("versions")
        return Load(f"config-{digest(config)[:8]}", None)
