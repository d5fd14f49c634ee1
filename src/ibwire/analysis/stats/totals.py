"""Adds frames up by interval and key, holding only the intervals that later frames may still fall in."""

from collections.abc import Iterator, Sequence
from math import gcd

import numpy as np
import polars as pl

from ibwire.analysis.arrays import Columns, find_run_starts, sort_rows, sum_by_group, take_rows
from ibwire.analysis.connections.rates import WINDOW_NS
from ibwire.analysis.stats.frames import COUNTED, IS_DATA
from ibwire.table.columns import Ints

# Frames are added up this many at a time, or more.
_AT_ONCE = 1 << 18
_ADDED = pl.col("packets", "bytes", *COUNTED).sum(), pl.col("priorities").bitwise_or()
_KEYS = {"host": ["src"], "pair": ["src", "dst"], "total": []}


class _Held:
    """Rows of the open intervals, which `aggregations` merge by `keys`."""

    def __init__(self, keys: Sequence[str], *aggregations: pl.Expr) -> None:
        self.keys, self._aggregations = keys, aggregations
        self._rows = pl.DataFrame()

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, new: Columns, open_interval: int) -> pl.DataFrame:
        """Add some rows with distinct keys. Return the rows of the intervals before one, and forget them."""
        rows, interval = pl.DataFrame(new), pl.col("interval")
        if len(self):
            is_known = interval <= self._rows["interval"].max()
            merged = pl.concat([self._rows, rows.filter(is_known)]).group_by(self.keys).agg(self._aggregations)
            rows = pl.concat([merged, rows.filter(~is_known)])
        self._rows = rows.filter(interval >= open_interval)
        return rows.filter(interval < open_interval)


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
        late = take_rows(frames, np.flatnonzero(is_late))
        self._frames, self._count = [late], len(late["time"])
        # Frames are mostly in order of time.
        count = len(is_late) - self._count
        frames = take_rows(frames, slice(count) if is_late[count:].all() else np.flatnonzero(~is_late))
        frames["interval"] = frames["time"] // self._interval_ns
        frames["window"] = (frames["time"] - frames["interval"] * self._interval_ns) // self.window_ns
        sums = self._sums.take(_add_up(frames, self._sums.keys), open_interval)
        peaks = [each.take(_find_peaks(frames, each.keys), open_interval) for each in self._peaks]
        # So that what stays is not worked through too often.
        self._due = 2 * self._count + max(_AT_ONCE, len(self._sums))
        if len(sums):
            yield self._make_rows(sums, *peaks)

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


def _add_up(frames: Columns, keys: Sequence[str]) -> Columns:
    """Return a row of sums for each value of the keys."""
    order, is_first = sort_rows([frames[name] for name in keys])
    starts, flags = np.flatnonzero(is_first), frames["flags"].take(order)
    sums = {name: frames[name].take(order[starts]) for name in keys}
    sums |= {"packets": np.diff(starts, append=len(order)), "bytes": _sum_runs(frames["bytes"].take(order), starts)}
    groups = np.cumsum(is_first) - 1
    sums |= {name: sum_by_group(groups.compress(flags & bit != 0), len(starts)) for name, bit in COUNTED.items()}
    return sums | {
        "priorities": np.bitwise_or.reduceat(frames["priorities"].take(order), starts),
        "is_data": np.bitwise_or.reduceat(flags, starts) & IS_DATA != 0,
    }


def _find_peaks(frames: Columns, keys: Sequence[str]) -> Columns:
    """Return a row with the bytes of the busiest window for each value of the keys."""
    order, is_first = sort_rows([frames[name] for name in (*keys, "window")])
    starts = np.flatnonzero(is_first)
    sizes, rows = _sum_runs(frames["bytes"].take(order), starts), order.take(starts)
    values = {name: frames[name].take(rows) for name in keys}
    starts = np.flatnonzero(np.any([find_run_starts(each) for each in values.values()], axis=0))
    return take_rows(values, starts) | {"peak": np.maximum.reduceat(sizes, starts)}


def _sum_runs(values: Ints, starts: Ints) -> Ints:
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return np.diff(totals.take(starts), append=totals[-1])
