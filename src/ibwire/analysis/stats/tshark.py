"""The tables of `tshark -z conv` and `-z io,stat`, which count frames as Wireshark does."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from ibwire.analysis.arrays import NONE, Columns, sum_by_group
from ibwire.analysis.stats.hosts import HostNumbers
from ibwire.codec.spec import PlacedHeader
from ibwire.filters import Filter
from ibwire.table.columns import Ints
from ibwire.table.kinds import Kind
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table, get_frame_metadata

_ENDS = ["src", "src_port", "dst", "dst_port"]
_PARTS_AT_ONCE = 64


class Conversation(NamedTuple):
    """The frames between two ends. A sent the first. Times are from the capture's first frame."""

    a: str
    b: str
    frames_to_a: int
    bytes_to_a: int
    frames_to_b: int
    bytes_to_b: int
    start_ns: int
    end_ns: int


def count_conversations(tables: Iterable[Table], header: str, display_filter: Filter | None) -> list[Conversation]:
    """Return the conversations of one header, those of most frames first. In a tunnel, each occurrence counts."""
    hosts, parts = HostNumbers(), list[pl.DataFrame]()

    def merge() -> pl.DataFrame:
        sums = pl.col("frames", "bytes").sum(), pl.col("first", "start").min(), pl.col("end").max()
        return pl.concat(parts).group_by(_ENDS).agg(sums)

    for table in tables:
        parts += _list_ends(apply_filter(table, display_filter), header, hosts)
        if len(parts) > _PARTS_AT_ONCE:
            parts = [merge()]
    found: dict[tuple[str, str], Conversation] = {}
    for row in merge().sort("first").iter_rows(named=True) if parts else ():
        a, b = (
            hosts.names[row[end]] + f":{row[f'{end}_port']}" * (row[f"{end}_port"] != NONE) for end in ("src", "dst")
        )
        if back := found.get((b, a)):
            times = {"start_ns": min(back.start_ns, row["start"]), "end_ns": max(back.end_ns, row["end"])}
            found[b, a] = back._replace(frames_to_a=row["frames"], bytes_to_a=row["bytes"], **times)
        else:
            found[a, b] = Conversation(a, b, 0, 0, row["frames"], row["bytes"], row["start"], row["end"])
    return sorted(found.values(), key=lambda each: -each.frames_to_a - each.frames_to_b)


def _list_ends(table: Table, header: str, hosts: HostNumbers) -> Iterator[pl.DataFrame]:
    for group in table.groups:
        frames, addressed = group.frames, None
        for placed in group.stack.placed:
            addressed = placed if placed.spec.ends else addressed
            if placed.spec.name != header or not addressed:
                continue
            numbers, times, _ = get_frame_metadata(table, np.arange(len(table))[group.rows])
            columns, times = Columns(frames=np.ones(len(frames), np.int64)), times - (table.first_ns or 0)
            ends = hosts.number(group, _get_header, group.stack.placed.index(addressed))
            for end, addresses in zip(("src", "dst"), ends, strict=True):
                columns[end], port = addresses, placed.spec.fields.get(f"{end}_port")
                columns[f"{end}_port"] = frames.read(placed.bits(port)) if port else np.full(len(frames), NONE)
            columns |= {"bytes": frames.wire_lengths, "first": numbers, "start": times, "end": times}
            yield pl.DataFrame(columns).cast(pl.Int64).select(*_ENDS, "frames", "bytes", "first", "start", "end")


def _get_header(kind: Kind, place: int) -> PlacedHeader:
    return kind.stack.placed[place]


class IoCounts(NamedTuple):
    """By the number of each interval that has any: the frames and the bytes that match each filter, in turn."""

    counts: dict[int, list[int]]
    duration_ns: int


def count_by_interval(tables: Iterable[Table], interval_ns: int, filters: Sequence[Filter | None]) -> IoCounts:
    """An interval of 0 is the whole capture. A frame that is older than the first counts in the first."""
    counts, duration_ns = defaultdict[int, list[int]](lambda: [0, 0] * len(filters)), 0
    for whole in tables:
        duration_ns = max(duration_ns, int(_get_times(whole).max(initial=0)))
        for at, table in enumerate(apply_filter(whole, each) for each in filters):
            times = _get_times(table)
            intervals, which = np.unique_inverse(times // interval_ns if interval_ns else 0 * times)
            sums = (sum_by_group(which, len(intervals), each) for each in (None, table.batch.wire_lengths[table.rows]))
            for interval, frames, size in zip(intervals.tolist(), *(each.tolist() for each in sums), strict=True):
                counts[interval][2 * at] += frames
                counts[interval][2 * at + 1] += size
    return IoCounts(dict(counts), duration_ns)


def _get_times(table: Table) -> Ints:
    return np.maximum(get_frame_metadata(table, np.arange(len(table)))[1] - (table.first_ns or 0), 0)
