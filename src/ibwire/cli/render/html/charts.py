"""Charts against time, as the data that static/charts.js hands to uPlot."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ibwire.cli.render.style import printable

# "share" runs from 0 to 1. A "psn" may count on past its wrap, and is shown wrapped.
Unit = Literal["b/s", "ns", "share", "count", "bytes", "psn"]
# "steps" holds each value until the next. "marks" are rings, large enough to stand out among dots.
Shape = Literal["line", "steps", "dots", "marks"]


class Line(NamedTuple):
    name: str
    times_ns: Sequence[int]
    values: Sequence[float]
    shape: Shape = "line"
    # A colour that means something, or else the next of the palette. The reader can step through errors and warnings.
    tone: Literal["error", "warning", "good"] | None = None


class Chart(NamedTuple):
    title: str
    unit: Unit
    lines: Sequence[Line]

    def data(self) -> dict[str, object]:
        return {"unit": self.unit, "lines": [_line_data(line) for line in self.lines if len(line.values)]}


class Figure(NamedTuple):
    """One chart; or several, of which the reader chooses one by its title."""

    title: str
    note: str
    charts: Sequence[Chart]


def figure(title: str, note: str, charts: Iterable[Chart]) -> Figure:
    """Without the charts that have no points."""
    return Figure(title, note, [chart for chart in charts if any(len(line.values) for line in chart.lines)])


def _line_data(line: Line) -> dict[str, object]:
    times = [int(time) for time in line.times_ns]
    return {
        "name": printable(line.name),
        "shape": line.shape,
        "tone": line.tone,
        # Each time as the step from the last, which halves the page.
        "steps": [time - last for last, time in zip([0, *times], times, strict=False)],
        "values": [_short(float(value)) for value in line.values],
    }


def _short(value: float) -> float | None:
    if not math.isfinite(value):
        return None
    return round(value) if value.is_integer() or abs(value) >= 1000 else float(f"{value:.4g}")
