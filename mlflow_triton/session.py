"""What one client holds open: its server, its repository and its callers of models."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

from . import embedded, logs
from .errors import InvalidInput, InvalidState, Unavailable
from .inference.predictor import Predictor
from .lifecycle.target import Target
from .record import check_name
from .repositories import Repository, open_repository
from .settings import Settings
from .transports import Server
from .transports.addresses import LOCAL_TARGET, Address, address_text, parse_target

log = logging.getLogger(__name__)
logs.show_unless_configured()
T = TypeVar("T")


class Session:
    """Everything is opened on first use, and again after `close`."""

    def __init__(self, uri: str, settings: Settings | None = None, *, avoids_canaries: bool = False) -> None:
        if not isinstance(uri, str) or not isinstance(settings, Settings | None):
            raise InvalidInput('Give a target and then Settings, as in TritonPlugin("triton", Settings(token=...)).')
        self.settings = settings or Settings()
        self._uri = uri
        self._addresses = parse_target(uri, self.settings.url)
        self.label = ",".join(map(str, self._addresses)) if self._addresses else LOCAL_TARGET
        self._avoids_canaries = avoids_canaries
        self._server: Server | None = None
        self._repositories: dict[int, Repository] = {}  # by process, since boto3's connections must not cross a fork
        self._predictors: dict[tuple[str, str, str | None], Predictor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same server and repository, whatever its own variables say."""
        uri = LOCAL_TARGET if self._addresses is None else self.portable_target()
        return Session, (uri, self.settings.model_copy(update=self.settings.model_dump(include={"model_repo", "home"})))

    def server(self) -> Server:
        """For `triton:/local`, this starts the server if it is not running."""
        warn_of_rival_plugins()
        home = self.settings.home
        addresses = embedded.with_key(home, self._addresses or [embedded.ensure_running(home).address])
        server = self._server
        if server is None or server.addresses[0] != addresses[0]:
            server = Server(addresses, self.settings)
            self._server, self._predictors = server, {}
        return server

    def _has_moved(self, server: Server) -> bool:
        """Whether the embedded server has been started again since `server` was opened. It is started if need be."""
        return self._addresses is None and self.server() is not server

    def target(self) -> Target:
        if self._addresses is None:
            repository = open_repository(str(embedded.repository(self.settings.home)), self.settings)
            return Target(self.server(), repository, self.label, embedded.log_file(self.settings.home))
        if not self.settings.model_repo:
            raise InvalidState(
                "This needs the model repository. Set TRITON_MODEL_REPO to the folder or bucket that the server at "
                f"{self._addresses[0]} reads, or use the target {LOCAL_TARGET}, which has its own."
            )
        repository = self._repositories.get(os.getpid()) or open_repository(self.settings.model_repo, self.settings)
        self._repositories[os.getpid()] = repository
        return Target(self.server(), repository, self.label)

    def predictor(self, name: str, version: str | int | None = None, model_uri: str | None = None) -> Predictor:
        key = (name, "" if version is None else str(version), model_uri)
        predictor = self._predictors.get(key) if isinstance(name, str) else None
        if predictor is None:
            check_name(name, ours=False)
            predictor = Predictor(self.server(), *key, avoids_canaries=self._avoids_canaries)
            self._predictors[key] = predictor
        return predictor

    def with_predictor(
        self,
        name: str,
        action: Callable[[Predictor], T],
        version: str | int | None = None,
        model_uri: str | None = None,
    ) -> T:
        """The action runs again if it has failed because the embedded server has moved."""
        predictor = self.predictor(name, version, model_uri)
        try:
            return action(predictor)
        except Unavailable:
            if not self._has_moved(predictor.server):
                raise
        return action(self.predictor(name, version, model_uri))

    def drop(self, name: str) -> None:
        """For a name that the server lacks. A gateway's callers can make up any number of them."""
        self._predictors.pop((name, "", None), None)

    def forget(self, name: str) -> None:
        """Drop what is cached about a model that has just been changed."""
        for predictor in list(self._predictors.values()):
            if predictor.name == name:
                predictor.forget()

    def portable_target(self) -> str:
        if self._addresses is None:
            return f"triton://{self.server().replicas[0].address}"
        return f"triton://{address_text(self._uri, self.settings.url)}"

    def close(self) -> None:
        server = self._server
        self._server, self._predictors = None, {}
        if server:
            server.close()
        repository = self._repositories.pop(os.getpid(), None)
        if repository:
            repository.close()


def from_first_version(state: dict[str, Any]) -> Session:
    """The session of a client that version 1.0 pickled."""
    texts = []
    for stored in state["_addresses"] or ():
        login = f"{quote(stored.login, safe=':')}@" if stored.login else ""
        texts.append(str(Address(**vars(stored))).replace("://", f"://{login}", 1))
    uri = f"triton://{','.join(texts)}" if texts else LOCAL_TARGET
    return Session(uri, Settings(model_repo=state["_repository"] or None, home=state["_home"]))


@functools.cache
def warn_of_rival_plugins() -> None:
    for entry in importlib.metadata.entry_points(group="mlflow.deployments", name="triton"):
        package = entry.dist.name if entry.dist else entry.value
        if entry.value != f"{__package__}.deployments" or package.replace("_", "-") != "mlflow-triton":
            log.warning(
                "The package %s also claims the target 'triton', and MLflow picks one of us without saying so. "
                "Run `pip uninstall %s`, then install mlflow-triton again.",
                package,
                package,
            )
