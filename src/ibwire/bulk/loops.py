# cython: boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""The loops over the frames of a buffer. They know no protocol, and follow the tables that they are given.

This is Python with Cython's types: it is compiled if there is a compiler, and otherwise runs as it is. Compiled, the
loops run without the GIL and with no checks but their own, so each index from a caller is read once and then checked.

A field's *place* is three numbers: the offset of a big-endian 64-bit word in the frame, a shift and a mask.
"""

from __future__ import annotations

from typing import Any

import cython
from cython import bint
from cython import longlong as i64
from cython import ulonglong as u64

if cython.compiled:
    from cython.cimports.libc.string import memmove  # type: ignore[import-untyped]

Bytes: Any = cython.typedef(cython.const[cython.uchar][::1])
Integers: Any = cython.typedef(cython.const[cython.longlong][::1])
Words: Any = cython.typedef(cython.const[cython.ulonglong][:, ::1])
OutBytes: Any = cython.typedef(cython.uchar[::1])  # type: ignore[misc]
OutIntegers: Any = cython.typedef(cython.longlong[::1])  # type: ignore[misc]
OutMatrix: Any = cython.typedef(cython.longlong[:, ::1])  # type: ignore[misc]
OutWords: Any = cython.typedef(cython.ulonglong[::1])  # type: ignore[misc]

LOW_HALF = cython.declare(cython.const[u64], 0xFFFFFFFF)
ALL_ONES = cython.declare(u64, 0xFFFFFFFFFFFFFFFF)
CACHE_LINE_SIZE = cython.declare(cython.const[i64], 64)
SMALL_RECORD_SIZE = cython.declare(cython.const[i64], 2048)
PREFETCH_SIZE = cython.declare(cython.const[i64], 4096)
# For Fibonacci hashing: 2**63 divided by the golden ratio, and odd.
GOLDEN = cython.declare(cython.const[u64], 0x4F1BBCDCBFA53E0B)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _load_word(data: Bytes, at: u64) -> u64:
    """Return the big-endian word at an offset. Bytes outside the data are 0."""
    size: u64 = len(data)
    word: u64 = 0
    if at < size and size - at >= 8:
        # Compilers make one load of this, but only if it goes through a pointer.
        octets: cython.p_const_uchar = cython.address(data[at]) if cython.compiled else data[at:]
        word = octets[0]
        word = (((word << 8 | octets[1]) << 8 | octets[2]) << 8 | octets[3]) << 8 | octets[4]
        word = ((word << 8 | octets[5]) << 8 | octets[6]) << 8 | octets[7]
    else:
        index: u64
        for index in range(8):
            word = word << 8 | (data[at + index] if at < size and index < size - at else 0)
    return word


def read_fields(data: Bytes, starts: Integers, kinds: Integers, places: Words, values: OutWords) -> None:
    """Fill `values` with a field of each frame. `places` has its place in each kind of frame."""
    if not len(starts) == len(kinds) == len(values) or places.shape[1] != 3:
        raise ValueError("the arrays have the wrong shapes")
    row: i64
    with cython.nogil:
        for row in range(len(starts)):
            kind: i64 = kinds[row]
            if not 0 <= kind < places.shape[0]:
                raise ValueError("a kind has no place")
            word: u64 = _load_word(data, starts[row] + places[kind, 0] & ALL_ONES)
            values[row] = word >> (places[kind, 1] & 63) & places[kind, 2]


def sum_words(data: Bytes, starts: Integers, stops: Integers, totals: OutIntegers) -> None:
    """Fill `totals` with the sum of each range's big-endian 16-bit words, modulo 0xFFFF."""
    if not len(starts) == len(stops) == len(totals):
        raise ValueError("the arrays differ in length")
    row: i64
    with cython.nogil:
        for row in range(len(starts)):
            at: i64 = starts[row]
            stop: i64 = stops[row]
            if not 0 <= at <= stop <= len(data):
                raise ValueError("a range is outside the data or too short")
            # 0x10000 is 1 modulo 0xFFFF, so wider words have the same sum.
            total: u64 = 0
            while at < stop:
                word: u64 = _load_word(data, at)
                if stop - at < 8:
                    word ^= word & ALL_ONES >> 8 * (stop - at)
                total += (word >> 32) + (word & LOW_HALF)
                at += 8
            totals[row] = total % 0xFFFF


