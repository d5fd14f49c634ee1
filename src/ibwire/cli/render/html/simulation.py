"""The page of `simulate --html`."""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from ibwire.cli.render.html.charts import Chart, Figure, Line, figure
from ibwire.cli.render.html.page import render_page
from ibwire.cli.render.html.tables import UNKNOWN, Cell, Table, table, text
from ibwire.cli.render.simulation import WRITTEN, Run
from ibwire.cli.render.style import printable
from ibwire.sim import outcome

_MOST_ROWS = 1000


def simulation_page(run: Run) -> str:
    plots = run.outcome.plots
    return render_page(
        "simulation.html",
        name=run.scenario,
        run=run,
        sweeps=[(plot, _sweep(plot)) for plot in plots if plot.against == "load"],
        figures=[each for plot in plots if plot.against == "time" and (each := _timeline(plot)).charts],
        tables=[_table(each) for each in (*run.outcome.tables, run.log) if each.rows],
        settings=table(
            "Settings",
            list(asdict(run.settings).items()),
            {"Name": lambda pair: text(pair[0]), "Value": lambda pair: text(pair[1] if pair[1] != () else None)},
            _MOST_ROWS,
        ),
    )


def _timeline(plot: outcome.Plot) -> Figure:
    lines = [Line(name, list(map(round, xs)), ys) for name, xs, ys in plot.curves]
    return figure(plot.title, plot.note, [Chart("", plot.unit, lines)])


def _sweep(plot: outcome.Plot) -> dict[str, object]:
    """For static/sweeps.js."""
    lines = [{"name": printable(name), "times": xs, "values": ys, "shape": "line"} for name, xs, ys in plot.curves]
    return {"unit": plot.unit, "lines": lines}


def _table(measured: outcome.Table) -> Table:
    columns = {each.metadata["title"]: _cell(each.name, each.metadata["unit"]) for each in fields(measured.rows[0])}
    return table(measured.title, measured.rows, columns, _MOST_ROWS)


def _cell(name: str, unit: outcome.Unit) -> Callable[[Any], Cell]:
    def cell(row: Any) -> Cell:
        if (value := getattr(row, name)) is None:
            return UNKNOWN
        return text(value) if unit == "text" else Cell([WRITTEN[unit](value)], value, "number")

    return cell
