"""Tables whose figures are written for people and still sort as numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ibwire.units import format_duration, format_rate

Row = TypeVar("Row")


class Cell(NamedTuple):
    lines: list[str]
    # What it sorts by, if not by its text.
    key: float | None = None
    # Classes of page.css.
    look: str = ""


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    def is_numeric(self, column: int) -> bool:
        return any("number" in row[column].look for row in self.rows)


UNKNOWN = Cell([])


def table(title: str, items: Sequence[Row], columns: Mapping[str, Callable[[Row], Cell]], most: int) -> Table:
    """Of the first `most` items, without the columns that are empty in every row."""
    listed = items[:most]
    note = f"These are the first {most:,} of {len(items):,}; --json gives them all." if len(items) > most else ""
    cells = {heading: [cell(item) for item in listed] for heading, cell in columns.items()}
    cells = {heading: column for heading, column in cells.items() if any(cell.lines for cell in column)}
    return Table(title, list(cells), list(zip(*cells.values(), strict=True)), note)


def text(value: object) -> Cell:
    return UNKNOWN if value is None else Cell([str(value)])


def count(value: int | None) -> Cell:
    return _number(value, "{:,}".format)


def serial(value: int | None) -> Cell:
    """A frame number or a PSN, which people paste into filters."""
    return _number(value, str)


def duration(ns: float | None) -> Cell:
    return _number(ns, lambda ns: format_duration(ns) if ns else "0")


def rate(bits_per_second: int | None) -> Cell:
    return _number(bits_per_second, lambda value: format_rate(round(float(f"{value:.3g}"))))


def share(value: float | None) -> Cell:
    return _number(value, "{:.1%}".format)


def _number(value: float | None, written: Callable[[float], str]) -> Cell:
    return UNKNOWN if value is None else Cell([written(value)], value, "number" if value else "number dim")
