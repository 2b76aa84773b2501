"""The registry's aliases and tags for many models in a few calls. One call for each would take a pass seconds."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import mlflow
from mlflow.exceptions import MlflowException

from .registry import Registry

FROM_MODELS = 10
"""For fewer, a call for each is as quick."""
MODELS_A_PAGE = 1000
WANTED_FOR_A_PAGE = 50
"""A page takes about as long as this many calls, which bounds the time spent on a large registry."""
NAMES_A_SEARCH = 40
VERSIONS_A_MODEL = 10
_NAME = re.compile(r"models:/([\w. -]+)[@/]")


class Listing:
    """What it lacks must be asked for. It is read when first needed, and then grows old."""

    def __init__(self, registry: Registry, uris: Iterable[str]) -> None:
        self._registry = registry
        names = {found[1] for found in map(_NAME.match, uris) if found}
        self._names = sorted(names) if len(names) >= FROM_MODELS else []

    def resolved(self, uri: str) -> str | None:
        """The version that an alias, a stage or `latest` names."""
        return self._versions.get(uri) if self._names and not uri.rpartition("/")[2].isdigit() else None

    def tags(self, uri: str) -> dict[str, str] | None:
        return self._tags.get(uri)

    def _search(self, call: Callable[[mlflow.MlflowClient], Any]) -> Any:
        try:
            return self._registry.ask(lambda: call(mlflow.MlflowClient()))
        except MlflowException:  # not every registry has these searches, or allows them
            return None

    @functools.cached_property
    def _versions(self) -> dict[str, str]:
        found, unseen, token = {}, set(self._names), None
        for _ in range(1 + len(self._names) // WANTED_FOR_A_PAGE):
            page = self._search(functools.partial(_models, token=token))
            for model in page or ():
                unseen.discard(model.name)
                base = f"models:/{model.name}"
                found.update({f"{base}@{alias}": f"{base}/{version}" for alias, version in model.aliases.items()})
                for each in sorted(model.latest_versions or (), key=lambda each: int(each.version)):
                    found[f"{base}/{each.current_stage}"] = found[f"{base}/latest"] = f"{base}/{each.version}"
            token = page and page.token
            if not (token and unseen):
                break
        return found

    @functools.cached_property
    def _tags(self) -> dict[str, dict[str, str]]:
        found = {}
        for start in range(0, len(self._names), NAMES_A_SEARCH):
            versions = self._search(functools.partial(_newest, names=self._names[start : start + NAMES_A_SEARCH]))
            if versions is None:
                break
            found.update({f"models:/{each.name}/{each.version}": each.tags for each in versions})
        return found


def _models(client: mlflow.MlflowClient, token: str | None) -> Any:
    return client.search_registered_models(max_results=MODELS_A_PAGE, page_token=token)


def _newest(client: mlflow.MlflowClient, names: list[str]) -> Any:
    listed = ", ".join(f"'{name}'" for name in names)  # _NAME lets no quote through
    return client.search_model_versions(f"name IN ({listed})", max_results=VERSIONS_A_MODEL * len(names))
