"""What `simulate` measured, as text and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.columns import UNIT_FORMATS, align_columns
from ibwire.cli.render.findings import wrap_text
from ibwire.sim.outcome import Event, Outcome, Table
from ibwire.sim.settings import Settings
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted, format_duration

_MAX_ROWS, _MAX_EVENTS = 60, 8


class SimulationRun(NamedTuple):
    """The settings and results of one simulation, with the capture file that it wrote."""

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
        """The first events of the run, as a table."""
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.counts.items())
        return Table("events", f"Log: {kinds}", self.events)


def format_simulation(run: SimulationRun, style: Style) -> Iterator[str]:
    written = f"; {counted(run.frames, 'frame')} in {escape_unprintable(run.capture)}" if run.capture else ""
    yield f"{run.scenario}: {format_duration(run.settings.duration_ns)} with seed {run.settings.seed}{written}"
    for sentence in run.outcome.summary:
        yield from wrap_text(sentence, "  ", style.width)
    for table in run.outcome.tables:
        yield from _format_table(table, _MAX_ROWS, style)
    yield from _format_table(run.log, _MAX_EVENTS, style)


def _format_table(table: Table, limit: int, style: Style) -> Iterator[str]:
    if not table.rows:
        return
    columns = [each for each in fields(table.rows[0]) if any(getattr(row, each.name) is not None for row in table.rows)]
    rows = [[each.metadata["title"] for each in columns]]
    for row in table.rows[:limit]:
        values = ((getattr(row, each.name), UNIT_FORMATS[each.metadata["unit"]]) for each in columns)
        rows.append(["-" if value is None else format_value(value) for value, format_value in values])
    yield from ("", style.paint("title", table.title))
    yield from align_columns(
        rows, style, left=[at for at, each in enumerate(columns) if each.metadata["unit"] == "text"]
    )
    if len(table.rows) > limit:
        yield style.paint("dim", f"and {len(table.rows) - limit:,} more in --json")


def simulation_to_json(run: SimulationRun) -> dict[str, Any]:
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
    opening = {
        "schema": SCHEMA_VERSION,
        "scenario": run.scenario,
        "settings": asdict(run.settings),
        "frames": run.frames,
    }
    return opening | {"summary": list(run.outcome.summary), **tables, "event_counts": dict(run.counts), "plots": plots}
