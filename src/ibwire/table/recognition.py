"""Gives the storage recogniser the few frames of a table that matter to it, and applies its answers to all."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from ibwire.capture.limits import RECOGNITION_MESSAGES
from ibwire.capture.recognition import PROTOCOLS, Flow, Layout, Recognizer, find_layout
from ibwire.codec.spec import BitRange, LengthField
from ibwire.headers.storage.common import FIRST_SENDS
from ibwire.headers.storage.evidence import SHAPES
from ibwire.table.columns import Ints, Rows, factorize, to_rows
from ibwire.table.extents import LengthPlaces
from ibwire.table.frame_bytes import gather_bytes
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind, locate_field
from ibwire.table.table import Table

# Reads on, for the recogniser alone, until the function that it is given returns true.
ReadAhead = Callable[[Callable[[], bool]], None]

_IS_FIRST_SEND = np.isin(np.arange(256), list(FIRST_SENDS))
# The bytes that are tested in every SEND. Few of other traffic pass.
_QUICK_SIZE, _PATTERN_SIZE = 8, max(shape.pattern.size for shape in SHAPES.values())


@cache
def _tabulate_shapes() -> tuple[Ints, Ints, dict[int, Ints]]:
    """Return the set of shapes that is possible for each size, each captured size, and each value of each byte."""
    by_size, by_captured = np.zeros(1 << 16, np.uint8), np.zeros(_PATTERN_SIZE + 1, np.uint8)
    by_byte: dict[int, Ints] = {at: np.zeros(256, np.uint8) for each in SHAPES.values() for at in each.pattern.allowed}
    for bit, (_, sizes, pattern, _) in SHAPES.items():
        by_size[sizes.start : sizes.stop] |= bit
        by_captured[pattern.size :] |= bit
        for offset, shapes in by_byte.items():
            shapes[list(pattern.allowed.get(offset, range(256)))] |= bit
    return by_size, by_captured, by_byte


def _find_shapes(sends: Dissections) -> Ints:
    """Return what `Layout.find_shapes` gives for each frame."""
    by_size, by_captured, by_byte = _tabulate_shapes()
    frames, start = sends.frames, sends.kinds.look_up(_get_payload_start)
    ends = sends.kinds.derive(LengthPlaces, _get_length_field).read_ends(frames, sends.kinds.which)
    shapes = by_size.take(ends - sends.kinds.look_up(_get_crc_size) - start, mode="clip")
    shapes &= by_captured.take(frames.sizes - start, mode="clip")
    rows, starts = np.arange(len(frames)), frames.starts + start
    for width in (_QUICK_SIZE, _PATTERN_SIZE):
        if len(rows := rows[shapes[rows] != 0]):
            left, octets = shapes[rows], gather_bytes(frames.batch, starts[rows], width)
            for offset in by_byte.keys() & range(width):
                left &= by_byte[offset].take(octets[:, offset])
            shapes[rows] = left
    return shapes


def _get_payload_start(kind: Kind) -> int:
    return kind.stack.size


def _get_length_field(kind: Kind) -> LengthField:
    return kind.stack.length_fields[-1]


def _get_crc_size(kind: Kind) -> int:
    return kind.stack.inner_crc_size


def _locate_send_opcode(kind: Kind) -> BitRange | None:
    return layout.opcode if (layout := find_layout(kind.stack)) and not layout.is_cm else None


def _may_be_send(kind: Kind) -> bool:
    return bool(_locate_send_opcode(kind))


def _list_flow_bytes(kind: Kind) -> list[BitRange]:
    return [BitRange(offset, offset + 1, 0, 0xFF) for offset in _get_layout(kind).offsets]


def _get_layout(kind: Kind) -> Layout:
    layout = find_layout(kind.stack)
    assert layout
    return layout


class Candidates:
    """The frames of a table that may be storage: its CM messages, and the first packets of its SENDs."""

    def __init__(self, table: Table) -> None:
        frames = table.dissections
        # By row of the batch.
        self.cm: dict[int, Layout] = {}
        for group in table.groups:
            if (layout := find_layout(group.stack)) and layout.is_cm:
                self.cm |= dict.fromkeys(group.frames.rows.tolist(), layout)
        is_send = _IS_FIRST_SEND.take(frames.read(_locate_send_opcode)) & frames.kinds.look_up(_may_be_send)
        self._sends = frames.take(np.flatnonzero(is_send))
        self._shapes = _find_shapes(self._sends) if len(self._sends) else np.zeros(0, np.uint8)
        self.has_shapes = self._shapes.any()

    def sort_sends(self, recognizer: Recognizer) -> tuple[list[Flow], Ints, Ints, Ints]:
        """Return the flows that may be storage, and each of their SENDs' row of the batch, flow and shape."""
        sends, shapes, flows = self._sends, self._shapes, dict[Flow, int]()
        if len(sends) and not recognizer.overrides.get(None):
            qps = sends.read(locate_field, "bth.dest_qp")
            named = [qp for qp, protocol in recognizer.overrides.items() if protocol]
            wanted = np.concatenate([np.array([*recognizer.open_qps.values(), *named], qps.dtype), qps[shapes != 0]])
            rows = to_rows(np.isin(qps, wanted))
            sends, shapes = sends.take(rows), shapes[rows]
        if not len(sends):
            return [], sends.frames.rows, sends.frames.rows, shapes

        def read_flow(row: int) -> Flow:
            return _get_layout(sends.kinds.distinct[sends.kinds.which[row]]).read_flow(sends.frames.data(row))

        found = sends.map_distinct(Flow, sends.read_words(_list_flow_bytes), read_flow)
        which = found.to_array(lambda flow: flows.setdefault(flow, len(flows)))
        return list(flows), sends.frames.rows, which, shapes.astype(np.int64)


