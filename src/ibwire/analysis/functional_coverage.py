"""Functional coverage: how often a trace has each opcode, message length, pad and syndrome. A bin with none is a hole.

`coverage` is another matter: how much of its input a command examined.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ibwire.analysis.window import refuse_analysis_fields
from ibwire.capture.file_sets import FileSet
from ibwire.capture.files import parse_filter
from ibwire.headers import AETH, AckKind, NakCode, Service
from ibwire.headers.extensions import NO_CREDIT_INFORMATION
from ibwire.headers.operations import MTUS, OPERATIONS, Payload, format_opcode, get_service
from ibwire.table.columns import Ints, factorize
from ibwire.table.pipeline import read_tables
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table, get_integers, has_field
from ibwire.transport.cm import ConnectionManager
from ibwire.transport.columns import extract_records
from ibwire.transport.engine import Flow
from ibwire.transport.opcodes import get_operation
from ibwire.transport.psn_and_opcodes import OPCODE_INFO
from ibwire.transport.rows import Status
from ibwire.transport.tracker import Tracker

_OPERATIONS = ("SEND", "WRITE", "READ")
# Longer messages are all in one bin, whatever the MTU.
_LONGEST = 2 * MTUS[-1] + 2
_MANAGEMENT_QPS = 2
_NAKS = {
    NakCode.PSN_SEQUENCE_ERROR: "NAK, PSN sequence error",
    NakCode.INVALID_REQUEST: "NAK, invalid request",
    NakCode.REMOTE_ACCESS_ERROR: "NAK, remote access error",
    NakCode.REMOTE_OPERATIONAL_ERROR: "NAK, remote operational error",
}
_ACK, _CREDIT_ACK, _RNR_NAK, _RESERVED = "ACK, no credit count", "ACK, with a credit count", "RNR NAK", "reserved"


@dataclass(frozen=True)
class OpcodeBin:
    opcode: int
    name: str
    count: int


@dataclass(frozen=True)
class LengthBin:
    """The messages of `min_length` to `max_length` bytes, which is None for no limit. So is an unknown `mtu`."""

    mtu: int | None
    operation: str
    min_length: int
    max_length: int | None
    count: int


@dataclass(frozen=True)
class PadBin:
    """The packets that end a message's payload with so many bytes of pad."""

    operation: str
    pad: int
    count: int


@dataclass(frozen=True)
class SyndromeBin:
    name: str
    count: int
    # The values that the trace has.
    syndromes: tuple[int, ...]


@dataclass(frozen=True)
class FunctionalCoverage:
    """The bins of the services and MTUs that a trace uses. `packets` are its frames with a BTH, but for management."""

    frames: int
    packets: int
    opcodes: tuple[OpcodeBin, ...]
    lengths: tuple[LengthBin, ...]
    pads: tuple[PadBin, ...]
    syndromes: tuple[SyndromeBin, ...]
    unused_mtus: tuple[int, ...]

    @property
    def counts(self) -> list[int]:
        """The count of each bin that a test should fill, which those of an unknown MTU are not."""
        lengths = (each for each in self.lengths if each.mtu)
        return [each.count for bins in (self.opcodes, lengths, self.pads, self.syndromes) for each in bins]


