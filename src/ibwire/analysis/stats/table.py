"""The `stats` function, and the table that it and the command give."""

import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import get_args

import numpy as np
import polars as pl

from ibwire.analysis.analyze import Outcome
from ibwire.analysis.annotations.passes import FirstPass, copy_to_disk
from ibwire.analysis.stats import By, list_fields
from ibwire.analysis.stats.frames import COUNTED, reduce_table
from ibwire.analysis.stats.hosts import HostNumbers
from ibwire.analysis.stats.pauses import PauseShares
from ibwire.analysis.stats.totals import Totals
from ibwire.analysis.window import Window
from ibwire.capture.analysis_fields import select_analysis_fields
from ibwire.capture.file_sets import FileSet, PacketSources, find_input_files, store_packets
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.capture.recognition import Storage
from ibwire.errors import CaptureError
from ibwire.table.cluster import Cluster
from ibwire.table.pipeline import map_tables, read_tables
from ibwire.units import parse_interval, parse_rate

_KEYS: dict[str, dict[str, str]] = {"host": {"host": "src"}, "pair": {"src": "src", "dst": "dst"}, "total": {}}
# No capture lasts so long, so it is one interval.
_WHOLE_NS = 1 << 61


def stats(
    source: PacketSources,
    *,
    by: By = "pair",
    interval: float | str | None = None,
    filter: str = "",
    start: float | str | None = None,
    end: float | str | None = None,
    link_rate: int | str | None = None,
    udp_ports: Iterable[int] = (),
    storage: Storage = None,
    scratch: str | os.PathLike[str] | None = None,
) -> pl.LazyFrame:
    """Return a row of rates and counts for each key, in the whole capture or in each `interval` that has frames of it.

    `interval` is in seconds, or text such as "100us". The other arguments are those of `analyze`, but the filter is
    applied after the connections have been followed.
    """
    if by not in get_args(By):
        raise ValueError(f"by must be one of {', '.join(get_args(By))}, not {by!r}")
    window, rate = Window.parse(filter, start, end), parse_rate(link_rate) if isinstance(link_rate, str) else link_rate
    interval_ns = None if interval is None else parse_interval(interval)
    files = FileSet(
        [copy_to_disk(each, scratch) for each in find_input_files(store_packets(source))], udp_ports, storage=storage
    )
    fields = select_analysis_fields([*list_fields(by), *list_filter_names(parse_filter(window.filter))])
    files.analysis = first = FirstPass(files.inputs, files.udp_ports, fields, Cluster(scratch=scratch), rate, storage)
    table = StatsTable(files, first.run(), by, interval_ns, window, rate)
    return pl.concat([pl.DataFrame(schema=table.schema), *table]).lazy()


