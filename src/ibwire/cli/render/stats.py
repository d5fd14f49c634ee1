"""The table of `stats` as text."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import polars as pl

from ibwire.analysis.analyze import Outcome
from ibwire.cli.render.columns import UNIT_FORMATS, align_columns
from ibwire.findings.catalogue import format_percent
from ibwire.style import Style
from ibwire.units import format_bytes

# Columns are aligned this many rows at a time.
_ROWS = 10_000
_COUNT = UNIT_FORMATS["count"]


def _format_rate(rate: int | None) -> str:
    return "-" if rate is None else UNIT_FORMATS["b/s"](rate)


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "start_ns": ("Time", lambda ns: f"{ns / 1e9:.6f}"),
    "host": ("Host", str),
    "connection": ("#", str),
    "src": ("From", str),
    "dst": ("To", str),
    "dscp": ("DSCP", str),
    "udp_port": ("UDP port", str),
    "packets": ("Packets", _COUNT),
    "bytes": ("Bytes", format_bytes),
    "rate": ("Rate", _format_rate),
    "peak_rate": ("Peak", _format_rate),
    "received_rate": ("Rate in", _format_rate),
    "received_peak_rate": ("Peak in", _format_rate),
    "ecn_marked": ("Marked", _COUNT),
    "cnps": ("CNPs", _COUNT),
    "naks": ("NAKs", _COUNT),
    "resent_packets": ("Resent", _COUNT),
    "fan_in": ("Fan-in", _COUNT),
    "pause_share": ("Paused", lambda share: "?" if share is None else format_percent(share)),
}


def format_stats(parts: Iterable[pl.DataFrame], first: Outcome, style: Style, *, by_interval: bool) -> Iterator[str]:
    """Yield a line for each row, under a heading. A capture with no pause frames has no column for them."""
    is_shown, lacks_rate = {"start_ns": by_interval, "pause_share": bool(first.pauses)}, False

    @cache
    def name_ends(connection: int) -> dict[str, str]:
        ends = (f"{host} QP {'?' if qpn < 0 else hex(qpn)}" for host, qpn in first.find_ends(connection))
        return dict(zip(("src", "dst"), ends, strict=True))

    for part in (each for whole in parts for each in whole.iter_slices(_ROWS)):
        rows = [
            row | (name_ends(row["connection"]) if "connection" in row else {}) for row in part.iter_rows(named=True)
        ]
        names = [name for name in _COLUMNS if name in rows[0] and is_shown.get(name, True)]
        cells = [
            [_COLUMNS[name][0] for name in names],
            *([_COLUMNS[name][1](row[name]) for name in names] for row in rows),
        ]
        yield from align_columns(
            cells, style, left=[at for at, name in enumerate(names) if name in ("host", "src", "dst")]
        )
        lacks_rate |= "pause_share" in names and part["pause_share"].has_nulls()
    if lacks_rate:
        yield style.paint("dim", "? needs --link-rate, since the packets do not show how long a pause lasts")
