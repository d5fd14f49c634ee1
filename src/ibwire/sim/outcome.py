"""The results of a run, from which the text, JSON and HTML reports are all made."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Unit = Literal["text", "count", "bytes", "ns", "b/s", "share"]


def column(title: str, unit: Unit = "count") -> Any:
    """Declare a field of a row dataclass as a table column. The field's name is its key in the JSON."""
    return field(metadata={"title": title, "unit": unit})


@dataclass(frozen=True)
class Event:
    """One entry in a run's log, such as a dropped packet."""

    time_ns: int = column("Time", "ns")
    kind: str = column("What", "text")
    place: str = column("Where", "text")
    detail: str = column("Detail", "text")


class Table(NamedTuple):
    key: str
    title: str
    # Instances of one dataclass, whose fields are `column`s. A value of None was not measured.
    rows: Sequence[Any]


class Curve(NamedTuple):
    name: str
    xs: Sequence[float]
    ys: Sequence[float]


class Plot(NamedTuple):
    title: str
    note: str
    unit: Literal["count", "bytes", "ns", "b/s", "share"]
    curves: Sequence[Curve]
    # The x axis: time in nanoseconds, or load as a fraction of the link rate.
    against: Literal["time", "load"] = "time"


class Outcome(NamedTuple):
    # A few sentences on what happened.
    summary: Sequence[str]
    tables: Sequence[Table]
    plots: Sequence[Plot]
