"""The verdicts on the CRCs and checksums of a group of frames. As `codec.seals`, which see."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, get_args

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import Batch
from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.codec.crcs import Crc, Status
from ibwire.codec.places import Bits, Bound
from ibwire.headers.rules import judged_checksums, judged_offsets
from ibwire.table.columns import Array, Bools, Column
from ibwire.table.groups import Answers, Frames, Group, T, gather

STATUSES: tuple[Status, ...] = get_args(Status)
GOOD, BAD, UNCHECKED = map(STATUSES.index, ("good", "bad", "unchecked"))
_NOWHERE = slice(-1, None)


class Verdicts(NamedTuple):
    # Where the CRC lies in each frame, or -1.
    at: Array
    value: Column
    expected: Column

    @property
    def status(self) -> Column:
        return _status(self.value.values != self.expected.values, self.expected.present)


def _status(is_wrong: Bools, is_checked: Bools) -> Column:
    return Column(np.where(is_checked, np.where(is_wrong, BAD, GOOD), UNCHECKED), None, STATUSES)


def crc_verdicts(group: Group, crc: Crc) -> Verdicts | None:
    if crc not in group.remembered:
        group.remembered[crc] = _crc_verdicts(group, crc)
    verdicts: Verdicts | None = group.remembered[crc]
    return verdicts


def _crc_verdicts(group: Group, crc: Crc) -> Verdicts | None:
    frames, seal = group.frames, group.stack.crcs.get(crc.name)
    nothing = Column(np.zeros(len(frames), np.uint32), np.zeros(len(frames), bool))
    if not seal:
        is_awaited = group.blocked and group.blocked.spec.crc is crc
        return Verdicts(np.full(len(frames), -1), nothing, nothing) if is_awaited else None
    at = group.extents.each(lambda extents: extents.parts.get(crc.name, _NOWHERE).start)
    is_there = at >= 0
    rows = slice(None) if is_there.all() else np.flatnonzero(is_there)
    starts, value, expected = frames.starts[rows], nothing.values.copy(), nothing.values.copy()
    stops = starts + at[rows]
    if len(starts):
        value[rows] = read_crcs(frames.batch, crc, stops)
    if seal.start is None:
        return Verdicts(at, Column(value, is_there), nothing)
    expected[rows] = compute_crcs(frames.batch, seal, starts, stops)
    return Verdicts(at, Column(value, is_there), Column(expected, is_there))


def read_crcs(batch: Batch, crc: Crc, offsets: Array) -> Array:
    """Return the CRCs that are stored at these offsets of the batch."""
    return gather(batch, offsets, crc.size).view(f"<u{crc.size}")[:, 0]


def compute_crcs(batch: Batch, seal: CrcSeal, starts: Array, stops: Array) -> Array:
    """Return the CRCs that belong at `stops`, in the frames that begin at `starts`."""
    crc, start = seal.crc, seal.start or 0
    mask = seal.mask.to_bytes(seal.stop - start).rstrip(b"\0")
    return bulk.crcs(
        batch.data, starts + start, stops, polynomial=crc.polynomial, width=8 * crc.size, state=seal.state, mask=mask
    )


def declared_ends(frames: Frames, bound: Bound) -> Array:
    declared = frames.read(Bits(bound.high, bound.low + 1, 0, bound.mask)).astype(np.int64)
    return np.maximum(declared * bound.unit + bound.base, bound.floor)


def checksum_status(group: Group, seal: ChecksumSeal) -> Column:
    frames = group.frames
    if seal.bound:
        ends = declared_ends(frames, seal.bound)
    else:
        ends = frames.sizes if seal.stop is None else np.full(len(frames), seal.stop)
    is_checked = (ends <= frames.sizes) & (seal.role.protocol is None or seal.addresses is not None)
    for bound, crc in seal.outer_bounds:
        is_checked &= ends <= declared_ends(frames, bound) - crc
    if seal.role.optional:
        is_checked &= frames.read(Bits(seal.at, seal.at + 2, 0, 0xFFFF)) != 0
    rows = slice(None) if is_checked.all() else np.flatnonzero(is_checked)
    data, starts, ends = frames.batch.data, frames.starts[rows], ends[rows]
    residues = bulk.sums(data, starts + seal.start, starts + ends).astype(np.int64)
    if seal.addresses:
        residues += bulk.sums(data, starts + seal.addresses.start, starts + seal.addresses.stop)
        residues = (residues + seal.protocol + ends - seal.start) % 0xFFFF
    is_wrong = np.zeros(len(frames), bool)
    is_wrong[rows] = residues != 0
    return _status(is_wrong, is_checked)


def judged(group: Group, question: Hashable, ask: Callable[[int], T], *more: Array) -> Answers[T]:
    """For a question that reads no more of a frame than the rules do, and `more`; see `codec.judge`."""
    statuses = [checksum_status(group, seal).values for seal in judged_checksums(group.stack)]
    return group.answers(question, judged_offsets(group.stack), [*statuses, *more], ask)
