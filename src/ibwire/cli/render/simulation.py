"""What `simulate` measured, as text and as JSON."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from ibwire.cli.render.as_json import SCHEMA
from ibwire.cli.render.columns import aligned
from ibwire.cli.render.reports import wrapped
from ibwire.cli.render.style import Style, printable
from ibwire.sim.outcome import Event, Outcome, Table, Unit
from ibwire.sim.settings import Settings
from ibwire.units import counted, format_duration, format_rate

_ROWS, _EVENTS = 60, 8
WRITTEN: dict[Unit, Callable[[Any], str]] = {
    "text": str,
    "count": "{:,}".format,
    "bytes": "{:,} B".format,
    "ns": lambda ns: format_duration(ns) if ns else "0",
    "b/s": lambda rate: format_rate(round(float(f"{rate:.3g}"))),
    "share": "{:.1%}".format,
}


class Run(NamedTuple):
    scenario: str
    settings: Settings
    outcome: Outcome
    # The first events of the log, and how many it had of each kind.
    events: Sequence[Event] = ()
    counts: Mapping[str, int] = {}
    capture: str | None = None
    frames: int = 0

    @property
    def log(self) -> Table:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items())
        return Table("events", f"Log: {kinds}", self.events)


def simulation_text(run: Run, style: Style) -> Iterator[str]:
    written = f"; {counted(run.frames, 'frame')} in {printable(run.capture)}" if run.capture else ""
    yield f"{run.scenario}: {format_duration(run.settings.duration_ns)} with seed {run.settings.seed}{written}"
    for sentence in run.outcome.summary:
        yield from wrapped(sentence, "  ")
    for table in run.outcome.tables:
        yield from _table(table, _ROWS, style)
    yield from _table(run.log, _EVENTS, style)


def _table(table: Table, most: int, style: Style) -> Iterator[str]:
    if not table.rows:
        return
    columns = [each for each in fields(table.rows[0]) if any(getattr(row, each.name) is not None for row in table.rows)]
    rows = [[each.metadata["title"] for each in columns]]
    for row in table.rows[:most]:
        values = ((getattr(row, each.name), WRITTEN[each.metadata["unit"]]) for each in columns)
        rows.append(["-" if value is None else written(value) for value, written in values])
    yield from ("", style.paint("title", table.title))
    yield from aligned(rows, style, left=[at for at, each in enumerate(columns) if each.metadata["unit"] == "text"])
    if len(table.rows) > most:
        yield style.paint("dim", f"and {len(table.rows) - most:,} more in --json")


def simulation_json(run: Run) -> dict[str, Any]:
    tables = {table.key: list(map(asdict, table.rows)) for table in (*run.outcome.tables, run.log)}
    plots = [
        {
            "title": plot.title,
            "unit": plot.unit,
            "against": plot.against,
            "curves": [{"name": name, "x": list(xs), "y": list(ys)} for name, xs, ys in plot.curves],
        }
        for plot in run.outcome.plots
    ]
    opening = {"schema": SCHEMA, "scenario": run.scenario, "settings": asdict(run.settings), "frames": run.frames}
    return opening | {"summary": list(run.outcome.summary), **tables, "event_counts": dict(run.counts), "plots": plots}
