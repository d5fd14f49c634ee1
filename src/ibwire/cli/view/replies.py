"""What the worker's tasks give the screen, in types that need no NumPy."""

from typing import NamedTuple

from ibwire.capture.index import Part

TABLE_TITLES = ("Findings", "Connections", "Messages", "I/Os", "Jobs")


class Indexed(NamedTuple):
    part: Part
    # Of the file's bytes, how much has been read.
    share: float


class Finished(NamedTuple):
    """The file has been read as far as it can be."""

    damage: str | None
    # The damage is worse than a last record cut short.
    is_damaged: bool


class Row(NamedTuple):
    """A row of a side view."""

    cells: list[str]
    # It selects the row's packets, if there are any.
    filter: str
    details: list[str]


class Page(NamedTuple):
    """Some rows of a side view, and what holds for all of them."""

    rows: list[Row]
    total: int
    headings: list[str]
    # The columns that are aligned to the left.
    left: tuple[int, ...]
    # Says in which order the rows are or, if there are none, why.
    note: str