class StatsTable:
    """Yields the rows of `stats` in order of time, the busiest first, as it reads the files a second time."""

    def __init__(
        self,
        files: FileSet,
        outcomes: Sequence[Outcome],
        by: str,
        interval_ns: int | None,
        window: Window,
        link_rate: int | None,
    ) -> None:
        first, *other_taps = outcomes
        if other_taps:
            raise CaptureError(
                "the files have the same packets, as of several taps, which would count twice: name one tap's"
            )
        self._files, self._first, self._by, self._window = files, first, by, window
        self._interval_ns, self._hosts = interval_ns, HostNumbers()
        self._totals = Totals(by, interval_ns or _WHOLE_NS, first.tick_ns)
        self._pauses = PauseShares(first.pauses, link_rate)
        self._keys = _KEYS.get(by, {by.replace("-", "_"): "key"})
        self._ways = ["", "received_"] if by == "host" else [""]
        amounts = (way + name for way in self._ways for name in ("packets", "bytes", "rate", "peak_rate"))
        numbers = ["start_ns", "duration_ns", *amounts, *COUNTED, "fan_in"]
        keys = {name: pl.Int64() if column == "key" else pl.String() for name, column in self._keys.items()}
        self.schema = pl.Schema(keys | dict.fromkeys(numbers, pl.Int64()) | {"pause_share": pl.Float64()})
        # The frames that match the filter and lack the key, as one without a UDP header lacks a port.
        self.keyless, self.has_rows = 0, False

    def __iter__(self) -> Iterator[pl.DataFrame]:
        try:
            yield from self._read()
        except CaptureError:
            # The frames before the damage count.
            yield from self._take_rest()
            raise
        yield from self._take_rest()

    def _take_rest(self) -> Iterator[pl.DataFrame]:
        return map(self._finish, self._totals.take(2 * _WHOLE_NS))

    def _read(self) -> Iterator[pl.DataFrame]:
        """Add up the frames, and yield the rows of the intervals that are over."""
        work = partial(reduce_table, by=self._by, display_filter=parse_filter(self._window.filter), hosts=self._hosts)
        find_earliest, (origin, end) = self._make_lookahead(), self._bounds
        # The whole capture is one interval, even if a frame is older than the first.
        shift = 0 if self._interval_ns else -origin
        for part in map_tables(work, self._files.map_files(read_tables, numbered=False)):
            self.keyless += part.keyless
            self._pauses.add(part.pauses)
            part.columns["time"] += shift
            if self._totals.add(part.columns):
                until = find_earliest(part.file, part.last_frame)
                yield from map(self._finish, self._totals.take(until + shift))
                if until >= origin:
                    self._pauses.forget(
                        min(until, end), max(origin, until - (until + shift) % (self._interval_ns or _WHOLE_NS))
                    )

    @property
    def _bounds(self) -> tuple[int, int]:
        """The time that the rows cover: that of the capture, within the window."""
        start, end = min([0, *(each[1] for each in self._first.earliest)]), self._first.duration_ns
        return start if self._window.start_ns is None else self._window.start_ns, min(end, self._window.end_ns or end)

    def _make_lookahead(self) -> Callable[[str, int], int]:
        """Return a function that gives a time before which there is no frame after a given one."""
        batches, find_number = self._first.earliest, self._first.annotations.find_number
        lasts = [each[0] for each in batches]
        times = [*accumulate((each[1] for each in reversed(batches)), min, initial=self._first.duration_ns)][::-1]
        return lambda file, number: times[bisect_right(lasts, find_number(file, number))]

    def _finish(self, rows: pl.DataFrame) -> pl.DataFrame:
        self.has_rows = True
        (origin, end), window_ns = self._bounds, self._totals.window_ns
        starts = rows["interval"].to_numpy() * (self._interval_ns or 0) + (0 if self._interval_ns else origin)
        begins, stops = np.maximum(starts, origin), np.minimum(starts + (self._interval_ns or _WHOLE_NS), end)
        shares = self._pauses.find_shares(begins, stops, rows["priorities"].to_numpy())
        for way in self._ways:
            # The last frame of a capture would otherwise seem to take no time.
            rate = 8e9 * rows[f"{way}bytes"] / pl.Series(np.maximum(stops - begins, window_ns))
            rates: dict[str, pl.Series | pl.Expr] = {
                f"{way}rate": rate,
                f"{way}peak_rate": pl.max_horizontal(rate, 8e9 * rows[f"{way}peak"] / window_ns),
            }
            # A capture that takes no time has no clock, or one frame.
            rows = rows.with_columns(**{name: pl.when(end > origin).then(each.round()) for name, each in rates.items()})
        names = pl.Series(self._hosts.names, dtype=pl.String)
        rows = rows.with_columns(
            *((rows[own] if own == "key" else names.gather(rows[own])).alias(name) for name, own in self._keys.items()),
            start_ns=starts,
            duration_ns=stops - begins,
            pause_share=pl.Series(shares).fill_nan(None),
        )
        rows = rows.select(self.schema.names()).cast(self.schema)
        return rows.sort("start_ns", -pl.sum_horizontal(f"{way}bytes" for way in self._ways), *self._keys)