def copy_ranges(data: Bytes, starts: Integers, sizes: Integers, target: OutBytes, offsets: Integers) -> None:
    """Copy `sizes` bytes from `starts` in the data to `offsets` in the target."""
    if not len(starts) == len(sizes) == len(offsets):
        raise ValueError("the arrays differ in length")
    row: i64
    with cython.nogil:
        for row in range(len(starts)):
            start: i64 = starts[row]
            size: i64 = sizes[row]
            at: i64 = offsets[row]
            if size < 0 or not (0 <= start <= len(data) - size and 0 <= at <= len(target) - size):
                raise ValueError("a range is outside the data or the target")
            if not cython.compiled:
                target[at : at + size] = data[start : start + size]
            elif size:
                memmove(cython.address(target[at]), cython.address(data[start]), size)


def find_records(
    data: Bytes,
    bounds: OutIntegers,
    at: i64,
    size: i64,
    is_big_endian: bint,
    uncounted: i64,
    shortest: i64,
    longest: i64,
) -> int:
    """Fill `bounds` with 0 and the end of each record, and return the number of records. See `bulk.LengthField`."""
    if not (size in (1, 2, 4) and size <= shortest and 0 <= at <= shortest - size and uncounted >= 0 and len(bounds)):
        raise ValueError("no record can have this length field")
    count: i64 = 0
    start: i64 = 0
    fetched: i64 = 0
    index: i64
    bounds[0] = 0
    with cython.nogil:
        while count < len(bounds) - 1 and len(data) - start >= shortest:
            length: i64 = 0
            for index in range(size):
                length = length << 8 | data[start + at + (index if is_big_endian else size - 1 - index)]
            if length > len(data) - start - uncounted or not shortest <= length + uncounted <= longest:
                break
            count, start = count + 1, start + length + uncounted
            bounds[count] = start
            if cython.compiled:
                # Each step would wait for memory. Among small records it is quicker to fetch every byte ahead.
                if length > SMALL_RECORD_SIZE or len(data) - start < PREFETCH_SIZE:
                    fetched = start + PREFETCH_SIZE
                while fetched < start + PREFETCH_SIZE:
                    prefetch(cython.address(data[fetched]))  # type: ignore[name-defined]  # noqa: F821
                    fetched += CACHE_LINE_SIZE
    return count


def number_rows(rows: Words, seed: u64, slots: OutIntegers, numbers: OutIntegers, firsts: OutIntegers) -> int:
    """Number the distinct rows as they are met, and return their count. `firsts` gets the first row of each.

    `slots` is room for a hash table: zeros, and a power of two of them that is more than there are rows.
    """
    last_slot: i64 = len(slots) - 1
    if not rows.shape[0] == len(numbers) == len(firsts) <= last_slot or last_slot & last_slot + 1:
        raise ValueError("the arrays have the wrong shapes")
    count: i64 = 0
    row: i64
    column: i64
    with cython.nogil:
        for row in range(rows.shape[0]):
            state: u64 = seed
            for column in range(rows.shape[1]):
                state = (state ^ state >> 32 ^ rows[row, column]) * GOLDEN & ALL_ONES
            slot: i64 = ((state ^ state >> 32) * GOLDEN & ALL_ONES) >> 32 & last_slot
            # A slot holds one more than a first row.
            other: i64 = slots[slot] - 1
            while 0 <= other < row and not _are_equal(rows, row, other):
                slot = slot + 1 & last_slot
                other = slots[slot] - 1
            if 0 <= other < row:
                numbers[row] = numbers[other]
            else:
                slots[slot], numbers[row], firsts[count] = row + 1, count, row
                count += 1
    return count


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _are_equal(rows: Words, row: i64, other: i64) -> bint:
    difference: u64 = 0
    column: i64
    for column in range(rows.shape[1]):
        difference |= rows[row, column] ^ rows[other, column]
    return not difference


