"""The compiled loops of `diff` touch only their buffers, pair only what is equal, and agree with the Python loops."""

from collections.abc import Iterator
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from random import Random
from struct import Struct
from types import ModuleType
from typing import Any

import numpy as np

from ibwire.analysis import diff
from ibwire.analysis.diff import alignment, byte_ranges
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# Where the keys of B start, which bits of a key count, and the starts and sizes of three pairs of ranges.
_CHOICES = Struct("<BB12h")
_EXTREMES = {-0x8000: -(2**63), 0x7FFF: 2**63 - 1}


def _interpret(module: ModuleType) -> ModuleType:
    # A sanitized copy is not beside its source.
    name = module.__name__.rpartition(".")[2]
    spec = spec_from_file_location(name, Path(str(diff.__file__)).with_name(f"{name}.py"))
    assert spec
    assert spec.loader
    spec.loader.exec_module(interpreted := module_from_spec(spec))
    return interpreted


_ALIGNMENTS = alignment, _interpret(alignment)
_RANGES = byte_ranges.ByteRanges, _interpret(byte_ranges).ByteRanges


def promise(data: bytes) -> None:
    cut, mask, *numbers = _CHOICES.unpack_from(data.ljust(_CHOICES.size, b"\0"))
    # NumPy allocates the exact size, where `bytes` has a spare byte that would hide a read past the end.
    buffer = np.frombuffer(data[_CHOICES.size :], np.uint8).copy()
    a, b = (each.astype(np.int64) for each in np.split(buffer, [len(buffer) * cut // 255]))
    _check_keys(a & mask, b & mask)
    _check_scores(a[:8] % 6, b[:8] % 6, buffer)
    if len(a) and len(b):
        psns_a, psns_b = (((each.cumsum() >> 6) % PSN_MODULUS).astype(np.int32) for each in (a, b - 128))
        _pair("match_by_psns", (a & mask).data, psns_a.data, (b & mask).data, psns_b.data)
    places = np.array([_EXTREMES.get(each, each) for each in numbers]).reshape(2, 2, -1)
    for cls in _RANGES:
        _check_ranges(cls, buffer, places)


def _pair(function: str, *arguments: Any) -> tuple[Any, Any]:
    """The indexes in A and in B of the pairs that both forms of a function give."""
    partners, interpreted = (getattr(module, function)(*arguments) for module in _ALIGNMENTS)
    assert partners.tolist() == interpreted.tolist()
    paired = np.flatnonzero(partners != alignment.UNPAIRED)
    assert len(set(partners[paired].tolist())) == len(paired)
    return paired, partners[paired]


def _check_keys(a: Any, b: Any) -> None:
    in_a, in_b = _pair("align", a, b)
    assert (a[in_a] == b[in_b]).all()
    assert (np.diff(in_b) > 0).all()
    in_a, in_b = _pair("match_in_any_order", a, b)
    assert (a[in_a] == b[in_b]).all()
    assert len(in_a) == np.minimum(np.bincount(a, minlength=256), np.bincount(b, minlength=256)).sum()
    assert (np.diff(_pair("keep_longest_increasing", alignment.match_in_any_order(a, b))[1]) > 0).all()


def _check_scores(sizes_a: Any, sizes_b: Any, buffer: Any) -> None:
    count = min(len(sizes_a), len(sizes_b))
    sizes_a, sizes_b = sizes_a[:count], sizes_b[:count]
    scores = np.resize(buffer, (sizes_a * sizes_b).sum()) / 255
    assert (np.diff(_pair("match_by_scores", scores, sizes_a, sizes_b)[1]) > 0).all()


def _check_ranges(cls: Any, buffer: Any, places: Any) -> None:
    spans = [list(zip(*side, strict=True)) for side in places.tolist()]
    is_inside = all(not size or 0 <= start < start + size <= len(buffer) for side in spans for start, size in side)
    try:
        a, b = (cls(buffer, *side) for side in places)
    except ValueError:
        assert not is_inside
        return
    assert is_inside
    items_a, items_b = ([bytes(buffer[start : start + size]) for start, size in side] for side in spans)
    pairs = list(zip(items_a, items_b, strict=True))
    assert bytes(a.copy().data) == b"".join(items_a)
    assert bytes(a.mask(b).data) == bytes(x & y for pair in pairs for x, y in zip(*pair, strict=False))
    assert a.differs(b).tolist() == [not (one.startswith(other) or other.startswith(one)) for one, other in pairs]
    assert (a.hash() == b.hash()).tolist() == [one == other for one, other in pairs]


def seeds(draw: Random) -> Iterator[bytes]:
    for size in (5, 21, 300):
        for mask in (1, 7, 255):
            keys = draw.randbytes(size)
            edited = bytes(key if draw.random() < 0.9 else draw.getrandbits(8) for key in keys)
            # The last ranges end where the buffer does.
            ranges = (0, 3, size, size, 0, size), (size, 9, 2 * size - 3, size, 0, 3)
            for other in (edited, keys[::-1]):
                yield _CHOICES.pack(128, mask, *ranges[0], *ranges[1]) + keys + other
