"""The model folder of a streamer, the model that is loaded beside a deployment that can stream."""

from __future__ import annotations

import hashlib
from pathlib import Path

from .. import runtime
from ..record import CONFIG, Files
from ..runtime.constants import REQUEST_ID
from . import model_config

ENTRY = "1/model.py"
_CODE = Path(runtime.__file__).with_name("streamer.py")


def mark() -> str:
    """It stands in the place of a release's id, and changes with the code."""
    return f"streamer-{hashlib.sha256(_CODE.read_bytes()).hexdigest()[:8]}"


def files() -> Files:
    """The first of them is a whole model by itself."""
    text = {"data_type": "TYPE_STRING", "dims": [1]}
    config = model_config.new(
        backend="python",
        input=[{"name": runtime.REQUEST, **text}, {"name": REQUEST_ID, "optional": True, **text}],
        output=[{"name": runtime.RESPONSE, **text}],
        instance_group=[{"kind": "KIND_CPU"}],
        model_transaction_policy={"decoupled": True},
    )
    model_config.set_parameters(config, {model_config.RELEASE: mark()})
    return {ENTRY: _CODE, CONFIG: model_config.dumps(config)}