class BinCounter:
    """Counts a capture's packets, and the messages that the tracker makes of them.

    `mtu` is that of the connections whose packets do not show theirs.
    """

    def __init__(self, mtu: int | None = None) -> None:
        self.frames, self._default_mtu = 0, mtu
        self._tracker, self._cm = Tracker(self._note_mtu), ConnectionManager()
        # By opcode and pad; by syndrome; by flow, opcode and length.
        self._packets, self._syndromes, self._messages = (Counter[tuple[int, ...]]() for _ in range(3))
        self._mtus: dict[int, int] = {}

    def read(self, files: FileSet, filter_text: str = "") -> None:
        """Count the frames that match a display filter. No connection goes on from one file to the next."""
        refuse_analysis_fields(filter_text)
        file = None
        for table in files.map_files(read_tables):
            # The tests of a regression tend to use the same QPs and PSNs, and would pass for each other's resends.
            if table.file != file:
                self._tracker.finish(0)
                file, self._cm = table.file, ConnectionManager()
            self._add(apply_filter(table, parse_filter(filter_text)))

    def _add(self, table: Table) -> None:
        self.frames += len(table)
        is_data = has_field(table, "bth.opcode") & ~(
            has_field(table, "deth.q_key") & (get_integers(table, "bth.dest_qp") < _MANAGEMENT_QPS)
        )
        _count(self._packets, *(get_integers(table, name)[is_data] for name in ("bth.opcode", "bth.pad_count")))
        _count(self._syndromes, get_integers(table, "aeth.syndrome")[has_field(table, "aeth.syndrome")])
        found = extract_records(table, table.first_ns or 0)
        handshakes = list(filter(None, map(self._cm.feed, found.cm)))
        rows = found.records["frame"].searchsorted([each.frames[1] for each in handshakes])
        self._tracker.feed(found.records, zip(rows.tolist(), handshakes, strict=True))
        self._count_messages()

    def _count_messages(self) -> None:
        messages = self._tracker.take().messages
        known = messages[(messages["length"] >= 0) & (messages["status"] & Status.LACKS_REQUEST == 0)]
        _count(self._messages, known["flow"].copy(), known["opcode"].copy(), np.minimum(known["length"], _LONGEST))

    def _note_mtu(self, flow: Flow) -> None:
        for own, other in ((flow, flow.partner), (flow.partner, flow)):
            if own:
                shown = own.mtu, other.mtu if other else 0, own.handshake.mtu if own.handshake else 0
                self._mtus[own.id] = next((each for each in shown if each in MTUS), 0)

    def finish(self) -> FunctionalCoverage:
        self._tracker.finish(0)
        self._count_messages()
        opcodes = Counter[int]()
        for (opcode, _), count in self._packets.items():
            opcodes[opcode] += count
        services = {OPCODE_INFO[each].service for each in opcodes if each in OPCODE_INFO} or {Service.RC}
        possible = [opcode for opcode, info in OPCODE_INFO.items() if info.service in services]
        connected = {get_operation(each) for each in possible if get_service(each) != Service.UD}
        lengths = tuple(self._list_lengths([each for each in _OPERATIONS if each in connected]))
        return FunctionalCoverage(
            self.frames,
            opcodes.total(),
            tuple(OpcodeBin(int(each), format_opcode(each), opcodes[each]) for each in sorted({*possible, *opcodes})),
            lengths,
            tuple(self._list_pads(possible)),
            tuple(self._list_syndromes()) if services & {Service.RC, Service.XRC} else (),
            tuple(mtu for mtu in MTUS if all(each.mtu != mtu for each in lengths)),
        )

    def _list_lengths(self, operations: list[str]) -> Iterator[LengthBin]:
        found: dict[int | None, Counter[tuple[str, int]]] = {self._default_mtu: Counter()} if self._default_mtu else {}
        for (flow, opcode, length), count in self._messages.items():
            if get_service(opcode) != Service.UD and (operation := get_operation(opcode)) in operations:
                found.setdefault(self._mtus.get(flow) or self._default_mtu, Counter())[operation, length] += count
        for mtu in (each for each in (*MTUS, None) if each in found):
            edges = [0, 1, 2, *(count * mtu + step for count in (1, 2) for step in (-1, 0, 1, 2) if mtu)]
            for operation in operations:
                own = [(length, count) for (name, length), count in found[mtu].items() if name == operation]
                for low, high in pairwise([*edges, _LONGEST + 1]):
                    total = sum(count for length, count in own if low <= length < high)
                    yield LengthBin(mtu, operation, low, high - 1 if high <= _LONGEST else None, total)

    def _list_pads(self, possible: Iterable[int]) -> Iterator[PadBin]:
        padded = [each for each in possible if OPERATIONS[each].payload in (Payload.SOME, Payload.ANY)]
        for operation in _OPERATIONS:
            if own := [each for each in padded if get_operation(each) == operation]:
                for pad in range(4):
                    yield PadBin(operation, pad, sum(self._packets[each, pad] for each in own))

    def _list_syndromes(self) -> Iterator[SyndromeBin]:
        bins: dict[str, list[int]] = {name: [] for name in (_ACK, _CREDIT_ACK, _RNR_NAK, *_NAKS.values())}
        for (syndrome,) in sorted(self._syndromes):
            bins.setdefault(_name_syndrome(AETH(syndrome)), []).append(syndrome)
        for name, values in bins.items():
            yield SyndromeBin(name, sum(self._syndromes[each,] for each in values), tuple(values))


def _name_syndrome(aeth: AETH) -> str:
    if aeth.kind == AckKind.ACK:
        return _ACK if aeth.code == NO_CREDIT_INFORMATION else _CREDIT_ACK
    if aeth.kind == AckKind.NAK:
        return _NAKS.get(aeth.nak_code, _RESERVED)
    return _RNR_NAK if aeth.kind == AckKind.RNR_NAK else _RESERVED


def _count(counter: Counter[tuple[int, ...]], *columns: Ints) -> None:
    """Add the rows of some columns to a count of each distinct row."""
    if size := len(columns[0]):
        groups = factorize(size, list(columns))
        rows = zip(*(each[groups.first_rows].tolist() for each in columns), strict=True)
        counter.update(dict(zip(rows, np.bincount(groups.which).tolist(), strict=True)))
