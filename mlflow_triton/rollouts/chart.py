"""The chart of a rollout's run: how the answers of the two releases differ, and how their times do."""

from __future__ import annotations

import collections
import itertools
import textwrap
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from ..runtime import latencies
from ..runtime.routing import LARGEST_DECADE, LEAST_DECADE, Stage, describe
from .evidence import Evidence
from .results import RolloutStatus

REASON_WIDTH = 160
_AGREE = "#2a78b5"
_DIFFER = "#d9622b"
_NEUTRAL = "#666666"


def draw(status: RolloutStatus, by_stage: list[tuple[Stage, Evidence]]) -> Figure:
    figure = Figure(figsize=(12, 5), layout="constrained")
    title = f"{status['name']}: {status['candidate']} beside {status['baseline']}, {status['state']}"
    figure.suptitle(title, parse_math=False)
    figure.supxlabel(textwrap.fill(status["reason"], REASON_WIDTH), fontsize=9, parse_math=False)
    answers, times = figure.subplots(1, 2, width_ratios=[3, 2])
    gaps: collections.Counter[str] = sum((evidence.gaps for _, evidence in by_stage), collections.Counter())
    _draw_gaps(answers, gaps, status["gates"]["tolerance"] or 0)
    _draw_times(times, *by_stage[-1])
    return figure


def _draw_gaps(axes: Axes, gaps: Mapping[str, int], tolerance: float) -> None:
    rows = sum(gaps.values())
    axes.set_title(f"The largest difference in each of {rows:,} rows, over all stages")
    if not rows:
        _say(axes, "No answers were compared.")
        return
    decades = range(LEAST_DECADE, LARGEST_DECADE + 1)
    counts = [gaps.get(key, 0) for key in ("equal", *map(str, decades), "other")]
    labels = ["equal", *(f"$\\leq 10^{{{each}}}$" for each in decades[:-1]), "$> 1$", "another\nlabel, shape\nor NaN"]
    colours = [_AGREE, *(_AGREE if 10.0**each <= tolerance else _DIFFER for each in decades), _DIFFER]
    bars = axes.bar(labels, [100 * count / rows for count in counts], color=colours)
    axes.bar_label(bars, [f"{count:,}" if count else "" for count in counts], fontsize=8)
    axes.tick_params(axis="x", labelsize=8)
    axes.set_xlabel(f"Blue is within tolerance={tolerance:g}. A number above 1 differs by a share of itself.")
    axes.set_ylabel("% of the rows")


def _draw_times(axes: Axes, stage: Stage, evidence: Evidence) -> None:
    axes.set_title(f"The time of an answer, at {describe(stage)}")
    if not evidence.live_steps and not evidence.candidate_steps:
        _say(axes, "No request was answered.")
        return
    lines = [("live", evidence.live_steps, _NEUTRAL), ("candidate", evidence.candidate_steps, _AGREE)]
    for label, counts, colour in (line for line in lines if line[1]):
        steps = sorted(counts)
        total = sum(counts.values())
        shares = [100 * reached / total for reached in itertools.accumulate(counts[step] for step in steps)]
        times_ms = [1e3 * latencies.seconds_of(step) for step in steps]
        axes.step(times_ms[:1] + times_ms, [0, *shares], where="post", label=label, color=colour)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("ms")
    axes.set_ylabel("% of the answers that took at most this long")
    axes.legend(loc="lower right")


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, horizontalalignment="center")
    axes.set_axis_off()
