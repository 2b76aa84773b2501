"""Laying a model out, and again in another way if its load shows that the first does not fit."""

from __future__ import annotations

import dataclasses
import logging

from .. import layouts, options
from ..errors import CannotBatch, LoadFailed, NoBackend, Unavailable
from ..inference import spec
from ..layouts import model_config, weights
from ..layouts.base import Layout, LayoutRequest
from ..record import CONFIG, Record, content
from ..runtime import routing
from ..transports.protocol import ControlTransport
from . import candidates, checks, interfaces, locking, onnx_batching, plans, stages
from .commit import Outcome, go_live, without_response_cache
from .releases import Proposal
from .target import Target

log = logging.getLogger(__name__)


def until_live(target: Target, record: Record, proposal: Proposal) -> Outcome:
    source = proposal.source
    record = record.model_copy(update={"serial": record.serial + 1})
    request = LayoutRequest(
        name=record.name,
        release=proposal.release_id,
        source=source,
        options=options.over_model_defaults(proposal.options, source.mlmodel.get("metadata") or {}),
        server=_any_replica(target),
        sample=checks.sample(record.name, source, proposal.options, target.settings),
    )
    checks.log_is_apart(proposal.options, target.repository.location())
    while True:  # only a load can show these faults, and each is put right once
        layout = layouts.lay_out(request, proposal.flavor)
        checks.name_can_load(request, layout)
        onnx_batching.apply_default(request, layout)
        try:
            return _try(target, record, proposal, layout)
        except CannotBatch:
            if request.options.max_batch_size is not None:
                raise
            log.warning("The rows of %r are not independent, so dynamic batching is off.", record.name)
            request = dataclasses.replace(request, options=request.options.model_copy(update={"max_batch_size": 0}))
        except (NoBackend, LoadFailed) as error:
            backend = layout.details.get("backend")
            if layout.details.get("engines"):
                reason = f"it did not load with the other engines ({error.message.splitlines()[0]})"
                request = dataclasses.replace(request, no_engines=reason)
            elif backend and not request.not_native:
                request = dataclasses.replace(request, not_native=_why_not_native(backend, error))
            else:
                raise


def _any_replica(target: Target) -> ControlTransport | None:
    try:
        return target.replicas[0]
    except Unavailable:  # a name without an address, which a dry run does not mind
        return None


def _why_not_native(backend: str, error: NoBackend | LoadFailed) -> str:
    if isinstance(error, NoBackend):
        return f"the server has no {backend} backend"
    return f"it failed on the {backend} backend ({error.message.splitlines()[0]})"


def _try(target: Target, record: Record, proposal: Proposal, layout: Layout) -> Outcome:
    layout.files = without_response_cache(record.name, layout.files)
    locking.inherit(target, record, proposal.digest, proposal.release_id, layout)
    if not target.repository.shares_disk:
        weights.set_apart(layout, proposal.release_id)
    release = proposal.release(layout, target.settings.user)
    rolls_out = bool(proposal.options.rollout) and proposal.action == "update"
    rolls_out = rolls_out and candidates.can_start(target, record, layout, proposal.options.dry_run)
    if rolls_out:
        gates = {**proposal.options.of_rollout(), "tolerance": proposal.options.tolerance}
        listed = ", ".join(f"{key}={value}" for key, value in gates.items() if value is not None)
        layout.notes.append(f"Goes live only through its stages: {listed}.")
    if proposal.options.dry_run:
        if record.running_rollout:
            layout.notes.append(f"The rollout of release {record.running_rollout.candidate.id} would be aborted.")
        planned = record.model_copy(update={"releases": [release, *record.releases]})
        plan = plans.make(target, record.name, proposal.action, release, layout)
        return Outcome(planned, changed=False, interface_changes=_foreseen_changes(target, record, layout), plan=plan)
    if layout.onnx_file and layout.example is not None:
        checks.rehearse_onnx(proposal.source, layout.onnx_file, layout.example)
    for note in layout.notes:
        log.info("%s: %s", record.name, note)
    record = stages.make_way(target, record, f"An update to release {release.id} has replaced it.")
    if not rolls_out:
        return go_live(target, record, release, layout)
    record = candidates.start(target, record, release, layout)
    log.info(
        "The rollout of release %s as %r is at %s. Sync drives it, or `mlflow-triton rollout watch %s`.",
        *(release.id, record.name, routing.describe(proposal.options.stages[0]), record.name),
    )
    return Outcome(record, changed=False)


def _foreseen_changes(target: Target, record: Record, layout: Layout) -> list[str]:
    if not record.releases:
        return []
    name = record.name
    config = model_config.parse(content(layout.files, CONFIG) or b"", CONFIG)
    if not model_config.is_complete(config):
        log.warning("Triton completes the config of %r as it loads, so its interface could not be compared.", name)
        return []
    changes = interfaces.changes(
        record.live, interfaces.served(target.server, name), spec.from_stored_config(name, config)
    )
    if changes:
        log.warning("The interface of %r would change: %s.", name, "; ".join(changes))
    return changes
