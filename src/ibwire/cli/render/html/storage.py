"""The tables of storage on the page of `analyze --html`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ibwire.analysis.report import AnalysisReport, find_connection
from ibwire.cli.render.findings import format_frame_numbers
from ibwire.cli.render.html.filters import Filters
from ibwire.cli.render.html.page import Cell, Table, make_cell, make_table
from ibwire.cli.render.storage import IO_COLUMNS, TOTAL_COLUMNS, describe_queue, list_slowest, rank_queues

_SLOWEST = 30


def _make_cells(columns: dict[str, Any], get_item: Callable[[Any], Any]) -> dict[str, Callable[[Any], Cell]]:
    def make(get_value: Callable[[Any], Any], unit: str, row: Any) -> Cell:
        return make_cell(get_value(get_item(row)), unit)

    return {heading: partial(make, *each) for heading, each in columns.items()}


def make_storage_tables(report: AnalysisReport, filters: Filters) -> list[Table]:
    totals = make_table(
        "By connection and operation",
        [(queue, *each) for queue in rank_queues(report.storage) for each in queue.operations.items()],
        {
            "#": lambda row: make_cell(row[0].connection, "id"),
            "Queue": lambda row: make_cell(describe_queue(row[0])),
            "Operation": lambda row: make_cell(row[1]),
            **_make_cells(TOTAL_COLUMNS, lambda row: row[2]),
        },
        select=lambda row: filters.select_connection(find_connection(report, row[0].connection)),
        scope=filters.scope,
    )
    name_frames = partial(format_frame_numbers, show_files=len(report.files) > 1)
    slowest = make_table(
        "The slowest I/Os of each connection",
        list_slowest(report.storage)[:_SLOWEST],
        {
            "Frame": lambda io: make_cell(name_frames([io.first_frame], [io.first_file])),
            **_make_cells(IO_COLUMNS, lambda io: io),
        },
        select=filters.select_io,
    )
    return [each for each in (totals, slowest) if each.rows]