# Where a node of the parse graph has the attributes of its `Step`. `table.walk` lays them out. The field at
# `SIZE_PLACE` is a length if there is a unit, and else a pad count.
MIN_LENGTH = cython.declare(cython.const[i64], 0)
SHORT_KIND = cython.declare(cython.const[i64], 1)
KIND = cython.declare(cython.const[i64], 2)
KEY_PLACE = cython.declare(cython.const[i64], 3)
SIZE_PLACE = cython.declare(cython.const[i64], 6)
LENGTH_UNIT = cython.declare(cython.const[i64], 9)
LENGTH_BASE = cython.declare(cython.const[i64], 10)
INNER_CRC_SIZE = cython.declare(cython.const[i64], 11)
# The key and the node of one of its edges.
LIKELY_EDGE = cython.declare(cython.const[i64], 12)
NODE_SIZE = cython.declare(cython.const[i64], 14)
# The rows of a matrix of frames on their way through the graph.
START = cython.declare(cython.const[i64], 0)
HEAD_START = cython.declare(cython.const[i64], 1)
LIMIT = cython.declare(cython.const[i64], 2)
END = cython.declare(cython.const[i64], 3)
KEY = cython.declare(cython.const[i64], 4)


@cython.ccall
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def find_edge(edges: Integers, key: i64) -> i64:
    """Return where a hash table has this key, or else room for it. It holds pairs of a key and a node, or zeros."""
    last: i64 = len(edges) - 2
    at: i64 = (key * GOLDEN & ALL_ONES) >> 32 & last
    while edges[at] != key and edges[at + 1] and at + 2 <= last:
        at += 2
    return at


def walk_frames(
    data: Bytes, heads: Bytes, head_size: i64, frames: OutMatrix, nodes: Integers, edges: Integers, kinds: OutIntegers
) -> None:
    """Fill `kinds` with the kind of each frame, as `codec.walk.walk` finds it, or with -1 if an edge is not known.

    `heads` has a copy of each frame's first bytes. A frame starts with its captured length for its limit, and its wire
    length for its end. It is left with the key of its last edge: the node that this leaves, and 32 bits of the frame.
    """
    if (frames.shape[0], frames.shape[1]) != (KEY + 1, len(kinds)) or len(edges) < 2 or len(nodes) < NODE_SIZE:
        raise ValueError("the arrays have the wrong shapes")
    count: i64 = len(nodes) // NODE_SIZE
    row: i64
    with cython.nogil:
        for row in range(len(kinds)):
            limit: i64 = frames[LIMIT, row]
            end: i64 = frames[END, row]
            key: i64 = frames[KEY, row]
            kind: i64 = -1
            likely_key: i64 = nodes[LIKELY_EDGE]
            number: i64 = nodes[LIKELY_EDGE + 1]
            while kind < 0:
                # The CPU goes on with the likely edge before it has the key, which it cannot do with a lookup.
                if key != likely_key:
                    at: i64 = find_edge(edges, key)
                    number = edges[at + 1] if edges[at] == key else 0
                if not 0 < number < count:
                    frames[LIMIT, row], frames[END, row], frames[KEY, row] = limit, end, key
                    break
                at = number * NODE_SIZE
                node: cython.p_const_longlong = cython.address(nodes[at]) if cython.compiled else nodes[at:]
                kind = node[SHORT_KIND if limit < node[MIN_LENGTH] else KIND]
                if node[LENGTH_UNIT] or node[INNER_CRC_SIZE]:
                    size: i64 = _read_place(data, heads, head_size, frames, row, node, SIZE_PLACE)
                    if node[LENGTH_UNIT]:
                        end = size * node[LENGTH_UNIT] + node[LENGTH_BASE]
                        limit = min(limit, end)
                    else:
                        limit = min(limit, end - node[INNER_CRC_SIZE] - size)
                key = number << 32 | _read_place(data, heads, head_size, frames, row, node, KEY_PLACE)
                likely_key, number = node[LIKELY_EDGE], node[LIKELY_EDGE + 1]
            kinds[row] = kind


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_place(
    data: Bytes, heads: Bytes, head_size: i64, frames: OutMatrix, row: i64, node: cython.p_const_longlong, place: i64
) -> i64:
    word: u64
    if node[place] + 8 <= head_size:
        word = _load_word(heads, frames[HEAD_START, row] + node[place])
    else:
        word = _load_word(data, frames[START, row] + node[place])
    value: i64 = word >> node[place + 1] & node[place + 2]
    return value
