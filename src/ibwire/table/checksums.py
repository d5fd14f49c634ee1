"""Checking the CRCs and checksums of many frames at once, and detecting RoCE ports by their ICRCs."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, get_args

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import Batch
from ibwire.codec.checksums import ChecksumPlan, CrcPlan, Status
from ibwire.codec.spec import BitRange, Crc, SwappedRange
from ibwire.headers.crcs import ICRC
from ibwire.headers.udp_ports import add_bth, looks_like_bth
from ibwire.table.columns import Array, Bools, Column, Ints, to_rows
from ibwire.table.extents import NO_END, place_lengths
from ibwire.table.frame_bytes import FieldPlaces, FrameBytes
from ibwire.table.groups import Dissections, FrameGroup
from ibwire.table.kinds import Kind, PerKind

STATUSES: tuple[Status, ...] = get_args(Status)
GOOD, BAD, UNCHECKED = map(STATUSES.index, ("good", "bad", "unchecked"))
_STATUS_BY_OUTCOME = np.array([UNCHECKED, GOOD, BAD], np.uint8)


class CrcColumns(NamedTuple):
    """One CRC of each frame: its offset, its stored value, its computed value and its status."""

    # -1 if it was not captured.
    at: Ints
    value: Column
    expected: Column
    # Null where the frame has no such CRC.
    status: Column


def _to_status(is_wrong: Bools, is_checked: Bools, is_present: Array) -> Column:
    statuses = _STATUS_BY_OUTCOME.take(is_checked.view(np.int8) + (is_checked & is_wrong))
    return Column(statuses, None if is_present.all() else np.broadcast_to(is_present, len(statuses)), STATUSES)


def verify_crcs(frames: Dissections, crc: Crc) -> CrcColumns | None:
    """Return the stored and computed values of a CRC, or None if no frame has such a CRC. Cached."""
    if crc not in frames.cache:
        frames.cache[crc] = _compute_crc_columns(frames, crc) if frames.kinds.derive(any, _has_crc, crc) else None
    columns: CrcColumns | None = frames.cache[crc]
    return columns


def _has_crc(kind: Kind, crc: Crc) -> bool:
    return crc.name in kind.stack.crcs or bool(kind.truncated and kind.truncated.spec.crc is crc)


def _has_plan(kind: Kind, crc: Crc) -> bool:
    return crc.name in kind.stack.crcs


def _compute_crc_columns(frames: Dissections, crc: Crc) -> CrcColumns:
    extents, kinds, starts = frames.extents, frames.kinds, frames.frames.starts
    at = extents.pad_end if crc.invariant else extents.end
    is_captured = (at + crc.size <= extents.rest) & kinds.look_up(_has_plan, crc)
    if crc.invariant:
        is_captured &= extents.has_room
    value, rows = np.zeros(len(frames), np.uint32), to_rows(is_captured)
    value[rows] = read_crcs(frames.frames.batch, crc, (starts + at)[rows])
    expected = compute_frame_crcs(frames, crc, at, is_captured)
    status = _to_status(value != expected.values, expected.present, kinds.look_up(_has_crc, crc))
    at = at if isinstance(rows, slice) else np.where(is_captured, at, -1)
    return CrcColumns(at, Column(value, is_captured), expected, status)


def read_crcs(batch: Batch, crc: Crc, offsets: Ints) -> Ints:
    """Return the CRCs that are stored at these offsets of the batch."""
    stored = SwappedRange(0, crc.size, 0, (1 << 8 * crc.size) - 1)
    return FieldPlaces([stored]).read_at(batch.data, offsets, np.zeros(len(offsets), np.int64))


def compute_frame_crcs(frames: Dissections, crc: Crc, at: Array, is_wanted: Bools) -> Column:
    """Return the CRCs that belong at an offset of each wanted frame, and null where the headers that it covers lack."""
    (data, starts), kinds = frames.frames.locate(heads_suffice=bool(at.max() <= bulk.HEAD_SIZE)), frames.kinds
    values, is_known = np.zeros(len(frames), np.uint32), np.zeros(len(frames), bool)
    firsts, stops = starts + kinds.look_up(_get_crc_start, crc), starts + at
    # Frames differ in these only by what carries the transport.
    for masking in kinds.derive(set, _get_masking, crc) - {None}:
        rows = to_rows(is_wanted & kinds.look_up(_is_masked_so, crc, masking))
        values[rows], is_known[rows] = _run_crc(data, crc, masking, firsts[rows], stops[rows]), True
    return Column(values, is_known)


def _get_crc_start(kind: Kind, crc: Crc) -> int:
    return (plan.start or 0) if (plan := kind.stack.crcs.get(crc.name)) else 0


def _get_masking(kind: Kind, crc: Crc) -> tuple[int, bytes] | None:
    plan = kind.stack.crcs.get(crc.name)
    return _describe_masking(plan) if plan and plan.start is not None else None


def _is_masked_so(kind: Kind, crc: Crc, masking: tuple[int, bytes]) -> bool:
    return _get_masking(kind, crc) == masking


def _describe_masking(plan: CrcPlan) -> tuple[int, bytes]:
    """Return the CRC's state before the first byte that it covers, and the mask over the bytes from there."""
    return plan.state, plan.mask.to_bytes(plan.stop - (plan.start or 0)).rstrip(b"\0")


