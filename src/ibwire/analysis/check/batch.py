"""Checks one batch of frames, on any thread. `checker` adds up the results."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress

import numpy as np

from ibwire.analysis.check.fcs import FcsRows, check_fcs
from ibwire.analysis.check.report import CRCS
from ibwire.codec.spec import BitRange, Crc
from ibwire.headers import BTH, LACP, LLDP, PFC, TCP, UDP, Pause
from ibwire.headers.crcs import ICRC
from ibwire.headers.icrc_errors import Rewrite, compute_inverse_shift, locate_rewritable_fields, multiply_polynomials
from ibwire.headers.rules import Problem, validate
from ibwire.table.checksums import (
    BAD,
    STATUSES,
    UNCHECKED,
    CrcColumns,
    find_possible_roce,
    verify_crcs,
)
from ibwire.table.columns import Array, Ints, factorize
from ibwire.table.groups import FrameGroup
from ibwire.table.kinds import Kind
from ibwire.table.rules import map_by_topics
from ibwire.table.table import Table

# The problems that can hide a BTH, and their causes in `coverage.CAUSES`.
_SKIP_CAUSES = {"capture.cut": "cut", "length.long": "cut", "capture.fragments": "fragment"}

# RFC 5044, 7.1: how the MPA request and reply that open an iWARP connection begin.
_MPA_KEY = np.frombuffer(b"MPA ID Re", np.uint8)
_FPDU_LENGTH_SIZE, _FPDU_CRC_SIZE = 2, 4


@dataclass
class Classified:
    """The result of checking one table. Each array holds the rows of its batch that have that outcome."""

    table: Table
    fcs: FcsRows
    examined: int = 0
    cut_after_bth: int = 0
    # A cause in `coverage.CAUSES`, its rows, and the link types or UDP ports concerned.
    skipped: list[tuple[str, Ints, frozenset[str]]] = field(default_factory=list)
    # For each CRC, the number of frames with each of `STATUSES`.
    statuses: list[tuple[Crc, Ints]] = field(default_factory=list)
    problems: list[tuple[Problem, Ints]] = field(default_factory=list)
    rewritten: list[tuple[Rewrite, Ints]] = field(default_factory=list)
    # ICRCs that no rewritten field explains; and bad VCRCs and LPCRCs.
    bad_icrcs: list[Ints] = field(default_factory=list)
    bad_crcs: list[tuple[Crc, Ints]] = field(default_factory=list)


def classify(table: Table) -> Classified:
    """Check the rules, CRCs and FCS of every frame in a table."""
    result = Classified(table, check_fcs(table))
    if not len(table):
        return result
    frames = table.dissections
    result.problems += _find_problems(table)
    result.examined = int(np.broadcast_to(frames.kinds.look_up(_is_examined), len(table)).sum())
    for code, cause in _SKIP_CAUSES.items():
        for rows in (rows for problem, rows in result.problems if problem.code == code):
            may_hide = np.broadcast_to(frames.kinds.look_up(_may_hide_bth), len(table))
            if len(rows := rows[may_hide[table.rows.searchsorted(rows)]]):
                result.skipped.append((cause, rows, frozenset()))
    for group, kind in zip(table.groups, frames.kinds.distinct, strict=True):
        result.problems += _list_other_ports(table, group)
        if _may_hide_bth(kind):
            result.skipped += _find_other_transports(group)
        elif not group.stack.placed and not _is_examined(kind):
            link_types = frozenset(f"link type {each}" for each in table.unknown_link_types)
            result.skipped.append(("link", group.frames.rows, link_types))
    for crc in CRCS:
        if verdicts := verify_crcs(frames, crc):
            _count_crcs(result, crc, verdicts)
    return result


@lru_cache(maxsize=4096)
def _is_examined(kind: Kind) -> bool:
    stack, truncated = kind
    return any(cls._spec in stack.innermost for cls in (BTH, Pause, PFC)) or bool(stack.crcs and not truncated)


@lru_cache(maxsize=4096)
def _may_hide_bth(kind: Kind) -> bool:
    """Return whether frames that are not examined may be RDMA all the same."""
    is_link_control = any(cls._spec in kind.stack.innermost for cls in (LLDP, LACP))
    return bool(kind.stack.placed or kind.truncated) and not (is_link_control or _is_examined(kind))


def _has_bth(kind: Kind) -> bool:
    return BTH._spec in kind.stack.innermost


def _find_other_transports(group: FrameGroup) -> Iterator[tuple[str, Ints, frozenset[str]]]:
    """Yield the frames that are iWARP, and those that look like RoCE on an unknown port."""
    frames = group.frames
    yield "iwarp", _find_iwarp(group), frozenset()
    if len(rows := find_possible_roce(group)):
        ports = np.unique(frames.read(group.stack.bits("udp.dst_port"))[np.isin(frames.rows, rows)])
        yield "udp_port", rows, frozenset(f"port {each}" for each in ports.tolist())


def _count_crcs(result: Classified, crc: Crc, verdicts: CrcColumns) -> None:
    frames, status = result.table.dissections, verdicts.status
    flags = [(status.values == code) & status.present for code in range(len(STATUSES))]
    result.statuses.append((crc, np.array(list(map(np.count_nonzero, flags)))))
    if crc is ICRC:
        result.cut_after_bth += int(np.count_nonzero(flags[UNCHECKED] & frames.kinds.look_up(_has_bth)))
    if len(bad := np.flatnonzero(flags[BAD])):
        columns = verdicts.at[bad], verdicts.value.values[bad], verdicts.expected.values[bad]
        for group in frames.take(bad).groups:
            _classify_bad_crcs(result, group, crc, *(each[group.rows] for each in columns))


def _list_other_ports(table: Table, group: FrameGroup) -> Iterator[tuple[Problem, Ints]]:
    if table.found_ports and (
        udp := next((each for each in group.stack.transport_headers if each.spec.cls is UDP), None)
    ):
        ports = group.frames.read(udp.bits(udp.spec.fields["dst_port"]))
        for port in np.intersect1d(ports, table.found_ports).tolist():
            yield Problem("capture.other_port", split_by=port, port=port), group.frames.rows[ports == port]


def _find_problems(table: Table) -> Iterator[tuple[Problem, Ints]]:
    """Yield for each topic of problem the problem of its first frame, and the rows of all frames that have it."""

    def list_problems(row: int) -> tuple[Problem, ...]:
        return validate(table.frame(int(table.rows[row])).packet)

    found, which = map_by_topics(table.dissections, validate, list_problems)
    by_topic: dict[Hashable, list[int]] = defaultdict(list)
    for index in compress(range(len(found)), found):
        for problem in found[index]:
            by_topic[problem.topic].append(index)
    for topic, indices in by_topic.items():
        affected = np.flatnonzero(np.isin(which, indices, kind="table"))
        yield next(each for each in list_problems(affected[0]) if each.topic == topic), table.rows[affected]


def _classify_bad_crcs(
    result: Classified, group: FrameGroup, crc: Crc, offsets: Ints, found: Array, expected: Array
) -> None:
    """Sort bad CRCs by cause: an ICRC by the rewritten field that explains it, another CRC by its byte order."""
    frames = group.frames
    if crc is not ICRC:
        is_swapped = found.byteswap() >> 8 * (4 - crc.size) == expected
        result.bad_crcs += [(crc, rows) for rows in (frames.rows[is_swapped], frames.rows[~is_swapped]) if len(rows)]
        return
    syndromes, unexplained = found ^ expected, np.ones(len(frames), bool)
    for name, bits in locate_rewritable_fields(group.stack).items():
        flipped = _find_flipped_bits(bits, offsets, syndromes) * unexplained
        unexplained &= flipped == 0
        if len(some := np.flatnonzero(flipped)):
            present = frames.read(bits)[some].astype(np.int64)
            original = present ^ flipped[some]
            distinct = factorize(len(some), [present, original])
            pairs = zip(present[distinct.first_rows].tolist(), original[distinct.first_rows].tolist(), strict=True)
            for pair, part in zip(pairs, distinct.split(), strict=True):
                result.rewritten.append((Rewrite(name, *pair), frames.rows[some[part]]))
    result.bad_icrcs.append(frames.rows[unexplained])


def _find_flipped_bits(bits: BitRange, icrc_offsets: Ints, syndromes: Array) -> Ints:
    """Return for each ICRC syndrome the bits of this field whose change gives it, or 0 if none does.

    It is the array form of `icrc_errors._find_changed_field`.
    """
    firsts, which = factorize(len(syndromes), [icrc_offsets, syndromes])
    places, place = np.unique(icrc_offsets[firsts], return_inverse=True)
    factors = np.array([compute_inverse_shift(8 * (each - bits.start)) for each in places.tolist()], np.uint32)
    change, size = multiply_polynomials(syndromes[firsts], factors[place]), bits.stop - bits.start
    flipped = change.byteswap() >> 8 * (4 - size)
    fits = (change >> 8 * size == 0) & (flipped | bits.mask << bits.shift == bits.mask << bits.shift)
    return np.where(fits, flipped >> bits.shift, 0).astype(np.int64)[which]


def _find_iwarp(group: FrameGroup) -> Ints:
    """Return the rows of the TCP segments that are iWARP: an MPA request or reply, or exactly one FPDU."""
    frames, stack = group.frames, group.stack
    if group.truncated or not stack.placed or stack.placed[-1].spec.cls is not TCP:
        return frames.rows[:0]
    start = frames.octets(stack.size, stack.size + len(_MPA_KEY))
    length, captured = group.extents.payload_end - stack.size, frames.sizes - stack.size
    is_setup = (start == _MPA_KEY).all(axis=1) & (np.minimum(length, captured) >= len(_MPA_KEY))
    high, low, ddp, rdmap = start[:, :4].astype(np.int64).T
    padded = (high << 8 | low) + _FPDU_LENGTH_SIZE + 3 & ~3
    # DDP (RFC 5041) and RDMAP (RFC 5040) are both at version 1, with their reserved bits clear.
    is_fpdu = (padded + _FPDU_CRC_SIZE == length) & (ddp & 0x3F == 0x01) & (rdmap & 0xF0 == 0x40) & (captured >= 4)
    rows: Ints = frames.rows[is_setup | is_fpdu]
    return rows
