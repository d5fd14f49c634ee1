"""Decoding the header fields of many frames, whatever their kinds."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from ibwire import bulk
from ibwire.codec.fields import Field, ListView, NamedValue, View
from ibwire.codec.forms import Form, Unsigned, UnsignedArray
from ibwire.codec.spec import BitRange, PlacedHeader, Spec
from ibwire.filters import tree
from ibwire.filters.layers import find_layers
from ibwire.table.columns import Column, Ints, Rows, expand_to_column, merge_columns, to_rows
from ibwire.table.frame_bytes import FieldPlaces, FrameBytes, join_into_words
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind, PerKind

Entry = NamedValue | Spec
# The longest field whose values are remembered: an address or a GID.
_MAX_CACHED_SIZE = 16


class HeaderPlaces:
    """One header of each kind of frame, or None if it lacks it. They are all of one `Spec`."""

    def __init__(self, headers: list[PlacedHeader | None]) -> None:
        self._headers, self.spec = headers, next(filter(None, headers)).spec
        self._is_present = PerKind(map(bool, headers))
        self._places: dict[Field, Any] = {}

    def decode(self, frames: FrameBytes, which: Ints, entry: Entry) -> Column:
        """Return the column of one of the header's fields, or 1 where the header is present."""
        is_present = self._is_present.take(which)
        valid = is_present if is_present.ndim else None
        if isinstance(entry, View):
            column = self._decode_view(frames, which, entry)
            return column._replace(valid=column.valid if valid is None else valid & column.present)
        if not isinstance(entry, Field):
            return Column(np.ones(len(frames), np.uint8), valid)
        if isinstance(entry.form, Unsigned):
            if entry not in self._places:
                self._places[entry] = FieldPlaces(self._locate(entry))
            return Column(self._places[entry].read(frames, which), valid)
        return merge_columns(len(frames), list(self._decode_by_size(frames, which, entry)))

    def _locate(self, member: Field) -> list[BitRange | None]:
        return [placed and placed.bits(member) for placed in self._headers]

    def _decode_by_size(self, frames: FrameBytes, which: Ints, member: Field) -> Iterator[tuple[Rows, Column]]:
        """Yield the rows and the column of a field that is no number, for each size that it has."""
        if member not in self._places:
            self._places[member] = list(_place_by_size(self._locate(member)))
        for size, has_size, words in self._places[member]:
            rows = to_rows(has_size.take(which))
            some = frames.take(rows)
            matrix = np.stack([each.read(some, which[rows]) for each in words], axis=1, dtype=np.uint64)
            firsts, numbers = bulk.number_rows(matrix)
            raws = np.ascontiguousarray(matrix[firsts].astype(">u8").view(np.uint8)[:, :size]).view(f"V{size or 1}")
            convert = _cache_values(member.form) if size <= _MAX_CACHED_SIZE else member.form.value
            yield rows, Column(numbers, None, list(map(convert, raws[:, 0].tolist() if size else [b""])))

    def _decode_view(self, frames: FrameBytes, which: Ints, view: View) -> Column:
        """Return the column of a field that is derived from other fields of its header."""
        fields: dict[str, Any] = {}
        for name in view.reads:
            member = self.spec.fields[name]
            column = self.decode(frames, which, member)
            if isinstance(view, ListView):
                return expand_to_column([view.of({name: value}) for value in column.dictionary or ()], column.values)
            # With the rows last, `this.array[i]` is a column too.
            is_array = isinstance(member.form, UnsignedArray)
            fields[name] = (np.array(column.dictionary)[column.values].T if is_array else column.values).astype(
                np.uint64
            )
        return Column(view.expression(fields), view.when(fields) if view.when else None)


def _place_by_size(places: list[BitRange | None]) -> Iterator[tuple[int, PerKind, list[FieldPlaces]]]:
    """Yield each size that a field has, the kinds in which it does, and its words there, filled up with zeros."""
    for size in sorted({bits.stop - bits.start for bits in places if bits}):
        own = [bits if bits and bits.stop - bits.start == size else None for bits in places]
        words = zip_longest(*(join_into_words([bits]) if bits else () for bits in own))
        yield size, PerKind(map(bool, own)), list(map(FieldPlaces, words)) or [FieldPlaces([None] * len(own))]


@lru_cache(maxsize=32)
def _cache_values(form: Form) -> Callable[[bytes], Any]:
    return lru_cache(maxsize=1 << 14)(form.value)


def decode_occurrences(
    frames: Dissections, entries: tuple[Entry, ...], layers: tree.Field | None = None
) -> list[Column]:
    """Return a column for the first of these fields or headers in each frame, one for the second, and so on.

    With `layers`, only the headers that it chooses count.
    """
    which = frames.kinds.which
    return [
        merge_columns(len(frames), [(slice(None), places.decode(frames.frames, which, entry)) for entry, places in own])
        for own in frames.kinds.derive(_place_occurrences, _list_occurrences, entries, layers)
    ]


def _list_occurrences(
    kind: Kind, entries: tuple[Entry, ...], layers: tree.Field | None
) -> list[tuple[Entry, PlacedHeader]]:
    headers = find_layers(layers, kind.stack) if layers else kind.stack.placed
    return [(entry, placed) for placed in headers for entry in entries if _has_entry(placed, entry)]


def _has_entry(placed: PlacedHeader, entry: Entry) -> bool:
    if isinstance(entry, Spec) or entry.group != placed.spec.name:
        return entry is placed.spec
    members = [placed.spec.fields[name] for name in entry.reads] if isinstance(entry, View) else [entry]
    return all(isinstance(each, Field) and (not each.is_optional or placed.bits(each).mask) for each in members)


def _place_occurrences(by_kind: list[list[tuple[Entry, PlacedHeader]]]) -> list[list[tuple[Entry, HeaderPlaces]]]:
    """Return for each occurrence the entries that it is in some kind, each with its headers."""
    return [
        [
            (entry, HeaderPlaces([each[1] if each and each[0] is entry else None for each in found]))
            for entry in dict.fromkeys(each[0] for each in found if each)
        ]
        for found in zip_longest(*by_kind)
    ]
