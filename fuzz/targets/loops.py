"""The compiled loops touch only their buffers, and give the results and refusals of the Python loops."""

from collections.abc import Callable, Iterator
from importlib import import_module
from random import Random
from struct import Struct
from typing import Any

import numpy as np

from ibwire import bulk
from ibwire.bulk import fallback

_COMPILED = import_module("ibwire.bulk.loops"), import_module("ibwire.bulk._crcs")
_INTERPRETED = bulk.interpret("loops"), fallback
# A length field and a limit; a CRC, its state and the size of its mask; a number of ranges, and four of them.
_CHOICES = Struct("<bB?bhhB BIB B8h")
_CRCS = [(0x04C11DB7, 32), (0x1EDC6F41, 32), (0xFFFFFFFF, 32), (0x100B, 16), (0x1021, 16), (0x0001, 16)]
_EXTREMES = {-0x8000: -(2**63), 0x7FFF: 2**63 - 1}
_NODES, _NODE_SIZE = 5, 14


def promise(data: bytes) -> None:
    assert _results(*_COMPILED, data) == _results(*_INTERPRETED, data)


def _results(loops: Any, crcs: Any, data: bytes) -> list[Any]:
    choices = _CHOICES.unpack_from(data.ljust(_CHOICES.size, b"\0"))
    field = [_EXTREMES.get(each, each) for each in choices[:6]]
    limit, crc, state, mask_size, count = choices[6:11]
    # NumPy allocates the exact size, where `bytes` has a spare byte that would hide a read past the end.
    buffer = np.frombuffer(data[_CHOICES.size :], np.uint8).copy().data
    ends = [_EXTREMES.get(end, end) for end in choices[-8:]][: count % 5 * 2]
    starts = np.array(ends[0::2], np.int64)
    # A stop is counted back from the end, where the mistakes would be.
    stops = np.array([end if abs(end) > 0x8000 else len(buffer) - end for end in ends[1::2]], np.int64)
    polynomial, width = _CRCS[crc % len(_CRCS)]
    states = np.full(len(starts), state % (1 << width), np.uint32)
    numbers = np.resize(np.frombuffer(data, np.uint8), _NODES * _NODE_SIZE).astype(np.int64)
    places, rows = numbers[:9].reshape(3, 3).astype(np.uint64), (numbers[: 2 * len(starts)] & 3).astype(np.uint64)

    def make_array(size: int = len(starts), dtype: type = np.int64) -> memoryview:
        return np.zeros(size, dtype).data

    return [
        _outcome(loops.find_records, buffer, make_array(limit), *field),
        _outcome(loops.sum_words, buffer, starts.data, stops.data, make_array()),
        _outcome(loops.copy_ranges, buffer, starts.data, stops.data, make_array(limit, np.uint8), starts.data),
        _outcome(loops.read_fields, buffer, stops.data, starts.data, places.data, make_array(dtype=np.uint64)),
        _outcome(loops.number_rows, rows.reshape(-1, 2).data, state, make_array(limit % 9), make_array(), make_array()),
        _outcome(loops.walk_frames, buffer, buffer, mask_size, *_make_graph(loops, numbers, stops), make_array()),
        _outcome(crcs.crcs, buffer, starts, stops, states, polynomial, width, data[::-1][:mask_size]),
    ]


def _make_graph(loops: Any, numbers: Any, starts: Any) -> tuple[memoryview, ...]:
    """Frames, nodes and edges. Each edge leads to a later node, perhaps past the last, as in a real graph."""
    nodes, edges = numbers.reshape(_NODES, _NODE_SIZE).copy(), np.zeros(16, np.int64)
    nodes[:, 2] = np.where(nodes[:, 2] & 3, -1, nodes[:, 2])  # whether it goes on
    nodes[:, [4, 7]] &= 63  # the shifts
    nodes[:, [5, 8]] &= 1  # the masks
    nodes[:, 12], nodes[:, 13] = np.arange(_NODES) << 32, np.arange(_NODES) + 1  # the likely edges
    for node, value in np.ndindex(_NODES, 2):
        at = loops.find_edge(edges.data, key := node << 32 | value)
        edges[at : at + 2] = key, node + 1 + numbers[2 * node + value] % 2
    near = starts % (1 << 16)
    return np.stack([near, near, near, near, starts & 1]).data, nodes.ravel().data, edges.data


def _outcome(loop: Callable[..., int | None], *arguments: Any) -> tuple[Any, ...]:
    """What a loop returns and what it leaves in its arrays, or why it refuses."""
    try:
        return loop(*arguments), [each.tolist() for each in arguments if isinstance(each, np.ndarray | memoryview)]
    except ValueError as error:
        return (str(error),)


def seeds(draw: Random) -> Iterator[bytes]:
    for size in (8, 21, 64, 133, 1200):
        for crc in range(len(_CRCS)):
            field = (2, draw.choice([2, 4]), False, 0, 8, 2000, 200)
            records = (draw.randbytes(2) + size.to_bytes(4, "little") + draw.randbytes(size - 6)) * draw.randint(1, 4)
            ranges = (4, 0, 0, 1, 0, 0, 3, 2, 1)
            yield _CHOICES.pack(*field, crc, draw.getrandbits(32), draw.choice([0, size // 2 % 90]), *ranges) + records
