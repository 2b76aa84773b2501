"""Reading a saved TorchScript module as text. Nothing in it is unpickled or run."""

from __future__ import annotations

import pickletools
import re
import zipfile
from pathlib import Path

MAX_READ_BYTES = 64 << 20
"""Of the code and the attributes together. The weights lie apart, and are not read."""

_ONE_TENSOR = re.compile(r"^  def forward\(\w+: [\w.]+,\s+\w+: Tensor\) -> Tensor:", re.MULTILINE)
_USES_MODE = re.compile(r"\.training\b|getattr\([^,\n]{1,200}, \"training\"")


def is_script_module(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def differs_from_pyfunc(file: Path) -> str | None:
    """Why the backend, which calls `forward` as it was saved, might not answer as pyfunc does."""
    try:
        attributes, code = _read(file)
        root, in_training = _scan(attributes)
        path, _, name = root.partition(" ")
        source = code[f"code/{path.replace('.', '/')}.py"].split(f"class {name}(Module):\n")[1].split("\nclass ")[0]
    except (ValueError, LookupError, zipfile.BadZipFile) as error:
        return f"its TorchScript file could not be examined ({error})"
    if not _ONE_TENSOR.search(source):
        return "the pytorch backend needs a forward that takes one tensor, with no default arguments, and gives one"
    if "__forward_hooks__" in source or "__forward_pre_hooks__" in source:
        return "it has hooks around forward, which the pytorch backend does not run"
    everything = "\n".join(code.values())
    # A module with its own __setstate__ restores the mode from a value that we cannot tell from the others.
    if _USES_MODE.search(everything) and (in_training or ".training = " in everything):
        return "it was saved in training mode, which the pytorch backend would keep. Call eval() before logging it"
    return None


def _read(file: Path) -> tuple[bytes, dict[str, str]]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        code = {name: entry for name, entry in entries.items() if name.startswith("code/") and name.endswith(".py")}
        if sum(entry.file_size for entry in [entries["data.pkl"], *code.values()]) > MAX_READ_BYTES:
            raise ValueError(f"its code and attributes are larger than {MAX_READ_BYTES >> 20} MB")
        return archive.read(entries["data.pkl"]), {name: archive.read(entry).decode() for name, entry in code.items()}


def _scan(attributes: bytes) -> tuple[str, bool]:
    """The root module's class, and whether any module has `training` set."""
    root, in_training = "", False
    remembered: set[object] = set()  # the pickle spells a key once, and refers to it by number after that
    after_key = False
    for operation, argument, _ in pickletools.genops(attributes):
        if operation.name.endswith("BINPUT"):
            if after_key:
                remembered.add(argument)
            continue
        if operation.name == "GLOBAL":
            root = root or str(argument)
        in_training = in_training or (after_key and operation.name == "NEWTRUE")
        after_key = argument in remembered if operation.name.endswith("BINGET") else argument == "training"
    return root, in_training
