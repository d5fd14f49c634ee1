"""Loops over the frames of one buffer that NumPy cannot vectorise: records, headers, fields, CRCs and lines.

They run compiled and without the GIL, or in Python where they were not built or `IBWIRE_NO_C=1` is set. A range
outside the buffer raises `ValueError`.
"""

import os
from contextlib import suppress
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibwire.bulk import fallback

Buffer = bytes | bytearray | memoryview | NDArray[np.uint8]
Integers = NDArray[np.int64]
_AnyIntegers = NDArray[np.integer[Any]]

# The bytes that are copied from the start of each frame: enough for RoCE v2 with a VLAN tag and a RETH.
HEAD_SIZE = 80
# No capture can be made to collide in a hash table. It changes no result.
_HASH_SEED = int.from_bytes(os.urandom(8))


def interpret(name: str) -> ModuleType:
    """Return a module of this package as run from its source, even if it was compiled."""
    spec = spec_from_file_location(f"{__name__}.{name}", Path(__file__).with_name(f"{name}.py"))
    assert spec
    assert spec.loader
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


_wants_c, _crcs = os.environ.get("IBWIRE_NO_C", "") in ("", "0"), fallback
_loops, _line_writer = (
    import_module(f"{__name__}.{name}") if _wants_c else interpret(name) for name in ("loops", "line_writer")
)
if _wants_c:
    with suppress(ImportError):
        _crcs = import_module("ibwire.bulk._crcs")
IS_COMPILED = _crcs is not fallback and not str(_loops.__file__).endswith(".py")
write_lines = _line_writer.write_lines


class LengthField(NamedTuple):
    """The position and meaning of the length field in each record's header."""

    at: int
    size: int
    """1, 2 or 4 bytes."""
    byte_order: str
    """`<` or `>`."""
    uncounted: int
    """The bytes of a record that the field leaves out."""
    shortest: int
    longest: int
    """The least and greatest valid record lengths in bytes. The least must include the field."""


def find_record_offsets(data: Buffer, field: LengthField, limit: int) -> Integers:
    """Return the offsets of the consecutive records in `data`: 0, and then the end of each.

    It stops after `limit` records, or before one that is too short, too long or incomplete.
    """
    if field.byte_order not in ("<", ">"):
        raise ValueError(f"a byte order is '<' or '>', not {field.byte_order!r}")
    at, size, byte_order, uncounted, shortest, longest = field
    bounds = np.empty(limit + 1, np.int64)
    count = _loops.find_records(_as_bytes(data), bounds.data, at, size, byte_order == ">", uncounted, shortest, longest)
    return bounds[: count + 1]


def compute_crcs(
    data: Buffer,
    starts: _AnyIntegers,
    stops: _AnyIntegers,
    *,
    polynomial: int,
    width: int,
    state: int | NDArray[np.uint32],
    mask: bytes = b"",
) -> NDArray[np.uint32]:
    """Return each range's reflected CRC, of 16 or 32 bits, with an initial value and a final XOR of all ones.

    `polynomial` is in the normal form without its top bit: 0x04C11DB7 gives `zlib.crc32`. As there, `state`
    is the CRC of what came before, and 0 starts one; it may be an array, with a value for each range.
    `mask` is ORed over the start of each range, and no range may be shorter than it.
    """
    if width not in (16, 32):
        raise ValueError(f"a CRC has 16 or 32 bits, not {width}")
    if polynomial >> width or np.any(state >> width):
        raise ValueError(f"the polynomial and the state must fit in {width} bits")
    states = np.full(len(starts), state, np.uint32)
    _crcs.crcs(_as_bytes(data), _as_int64(starts), _as_int64(stops), states, polynomial, width, mask)
    return states


def sum_words(data: Buffer, starts: _AnyIntegers, stops: _AnyIntegers) -> Integers:
    """Return the sum of each range's big-endian 16-bit words, modulo 0xFFFF. An odd last byte is a high byte."""
    totals = np.empty(len(starts), np.int64)
    _loops.sum_words(_as_bytes(data), _as_int64(starts).data, _as_int64(stops).data, totals.data)
    return totals


def copy_ranges(data: Buffer, starts: _AnyIntegers, sizes: _AnyIntegers, target: Buffer, offsets: _AnyIntegers) -> None:
    """Copy `sizes` bytes from `starts` in the data to `offsets` in the target."""
    ranges = _as_int64(starts).data, _as_int64(sizes).data
    _loops.copy_ranges(_as_bytes(data), *ranges, _as_bytes(target), _as_int64(offsets).data)


def read_fields(
    data: Buffer, starts: _AnyIntegers, kinds: _AnyIntegers, places: NDArray[np.uint64]
) -> NDArray[np.uint64]:
    """Return a field of each frame. For each kind, `places` has a big-endian word's offset, a shift and a mask.

    Bytes outside the buffer read as 0.
    """
    values = np.empty(len(starts), np.uint64)
    _loops.read_fields(_as_bytes(data), _as_int64(starts).data, _as_int64(kinds).data, places.data, values.data)
    return values


def number_rows(rows: NDArray[np.uint64]) -> tuple[Integers, Integers]:
    """Number a matrix's distinct rows as they are met. Return the first row of each number, and each row's number."""
    slots, (firsts, numbers) = np.zeros(2 << len(rows).bit_length(), np.int64), np.empty((2, len(rows)), np.int64)
    count = _loops.number_rows(rows.data, _HASH_SEED, slots.data, numbers.data, firsts.data)
    return firsts[:count], numbers


def add_edge(edges: Integers, key: int, node: int) -> None:
    """Put an edge in the hash table of `walk_frames`, unless there is no room for its key."""
    if not edges[(at := _loops.find_edge(edges.data, key)) + 1]:
        edges[at : at + 2] = key, node


def walk_frames(data: Buffer, heads: Buffer, frames: Integers, nodes: Integers, edges: Integers) -> Integers:
    """Return the kind of each frame by a parse graph, or -1, and move `frames` along it. See `loops.walk_frames`."""
    kinds = np.empty(frames.shape[1], np.int64)
    _loops.walk_frames(
        _as_bytes(data), _as_bytes(heads), HEAD_SIZE, frames.data, nodes.ravel().data, edges.data, kinds.data
    )
    return kinds


def _as_bytes(data: Buffer) -> memoryview:
    return np.frombuffer(data, np.uint8).data


def _as_int64(values: _AnyIntegers) -> Integers:
    return np.ascontiguousarray(values, np.int64)
