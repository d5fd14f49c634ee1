"""Anonymization of a whole table at once, by the plans and pseudonyms of `anonymizer`, which alone says what is hidden.

It takes only plain and undamaged packets. The others are left to that module.
"""

from collections.abc import Callable
from functools import lru_cache
from threading import Lock

import numpy as np

from ibwire.codec.checksums import ChecksumPlan, CrcPlan
from ibwire.codec.fields import Memory
from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack
from ibwire.craft.anonymizer import (
    FAKE_CHECKSUM_ERROR,
    REGION_BITS,
    Anonymizer,
    MappedField,
    is_unlike_bth,
    may_keep_error,
    move_address,
)
from ibwire.headers import IPv4, IPv6, ethernet, extensions, flow_control, host, ip, ipoib, routing, transport
from ibwire.table.columns import Array, Bools, Ints, factorize
from ibwire.table.patcher import Patcher, collect_rows, list_shared_plans
from ibwire.table.table import Table, get_integers

# Not those of MADs, storage, tunnels or plugins.
_PLAIN_MODULES = {each.__name__ for each in (ethernet, extensions, flow_control, host, ip, ipoib, routing, transport)}
_CACHE_BITS = 17
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class TableAnonymizer:
    """A callable that anonymizes the frames of a table as `anonymizer` would. Threads may share it."""

    def __init__(self, anonymizer: Anonymizer) -> None:
        self._anonymizer = anonymizer
        self._is_plain = lru_cache(maxsize=1024)(self._check_is_plain)
        self._get_cache = lru_cache(maxsize=64)(_PseudonymCache)

    def __call__(self, table: Table) -> Patcher:
        patcher, get_plan = Patcher(table, starts_blank=True), self._anonymizer.get_plan
        groups = [group for group in table.groups if not group.truncated and self._is_plain(group.stack)]
        patcher.is_left[:] = True
        for group in groups:
            patcher.is_left[group.frames.rows] = False
            patcher.copy_masked(group.frames.rows, 0, get_plan(group.stack).keep_mask.to_bytes(group.stack.size))
        patcher.is_left[table.rows] |= is_unlike_bth(lambda name: get_integers(table, f"bth.{name}"))
        for field, rows in collect_rows(groups, lambda stack: get_plan(stack).mapped_fields).items():
            self._map_field(patcher, field, rows)
        for (_, plan), rows in collect_rows(groups, list_shared_plans).items():
            if isinstance(plan, ChecksumPlan):
                patcher.write(rows, plan.at + 1, "u1", patcher.read(rows, plan.at, "u2") != 0)

        def hide_errors(plan: ChecksumPlan | CrcPlan, rows: Ints, errors: Ints, _: Bools) -> Ints:
            if may_keep_error(plan):
                patcher.is_left[rows[errors != 0]] = True
            return np.where(errors, FAKE_CHECKSUM_ERROR, 0)

        patcher.update_checksums(groups, hide_errors)
        return patcher

    def _check_is_plain(self, stack: Stack) -> bool:
        """Return whether these headers are hidden the same way whatever their values, and in whole bytes."""
        plan, classes = self._anonymizer.get_plan(stack), [header.spec.cls for header in stack.placed]
        return (
            {cls.__module__ for cls in classes} <= _PLAIN_MODULES
            and len(classes) > 0
            and classes.count(IPv4) + classes.count(IPv6) <= 1
            and not plan.rules
            and all(
                type(bits) is BitRange and bits.mask.bit_length() == 8 * (bits.stop - bits.start)
                for bits, _, _ in plan.mapped_fields
            )
        )

    def _map_field(self, patcher: Patcher, field: MappedField, rows: Ints) -> None:
        bits, map_value, identifies = field
        assert isinstance(bits, BitRange)
        size = bits.stop - bits.start
        if isinstance(identifies, Memory) and size == 8:
            # Few addresses repeat, but their regions do.
            addresses = patcher.read(rows, bits.start, ">u8").astype(np.uint64)
            regions = (addresses >> REGION_BITS).astype(">u8").view("V8")
            offsets = self._get_cache(self._anonymizer.pseudonyms.region_offset, size).look_up(regions).view(">u8")
            patcher.write(rows, bits.start, ">u8", move_address(addresses, offsets, 8 * size))
        else:
            values = patcher.read(rows, bits.start, f"V{size}")
            patcher.write(rows, bits.start, f"V{size}", self._get_cache(map_value, size).look_up(values))


class _PseudonymCache:
    """Applies a function to arrays of big-endian numbers of `size` bytes, through a direct-mapped cache."""

    def __init__(self, map_value: Callable[[int], int], size: int) -> None:
        self._map_value, self._size, self._lock = map_value, size, Lock()
        self._keys = np.zeros((-(-size // 8), 1 << _CACHE_BITS), np.uint64)
        self._results = np.zeros(1 << _CACHE_BITS, f"V{size}")
        # Only zero matches the key of an unused slot, and zero's slot is the first.
        self._results[:1] = self._compute(self._results[:1])

    def look_up(self, values: Array) -> Array:
        words = values.astype(f"V{8 * len(self._keys)}").view(np.uint64).reshape(len(values), -1).T
        hashes: Array = np.zeros(len(values), np.uint64)
        for word in words:
            hashes = (hashes ^ word ^ word >> 32) * _HASH_FACTOR
        slots = (hashes >> 64 - _CACHE_BITS).astype(np.intp)
        with self._lock:
            results: Array = self._results.take(slots)
            if len(missing := np.flatnonzero((self._keys.take(slots, axis=1) != words).any(axis=0))):
                firsts, which = factorize(len(missing), words[:, missing])
                results[missing] = self._compute(values[missing[firsts]])[which]
                # One value for each slot, so that its key and its result belong together.
                stored = missing[np.unique(slots[missing], return_index=True)[1]]
                self._keys[:, slots[stored]], self._results[slots[stored]] = words[:, stored], results[stored]
        return results

    def _compute(self, values: Array) -> Array:
        results = [self._map_value(int.from_bytes(value)).to_bytes(self._size) for value in values.tolist()]
        return np.frombuffer(b"".join(results), values.dtype)
