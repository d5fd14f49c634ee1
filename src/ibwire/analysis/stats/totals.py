"""Adds frames up by interval and key, holding only the intervals that later frames may still fall in."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ibwire.analysis.arrays import Columns
from ibwire.analysis.connections.rates import WINDOW_NS
from ibwire.analysis.stats.frames import COUNTED, IS_DATA

# Frames are added up this many at a time, or more.
_AT_ONCE = 1 << 18
_SUMS = ["packets", "bytes", *COUNTED]
_KEYS = {"host": ["src"], "pair": ["src", "dst"], "total": []}


class Totals:
    """Each row that it yields has an `interval`'s number, the keys, sums, `peak` bytes, `fan_in` and `priorities`."""

    def __init__(self, by: str, interval_ns: int) -> None:
        self._by, self._keys, self._interval_ns = by, ["interval", *_KEYS.get(by, ["key"])], interval_ns
        self.window_ns = min(WINDOW_NS, interval_ns)
        self._frames: list[Columns] = []
        self._held, self._due = 0, _AT_ONCE
        # Of the open intervals: the sums by key, source and destination; and each key's busiest window so far.
        self._sums: list[pl.DataFrame] = []
        self._peaks: list[pl.DataFrame] = []

    def add(self, frames: Columns) -> bool:
        """Take some frames, and return whether it is time to `take` rows."""
        self._frames.append(frames)
        self._held += len(frames["time"])
        return self._held >= self._due

    def take(self, until_ns: int) -> Iterator[pl.DataFrame]:
        """Yield the rows of the intervals that have ended, given that no frame will come with an earlier time."""
        if not self._frames:
            return
        frames = {name: np.concatenate([each[name] for each in self._frames]) for name in self._frames[0]}
        open_interval, offset = divmod(until_ns, self._interval_ns)
        is_late = frames["time"] >= until_ns - offset % self.window_ns
        late = np.flatnonzero(is_late)
        self._frames, self._held = [{name: each[late] for name, each in frames.items()}], len(late)
        self._add_up(pl.DataFrame(frames).filter(pl.Series(~is_late)))
        is_ended, parts = pl.col("interval") < open_interval, []
        for held, merge in ((self._sums, self._merge_sums), (self._peaks, self._merge_peaks)):
            merged = merge(pl.concat(held).lazy()).collect() if held[1:] else held[0]
            held[:] = [merged.filter(~is_ended)]
            parts.append(merged.filter(is_ended))
        # So that what stays is not worked through too often.
        self._due = 2 * self._held + max(_AT_ONCE, len(self._sums[0]))
        if len(parts[0]):
            yield self._make_rows(*parts)

    def _add_up(self, frames: pl.DataFrame) -> None:
        time, flags = pl.col("time"), pl.col("flags")
        timed = frames.lazy().with_columns(interval=time // self._interval_ns)
        windows = timed.group_by(*self._keys, window=time % self._interval_ns // self.window_ns)
        # Few frames differ in their flags, so those are taken apart afterwards.
        alike = timed.group_by("interval", "key", "src", "dst", "flags", "priorities")
        sums = alike.agg(pl.col("bytes").sum(), packets=pl.len().cast(pl.Int64)).with_columns(
            *((pl.col("packets") * (flags & bit != 0)).alias(name) for name, bit in COUNTED.items()),
            is_data=flags & IS_DATA != 0,
        )
        queries = self._merge_sums(sums), self._merge_peaks(windows.agg(peak=pl.col("bytes").sum()))
        for held, result in zip((self._sums, self._peaks), pl.collect_all(queries), strict=True):
            held.append(result)

    def _merge_sums(self, sums: pl.LazyFrame) -> pl.LazyFrame:
        return sums.group_by("interval", "key", "src", "dst").agg(
            pl.col(_SUMS).sum(), pl.col("priorities").bitwise_or(), pl.col("is_data").any()
        )

    def _merge_peaks(self, peaks: pl.LazyFrame) -> pl.LazyFrame:
        return peaks.group_by(self._keys).agg(pl.col("peak").max())

    def _make_rows(self, sums: pl.DataFrame, peaks: pl.DataFrame) -> pl.DataFrame:
        fan_in = sums.filter("is_data").group_by("interval", "dst").agg(fan_in=pl.col("src").n_unique())
        sums = sums.join(fan_in, ["interval", "dst"], "left").with_columns(pl.col("fan_in").fill_null(0))
        own: Sequence[pl.Expr] = pl.col(_SUMS).sum(), pl.col("priorities").bitwise_or()
        if self._by != "host":
            rows = sums.group_by(self._keys).agg(*own, (pl.col("fan_in") * pl.col("is_data")).max())
            return rows.join(peaks, self._keys)
        received = sums.group_by("interval", src="dst").agg(
            pl.col("packets", "bytes").sum().name.prefix("received_"), pl.col("fan_in").max()
        )
        sent = sums.group_by(self._keys).agg(own).join(peaks, self._keys)
        return sent.join(received, self._keys, "full", coalesce=True).fill_null(0)
