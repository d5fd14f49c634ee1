"""What every HTML page is built from: Jinja templates, inline styles and scripts, sortable tables, and charts."""

import base64
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import resources
from typing import Any, Literal, NamedTuple, TypeVar

import jinja2
from markupsafe import Markup

from ibwire.cli.render.columns import UNIT_FORMATS
from ibwire.errors import Error
from ibwire.style import escape_unprintable
from ibwire.units import counted, format_duration

_STATIC = resources.files(__package__) / "static"


def render_page(template: str, **context: object) -> str:
    """Return the HTML of a template, which must extend page.html."""
    return _get_environment().get_template(template).render(context)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        finalize=_escape_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters.update(counted=counted, duration=format_duration, thousands="{:,}".format)
    style = "\n".join(map(_read_static, ["uPlot.min.css", "page.css"]))
    scripts = ["uPlot.iife.js", "packets.js", "tables.js", "charts.js", "ranks.js", "sweeps.js"]
    script = "\n".join(map(_read_static, scripts))
    # Only this style and this script may run, and nothing may be fetched.
    policy = (
        f"default-src 'none'; style-src {_make_csp_hash(style)}; script-src {_make_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    environment.globals.update(style=Markup(style), script=Markup(script), policy=policy)
    return environment


def _escape_controls(value: object) -> object:
    """Escape control characters and direction marks in template values, which HTML escaping leaves alone."""
    return escape_unprintable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _read_static(name: str) -> str:
    """Return a style sheet or script. setup.py adds uPlot's, so a clone that was never installed lacks them."""
    if not (file := _STATIC / name).is_file():
        raise Error(f"{file} is missing: install ibwire again with pip")
    return file.read_text("utf-8")


def _make_csp_hash(source: str) -> str:
    """Return the Content-Security-Policy hash that allows an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


Row = TypeVar("Row")


class Cell(NamedTuple):
    """A cell of an HTML table: lines of text for people, and a number to sort by."""

    lines: list[str]
    # The number to sort by; None sorts by the text.
    key: float | None = None
    # Classes of page.css.
    css_class: str = ""


class Table(NamedTuple):
    """An HTML table that the reader can sort and filter."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    # The display filter of each row's packets, or "" if it has none; and a term that goes before each.
    filters: Sequence[str] = ()
    scope: str = ""

    def is_numeric(self, column: int) -> bool:
        return any("number" in row[column].css_class for row in self.rows)


def make_table(
    title: str,
    items: Sequence[Row],
    columns: Mapping[str, Callable[[Row], Cell]],
    limit: int = 300,
    *,
    select: Callable[[Row], str] = lambda item: "",
    scope: str = "",
) -> Table:
    """Return a table of the first `limit` items, without the columns that are empty in every row.

    `select` gives the display filter of an item's packets, among those that `scope` selects.
    """
    listed = items[:limit]
    note = f"These are the first {limit:,} of {len(items):,}; --json gives them all." if len(items) > limit else ""
    cells = {heading: [cell(item) for item in listed] for heading, cell in columns.items()}
    cells = {heading: column for heading, column in cells.items() if any(cell.lines for cell in column)}
    return Table(title, list(cells), list(zip(*cells.values(), strict=True)), note, list(map(select, listed)), scope)


def make_cell(value: Any, unit: str = "text") -> Cell:
    """Return a cell that shows a value in one of `UNIT_FORMATS`, or an empty cell for None."""
    if value is None:
        return Cell([])
    text = [UNIT_FORMATS[unit](value)]
    return Cell(text) if unit == "text" else Cell(text, value, "number" if value else "number dim")


# "share" runs from 0 to 1. A "psn" may be unwrapped, and is shown modulo 2**24.
Unit = Literal["b/s", "ns", "share", "count", "bytes", "psn"]
# "steps" holds each value until the next. "marks" are rings, large enough to stand out among dots.
# "peaks" are steps that shade the area below them, in the colour of the line before.
Shape = Literal["line", "steps", "peaks", "dots", "marks"]


class Line(NamedTuple):
    """One series of a chart: values against time."""

    name: str
    times_ns: Sequence[int]
    values: Sequence[float]
    shape: Shape = "line"
    # None takes the next colour of the palette. The "Next event" button steps through errors and warnings.
    tone: Literal["error", "warning", "good"] | None = None


class Chart(NamedTuple):
    """Series that share a unit, plotted against time."""

    title: str
    unit: Unit
    lines: Sequence[Line]
    # The display filter of its packets at any time, if it is of only some.
    filter: str = ""

    def to_json(self) -> dict[str, object]:
        """Return the data that static/charts.js hands to uPlot."""
        lines = [_line_to_json(line) for line in self.lines if len(line.values)]
        return {"unit": self.unit, "lines": lines, "filter": self.filter}


class Figure(NamedTuple):
    """A titled panel of one chart, or of several from which the reader chooses by title."""

    title: str
    note: str
    charts: Sequence[Chart]


def make_figure(title: str, note: str, charts: Iterable[Chart]) -> Figure:
    """Return a figure of the charts that have any points."""
    return Figure(title, note, [chart for chart in charts if any(len(line.values) for line in chart.lines)])


def _line_to_json(line: Line) -> dict[str, object]:
    times = [int(time) for time in line.times_ns]
    return {
        "name": escape_unprintable(line.name),
        "shape": line.shape,
        "tone": line.tone,
        # Times are stored as differences, which halves the size of the page.
        "steps": [time - last for last, time in zip([0, *times], times, strict=False)],
        "values": [_round_for_chart(float(value)) for value in line.values],
    }


def _round_for_chart(value: float) -> float | None:
    """Return a value rounded to keep the page small, or None if it is not finite."""
    if not math.isfinite(value):
        return None
    return round(value) if value.is_integer() or abs(value) >= 1000 else float(f"{value:.4g}")
