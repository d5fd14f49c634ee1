"""The page of `simulate --html`."""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from ibwire.cli.render.html.page import (
    Cell,
    Chart,
    Figure,
    Line,
    Table,
    make_cell,
    make_figure,
    make_table,
    render_page,
)
from ibwire.cli.render.simulation import SimulationRun
from ibwire.sim import outcome
from ibwire.style import escape_unprintable

_MAX_ROWS = 1000


def render_simulation_page(run: SimulationRun) -> str:
    plots = run.outcome.plots
    return render_page(
        "simulation.html",
        name=run.scenario,
        run=run,
        sweeps=[(plot, _sweep_to_json(plot)) for plot in plots if plot.against == "load"],
        figures=[each for plot in plots if plot.against == "time" and (each := _make_timeline(plot)).charts],
        tables=[_make_result_table(each) for each in (*run.outcome.tables, run.log) if each.rows],
        settings=make_table(
            "Settings",
            list(asdict(run.settings).items()),
            {
                "Name": lambda pair: make_cell(pair[0]),
                "Value": lambda pair: make_cell(pair[1] if pair[1] != () else None),
            },
            _MAX_ROWS,
        ),
    )


def _make_timeline(plot: outcome.Plot) -> Figure:
    lines = [Line(name, list(map(round, xs)), ys) for name, xs, ys in plot.curves]
    return make_figure(plot.title, plot.note, [Chart("", plot.unit, lines)])


def _sweep_to_json(plot: outcome.Plot) -> dict[str, object]:
    """Return a plot against offered load as the data that static/sweeps.js draws."""
    lines = [
        {"name": escape_unprintable(name), "times": xs, "values": ys, "shape": "line"} for name, xs, ys in plot.curves
    ]
    return {"unit": plot.unit, "lines": lines}


def _make_result_table(measured: outcome.Table) -> Table:
    columns = {
        each.metadata["title"]: _make_column(each.name, each.metadata["unit"]) for each in fields(measured.rows[0])
    }
    return make_table(measured.title, measured.rows, columns, _MAX_ROWS)


def _make_column(name: str, unit: outcome.Unit) -> Callable[[Any], Cell]:
    """Return a function that makes the cell for a row's attribute. A measured zero is not dimmed."""

    def make(row: Any) -> Cell:
        cell = make_cell(getattr(row, name), unit)
        return cell._replace(css_class=cell.css_class.removesuffix(" dim"))

    return make
