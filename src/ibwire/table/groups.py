"""Many frames with their kinds, and sharing one result among the frames that agree in all that decides it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ibwire import bulk
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import BitRange
from ibwire.table.columns import Array, Ints, Rows
from ibwire.table.extents import ExtentColumns
from ibwire.table.frame_bytes import FieldPlaces, FrameBytes, join_into_words
from ibwire.table.kinds import Kind, Kinds

_MAX_CACHED_RESULTS = 50_000

T = TypeVar("T")


class DistinctResults(NamedTuple, Generic[T]):
    """One result for each set of equivalent frames, and for each frame the index of its result."""

    values: list[T]
    which: Ints

    def to_array(self, number: Callable[[T], int]) -> Ints:
        """Return `number(result)` for every frame."""
        return np.array(list(map(number, self.values)), np.int64)[self.which]


class Dissections:
    """Some frames of any kinds, with the position of their headers and other parts."""

    def __init__(self, frames: FrameBytes, kinds: Kinds) -> None:
        self.frames, self.kinds = frames, kinds
        # Costly results that several columns need.
        self.cache: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.frames)

    def take(self, rows: Rows) -> "Dissections":
        return self if isinstance(rows, slice) else Dissections(self.frames.take(rows), self.kinds.take(rows))

    @property
    def extents(self) -> ExtentColumns:
        # Before Python 3.12, `cached_property` would let only one thread at a time work this out.
        if ExtentColumns not in self.cache:
            self.cache[ExtentColumns] = ExtentColumns(self.frames, self.kinds)
        extents: ExtentColumns = self.cache[ExtentColumns]
        return extents

    def read(self, locate: Callable[..., BitRange | None], *args: Hashable) -> Ints:
        """Return the field that `locate(kind, *args)` gives for each frame, or 0 where that is None."""
        return self.kinds.derive(FieldPlaces, locate, *args).read(self.frames, self.kinds.which)

    def read_words(self, locate: Callable[..., Iterable[BitRange]], *args: Hashable) -> list[Ints]:
        """Return a few columns in which frames of one kind agree if they agree in the fields that `locate` gives."""
        return [each.read(self.frames, self.kinds.which) for each in self.kinds.derive(_place_words, locate, *args)]

    def map_distinct(
        self, cache_key: Hashable, columns: Sequence[Array], compute: Callable[[int], T]
    ) -> DistinctResults[T]:
        """Call `compute(row)` once for the frames of one kind that agree in some columns, in this table or earlier."""
        which = self.kinds.which
        keys = _join_columns(len(self), [which.astype(np.uint32), *columns])
        firsts, numbers = bulk.number_rows(keys.view(np.uint64))
        cached = _get_result_cache(cache_key, *(each.itemsize for each in columns))
        if len(cached) > _MAX_CACHED_RESULTS:
            cached.clear()
        # A kind has another index in the next table.
        own = np.ascontiguousarray(keys[firsts, 4:])
        kinds = map(self.kinds.distinct.__getitem__, which[firsts].tolist())
        wanted = list(zip(kinds, own.view(f"V{own.shape[1]}")[:, 0].tolist(), strict=True))
        values = [cached.get(key, cached) for key in wanted]
        for at in [at for at, value in enumerate(values) if value is cached]:
            values[at] = cached[wanted[at]] = compute(int(firsts[at]))
        return DistinctResults(values, numbers)

    @cached_property
    def groups(self) -> list["FrameGroup"]:
        """The frames, by their kind."""
        return [FrameGroup(self.frames, self.kinds, index) for index in range(len(self.kinds.distinct))]


class FrameGroup(Dissections):
    """The frames of one kind among others. Until its frames are asked for, it costs nothing."""

    def __init__(self, frames: FrameBytes, kinds: Kinds, index: int) -> None:
        self._all_frames, self._all_kinds, self._index, self.cache = frames, kinds, index, {}
        self.stack, self.truncated = kinds.distinct[index]

    @cached_property
    def rows(self) -> Rows:
        """Their rows among all the frames."""
        return self._all_kinds.rows[self._index]

    @cached_property
    def frames(self) -> FrameBytes:  # type: ignore[override]
        return self._all_frames.take(self.rows)

    @cached_property
    def kinds(self) -> Kinds:  # type: ignore[override]
        return Kinds((Kind(self.stack, self.truncated),), np.zeros(len(self.frames), np.int64))


def _place_words(fields_by_kind: list[Iterable[BitRange]]) -> list[FieldPlaces]:
    words = list(map(join_into_words, fields_by_kind))
    count = max(map(len, words))
    return [FieldPlaces([each[at] if at < len(each) else None for each in words]) for at in range(count)]


def _join_columns(size: int, columns: Sequence[Array]) -> Array:
    """Return a matrix with each row's bytes of all the columns, and zeros up to a multiple of 8."""
    width = sum(each.itemsize for each in columns)
    matrix, at = np.zeros((size, width + -width % 8), np.uint8), 0
    for column in columns:
        if column.any():
            matrix[:, at : at + column.itemsize].view(column.dtype)[:, 0] = column
        at += column.itemsize
    return matrix


@clear_on_change
@lru_cache(maxsize=16)
def _get_result_cache(*key: Hashable) -> dict[Hashable, Any]:
    return {}
