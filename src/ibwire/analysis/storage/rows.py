"""The columns that a user sees of each I/O, for the table and for the report."""

from collections.abc import Callable

import numpy as np

from ibwire.analysis.arrays import NONE, Columns
from ibwire.analysis.report import format_address
from ibwire.analysis.storage.assembly import Flag
from ibwire.analysis.storage.capsules import STATUS_BITS, UNNAMED, Protocol
from ibwire.analysis.storage.ios import Ios, Outcome, has_flag
from ibwire.analysis.storage.report import Io
from ibwire.analysis.storage.timing import CAUSES
from ibwire.table.columns import Bools, Column, Ints
from ibwire.transport.columns import Addresses, Host

_PROTOCOLS = [each.name.lower() for each in Protocol]
_CAUSES = [CAUSES.get(each) for each in range(max(CAUSES) + 1)]


def _known(values: Ints, is_known: Bools | bool = True) -> Column:
    return Column(values, (values != NONE) & is_known)


class RowMaker:
    """`resolve` gives a record's frames their files."""

    def __init__(self, ios: Ios, addresses: Addresses, resolve: Callable[[Io], Io]) -> None:
        self.ios, self.addresses, self._resolve = ios, addresses, resolve
        directions = np.flatnonzero(ios.is_storage.repeat(2))
        self._places = np.cumsum(ios.is_storage.repeat(2)) - 1
        self._names = [format_address(self.get_host(each).address) for each in directions.tolist()]

    def get_host(self, direction: int) -> Host:
        return self.addresses.get_host(self.ios.ends[direction], self.ios.ends[direction ^ 1])

    def list_columns(self, rows: Columns) -> dict[str, Column]:
        """Return the fields of `Io`, with frames numbered through all the files."""
        ios, queue, outcome = self.ios, rows["queue"], rows["outcome"]
        has_command, has_completion = rows["command_frame"] != NONE, rows["completion_frame"] != NONE
        notes = {
            "the capture lacks its command": ~has_command,
            "the capture may lack its completion": outcome == Outcome.UNKNOWN,
            "the completion may be another command's": has_flag(rows, Flag.IS_DOUBTFUL),
            "the two directions have different clocks": has_flag(rows, Flag.IS_SKEWED),
            "the capture lacks the end of its completion": has_flag(rows, Flag.LACKS_END),
            "the capture has no times": has_completion & (not ios.end_ns),
            "the completion was captured first": has_completion & (rows["latency"] == NONE),
            "the capture may lack some of its data": has_flag(rows, Flag.MAY_LACK_TRANSFER) & has_completion,
            "the capture lacks its status": has_completion & (rows["result"] == NONE),
            "the capture lacks what tells whether that status is routine": outcome == Outcome.UNCLEAR,
        }
        note = np.select(list(notes.values()), range(len(notes)), NONE)
        is_whole = has_command & (outcome < Outcome.OPEN) & ~has_flag(rows, Flag.MAY_LACK_TRANSFER)
        is_divided = is_whole & (rows["latency"] != NONE)
        is_failed = np.isin(outcome, (Outcome.FAILED, Outcome.REFUSED))
        is_named = np.array([each.name != UNNAMED for each in ios.operations], bool)[rows["operation"]]
        return {
            "io": Column(rows["io"]),
            "connection": Column(ios.numbers[queue >> 1]),
            "protocol": Column(rows["protocol"], None, _PROTOCOLS),
            "initiator": Column(self._places[queue], None, self._names),
            "target": Column(self._places[queue ^ 1], None, self._names),
            "tag": Column(rows["tag"].astype(np.uint64)),
            "operation": Column(rows["operation"], is_named, [each.name for each in ios.operations]),
            "unit": _known(rows["unit"]),
            "offset": Column(rows["offset"].astype(np.uint64), rows["offset"] != NONE),
            "length": _known(rows["length"]),
            "inline_bytes": _known(rows["inline"]),
            "rdma_bytes": Column(rows["moved"], is_whole),
            "transfers": Column(rows["transfers"], is_whole),
            "start_ns": Column(rows["start"]),
            "latency_ns": _known(rows["latency"]),
            **{f"{name}_ns": Column(rows[name], is_divided) for name in ("target", "transfer", "recovery", "paused")},
            "held_by": _known(rows["cause"])._replace(dictionary=_CAUSES),
            "depth": _known(rows["depth"]),
            "status": Column(rows["status"], None, list(ios.statuses)),
            "status_code": Column(rows["result"] & (1 << STATUS_BITS) - 1, rows["result"] != NONE),
            "failed": Column(is_failed, is_failed | (outcome == Outcome.COMPLETED)),
            "delivered": Column(has_flag(rows, Flag.IS_DELIVERED), has_flag(rows, Flag.SHOWS_DELIVERY)),
            "note": _known(note)._replace(dictionary=list(notes)),
            "first_frame": Column(rows["first_frame"]),
            "last_frame": Column(rows["last_frame"]),
            "held_frame": _known(rows["cause_frame"]),
        }

    def make_records(self, rows: Columns, *, resolves: bool = True) -> list[Io]:
        """Return some I/Os as objects. Unless it `resolves`, their frames are numbered through all the files."""
        columns = {
            name: [
                None if not is_present else each.dictionary[value] if each.dictionary else value
                for value, is_present in zip(each.values.tolist(), each.present.tolist(), strict=True)
            ]
            for name, each in self.list_columns(rows).items()
        }
        records = (Io(**dict(zip(columns, each, strict=True))) for each in zip(*columns.values(), strict=True))
        return list(map(self._resolve, records) if resolves else records)