def find_storage(table: Table, recognizer: Recognizer, first_number: int, read_ahead: ReadAhead) -> Ints | None:
    """Return the index in `PROTOCOLS` of each row of a table's batch, or None if no frame is storage.

    `first_number` is the recogniser's number of the batch's first frame.
    """
    found, seen = Candidates(table), recognizer.position - first_number
    recognizer.position = max(recognizer.position, first_number + len(table) - 1)
    if recognizer.is_idle and not (found.has_shapes or found.cm or any(recognizer.overrides.values())):
        return None
    flows, rows, which, shapes = found.sort_sends(recognizer)
    kinds = _list_kinds(flows, which, shapes)

    cm = {row: layout for row, layout in found.cm.items() if row > seen}
    is_wanted = np.zeros(len(rows), bool)
    wanted_flows = {flow for flow, shape, _ in kinds if cm or not recognizer.ignores(flow, shape)}
    for flow, _, members in kinds:
        is_wanted[members] = flow in wanted_flows
    at = np.flatnonzero(is_wanted & (rows > seen))
    at = at[_select_first_messages(rows[at], which[at], shapes[at], sorted(cm))]
    sends = dict(zip(rows[at].tolist(), zip(which[at].tolist(), shapes[at].tolist(), strict=True), strict=True))
    for row in sorted([*sends, *cm]):
        if row in cm:
            recognizer.feed_cm(first_number + row, table.frame(row).packet, cm[row])
        elif not recognizer.ignores(flow := flows[sends[row][0]], shape := sends[row][1]):
            recognizer.feed_send(first_number + row, table.frame(row).packet, flow, shape)

    protocols, numbers = np.zeros(len(table), np.uint8), first_number + rows
    for row in found.cm:
        protocols[row] = PROTOCOLS.index(recognizer.get_cm_protocol(first_number + row))
    for flow, shape, members in kinds:
        own = numbers[members]
        if shape:
            read_ahead(partial(recognizer.is_decided, flow, int(own.max())))
        for start, stop, protocol in recognizer.list_spans(flow, shape):
            protocols[own[(start <= own) & (own < stop)] - first_number] = PROTOCOLS.index(protocol)
    return protocols if protocols.any() else None


def _list_kinds(flows: list[Flow], which: Ints, shapes: Ints) -> list[tuple[Flow, int, Rows]]:
    """Return each flow and shape that some SENDs have, with those SENDs."""
    if not len(which):
        return []
    kinds = factorize(len(which), [which, shapes])
    firsts = kinds.first_rows
    return list(zip([flows[at] for at in which[firsts].tolist()], shapes[firsts].tolist(), kinds.split(), strict=True))


def _select_first_messages(rows: Ints, flows: Ints, shapes: Ints, cm_rows: list[int]) -> Ints:
    """Return the indices of the SENDs that `Recognizer.feed_send` needs."""
    order, places = np.lexsort((rows, flows)), np.arange(len(rows))
    keys = np.stack([flows, shapes, np.searchsorted(cm_rows, rows)])[:, order]
    starts = np.maximum.accumulate(places * (keys != np.roll(keys, 1, axis=1)).any(axis=0))
    selected: Ints = order[places - starts < RECOGNITION_MESSAGES]
    return selected
