"""The percentiles by which a report gives a set of times."""

from typing import NamedTuple


class Percentiles(NamedTuple):
    p50: int
    p90: int
    p99: int
    max: int
