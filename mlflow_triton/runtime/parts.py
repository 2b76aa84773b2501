"""Where the large parts of a pyfunc release lie. In a bucket they lie beside it, so that releases can share them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

MODEL = "model"
WHEELS = "wheels"
ENGINES = "engines"


def folder(release: Path, manifest: dict[str, Any], part: str) -> Path:
    beside = manifest.get("parts", {}).get(part)
    return release.parent / beside if beside else release / part
