"""The walk through the parse graph, for many frames at once. It sorts them into groups with one stack each."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ibwire.capture.batch import Batch
from ibwire.codec.extents import Blocked, Extents, measure
from ibwire.codec.places import Bits
from ibwire.codec.registry import derived
from ibwire.codec.stack import Stack
from ibwire.codec.walk import Step
from ibwire.table.columns import Array, Kinds, Rows, kinds

# Enough for RoCE v2 with a VLAN tag and a RETH; a deeper stack gathers again.
_HEAD = 80
_MAX_KNOWN = 10_000

T = TypeVar("T")


def gather(batch: Batch, starts: Array, width: int) -> Array:
    """`width` bytes from each place, a row each. Past the end of a frame they mean nothing."""
    data = np.frombuffer(batch.data, np.uint8)
    if len(data) < width:
        data = np.pad(data, (0, width))
    last = len(data) - width
    # Each row is one opaque item, so that NumPy copies it whole.
    items = np.ndarray((last + 1,), f"V{width}", data, strides=(1,))
    rows = items[np.minimum(starts, last)].view(np.uint8).reshape(-1, width)
    for row in np.flatnonzero(starts > last):
        rest = data[starts[row] :]
        rows[row, : len(rest)] = rest
    return rows


class Frames:
    """Some frames of a batch, with their first bytes side by side, where fields are cheap to read."""

    def __init__(self, batch: Batch, rows: Array) -> None:
        self.batch, self.rows = batch, rows
        pick = slice(None) if len(rows) == len(batch) else rows
        self.starts, self.sizes, self.wire_lengths = batch.starts[pick], batch.sizes[pick], batch.wire_lengths[pick]
        self._heads = np.zeros((len(rows), 0), np.uint8)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> "Frames":
        if isinstance(rows, slice):
            return self
        some = Frames(self.batch, self.rows[rows])
        # These are still in the cache, where the batch's buffer may not be.
        some._heads = self._heads.take(rows, axis=0)
        return some

    def data(self, index: int) -> bytes:
        start = int(self.starts[index])
        return bytes(self.batch.data[start : start + int(self.sizes[index])])

    def octets(self, start: int, stop: int) -> Array:
        if stop > self._heads.shape[1]:
            self._heads = gather(self.batch, self.starts, -(-stop // _HEAD) * _HEAD)
        return self._heads[:, start:stop]

    def words(self, start: int, stop: int) -> Iterator[Array]:
        """These bytes as a few big-endian numbers, the widest first."""
        while start < stop:
            size = next(size for size in (8, 4, 2, 1) if size <= stop - start)
            yield self.octets(start, start + size).view(f">u{size}")[:, 0].astype(f"u{size}")
            start += size

    def read(self, bits: Bits) -> Array:
        """A field of up to 64 bits."""
        words = list(self.words(bits.start, bits.stop))
        value = words[-1] >> bits.shift if bits.shift else words[-1]
        shift = 8 * words[-1].itemsize - bits.shift
        for word in reversed(words[:-1]):
            value = value | np.left_shift(word, shift, dtype=np.uint64 if bits.mask >> 32 else np.uint32)
            shift += 8 * word.itemsize
        return value & bits.mask if bits.mask.bit_length() < shift else value

    def kinds(self, offsets: Sequence[int], *more: Array) -> Kinds:
        """Sort the frames by their bytes at these offsets, and by other columns."""
        return kinds(len(self), [*(self.octets(offset, offset + 1)[:, 0] for offset in offsets), *more])


class Answers(NamedTuple, Generic[T]):
    """An answer for each kind of frame, and each frame's kind."""

    values: list[T]
    which: Array

    def each(self, number: Callable[[T], int]) -> Array:
        """A number from each frame's answer."""
        return np.array(list(map(number, self.values)), np.int64)[self.which]


class Group:
    """Frames that have the same headers in the same places."""

    def __init__(self, frames: Frames, rows: Rows, stack: Stack, blocked: Blocked | None) -> None:
        # `rows` are their rows in the table.
        self.frames, self.rows, self.stack, self.blocked = frames, rows, stack, blocked
        # What is costly to work out, and wanted by several.
        self.remembered: dict[Hashable, Any] = {}

    def answers(
        self, question: Hashable, offsets: Sequence[int], more: Sequence[Array], ask: Callable[[int], T]
    ) -> Answers[T]:
        """What `ask` says of each frame, given that it reads only a frame's sizes, these bytes and these columns.

        It is asked about one frame of each kind, unless an earlier table had that kind.
        """
        frames = self.frames
        firsts, which = frames.kinds(offsets, frames.sizes, frames.wire_lengths, *more)
        numbers = np.stack([column[firsts] for column in (frames.sizes, frames.wire_lengths, *more)], axis=1)
        octets = frames.octets(0, max(offsets, default=-1) + 1)[firsts][:, offsets]
        keys = np.ascontiguousarray(np.hstack([numbers.view(np.uint8), octets]))
        known = _known(question, self.stack, self.blocked)
        if len(known) > _MAX_KNOWN:
            known.clear()
        values = []
        for key, first in zip(keys.view(f"V{keys.shape[1]}")[:, 0].tolist(), firsts.tolist(), strict=True):
            if (value := known.get(key, known)) is known:
                value = known[key] = ask(first)
            values.append(value)
        return Answers(values, which)

    @cached_property
    def extents(self) -> Answers[Extents]:
        def ask(at: int) -> Extents:
            return measure(self.stack, self.frames.data(at), int(self.frames.wire_lengths[at]), self.blocked)

        return self.answers(measure, self.stack.length_offsets, (), ask)


@derived
@lru_cache(maxsize=256)
def _known(question: Hashable, stack: Stack, blocked: Blocked | None) -> dict[bytes, Any]:
    return {}


def walk(step: Step, frames: Frames, rows: Rows) -> Iterator[Group]:
    """As `codec.walk.walk`, which see."""
    pending = [(step, frames, rows, frames.wire_lengths, frames.sizes)]
    while pending:
        step, frames, rows, end, limit = pending.pop()
        if (short := limit < step.reach).any():
            yield Group(frames.take(at := np.flatnonzero(short)), _within(rows, at), step.before, step.awaited)
            if len(at := np.flatnonzero(~short)):
                pending.append((step, frames.take(at), _within(rows, at), end[at], limit[at]))
            continue
        if step.key is None:
            yield Group(frames, rows, step.stack, None)
            continue
        if step.bound:
            high, low, mask, unit, base = step.bound
            end = frames.read(Bits(high, low + 1, 0, mask)).astype(np.int64) * unit + base
            limit = np.minimum(limit, end)
        elif step.reserve:
            limit = np.minimum(limit, end - step.reserve)
        for successor, part in _successors(step, frames):
            pending.append((successor, frames.take(part), _within(rows, part), end[part], limit[part]))


def _successors(step: Step, frames: Frames) -> Iterator[tuple[Step, Rows]]:
    assert step.key
    firsts, which = Kinds(*[np.arange(len(frames))] * 2) if step.deciding is None else frames.kinds(step.deciding)
    found: dict[Step, int] = {}
    numbers = []
    for first in firsts.tolist():
        data = frames.data(first)
        successor = step.successors.get(step.key(data)) or step.learn(data, int(frames.wire_lengths[first]))
        numbers.append(found.setdefault(successor, len(found)))
    which = np.array(numbers, np.int32)[which] if len(found) > 1 else which
    return zip(found, Kinds(np.arange(len(found)), which).split(), strict=True)


def _within(rows: Rows, part: Rows) -> Rows:
    return part if isinstance(rows, slice) else rows[part]
