"""The `messages` function: a table with a row for each RDMA message."""

import os
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from ibwire.analysis.analyze import Analyzer, open_files
from ibwire.analysis.annotations.numbering import MessageNumbers
from ibwire.analysis.arrays import NONE
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.selection import parse_terms
from ibwire.analysis.report import format_address
from ibwire.analysis.window import Window
from ibwire.capture.file_sets import FileSet, PacketSources, Sources
from ibwire.headers import Service
from ibwire.table.cluster import Cluster
from ibwire.table.columns import Ints, Records
from ibwire.transport import opcodes
from ibwire.transport.columns import Addresses
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.rows import Status

_STATUSES = ("refused", "completed", "unanswered", "unknown")


def messages(
    source: PacketSources | None = None,
    *,
    taps: Mapping[str, Sources] | None = None,
    connection: str | int | Iterable[str | int] = (),
    filter: str = "",
    start: float | str | None = None,
    end: float | str | None = None,
    udp_ports: Iterable[int] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> pl.LazyFrame:
    """Return a row for each RDMA message of a capture, in order of time. The arguments are those of `analyze`."""
    files, cluster = open_files(source, taps, udp_ports), Cluster(jobs, scheduler, scratch)
    window = Window.parse(filter, start, end)
    with Analyzer(files, None, parse_terms(connection), cluster, window=window, keeps_messages=True) as analyzer:
        analyzer.read()
        return make_message_table(analyzer, files).lazy()


def make_message_table(analyzer: Analyzer, files: FileSet) -> pl.DataFrame:
    """Return the messages that an analyzer has kept. What the capture does not show is null."""
    rows, found, numbers, addresses = analyzer.list_messages()
    direction = found.ends.message_directions[rows["flow"]]
    counted = rows["number"][direction != NONE]
    message_numbers = MessageNumbers([counted], int(counted.max(initial=0)))
    order = np.flatnonzero(np.append(found.is_selected, False)[direction >> 1])
    order = order[np.lexsort((rows["first_frame"][order], rows["start"][order]))]
    rows = rows[order]
    return tabulate_messages(rows, message_numbers, found, numbers, addresses, files)


def tabulate_messages(
    rows: Records,
    message_numbers: MessageNumbers,
    found: Connections,
    numbers: Ints,
    addresses: Addresses,
    files: FileSet,
) -> pl.DataFrame:
    """Return some of the tracker's messages as a table. `numbers` are those of the connections."""
    ends, direction = found.ends.rows, found.ends.message_directions[rows["flow"]]
    status, is_whole = rows["status"], Status.HAS_START | Status.HAS_END
    # Only the ends of these messages are named, since a few rows may be wanted of very many connections.
    is_named = np.zeros(len(ends), bool)
    is_named[direction] = is_named[direction ^ 1] = True
    named, places = np.flatnonzero(is_named), is_named.cumsum() - 1
    keys = (each.tolist() for each in (ends["key"][named], ends["key"][named ^ 1], ends["address"][named]))
    names = [
        addresses.find_flow_gid(key, other) or format_address(addresses.get_address(host))
        for key, other, host in zip(*keys, strict=True)
    ]
    # The RETH of a frame that was cut in it is all zeros.
    has_address = np.array(opcodes.HAS_ADDRESS, bool)[rows["opcode"]] & (status & Status.LACKS_EXTENSION == 0)
    outcome = np.select(
        [status & each != 0 for each in (Status.IS_REFUSED, Status.IS_ANSWERED, Status.AWAITS_ANSWER)], range(3), 3
    )
    return pl.DataFrame(
        {
            "connection": pl.Series(numbers[direction >> 1], dtype=pl.UInt32),
            "message": message_numbers.find(rows["number"]),
            "start_ns": rows["start"],
            "service": _name(
                [each.name for each in Service], np.searchsorted(list(Service), ends["service"][direction])
            ),
            "operation": _name(opcodes.OPERATION_NAMES, np.array(opcodes.OPERATION_INDEXES)[rows["opcode"]]),
            "src": _name(names, places[direction]),
            "src_qp": _mask(ends["qpn"][direction], pl.UInt32),
            "dst": _name(names, places[direction ^ 1]),
            "dest_qp": _mask(ends["qpn"][direction ^ 1], pl.UInt32),
            "first_psn": pl.Series(rows["psn"] % PSN_MODULUS, dtype=pl.UInt32),
            "packets": rows["packets"],
            "length": _mask(rows["length"], pl.Int64),
            "payload_bytes": rows["bytes"],
            "va": pl.Series(rows["va"].astype(np.uint64)).set(pl.Series(~has_address), None),
            "r_key": _mask(np.where(has_address, rows["r_key"], NONE), pl.UInt32),
            "immediate": _mask(rows["immediate"], pl.UInt32),
            "latency_ns": _mask(rows["latency"], pl.Int64),
            "status": _name(_STATUSES, outcome),
            "is_whole": status & (is_whole | Status.HAS_GAP | Status.LACKS_REQUEST) == is_whole,
            "is_overrun": status & Status.OVERRUNS != 0,
            **locate_frames("first", rows["first_frame"], files),
            **locate_frames("last", rows["last_frame"], files),
        }
    )


def _name(names: Iterable[str], indexes: Ints) -> pl.Series:
    return pl.Series(list(names), dtype=pl.String).gather(indexes)


def _mask(values: Ints, dtype: type[pl.DataType]) -> pl.Series:
    return pl.Series(values).replace(NONE, None).cast(dtype)


def locate_frames(prefix: str, frames: Ints, files: FileSet) -> dict[str, pl.Series]:
    """Return each frame's number in its own file, and that file."""
    before = np.cumsum([0, *(each.frames for each in files.files)])
    at = before.searchsorted(frames) - 1
    return {
        f"{prefix}_frame": pl.Series(frames - before[at]),
        f"{prefix}_file": _name((each.name for each in files.files), at),
    }
