"""Building a release's entry in the record, and finding the one that a rollback names."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Literal

from .. import layouts, sources
from ..errors import InvalidInput, NotFound
from ..layouts import traits
from ..layouts.base import Layout
from ..options import Options
from ..record import CONFIG, EarlierChange, Record, Release, Rollout, now
from ..sources import Source
from .digests import files_digest, fingerprint_of

KEPT_CHANGES = 20


class Proposal:
    """A model and its options, as a create or an update asks for them."""

    def __init__(
        self, action: Literal["create", "update"], record: Record, source: Source, flavor: str | None, chosen: Options
    ) -> None:
        if flavor is None and record.releases and record.live.requested_flavor in source.flavors:
            flavor = record.live.requested_flavor
        self.action = action
        self.source = source
        self.options = chosen
        self.digest = _digest(source, chosen)
        self.release_id = f"r{record.serial + 1}-{self.digest.removeprefix('sha256:')[:8]}"
        self.flavor = layouts.choose_flavor(source, flavor)
        self.requested_flavor = self.flavor if flavor else None
        self.typed_uri = sources.public(source.pinned.typed)
        self.resolved_uri = sources.public(source.pinned.uri)

    def matches(self, release: Release) -> bool:
        return (
            release.digest == self.digest
            and release.flavor == self.flavor
            and release.resolved_uri == self.resolved_uri
            and Options(**release.options).effective() == self.options.effective()
            # A worker of an earlier version cannot stream, and its config has no traits.
            and ("python" not in release.details or release.details.get("traits", {}) == traits.of(self.source))
        )

    def continues(self, running: Rollout) -> bool:
        """Whether it asks for the rollout that is running, though maybe with other gates."""
        return self.matches(running.candidate) and self.options.rollout == running.candidate.options["rollout"]

    def as_given(self) -> dict[str, Any]:
        """The fields of a release that it matches, in which it can still differ."""
        return {"mlflow_model_uri": self.typed_uri, "options": self.options.stored()}

    def release(self, layout: Layout, user: str) -> Release:
        """Everything but the interface, which only the loaded model tells."""
        own_config = {"config_digest": config_digest(self.options)} if self.options.config else {}
        return Release(
            id=self.release_id,
            mlflow_model_uri=self.typed_uri,
            flavor=self.flavor,
            requested_flavor=self.requested_flavor,
            resolved_uri=self.resolved_uri,
            model_version=self.source.pinned.version,
            model_id=self.source.mlmodel.get("model_id"),
            digest=self.digest,
            options=self.options.stored(),
            deployed_at=now(),
            deployed_by=user,
            action=self.action,
            generated=layout.generated,
            fingerprint=fingerprint_of(self.release_id, layout.files),
            files_digest=None if self.options.dry_run else files_digest(layout.files),
            details={**layout.details, **own_config},
        )


def _digest(source: Source, chosen: Options) -> str:
    files = layouts.files_read(source)
    if chosen.config and Path(chosen.config).is_file():
        files["/config"] = Path(chosen.config)
    return sources.digest(files)


def config_digest(chosen: Options) -> str | None:
    """Of the file that the option `config` names, so that sync notices an edit."""
    return sources.digest({CONFIG: Path(chosen.config)}) if chosen.config and Path(chosen.config).is_file() else None


def restored(release: Release, user: str) -> Release:
    """A kept release, as a rollback makes it live again."""
    before = EarlierChange(action=release.action, deployed_at=release.deployed_at, deployed_by=release.deployed_by)
    earlier = [before, *release.earlier_changes][:KEPT_CHANGES]
    return release.model_copy(
        update={"action": "rollback", "deployed_at": now(), "deployed_by": user, "earlier_changes": earlier}
    )


def edited_by_hand(record: Record) -> Release:
    """The live release after someone has changed its files, as a release of its own."""
    unknown = dict.fromkeys(("fingerprint", "digest", "files_digest", "deployed_by"))
    found = {"id": f"r{record.serial}-found", "action": "found", "generated": False}
    return record.live.model_copy(update={**unknown, **found, "interface": {}, "earlier_changes": []})


def find(record: Record, wanted: str | int | None) -> Release:
    """The kept release with this id, or the one last live with this registry version or this `models:` URI."""
    if wanted is None:
        if len(record.releases) < 2:
            raise NotFound(f"{record.name!r} has no earlier release. It has {_listed(record)}.")
        return record.releases[1]
    wanted = str(wanted).strip()
    by_id = [release for release in record.releases if wanted in (release.id, release.id.partition("-")[0])]
    if len(by_id) == 1:
        return by_id[0]
    number = re.fullmatch(r"[vV]?0*([0-9]+)", wanted)
    if not number and not wanted.startswith("models:"):
        raise NotFound(f"{record.name!r} has no release {wanted!r}. It has {_listed(record)}.")
    unedited = [release for release in record.releases if not release.is_found]
    found = [each for each in unedited if (each.model_version == number[1] if number else each.resolved_uri == wanted)]
    if not found:
        what = f"version {number[1]}" if number else sources.public(wanted)
        raise NotFound(
            f"{record.name!r} keeps no release of {what}. It has {_listed(record)}. To go to any other version, "
            "deploy it from the registry."
        )
    models = sorted({str(release.resolved_uri) for release in found})
    if len(models) > 1:
        raise InvalidInput(f"Version {wanted} could mean {' or '.join(models)}. Name one of these.")
    return found[0]


def _listed(record: Record) -> str:
    return ", ".join(f"{each.id} ({each.uri})" for each in record.releases)
