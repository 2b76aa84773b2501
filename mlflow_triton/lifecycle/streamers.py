"""The streamer of a deployment. It stays for as long as a kept release can stream, so that no update cuts a stream."""

from __future__ import annotations

from ..layouts import streamer
from ..record import CONFIG, STREAMER, Release, content, side_name
from . import control, sides
from .stubs import Stubs
from .target import Target


def can_stream(release: Release) -> bool:
    return bool(release.details.get("traits", {}).get("streams"))


def ensure(target: Target, name: str, timeout_s: float) -> None:
    """Have every replica serve it. The caller holds the deployment's lock."""
    repository, model, files = target.repository, side_name(name, STREAMER), streamer.files()
    if not repository.files(model):
        repository.add_side(model, files)
    elif repository.read(model, streamer.ENTRY) != content(files, streamer.ENTRY) or not repository.read(model, CONFIG):
        repository.put(model, files)
    config = control.marked(model, streamer.mark(), content(files, CONFIG))
    for replica in target.replicas:
        is_current = control.serves(replica, model) == streamer.mark()
        if not is_current or Stubs(replica.address).dead(control.live_config(replica, model)):
            control.load(target, replica, config, timeout_s)


def remove(target: Target, name: str, timeout_s: float) -> None:
    model = side_name(name, STREAMER)
    if target.repository.files(model):
        sides.remove(target, model, timeout_s, is_final=True)
