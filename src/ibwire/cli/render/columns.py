"""Tables as text: units and aligned columns."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from ibwire.style import Style
from ibwire.units import format_duration, format_rate

# How a table writes a value of each unit. An "id", such as a frame number, has no commas: people paste it into filters.
UNIT_FORMATS: dict[str, Callable[[Any], str]] = {
    "text": str,
    "id": str,
    "count": "{:,}".format,
    "bytes": "{:,} B".format,
    "ns": lambda ns: format_duration(ns) if ns else "0",
    "b/s": lambda rate: format_rate(round(float(f"{rate:.3g}"))),
    "share": "{:.1%}".format,
}


def align_columns(rows: Sequence[Sequence[str]], style: Style, left: Container[int]) -> Iterator[str]:
    """Yield the rows as aligned lines. The first is the heading; columns not in `left` are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        cells = (
            cell.ljust(width) if at in left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        line = "  ".join(cells).rstrip()
        yield line if number else style.paint("dim", line)
