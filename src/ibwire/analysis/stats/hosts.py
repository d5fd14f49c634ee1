"""Numbers the addresses of frames, for tables by host."""

import threading
from collections.abc import Callable, Hashable
from itertools import product

import numpy as np

from ibwire import bulk
from ibwire.analysis.arrays import NONE
from ibwire.analysis.report import format_address
from ibwire.codec.fields import Field
from ibwire.codec.forms import Unsigned
from ibwire.codec.spec import BitRange, PlacedHeader
from ibwire.table.columns import Ints
from ibwire.table.groups import Dissections
from ibwire.table.kinds import Kind

# Gives the header whose addresses count for a kind of frame, if it has one.
_ChooseHeader = Callable[..., PlacedHeader | None]
_WORD_SIZE = 8


class HostNumbers:
    """Numbers addresses as they are met, in any order."""

    def __init__(self) -> None:
        self.names: list[str] = []
        # By a number for the header, and the address as words.
        self._numbers: dict[bytes, int] = {}
        self._by_name: dict[str, int] = {}
        self._headers: dict[str, int] = {}
        self._lock = threading.Lock()

    def number(self, frames: Dissections, choose: _ChooseHeader, *args: Hashable) -> list[Ints]:
        """Return the numbers of the sources and of the destinations in the header `choose(kind, *args)`, or NONE."""
        headers = frames.kinds.derive(list, choose, *args)
        with self._lock:
            codes = [self._headers.setdefault(each.spec.name if each else "", len(self._headers)) for each in headers]
        width = frames.kinds.derive(max, _count_address_words, choose, *args)
        keys = np.empty((2, len(frames), 1 + width), np.uint64)
        keys[:, :, 0] = np.array(codes).take(frames.kinds.which)
        for end, word in product((0, 1), range(width)):
            keys[end, :, 1 + word] = frames.read(_locate_address_word, end, word, choose, *args)
        keys = keys.reshape(-1, 1 + width)
        firsts, which = bulk.number_rows(keys)
        raws = keys[firsts].view(f"V{keys[0].nbytes}")[:, 0].tolist()
        with self._lock:
            for at in [at for at, raw in enumerate(raws) if raw not in self._numbers]:
                end, row = divmod(int(firsts[at]), len(frames))
                self._numbers[raws[at]] = self._add(headers[frames.kinds.which[row]], end, frames.frames.data(row))
            numbers = np.array([self._numbers[raw] for raw in raws], np.int32)
        return np.split(numbers.take(which), 2)

    def _add(self, header: PlacedHeader | None, end: int, frame: bytes) -> int:
        if not header:
            return NONE
        member = _get_address_field(header, end)
        raw = frame[slice(*header.bits(member)[:2])]
        text = format_address(int.from_bytes(raw) if isinstance(member.form, Unsigned) else member.value(raw))
        if (number := self._by_name.setdefault(text, len(self.names))) == len(self.names):
            self.names.append(text)
        return number


def _get_address_field(header: PlacedHeader, end: int) -> Field:
    assert header.spec.ends
    return header.spec.fields[header.spec.ends[end]]


def _split_address(header: PlacedHeader | None, end: int) -> list[BitRange]:
    """Return the words of a header's source, or of its destination."""
    start, stop = header.bits(_get_address_field(header, end))[:2] if header else (0, 0)
    sizes = ((at, min(_WORD_SIZE, stop - at)) for at in range(start, stop, _WORD_SIZE))
    return [BitRange(at, at + size, 0, (1 << 8 * size) - 1) for at, size in sizes]


def _count_address_words(kind: Kind, choose: _ChooseHeader, *args: Hashable) -> int:
    return max(len(_split_address(choose(kind, *args), end)) for end in (0, 1))


def _locate_address_word(kind: Kind, end: int, word: int, choose: _ChooseHeader, *args: Hashable) -> BitRange | None:
    return next(iter(_split_address(choose(kind, *args), end)[word:]), None)
