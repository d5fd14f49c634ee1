"""Walking the parse graph for many frames at once, which sorts them into groups with the same header stack."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ibwire.capture.batch import Batch
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import BitRange, SwappedRange
from ibwire.codec.stack import Extents, Stack, TruncatedHeader, measure_extents
from ibwire.codec.walk import Step
from ibwire.table.columns import Array, Factorization, Ints, Rows, factorize

# Bytes copied from the start of each frame: enough for RoCE v2 with a VLAN tag and a RETH. More are copied on demand.
_HEAD_SIZE = 80
_MAX_CACHED_RESULTS = 10_000
_ROWS_AT_ONCE = 64

T = TypeVar("T")


def gather_bytes(batch: Batch, starts: Ints, width: int) -> Ints:
    """Return a matrix with `width` bytes from each offset of the batch. Bytes past a frame's end are arbitrary."""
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


class FrameBytes:
    """Some frames of a batch, with their first bytes copied into a matrix from which fields are cheap to read."""

    def __init__(self, batch: Batch, rows: Ints) -> None:
        self.batch, self.rows = batch, rows
        selection = slice(None) if len(rows) == len(batch) else rows
        self.starts, self.sizes, self.wire_lengths = (
            batch.starts[selection],
            batch.sizes[selection],
            batch.wire_lengths[selection],
        )
        self._heads: Ints = np.zeros((len(rows), 0), np.uint8)
        self._varying: Ints = np.zeros(0, np.uint8)

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> "FrameBytes":
        if isinstance(rows, slice):
            return self
        subset = FrameBytes(self.batch, self.rows[rows])
        # The copied bytes are still in the CPU cache, and the batch's buffer may not be.
        subset._heads = self._heads.take(rows, axis=0)
        return subset

    def data(self, index: int) -> bytes:
        """Return the captured bytes of one frame."""
        start = int(self.starts[index])
        return bytes(self.batch.data[start : start + int(self.sizes[index])])

    def octets(self, start: int, stop: int) -> Ints:
        """Return bytes `start:stop` of every frame, a row for each frame."""
        if stop > self._heads.shape[1]:
            self._heads = gather_bytes(self.batch, self.starts, -(-stop // _HEAD_SIZE) * _HEAD_SIZE)
        return self._heads[:, start:stop]

    def copy_heads(self, stop: int) -> tuple[memoryview, Ints]:
        """Return a buffer with at least `stop` bytes of every frame, and their offsets. It is quicker to scan."""
        self.octets(0, stop)
        return self._heads.reshape(-1).data, np.arange(0, self._heads.size, self._heads.shape[1])

    def _find_varying(self, stop: int) -> Ints:
        """Return for each of the first bytes the bits in which the frames differ."""
        self.octets(0, stop)
        if len(self._varying) < stop:
            # NumPy reduces long rows much faster than short ones.
            whole = len(self) - len(self) % _ROWS_AT_ONCE
            wide, rest = self._heads[:whole].reshape(-1, _ROWS_AT_ONCE * self._heads.shape[1]), self._heads[whole:]
            some, every = (
                each.reduce(np.vstack([each.reduce(wide).reshape(_ROWS_AT_ONCE, -1), rest]))
                for each in (np.bitwise_or, np.bitwise_and)
            )
            self._varying = some ^ every
        return self._varying

    def words(self, start: int, stop: int) -> Iterator[Ints]:
        """Yield bytes `start:stop` of every frame as big-endian words of 8, 4, 2 or 1 bytes, the widest first."""
        while start < stop:
            size = next(size for size in (8, 4, 2, 1) if size <= stop - start)
            yield self.octets(start, start + size).view(f">u{size}")[:, 0].astype(f"u{size}")
            start += size

    def read(self, bits: BitRange) -> Ints:
        """Return a field of up to 64 bits from every frame."""
        if isinstance(bits, SwappedRange):
            size = bits.stop - bits.start
            octets = np.zeros((len(self), 1 << (size - 1).bit_length()), np.uint8)
            octets[:, :size] = self.octets(bits.start, bits.stop)
            return octets.view(f"<u{octets.shape[1]}")[:, 0]
        words = list(self.words(bits.start, bits.stop))
        value = words[-1] >> bits.shift if bits.shift else words[-1]
        shift = 8 * words[-1].itemsize - bits.shift
        for word in reversed(words[:-1]):
            value = value | np.left_shift(word, shift, dtype=np.uint64 if bits.mask >> 32 else np.uint32)
            shift += 8 * word.itemsize
        return value & bits.mask if bits.mask.bit_length() < shift else value

    def group_by_bytes(self, offsets: Sequence[int], *more: Array) -> Factorization:
        """Group the frames by their bytes at these offsets, and by the columns in `more`."""
        varying = self._find_varying(max(offsets, default=-1) + 1)
        return factorize(len(self), [*(self._heads[:, offset] for offset in offsets if varying[offset]), *more])


class DistinctResults(NamedTuple, Generic[T]):
    """One result for each set of equivalent frames, and for each frame the index of its result."""

    values: list[T]
    which: Ints

    def to_array(self, number: Callable[[T], int]) -> Ints:
        """Return `number(result)` for every frame."""
        return np.array(list(map(number, self.values)), np.int64)[self.which]


class FrameGroup:
    """Frames that have the same headers at the same offsets."""

    def __init__(self, frames: FrameBytes, rows: Rows, stack: Stack, truncated: TruncatedHeader | None) -> None:
        # `rows` are their rows in the table.
        self.frames, self.rows, self.stack, self.truncated = frames, rows, stack, truncated
        # Costly results that several columns need.
        self.cache: dict[Hashable, Any] = {}

    def map_distinct(
        self, cache_key: Hashable, offsets: Sequence[int], more: Sequence[Array], compute: Callable[[int], T]
    ) -> DistinctResults[T]:
        """Call `compute(row)` once for each set of equivalent frames, reusing the results of earlier tables.

        It may depend only on a frame's lengths, its bytes at `offsets`, and the columns in `more`.
        """
        frames = self.frames
        firsts, which = frames.group_by_bytes(offsets, frames.sizes, frames.wire_lengths, *more)
        numbers = np.stack([column[firsts] for column in (frames.sizes, frames.wire_lengths, *more)], axis=1)
        octets = frames.octets(0, max(offsets, default=-1) + 1)[firsts][:, offsets]
        keys = np.ascontiguousarray(np.hstack([numbers.view(np.uint8), octets]))
        cached = _get_result_cache(cache_key, self.stack, self.truncated)
        if len(cached) > _MAX_CACHED_RESULTS:
            cached.clear()
        values = []
        for key, first in zip(keys.view(f"V{keys.shape[1]}")[:, 0].tolist(), firsts.tolist(), strict=True):
            if (value := cached.get(key, cached)) is cached:
                value = cached[key] = compute(first)
            values.append(value)
        return DistinctResults(values, which)

    @cached_property
    def extents(self) -> DistinctResults[Extents]:
        """Where the payload, padding and CRCs lie in each frame."""

        def compute(at: int) -> Extents:
            return measure_extents(self.stack, self.frames.data(at), int(self.frames.wire_lengths[at]), self.truncated)

        return self.map_distinct(measure_extents, self.stack.length_offsets, (), compute)


@clear_on_change
@lru_cache(maxsize=256)
def _get_result_cache(cache_key: Hashable, stack: Stack, truncated: TruncatedHeader | None) -> dict[bytes, Any]:
    return {}


def group_frames(step: Step, frames: FrameBytes, rows: Rows) -> Iterator[FrameGroup]:
    """Split frames into groups by following the parse graph from `step`, as the packet decoder does for one frame."""
    pending = [(step, frames, rows, frames.wire_lengths, frames.sizes)]
    while pending:
        step, frames, rows, end, limit = pending.pop()
        if (short := limit < step.min_length).any():
            yield FrameGroup(
                frames.take(at := np.flatnonzero(short)), select_rows(rows, at), step.before, step.truncated_header
            )
            if len(at := np.flatnonzero(~short)):
                pending.append((step, frames.take(at), select_rows(rows, at), end[at], limit[at]))
            continue
        if step.key is None:
            yield FrameGroup(frames, rows, step.stack, None)
            continue
        if step.length_field:
            high, low, mask, unit, base = step.length_field
            end = frames.read(BitRange(high, low + 1, 0, mask)).astype(np.int64) * unit + base
            limit = np.minimum(limit, end)
        elif step.inner_crc_size:
            limit = np.minimum(
                limit, end - step.inner_crc_size - (frames.read(step.pad_count) if step.pad_count else 0)
            )
        for successor, part in _split_by_next_step(step, frames):
            pending.append((successor, frames.take(part), select_rows(rows, part), end[part], limit[part]))


def _split_by_next_step(step: Step, frames: FrameBytes) -> Iterator[tuple[Step, Rows]]:
    """Yield each step that follows this one, with the rows of the frames that take it."""
    assert step.key
    firsts, which = (
        Factorization(*[np.arange(len(frames))] * 2)
        if step.key_offsets is None
        else frames.group_by_bytes(step.key_offsets)
    )
    found: dict[Step, int] = {}
    numbers = []
    for first in firsts.tolist():
        data = frames.data(first)
        successor = step.successors.get(step.key(data)) or step.find_successor(data, int(frames.wire_lengths[first]))
        numbers.append(found.setdefault(successor, len(found)))
    which = np.array(numbers, np.int32)[which] if len(found) > 1 else which
    return zip(found, Factorization(np.arange(len(found)), which).split(), strict=True)


def select_rows(rows: Rows, part: Rows) -> Rows:
    """Return the table rows that `part` selects from `rows`."""
    return part if isinstance(rows, slice) else rows[part]
