"""Running the sidecar."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Response
from mlflow.exceptions import MlflowException

from .. import listening, pruning
from ..errors import InvalidInput, TimedOut, Unavailable, translated
from ..lifecycle import control
from ..lifecycle.target import Target
from ..session import Session
from ..transports import connect, discovery
from ..transports.addresses import parse_target
from ..transports.protocol import Address
from ..transports.replicas import once_more_if_lost
from ..transports.schemes import require_control
from . import verdict
from .loads import Loads

log = logging.getLogger(__name__)

TICK_S = 0.5
UNREADY_INTERVAL_S = 2.0
PEER_TIMEOUT_S = 5.0
PEERS_REMEMBERED_S = 15.0
"""Longer than a peer or a resolver may fail to answer, without anything having changed."""
PRUNE_INTERVAL_S = 3600.0


@translated
def serve(
    target_uri: str, peers: str, listen: str, interval_s: float, patience_s: float, stop: threading.Event
) -> None:
    with contextlib.closing(Session(target_uri)) as session:
        target = session.target()
        if target.server.has_replicas:
            raise InvalidInput("A sidecar belongs to one replica. Give its address alone, and the others as --peers.")
        sidecar = _Sidecar(target, parse_target("triton", peers) or [], patience_s)
        threading.Thread(target=_prune_now_and_then, args=(target, stop), daemon=True).start()
        with listening.in_background(sidecar.application(), listen):
            sidecar.run(interval_s, stop)


class _Sidecar:
    """Once it is ready, it stays so until Triton stops. A fault that hits every replica then takes none away."""

    def __init__(self, target: Target, peers: list[Address], patience_s: float) -> None:
        self._target = target
        (self._replica,) = target.server.controlled()
        self._peers = peers
        self._patience_s = patience_s
        self._loads = Loads(target)
        self._obstacle: str | None = "Triton has not started."
        self._waits_since: float | None = None
        self._has_served = False
        self._seen_at_peers: dict[str, float] = {}
        self._last_error = ""

    def application(self) -> FastAPI:
        application = listening.new_application()

        @application.get("/ready")
        def ready() -> Response:
            obstacle = self._obstacle
            return Response(f"{obstacle or 'ready'}\n", 503 if obstacle else 200, media_type="text/plain")

        return application

    def run(self, interval_s: float, stop: threading.Event) -> None:
        due = 0.0
        with contextlib.closing(self._loads):
            while not stop.wait(TICK_S):
                if self._has_stopped():
                    self._start_over()
                    due = 0.0
                elif time.monotonic() >= due or self._loads.has_news():
                    self._make_pass()
                    due = time.monotonic() + (min(UNREADY_INTERVAL_S, interval_s) if self._obstacle else interval_s)

    def _has_stopped(self) -> bool:
        try:
            once_more_if_lost(lambda: self._replica.ready(PEER_TIMEOUT_S))
        except TimedOut:  # it may only be busy, and has a liveness probe of its own
            return False
        except Unavailable:
            return True
        return False

    def _start_over(self) -> None:
        self._say("Triton is not running.")
        self._waits_since = None
        self._has_served = False
        self._loads.gaps.clear()

    def _say(self, obstacle: str | None) -> None:
        if obstacle != self._obstacle:
            total, where = len(self._loads.deployments), self._target.repository.location()
            ready = f"Ready, with {total - len(self._loads.gaps)} of the {total} deployments in {where}."
            log.info("%s", f"Not ready. {obstacle}" if obstacle else ready)
        self._obstacle = obstacle

    def _make_pass(self) -> None:
        try:
            self._compare()
            self._last_error = ""
        except MlflowException as error:  # an outage of the repository takes no ready replica away
            if self._obstacle:
                self._say(error.message)
            elif error.message != self._last_error:
                log.warning("%s", error.message)
            self._last_error = error.message

    @translated
    def _compare(self) -> None:
        loads = self._loads
        is_serving = bool(control.loaded(self._replica))
        if self._has_served and not is_serving:  # it may have restarted between two ticks
            self._obstacle = "Triton serves nothing."
            self._waits_since = None
        self._has_served = is_serving
        peers = self._ask_peers() if self._obstacle else []
        now = time.monotonic()
        self._seen_at_peers.update(dict.fromkeys(set().union(*peers), now))
        served = {name for name, seen in self._seen_at_peers.items() if now - seen <= PEERS_REMEMBERED_S}
        loads.compare(first=served)
        if self._obstacle:
            if self._waits_since is None or served & {name for name, gap in loads.gaps.items() if gap.error}:
                self._waits_since = now
            has_patience = now - self._waits_since < self._patience_s
            found = verdict.obstacles(loads.gaps, len(loads.deployments), served, has_patience)
            self._say("\n".join(f"{name}: {reason}" for name, reason in found.items()) or None)
        if orphans := loads.orphans():
            self._unload_deleted(orphans, peers or self._ask_peers())

    def _unload_deleted(self, orphans: set[str], peers: list[set[str]]) -> None:
        """If most replicas serve a model, nobody has deleted it: the repository has lost it, and ours may be needed."""
        for model in orphans:
            if peers and 2 * sum(model not in served for served in peers) >= len(peers):
                self._loads.unload(model)

    def _ask_peers(self) -> list[set[str]]:
        """The models of each ready replica that answers."""

        def ask(address: Address) -> set[str] | None:
            with contextlib.closing(require_control(connect(address, self._target.settings))) as peer:
                try:
                    return control.loaded(peer, PEER_TIMEOUT_S)
                except (Unavailable, TimedOut):
                    return None

        found = []
        for peer in self._peers:
            with contextlib.suppress(Unavailable):  # some resolvers fail for a name that has no address yet
                found += discovery.look_up(peer)
        with ThreadPoolExecutor(16) as pool:
            return [served for served in pool.map(ask, found) if served is not None]


def _prune_now_and_then(target: Target, stop: threading.Event) -> None:
    while not stop.wait(PRUNE_INTERVAL_S):
        try:
            pruned = pruning.prune([target.repository])
        except (MlflowException, OSError) as error:
            log.warning("The cache was not pruned. %s", error)
        else:
            if pruned.environments or pruned.download_bytes:
                log.info("%s", pruned.describe(dry_run=False))
