"""The serving figures, as a chart of multiples of MLServer's best speed."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Row, multiple

# The background is clear, so each colour must show on both white and near black.
_INK = "#767d86"
_OURS = "#2f81f7"
_COMPILED = "#2da44e"
_FASTAPI = "#9aa1a9"
_STYLE = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "speed",  # the same figures give the same file
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
}


def _bars(row: Row, rows: list[Row]) -> list[tuple[str, str, float]]:
    """The label, colour and speed of each bar for one piece of work."""
    compiled = [each for each in rows if (each.model, each.size, each.option) == (row.model, row.size, "compile=auto")]
    return [
        ("mlflow-triton", _OURS, row.ours),
        *[("with compile=auto", _COMPILED, each.ours) for each in compiled],
        ("FastAPI by hand", _FASTAPI, row.fastapi),
    ]


@matplotlib.rc_context(_STYLE)
def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8.5, 8), layout="constrained")
    axes = figure.subplots()
    ticks = {}
    legend = {}
    position = 0
    for row in rows:
        if row.option:
            continue
        bars = _bars(row, rows)
        ticks[f"{row.model}, {row.size}"] = position + (len(bars) - 1) / 2
        for label, colour, speed in bars:
            ratio = speed / row.mlserver
            # Bars start at MLServer's speed, on a log scale, so half as fast looks as large as twice as fast.
            legend[label] = axes.barh(position, ratio - 1, left=1, height=0.85, color=colour)
            axes.bar_label(legend[label], [multiple(ratio)], padding=3, fontsize=8.5)
            position += 1
        position += 1

    axes.set_xscale("log")
    low, high = axes.dataLim.intervalx
    axes.set_xlim(low / 1.5, high * 1.5)
    axes.set_ylim(position - 1, -1)
    axes.axvline(1, color=_INK, linewidth=1)
    axes.minorticks_off()
    axes.set_xticks([1], ["MLServer's best"])
    axes.set_yticks(list(ticks.values()), list(ticks))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    legend["FastAPI by hand"] = legend.pop("FastAPI by hand")  # last, as in each group of bars
    title = "Speed as a multiple of MLServer's best set-up (log scale, further right is faster)"
    figure.legend(legend.values(), legend, title=title, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, transparent=True, metadata={"Date": None})
