"""`compile=auto`: a model in a worker, with other engines beside it. The worker checks and times them as it loads."""

from __future__ import annotations

import itertools
from typing import Any

from ..compile import exchange
from ..errors import InvalidInput, LoadFailed
from ..record import Files
from ..runtime import codec
from ..runtime.constants import ENGINE_GRAPH, ENGINE_SAMPLES, MODEL_ITSELF
from ..text import one_line
from . import compiled, pyfunc
from .base import Layout, LayoutRequest, signature

_ONEDAL = 'scikit-learn-intelex; platform_machine == "x86_64"'


def lay_out(request: LayoutRequest) -> Layout:
    logged = signature(request.source)
    reason = request.no_engines
    if not logged["inputs"] or logged["params"]:
        reason = "other engines need a signature that has inputs and no params"
    if reason:
        return _without_engines(request, [], reason)

    is_xgboost = request.source.flavors["python_function"].get("loader_module") == "mlflow.xgboost"
    manifest: dict[str, Any] = {"recipe": None, "onedal": is_xgboost, "tolerance": request.options.tolerance}
    requirements = [_ONEDAL] if is_xgboost else []
    files: Files = {}
    notes = []
    try:
        report, graph, _ = compiled.read_result(compiled.convert(request))
    except (exchange.Refused, InvalidInput, LoadFailed) as error:
        notes.append(f"compile=auto leaves onnxruntime out. {one_line(str(error).splitlines()[0])}")
    else:
        manifest["recipe"] = report["recipe"]
        files = {ENGINE_GRAPH: graph, ENGINE_SAMPLES: codec.dumps([data for data, *_ in report["references"]])}
        requirements.append("onnxruntime")
    if not requirements:
        return _without_engines(request, notes)
    try:
        layout = pyfunc.lay_out(request, pyfunc.Engines(manifest, files, requirements))
    except InvalidInput:  # under env=packed, an engine may have no wheel
        return _without_engines(request, notes, "the other engines cannot be packed")
    layout.notes += notes
    layout.details["engines"] = True
    return layout


def _without_engines(request: LayoutRequest, notes: list[str], reason: str | None = None) -> Layout:
    layout = pyfunc.lay_out(request)
    because = f", because {reason}" if reason else ""
    layout.notes += [*notes, f"compile=auto uses {MODEL_ITSELF}{because}."]
    return layout


def findings(timings: dict[str, Any]) -> list[str]:
    """What a worker has measured, in a sentence for each range of sizes and for each engine that it left out."""
    lines = [f"compile=auto leaves {name} out: {one_line(reason)}." for name, reason in timings["left_out"].items()]
    measured = list(zip(timings["chosen"], timings["sizes"], timings["seconds"]))
    first = 1
    for engine, steps in itertools.groupby(measured, key=lambda step: step[0]):
        *_, (_, size, seconds) = steps
        is_last = size == timings["sizes"][-1]
        span = f"from {_rows(first)} on" if is_last else f"from {first:,} to {_rows(2 * size)}"
        others = ", ".join(f"{name} {_ms(each)}" for name, each in seconds.items() if name != engine)
        lines.append(
            f"compile=auto uses {engine} {span}. It takes {_ms(seconds[engine])} for {_rows(size)} ({others})."
        )
        first = 2 * size + 1
    return lines if measured else [*lines, f"compile=auto uses {MODEL_ITSELF}."]


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _ms(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.2g}'):g} ms"
