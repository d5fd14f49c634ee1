"""The lines that `dissect` prints, for a whole table at once."""

import numpy as np

from ibwire.capture.summary import plan_summary
from ibwire.cli.render.summary import format_addresses, make_prefix_template
from ibwire.cli.render.times import RELATIVE, TimeColumn
from ibwire.style import Style
from ibwire.table.columns import Column, Rows
from ibwire.table.groups import FrameGroup
from ibwire.table.summary import expand_to_rows, format_distinct_ends, summarize_group
from ibwire.table.table import Table


def format_summary_lines(table: Table, style: Style, times: TimeColumn = RELATIVE) -> str:
    """Return the summary lines of all the table's frames: the same text as `format_summary_line` gives."""
    if not len(table):
        return ""
    numbers, sizes = (table.occurrences(f"frame.{name}")[0] for name in ("number", "wire_length"))
    lines = np.empty(len(table), object)
    for group in table.groups:
        rows, words = group.rows, summarize_group(group, table.frame, style)
        cells = [
            numbers.values[rows].tolist(),
            _format_times(table, rows, times),
            _format_address_column(group),
            sizes.values[rows].tolist(),
        ]
        template = make_prefix_template(style) + "%s" * len(words)
        lines[rows] = list(map(template.__mod__, zip(*cells, *words, strict=True)))
    return "\n".join(lines.tolist()) + "\n"


def _format_times(table: Table, rows: Rows, times: TimeColumn) -> list[str]:
    relative = table.occurrences("frame.time_relative")[0].take(rows)
    if times.kind == "r":
        return _format_seconds(relative)
    own = (
        each[table.rows[rows]].tolist() for each in (table.batch.times_ns, table.batch.has_time, table.previous_times)
    )
    return [
        times.format(ns if has_time else None, table.first_ns, before)
        for ns, has_time, before in zip(*own, strict=True)
    ]


def _format_seconds(times: Column) -> list[str]:
    """Return times in nanoseconds as seconds with nine decimals, and "" for a missing time."""
    whole, ns = np.divmod(np.abs(times.values), 10**9)
    texts = list(map("%d.%09d".__mod__, zip(whole.tolist(), ns.tolist(), strict=True)))
    for row in np.flatnonzero(~times.present | (times.values < 0)).tolist():
        texts[row] = f"-{texts[row]}" if times.present[row] else ""
    return texts


def _format_address_column(group: FrameGroup) -> list[str]:
    protocol, (ends, which) = plan_summary(group.stack).protocol, format_distinct_ends(group)
    return expand_to_rows([format_addresses(each, protocol) for each in ends], which)