def _run_crc(data: bulk.Buffer, crc: Crc, masking: tuple[int, bytes], starts: Ints, stops: Ints) -> Ints:
    state, mask = masking
    return bulk.compute_crcs(data, starts, stops, polynomial=crc.polynomial, width=8 * crc.size, state=state, mask=mask)


def compute_crcs(data: bulk.Buffer, plan: CrcPlan, starts: Ints, stops: Ints) -> Ints:
    """Return the CRCs that belong at `stops`, in frames of one kind that begin at `starts`."""
    return _run_crc(data, plan.crc, _describe_masking(plan), starts + (plan.start or 0), stops)


def verify_checksums(frames: Dissections, locate: Callable[..., ChecksumPlan | None], *args: Hashable) -> Column:
    """Return the status of the Internet checksum that `locate(kind, *args)` plans, or null where it gives None."""
    plans, which = frames.kinds.derive(_ChecksumPlans, locate, *args), frames.kinds.which
    is_checked, is_wrong = np.zeros((2, len(frames)), bool)
    is_checked |= plans.can_verify.take(which)
    if (is_optional := plans.is_optional.take(which)).any():
        is_checked &= ~is_optional | (plans.stored.read(frames.frames, which) != 0)
    if is_checked.any():
        rows = to_rows(is_checked)
        is_checked[rows], is_wrong[rows] = plans.verify(frames.frames.take(rows), which[rows])
    return _to_status(is_wrong, is_checked, plans.is_present.take(which))


class _ChecksumPlans:
    """One `ChecksumPlan` of each kind of frame, or None if it lacks it."""

    def __init__(self, plans: list[ChecksumPlan | None]) -> None:
        def tabulate(number: Callable[[ChecksumPlan], int]) -> PerKind:
            return PerKind(number(plan) if plan else False for plan in plans)

        self.is_present, self.is_optional = tabulate(bool), tabulate(lambda plan: plan.role.optional)
        self.can_verify = tabulate(lambda plan: plan.role.protocol is None or bool(plan.addresses))
        self.stored = FieldPlaces([BitRange(plan.at, plan.at + 2, 0, 0xFFFF) if plan else None for plan in plans])
        self._start, self._stop = tabulate(lambda plan: plan.start), tabulate(lambda plan: plan.stop or 0)
        self._addresses = [tabulate(lambda plan: getattr(plan.addresses, end, 0)) for end in ("start", "stop")]  # noqa: B023
        self._protocol = tabulate(lambda plan: plan.protocol)
        self._lengths = place_lengths([[plan.length_field] if plan and plan.length_field else [] for plan in plans])
        # The length fields around its own, less the CRCs that they count.
        outer = [plan.outer_bounds if plan else [] for plan in plans]
        self._outer_lengths = place_lengths(
            [[each._replace(base=each.base - crc, floor=each.floor - crc) for each, crc in own] for own in outer]
        )

    def verify(self, frames: FrameBytes, which: Ints) -> tuple[Bools, Bools]:
        """Return whether each frame has all the bytes that its checksum covers, and whether they show it wrong."""
        start, stop = self._start.take(which), self._stop.take(which)
        ends = stop if stop.all() else np.where(stop > 0, stop, frames.sizes)
        for length in self._lengths:
            ends = np.where((declared := length.read_ends(frames, which)) < NO_END, declared, ends)
        is_whole = ends <= frames.sizes
        for length in self._outer_lengths:
            is_whole &= ends <= length.read_ends(frames, which)
        data, starts = frames.locate(heads_suffice=bool(ends.max() <= bulk.HEAD_SIZE))
        firsts, sizes = starts + start, (ends - start) * is_whole
        residues = bulk.sum_words(data, firsts, firsts + sizes)
        if (last := self._addresses[1].take(which)).any():
            residues += bulk.sum_words(data, starts + self._addresses[0].take(which), starts + last)
            residues = (residues + (self._protocol.take(which) + sizes) * (last > 0)) % 0xFFFF
        return is_whole, residues != 0


def find_good_roce(groups: list[FrameGroup]) -> tuple[Ints, Ints]:
    """Return the batch rows, in order, and the destination ports of the undecoded UDP datagrams with a good ICRC."""
    found = [np.zeros((2, 0), np.int64)]
    for group in groups:
        if group.truncated or not (stack := add_bth(group.stack)):
            continue
        frames, at = group.frames, group.extents.ends[0] - ICRC.size
        if len(rows := np.flatnonzero((stack.size <= at) & (at + ICRC.size <= frames.sizes))):
            starts, stops = frames.starts[rows], (frames.starts + at)[rows]
            expected = compute_crcs(frames.batch.data, stack.crcs[ICRC.name], starts, stops)
            good = rows[read_crcs(frames.batch, ICRC, stops) == expected]
            found.append(np.array([frames.rows[good], frames.read(stack.bits("udp.dst_port"))[good]], np.int64))
    rows, ports = np.concatenate(found, axis=1)
    return np.sort(rows), ports[rows.argsort()]


def find_possible_roce(group: FrameGroup) -> Ints:
    """Return the batch rows of the undecoded UDP datagrams that start like a BTH."""
    frames, stack = group.frames, add_bth(group.stack)
    if group.truncated or not stack:
        return frames.rows[:0]
    rows: Ints = frames.rows[(stack.size <= frames.sizes) & looks_like_bth(stack, frames.read)]
    return rows
