"""The serving figures, as a Markdown table for docs/speed.md."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One piece of work. The speeds are requests a second, which for a single caller is one over the median time."""

    model: str
    size: str
    option: str | None  # None for the default options
    under_load: bool
    ours: float
    mlserver: float
    setup: str  # MLServer's best
    fastapi: float


def multiple(ratio: float) -> str:
    if ratio < 1:
        return f"{ratio:.2f}x"  # so that 0.96 does not pass for a tie
    return f"{ratio:.1f}x" if ratio < 10 else f"{ratio:.0f}x"


def _figure(speed: float, under_load: bool) -> str:
    if under_load:
        return f"{speed:,.0f} requests/s"
    milliseconds = 1e3 / speed
    decimals = 2 if milliseconds < 1 else 1 if milliseconds < 10 else 0
    return f"{milliseconds:,.{decimals}f} ms"


def table(rows: list[Row]) -> str:
    """The ratios say how many times faster mlflow-triton is."""
    lines = ["| Work | mlflow-triton | MLServer's best | Its set-up | FastAPI by hand |", "|---|---|---|---|---|"]
    for row in rows:
        work = f"{row.model}, {row.size}" + (f", `{row.option}`" if row.option else "")
        mlserver, fastapi = (
            f"{_figure(speed, row.under_load)} ({multiple(row.ours / speed)})" for speed in (row.mlserver, row.fastapi)
        )
        lines.append(f"| {work} | {_figure(row.ours, row.under_load)} | {mlserver} | {row.setup} | {fastapi} |")
    return "\n".join(lines)
