"""The table of messages as text."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from ibwire.cli.render.columns import align_columns
from ibwire.cli.render.findings import format_frame_numbers
from ibwire.style import Style
from ibwire.units import format_duration

# Columns are aligned this many rows at a time.
_ROWS = 10_000
HEADINGS = ["Frame", "Time", "#", "From", "To", "Operation", "PSN", "Packets", "Bytes", "Took", ""]


def format_messages(table: pl.DataFrame, style: Style, *, show_files: bool) -> Iterator[str]:
    """Yield a line for each message, under a heading."""
    for part in table.iter_slices(_ROWS):
        rows = [format_message_row(row, show_files=show_files) for row in part.iter_rows(named=True)]
        yield from align_columns([HEADINGS, *rows], style, left=(3, 4, 5, 10))


def format_message_row(row: dict[str, Any], *, show_files: bool) -> list[str]:
    notes = [row["status"]] * (row["status"] in ("refused", "unanswered"))
    notes += ["partly captured"] * (not row["is_whole"]) + ["longer than its RETH says"] * row["is_overrun"]
    return [
        format_frame_numbers([row["first_frame"]], [row["first_file"]], show_files=show_files),
        f"{row['start_ns'] / 1e9:.6f}",
        str(row["connection"]),
        *(
            f"{row[host]} QP {'?' if row[qp] is None else hex(row[qp])}"
            for host, qp in (("src", "src_qp"), ("dst", "dest_qp"))
        ),
        f"{row['service']} {row['operation']}",
        str(row["first_psn"]),
        f"{row['packets']:,}",
        "?" if row["length"] is None else f"{row['length']:,}",
        "" if row["latency_ns"] is None else format_duration(row["latency_ns"]),
        ", ".join(notes),
    ]
