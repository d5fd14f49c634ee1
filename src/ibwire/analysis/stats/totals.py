"""Adds frames up by interval and key, holding only the intervals that later frames may still fall in."""

from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np
import polars as pl

from ibwire.analysis.arrays import Columns
from ibwire.analysis.connections.rates import WINDOW_NS
from ibwire.analysis.stats.frames import COUNTED, IS_DATA

# Frames are added up this many at a time, or more.
_AT_ONCE = 1 << 18
_ADDED = pl.col("packets", "bytes", *COUNTED).sum(), pl.col("priorities").bitwise_or()
_KEYS = {"host": ["src"], "pair": ["src", "dst"], "total": []}


class _Held:
    """Rows of the open intervals, which `aggregations` merge by `keys`."""

    def __init__(self, keys: Sequence[str], *aggregations: pl.Expr) -> None:
        self.keys, self._aggregations = keys, aggregations
        self.parts: list[pl.DataFrame] = []

    def merge(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.group_by(self.keys).agg(self._aggregations)

    def take(self, open_interval: int) -> pl.DataFrame:
        """Return the rows of the intervals before one, and forget them."""
        merged = self.merge(pl.concat(self.parts).lazy()).collect() if self.parts[1:] else self.parts[0]
        self.parts = [merged.filter(pl.col("interval") >= open_interval)]
        return merged.filter(pl.col("interval") < open_interval)


class Totals:
    """Each row that it yields has an `interval`'s number, the keys, sums, `peak` bytes, `fan_in` and `priorities`."""

    def __init__(self, by: str, interval_ns: int, tick_ns: int) -> None:
        self._keys, self._interval_ns = ["interval", *_KEYS.get(by, ["key"])], interval_ns
        # A clock that ticks every millisecond cannot show what happened in less.
        self.window_ns = min(max(WINDOW_NS, gcd(tick_ns, 10**9)), interval_ns)
        self._frames: list[Columns] = []
        self._count, self._due = 0, _AT_ONCE
        self._sums = _Held(["interval", "key", "src", "dst"], *_ADDED, pl.col("is_data").any())
        # The busiest window of each key; and for hosts, of each receiver.
        keys = [self._keys, *[["interval", "dst"]] * (by == "host")]
        self._peaks = [_Held(each, pl.col("peak").max()) for each in keys]

    def add(self, frames: Columns) -> bool:
        """Take some frames, and return whether it is time to `take` rows."""
        self._frames.append(frames)
        self._count += len(frames["time"])
        return self._count >= self._due

    def take(self, until_ns: int) -> Iterator[pl.DataFrame]:
        """Yield the rows of the intervals that have ended, given that no frame will come with an earlier time."""
        if not self._frames:
            return
        frames = {name: np.concatenate([each[name] for each in self._frames]) for name in self._frames[0]}
        open_interval, offset = divmod(until_ns, self._interval_ns)
        is_late = frames["time"] >= until_ns - offset % self.window_ns
        late = np.flatnonzero(is_late)
        self._frames, self._count = [{name: each[late] for name, each in frames.items()}], len(late)
        self._add_up(pl.LazyFrame(frames).filter(pl.Series(~is_late)))
        sums, *peaks = (each.take(open_interval) for each in (self._sums, *self._peaks))
        # So that what stays is not worked through too often.
        self._due = 2 * self._count + max(_AT_ONCE, len(self._sums.parts[0]))
        if len(sums):
            yield self._make_rows(sums, *peaks)

    def _add_up(self, frames: pl.LazyFrame) -> None:
        time, flags, size = pl.col("time"), pl.col("flags"), pl.col("bytes").sum()
        timed = frames.with_columns(
            interval=time // self._interval_ns, window=time % self._interval_ns // self.window_ns
        )
        # Few frames differ in their flags, so those are taken apart afterwards.
        alike = timed.group_by(*self._sums.keys, "flags", "priorities").agg(size, packets=pl.len().cast(pl.Int64))
        sums = alike.with_columns(
            *((pl.col("packets") * (flags & bit != 0)).alias(name) for name, bit in COUNTED.items()),
            is_data=flags & IS_DATA != 0,
        )
        peaks = (each.merge(timed.group_by(*each.keys, "window").agg(peak=size)) for each in self._peaks)
        for held, rows in zip(
            (self._sums, *self._peaks), pl.collect_all([self._sums.merge(sums), *peaks]), strict=True
        ):
            held.parts.append(rows)

    def _make_rows(self, sums: pl.DataFrame, peaks: pl.DataFrame, received: pl.DataFrame | None = None) -> pl.DataFrame:
        receiver = ["interval", "dst"]
        fan_in = sums.filter("is_data").group_by(receiver).agg(fan_in=pl.col("src").n_unique())
        sums = sums.join(fan_in, receiver, "left").with_columns(pl.col("fan_in").fill_null(0))
        if received is None:
            return (
                sums.group_by(self._keys)
                .agg(*_ADDED, (pl.col("fan_in") * pl.col("is_data")).max())
                .join(peaks, self._keys)
            )
        amounts = sums.group_by(receiver).agg(
            pl.col("packets", "bytes").sum().name.prefix("received_"), pl.max("fan_in")
        )
        received = amounts.join(received, receiver).rename({"dst": "src", "peak": "received_peak"})
        sent = sums.group_by(self._keys).agg(_ADDED).join(peaks, self._keys)
        return sent.join(received, self._keys, "full", coalesce=True).fill_null(0)
