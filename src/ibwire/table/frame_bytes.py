"""Reading bytes and fields from many frames at once."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ibwire import bulk
from ibwire.capture.batch import Batch
from ibwire.codec.spec import BitRange, SwappedRange
from ibwire.table.columns import Ints, Rows

_WORD_SIZE = 8


def gather_bytes(batch: Batch, starts: Ints, width: int) -> Ints:
    """Return a matrix with `width` bytes from each offset of the batch. Bytes past a frame's end are arbitrary."""
    data = np.frombuffer(batch.data, np.uint8)
    if not width or len(data) < width:
        data = np.pad(data, (0, width + 1))
    last = len(data) - width
    # Each row is one opaque item, so that NumPy copies it whole.
    items = np.ndarray((last + 1,), f"V{width}", data, strides=(1,))
    rows = items[np.minimum(starts, last)].view(np.uint8).reshape(len(starts), width)
    for row in np.flatnonzero(starts > last):
        rest = data[starts[row] :]
        rows[row, : len(rest)] = rest
    return rows


def to_place(bits: BitRange | None) -> tuple[int, int, int]:
    """Return a field of at most 8 bytes as `bulk` takes it: the offset of a word, a shift and a mask."""
    if not (bits and bits.mask):
        return 0, 0, 0
    return bits.start, 8 * (bits.start + _WORD_SIZE - bits.stop) + bits.shift, bits.mask


def join_into_words(fields: Iterable[BitRange], size: int = _WORD_SIZE) -> list[BitRange]:
    """Return a few words of `size` bytes, whose masks have exactly the bits of some fields."""
    masks: dict[int, int] = {}
    for start, stop, shift, mask in fields:
        for offset, byte in enumerate((mask << shift).to_bytes(stop - start), start):
            masks[offset] = masks.get(offset, 0) | byte
    words: list[BitRange] = []
    for offset in sorted(masks):
        if not words or offset >= words[-1].stop:
            mask = int.from_bytes(bytes(masks.get(each, 0) for each in range(offset, offset + size)))
            words.append(BitRange(offset, offset + size, 0, mask))
    return words


class FieldPlaces:
    """Where each kind of frame has one field of up to 64 bits, or None if it lacks it."""

    def __init__(self, places: Sequence[BitRange | None]) -> None:
        present = [bits for bits in places if bits]
        self._width = max((bits.mask.bit_length() for bits in present), default=0)
        self._is_swapped = any(isinstance(bits, SwappedRange) for bits in present)
        self._dtype = np.min_scalar_type((1 << self._width) - 1)
        self._high = None
        # A field that starts within a byte may reach into a ninth.
        if any(bits.stop - bits.start > _WORD_SIZE for bits in present):
            self._high = FieldPlaces([bits and _slice_bits(bits, 8, bits.mask >> 8) for bits in places])
            places = [bits and _slice_bits(bits, 0, 0xFF) for bits in places]
        self._is_in_head = all(bits.stop <= bulk.HEAD_SIZE for bits in present)
        self._places = np.array(list(map(to_place, places)), np.uint64)

    def read(self, frames: "FrameBytes", kinds: Ints) -> Ints:
        """Return the field of each frame, or 0, in the narrowest unsigned type."""
        return self.read_at(*frames.locate(heads_suffice=self._is_in_head), kinds)

    def read_at(self, data: bulk.Buffer, starts: Ints, kinds: Ints) -> Ints:
        """Return what `read` does for frames that start at these offsets of a buffer."""
        values = bulk.read_fields(data, starts, kinds, self._places)
        if self._high:
            values |= self._high.read_at(data, starts, kinds).astype(np.uint64) << np.uint64(8)
        if self._is_swapped:
            values = values.byteswap() >> np.uint64(64 - self._width)
        return values.astype(self._dtype, copy=False)


def _slice_bits(bits: BitRange, shift: int, mask: int) -> BitRange:
    """Return the place of `field >> shift & mask`."""
    skipped, shift = divmod(bits.shift + shift, 8)
    stop = bits.stop - skipped
    return BitRange(stop - (shift + mask.bit_length() + 7) // 8, stop, shift, mask)


class FrameBytes:
    """Some frames of a batch. Its methods read the same offsets of each."""

    def __init__(self, batch: Batch, rows: Ints) -> None:
        self.batch, self.rows = batch, rows
        selection = slice(None) if len(rows) == len(batch) else rows
        self.starts, self.sizes, self.wire_lengths = (
            batch.starts[selection],
            batch.sizes[selection],
            batch.wire_lengths[selection],
        )
        self._heads: tuple[bulk.Buffer, Ints] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> "FrameBytes":
        if isinstance(rows, slice):
            return self
        some = FrameBytes(self.batch, self.rows[rows])
        some._heads = self._heads and (self._heads[0], self._heads[1][rows])
        return some

    def locate(self, *, heads_suffice: bool) -> tuple[bulk.Buffer, Ints]:
        """Return a buffer with the frames, and their offsets. A copy of their first bytes is quicker to scan."""
        if not heads_suffice:
            return self.batch.data, self.starts
        if not self._heads:
            heads = self.octets(0, bulk.HEAD_SIZE).reshape(-1)
            self._heads = heads.data, np.arange(0, len(heads), bulk.HEAD_SIZE)
        return self._heads

    def data(self, index: int) -> bytes:
        """Return the captured bytes of one frame."""
        start = int(self.starts[index])
        return bytes(self.batch.data[start : start + int(self.sizes[index])])

    def octets(self, start: int, stop: int) -> Ints:
        """Return bytes `start:stop` of every frame, a row for each frame."""
        return gather_bytes(self.batch, self.starts + start, stop - start)

    def words(self, start: int, stop: int) -> Iterator[Ints]:
        """Yield bytes `start:stop` of every frame, as big-endian numbers of up to 8 bytes."""
        for at in range(start, stop, _WORD_SIZE):
            size = min(_WORD_SIZE, stop - at)
            yield self.read(BitRange(at, at + size, 0, (1 << 8 * size) - 1))

    def read(self, bits: BitRange) -> Ints:
        """Return a field of up to 64 bits from every frame."""
        return FieldPlaces([bits]).read(self, np.zeros(len(self), np.int64))
