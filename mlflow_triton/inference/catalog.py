"""The models that a server has loaded, for callers that have neither its repository nor the right to manage it."""

from __future__ import annotations

import contextlib

from ..errors import NotFound
from ..record import OUR_FILES
from ..transports import Server
from ..transports.protocol import CONTROL_TIMEOUT_S
from ..transports.schemes import require_control
from .remote import RemoteModel
from .spec import ModelSpec


def served(server: Server) -> list[ModelSpec]:
    """The statistics name them. The repository's index is restricted together with the load calls."""
    entries = server.call(lambda replica: require_control(replica).statistics(CONTROL_TIMEOUT_S))
    models = []
    for name in sorted({each["name"] for each in entries if not each["name"].startswith(OUR_FILES)}):
        with contextlib.suppress(NotFound):  # it has just been deleted
            models.append(RemoteModel(server, name).describe())
    return models
