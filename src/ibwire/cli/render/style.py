"""Basics of text output: ANSI colour, escaping, units and aligned columns."""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ibwire.units import format_duration, format_rate

_ANSI_CODES = {"title": "1", "dim": "2", "error": "1;31", "warning": "33", "good": "32", "info": "36"}
_STATUS_ROLES = {"good": "good", "bad": "error", "unchecked": "dim"}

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


@dataclass(frozen=True)
class Style:
    """The display options of text output."""

    color: bool = False
    # In bits per second; used to show pause quanta as time.
    link_rate: int | None = None
    # How the listing shows times: a value of tshark's -t.
    time_format: str = "r"

    def paint(self, role: str, text: str) -> str:
        """Return the text in the colour of `role`, such as "error" or "title", if colour is on."""
        return f"\x1b[{_ANSI_CODES[role]}m{text}\x1b[0m" if self.color and text else text

    def paint_status(self, status: str, text: str) -> str:
        """Return the text in the colour of a checksum status: good, bad or unchecked."""
        return self.paint(_STATUS_ROLES[status], text)


def escape_unprintable(text: str) -> str:
    """Return the text with control characters, line breaks and direction marks as backslash escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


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
