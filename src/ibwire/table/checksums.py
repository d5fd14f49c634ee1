"""Checking the CRCs and checksums of many frames at once, and detecting RoCE ports by their ICRCs."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, get_args

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import Batch
from ibwire.codec.checksums import ChecksumPlan, CrcPlan, Status
from ibwire.codec.spec import BitRange, Crc, LengthField
from ibwire.headers.crcs import ICRC
from ibwire.headers.rules import list_rule_checksums, list_rule_offsets
from ibwire.headers.udp_ports import add_bth, looks_like_bth
from ibwire.table.columns import Array, Bools, Column, Ints
from ibwire.table.groups import DistinctResults, FrameBytes, FrameGroup, T, gather_bytes

STATUSES: tuple[Status, ...] = get_args(Status)
GOOD, BAD, UNCHECKED = map(STATUSES.index, ("good", "bad", "unchecked"))
_STATUS_BY_OUTCOME = np.array([UNCHECKED, GOOD, BAD])
_NOT_CAPTURED = slice(-1, None)


class CrcColumns(NamedTuple):
    """One CRC of each frame in a group: its offset, its stored value and its computed value."""

    # The CRC's offset in each frame, or -1 if it was not captured.
    at: Ints
    value: Column
    expected: Column

    @property
    def status(self) -> Column:
        return _to_status(self.value.values != self.expected.values, self.expected.present)


def _to_status(is_wrong: Bools, is_checked: Bools) -> Column:
    return Column(_STATUS_BY_OUTCOME.take(is_checked.view(np.int8) + (is_checked & is_wrong)), None, STATUSES)


def verify_crcs(group: FrameGroup, crc: Crc) -> CrcColumns | None:
    """Return the stored and computed values of a CRC, or None if these frames have no such CRC. Cached."""
    if crc not in group.cache:
        group.cache[crc] = _compute_crc_columns(group, crc)
    columns: CrcColumns | None = group.cache[crc]
    return columns


def _compute_crc_columns(group: FrameGroup, crc: Crc) -> CrcColumns | None:
    frames, plan = group.frames, group.stack.crcs.get(crc.name)
    absent = Column(np.zeros(len(frames), np.uint32), np.zeros(len(frames), bool))
    if not plan:
        is_cut_off = group.truncated and group.truncated.spec.crc is crc
        return CrcColumns(np.full(len(frames), -1), absent, absent) if is_cut_off else None
    at = group.extents.to_array(lambda extents: extents.parts.get(crc.name, _NOT_CAPTURED).start)
    is_captured = at >= 0
    rows = slice(None) if is_captured.all() else np.flatnonzero(is_captured)
    starts, value, expected = frames.starts[rows], absent.values.copy(), absent.values.copy()
    stops = starts + at[rows]
    if len(starts):
        value[rows] = read_crcs(frames.batch, crc, stops)
    if plan.start is None:
        return CrcColumns(at, Column(value, is_captured), absent)
    expected[rows] = compute_crcs(frames.batch.data, plan, starts, stops)
    return CrcColumns(at, Column(value, is_captured), Column(expected, is_captured))


def read_crcs(batch: Batch, crc: Crc, offsets: Ints) -> Ints:
    """Return the CRCs that are stored at these offsets of the batch."""
    return gather_bytes(batch, offsets, crc.size).view(f"<u{crc.size}")[:, 0]


def compute_crcs(data: bulk.Buffer, plan: CrcPlan, starts: Ints, stops: Ints) -> Ints:
    """Return the CRCs that belong at `stops`, in the frames that begin at `starts`."""
    crc, start = plan.crc, plan.start or 0
    mask = plan.mask.to_bytes(plan.stop - start).rstrip(b"\0")
    return bulk.compute_crcs(
        data, starts + start, stops, polynomial=crc.polynomial, width=8 * crc.size, state=plan.state, mask=mask
    )


def read_declared_ends(frames: FrameBytes, bound: LengthField) -> Ints:
    """Return the offset in each frame at which a length field says that its packet ends."""
    declared = frames.read(BitRange(bound.high, bound.low + 1, 0, bound.mask)).astype(np.int64)
    return np.maximum(declared * bound.unit + bound.base, bound.floor)


def verify_checksums(group: FrameGroup, plan: ChecksumPlan) -> Column:
    """Return the status (good, bad or unchecked) of one Internet checksum in each frame."""
    frames = group.frames
    if plan.length_field:
        ends = read_declared_ends(frames, plan.length_field)
    else:
        ends = frames.sizes if plan.stop is None else np.full(len(frames), plan.stop)
    is_checked = (ends <= frames.sizes) & (plan.role.protocol is None or plan.addresses is not None)
    for bound, crc in plan.outer_bounds:
        is_checked &= ends <= read_declared_ends(frames, bound) - crc
    if plan.role.optional:
        is_checked &= frames.read(BitRange(plan.at, plan.at + 2, 0, 0xFFFF)) != 0
    rows = slice(None) if is_checked.all() else np.flatnonzero(is_checked)
    data, starts, ends = frames.batch.data, frames.starts[rows], ends[rows]
    residues = bulk.sum_words(data, starts + plan.start, starts + ends).astype(np.int64)
    if plan.addresses:
        residues += bulk.sum_words(data, starts + plan.addresses.start, starts + plan.addresses.stop)
        residues = (residues + plan.protocol + ends - plan.start) % 0xFFFF
    is_wrong = np.zeros(len(frames), bool)
    is_wrong[rows] = residues != 0
    return _to_status(is_wrong, is_checked)


def map_by_rule_inputs(
    group: FrameGroup, cache_key: Hashable, compute: Callable[[int], T], *more: Array
) -> DistinctResults[T]:
    """Call `compute(row)` once for each set of frames that look the same to the validation rules.

    It may depend only on what the rules read, and on the columns in `more`. See `FrameGroup.map_distinct`.
    """
    statuses = [verify_checksums(group, plan).values for plan in list_rule_checksums(group.stack)]
    return group.map_distinct(cache_key, list_rule_offsets(group.stack), [*statuses, *more], compute)


def detect_roce_ports(groups: list[FrameGroup]) -> set[int]:
    """Return the destination ports of the undecoded UDP datagrams that end in a good ICRC."""
    ports: set[int] = set()
    for group in groups:
        if group.truncated or not (stack := add_bth(group.stack)):
            continue
        frames = group.frames
        at = read_declared_ends(frames, stack.length_fields[-1]) - ICRC.size
        if len(rows := np.flatnonzero((stack.size <= at) & (at + ICRC.size <= frames.sizes))):
            starts, stops = frames.starts[rows], (frames.starts + at)[rows]
            expected = compute_crcs(frames.batch.data, stack.crcs[ICRC.name], starts, stops)
            good = rows[read_crcs(frames.batch, ICRC, stops) == expected]
            ports.update(np.unique(frames.read(stack.bits("udp.dst_port"))[good]).tolist())
    return ports


def find_possible_roce(group: FrameGroup) -> Ints:
    """Return the batch rows of the undecoded UDP datagrams that start like a BTH."""
    frames, stack = group.frames, add_bth(group.stack)
    if group.truncated or not stack:
        return frames.rows[:0]
    rows: Ints = frames.rows[(stack.size <= frames.sizes) & looks_like_bth(stack, frames.read)]
    return rows
