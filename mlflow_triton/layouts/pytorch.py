"""The `pytorch` flavor: a TorchScript file on Triton's pytorch backend.

The file is read as text. Nothing in it is unpickled or run.
"""

from __future__ import annotations

import pickletools
import re
import zipfile
from pathlib import Path

from . import native
from .base import Layout, LayoutRequest, NeedsWorker

MAX_READ_BYTES = 64 << 20
"""The limit on the code and the attributes together. The weights are stored apart, and are not read."""

_ONE_TENSOR = re.compile(r"^  def forward\(\w+: [\w.]+,\s+\w+: Tensor\) -> Tensor:", re.MULTILINE)
_USES_MODE = re.compile(r"\.training\b|getattr\([^,\n]{1,200}, \"training\"")


def lay_out(request: LayoutRequest) -> Layout:
    file = request.source.under(request.source.flavors["pytorch"].get("model_data", "data")).get("model.pth")
    if not file or not _is_script_module(file):
        raise NeedsWorker(
            "the pytorch backend takes only a ScriptModule that was logged with serialization_format='pickle'"
        )
    _check_forward(file)
    takes = native.only_tensor(request, "inputs", "INPUT__0")
    gives = native.only_tensor(request, "outputs", "OUTPUT__0")
    if {takes.datatype, gives.datatype} & {"BYTES", "UINT16", "UINT32", "UINT64"}:
        raise NeedsWorker("the pytorch backend lacks a type of its signature")
    config = native.config(request, "pytorch", "model.pt", [takes], [gives])
    return native.layout(request, config, native.array_recipe(takes, gives), {"model.pt": file})


def _is_script_module(file: Path) -> bool:
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _check_forward(file: Path) -> None:
    """Raise if the backend, which calls `forward` as it was saved, might not answer as pyfunc does."""
    try:
        attributes, code = _read(file)
        root, in_training = _scan(attributes)
        module, _, class_name = root.partition(" ")
        module_code = code[f"code/{module.replace('.', '/')}.py"]
        class_code = module_code.split(f"class {class_name}(Module):\n")[1].split("\nclass ")[0]
    except (ValueError, LookupError, zipfile.BadZipFile) as error:
        raise NeedsWorker(f"its TorchScript file could not be examined ({error})") from error
    if not _ONE_TENSOR.search(class_code):
        raise NeedsWorker(
            "the pytorch backend needs a forward that takes one tensor, with no default arguments, and gives one"
        )
    if "__forward_hooks__" in class_code or "__forward_pre_hooks__" in class_code:
        raise NeedsWorker("it has hooks around forward, which the pytorch backend does not run")
    all_code = "\n".join(code.values())
    # A module with its own __setstate__ restores the mode from a value that we cannot tell from the others.
    if _USES_MODE.search(all_code) and (in_training or ".training = " in all_code):
        raise NeedsWorker(
            "it was saved in training mode, which the pytorch backend would keep. Call eval() before logging it"
        )


def _read(file: Path) -> tuple[bytes, dict[str, str]]:
    """The pickle of the module's attributes, and the text of each of its code files."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        code = {name: entry for name, entry in entries.items() if name.startswith("code/") and name.endswith(".py")}
        if sum(entry.file_size for entry in [entries["data.pkl"], *code.values()]) > MAX_READ_BYTES:
            raise ValueError(f"its code and attributes are larger than {MAX_READ_BYTES >> 20} MB")
        return archive.read(entries["data.pkl"]), {name: archive.read(entry).decode() for name, entry in code.items()}


def _scan(attributes: bytes) -> tuple[str, bool]:
    """The root module's class, and whether any module has `training` set."""
    root = ""
    in_training = False
    after_key = False
    key_numbers: set[object] = set()  # the pickle spells a key once, and refers to it by number after that
    for operation, argument, _ in pickletools.genops(attributes):
        if operation.name.endswith("BINPUT"):
            if after_key:
                key_numbers.add(argument)
            continue
        if operation.name == "GLOBAL":
            root = root or str(argument)
        in_training = in_training or (after_key and operation.name == "NEWTRUE")
        after_key = argument in key_numbers if operation.name.endswith("BINGET") else argument == "training"
    return root, in_training
