"""Where the payload, the pad and the CRCs lie in many frames, as `codec.stack.measure_extents` gives it for one."""

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest

import numpy as np

from ibwire.codec.spec import LengthField
from ibwire.codec.stack import locate_parts
from ibwire.table.columns import Array, Bools, Ints
from ibwire.table.frame_bytes import FieldPlaces, FrameBytes
from ibwire.table.kinds import Kind, Kinds, PerKind

# Where a length field that a frame lacks says that it ends.
NO_END = 1 << 40
_ABSENT = LengthField(0, 0, 0, 0, NO_END, NO_END, "")


class LengthPlaces:
    """One length field of each kind of frame, or None if it lacks it."""

    def __init__(self, fields: Sequence[LengthField | None]) -> None:
        own = [each or _ABSENT for each in fields]
        self._bits = FieldPlaces([each.bits for each in own])
        self._terms = [PerKind(getattr(each, name) for each in own) for name in ("unit", "base", "floor")]

    def read_ends(self, frames: FrameBytes, which: Ints) -> Ints:
        """Return the offset in each frame at which the field says that its packet ends, or `NO_END`."""
        unit, base, floor = (each.take(which) for each in self._terms)
        ends: Ints = np.maximum(self._bits.read(frames, which) * unit + base, floor)
        return ends


def place_lengths(fields_by_kind: Sequence[Sequence[LengthField]]) -> list[LengthPlaces]:
    """Return the places of each kind's first length field, those of its second, and so on."""
    return list(map(LengthPlaces, zip_longest(*fields_by_kind)))


class _Framing:
    """What says where the parts lie, in each kind of frame."""

    def __init__(self, kinds: list[Kind]) -> None:
        stacks = [kind.stack for kind in kinds]
        self.lengths = place_lengths([each.length_fields[::-1] or [_ABSENT] for each in stacks])
        self.pad_count = FieldPlaces([each.pad_count for each in stacks])
        self.numbers = [
            *(PerKind(getattr(each, name) for each in stacks) for name in ("size", "inner_crc_size", "outer_crc_size")),
            PerKind(each.closed for each in stacks),
            PerKind(bool(each.length_fields) for each in stacks),
            # The length that a truncated header needs, unless it was refused.
            PerKind(header.min_length if header and not header.refusal else 0 for _, header in kinds),
        ]


def _get_kind(kind: Kind) -> Kind:
    return kind


class ExtentColumns:
    """For each frame, offsets from its start. The attributes mean what they do in `locate_parts`."""

    def __init__(self, frames: FrameBytes, kinds: Kinds) -> None:
        framing, which, self._frames = kinds.derive(_Framing, _get_kind), kinds.which, frames
        self.start, inner_crc, outer_crc, is_closed, has_length, needed = (each.take(which) for each in framing.numbers)
        # By each length field, innermost first.
        self.ends = [each.read_ends(frames, which) for each in framing.lengths]
        self.end = _choose(is_closed, self.start, _choose(has_length, self.ends[0], frames.wire_lengths))
        self.inner_crc_size, self._outside = inner_crc, reduce(np.minimum, self.ends[1:], frames.sizes)
        readable, pad = np.minimum(self._outside, self.ends[0]), framing.pad_count.read(frames, which)
        self.has_room, self.payload_end, self.pad_end, self.declared_end, self.rest = locate_parts(
            self.start, self.end, readable, self._outside, pad, inner_crc, outer_crc, least=np.minimum
        )
        # No part follows a header that the declared length has room for, and the captured bytes have not.
        self.is_header_cut = needed > 0
        if self.is_header_cut.any():
            self.is_header_cut = self.is_header_cut & ~(has_length & (needed > self.pad_end))
            self.rest = _choose(self.is_header_cut, self.start, self.rest)

    def compare(self) -> list[Array]:
        """Return how each frame's lengths compare. Frames of one kind that agree in these end in the same way."""
        lengths = [self._frames.sizes, self._frames.wire_lengths, *self.ends]
        parts = self.payload_end, self.pad_end, self.end, self.declared_end
        return [
            *rank_columns(lengths),
            *(self.rest < each for each in parts),
            *(self.has_room, self.is_header_cut, self._outside > self.end),
            np.minimum(self.rest, self.pad_end) > self.start,
        ]


def rank_columns(columns: list[Ints]) -> list[Array]:
    """Return for each column how many of the others are less than it, row by row."""
    ranks = [np.zeros(len(columns[0]), np.uint8) for _ in columns]
    for column, rank in zip(columns, ranks, strict=True):
        for other in columns:
            if other is not column:
                rank += (other < column).view(np.uint8)
    return ranks


def _choose(condition: Bools, if_true: Array, if_false: Array) -> Array:
    """Return `np.where` of these, with no pass over the frames if the choice is one array for all."""
    chosen = if_true if condition.all() else None if condition.any() else if_false
    return chosen if chosen is not None and chosen.ndim else np.where(condition, if_true, if_false)
