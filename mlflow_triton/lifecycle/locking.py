"""Giving every replica the packages that the first has resolved, by adding its lock to the release."""

from __future__ import annotations

import json
import time

from ..errors import LoadFailed
from ..layouts import pyfunc
from ..layouts.base import Layout
from ..record import Files, Record, Release, deployment_of
from ..runtime import REQUEST, RESPONSE
from ..runtime.constants import ASKS_ENVIRONMENT
from ..runtime.environments import locks
from ..runtime.environments.needs import Needs
from ..transports import tensors
from ..transports.protocol import CONTROL_TIMEOUT_S, ControlTransport, Json, Request
from . import kept
from .digests import files_digest, fingerprint_of
from .target import Target


def lock_path(release: str) -> str:
    return f"1/{release}/{locks.FILE}"


def inherit(target: Target, record: Record, digest: str, release: str, layout: Layout) -> None:
    """An update that changes only options keeps the live release's packages, unless it requires others."""
    if not record.releases or record.live.digest != digest or "environment" not in layout.details:
        return
    lock = target.repository.read(record.name, lock_path(record.live.id))
    manifest = target.repository.read(record.name, pyfunc.manifest_path(record.live.id))
    needs = _needs(layout.files, release)
    if not (lock and manifest and needs) or json.loads(manifest).get("needs") != needs:
        return
    if json.loads(lock)["conda"] or not Needs(**needs).missing_without_conda():  # the server may have got conda since
        layout.files[lock_path(release)] = lock


def after_load(target: Target, replica: ControlTransport, model: str, release: Release, files: Files) -> Release:
    """The release with its lock. `model` is the name under which the replica has just loaded it from `files`."""
    if "environment" not in release.details:
        return release
    found = _ask(target, replica, model)
    if release.details["environment"] is None:
        release = release.model_copy(update={"details": {**release.details, "environment": found["identity"]}})
        if found["lock"] and lock_path(release.id) not in files:
            release = _with_lock(target, model, release, files, found["lock"])
    if release.details["environment"] != found["identity"]:
        raise LoadFailed(
            f"Triton at {replica.address} has other packages for {deployment_of(model)!r} than its lock names. It may "
            "not have seen that file yet. Run the command again."
        )
    return release


def _with_lock(target: Target, model: str, release: Release, files: Files, lock: str) -> Release:
    added: Files = {lock_path(release.id): lock.encode()}
    kept.extend(target, deployment_of(model), release, files, added)
    target.repository.put(model, added)
    if not json.loads(lock)["conda"]:
        pyfunc.warn_of_conda(Needs(**_needs(files, release.id)), "the server has no micromamba or conda to use")
    whole = {**files, **added}
    digests = {"fingerprint": fingerprint_of(release.id, whole), "files_digest": files_digest(whole)}
    return release.model_copy(update=digests)


def _needs(files: Files, release: str) -> Json:
    return pyfunc.manifest_of(files, release).get("needs", {})


def _ask(target: Target, replica: ControlTransport, model: str) -> Json:
    question = [tensors.from_message(REQUEST, [ASKS_ENVIRONMENT])]
    request = Request(model, question, CONTROL_TIMEOUT_S, outputs={RESPONSE: {}})
    reply = target.server.only(replica).infer(request, time.monotonic() + target.settings.timeout)[RESPONSE].array
    assert reply is not None  # it is too small for shared memory
    return json.loads(reply.item())["predictions"]
