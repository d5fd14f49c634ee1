"""Checks one batch of frames, on any thread. `checker` adds up the results."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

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
    map_by_rule_inputs,
    verify_crcs,
)
from ibwire.table.columns import Array, Ints, factorize
from ibwire.table.groups import FrameGroup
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
    for group in table.groups:
        found = list(_find_problems(table, group))
        result.problems += [*found, *_list_other_ports(table, group)]
        _add_coverage(result, group, found)
        for crc in CRCS:
            if verdicts := verify_crcs(group, crc):
                status = verdicts.status.values
                result.statuses.append((crc, counts := np.bincount(status, minlength=len(STATUSES))))
                if crc is ICRC and BTH._spec in group.stack.innermost:
                    result.cut_after_bth += int(counts[UNCHECKED])
                if len(bad := np.flatnonzero(status == BAD)):
                    _classify_bad_crcs(result, group, crc, verdicts, bad)
    return result


def _add_coverage(result: Classified, group: FrameGroup, found: list[tuple[Problem, Ints]]) -> None:
    """Count a group's frames as examined, or record why they were skipped."""
    frames, headers = group.frames, {spec.cls for spec in group.stack.innermost}
    if BTH in headers or headers & {Pause, PFC} or (group.stack.crcs and not group.truncated):
        result.examined += len(frames)
    elif not headers and not group.truncated:
        link_types = frozenset(f"link type {each}" for each in result.table.unknown_link_types)
        result.skipped.append(("link", frames.rows, link_types))
    elif not headers & {LLDP, LACP}:
        result.skipped += [
            (_SKIP_CAUSES[each.code], rows, frozenset()) for each, rows in found if each.code in _SKIP_CAUSES
        ]
        result.skipped.append(("iwarp", _find_iwarp(group), frozenset()))
        if len(rows := find_possible_roce(group)):
            ports = np.unique(frames.read(group.stack.bits("udp.dst_port"))[np.isin(frames.rows, rows)])
            result.skipped.append(("udp_port", rows, frozenset(f"port {each}" for each in ports.tolist())))


def _list_other_ports(table: Table, group: FrameGroup) -> Iterator[tuple[Problem, Ints]]:
    if table.found_ports and (
        udp := next((each for each in group.stack.transport_headers if each.spec.cls is UDP), None)
    ):
        ports = group.frames.read(udp.bits(udp.spec.fields["dst_port"]))
        for port in np.intersect1d(ports, table.found_ports).tolist():
            yield Problem("capture.other_port", split_by=port, port=port), group.frames.rows[ports == port]


def _find_problems(table: Table, group: FrameGroup) -> Iterator[tuple[Problem, Ints]]:
    """Yield for each topic of problem the problem of its first frame, and the rows of all frames that have it."""
    rows = group.frames.rows
    found, which = map_by_rule_inputs(group, validate, lambda at: validate(table.frame(int(rows[at])).packet))
    by_topic: dict[Hashable, dict[int, Problem]] = defaultdict(dict)
    for index, problems in enumerate(found):
        for problem in problems:
            by_topic[problem.topic][index] = problem
    for by_index in by_topic.values():
        affected = np.flatnonzero(np.isin(which, list(by_index), kind="table"))
        yield by_index[which[affected[0]]], rows[affected]


def _classify_bad_crcs(result: Classified, group: FrameGroup, crc: Crc, verdicts: CrcColumns, bad: Ints) -> None:
    """Sort bad CRCs by cause: an ICRC by the rewritten field that explains it, another CRC by its byte order."""
    frames, found, expected = group.frames.take(bad), verdicts.value.values[bad], verdicts.expected.values[bad]
    if crc is not ICRC:
        is_swapped = found.byteswap() >> 8 * (4 - crc.size) == expected
        result.bad_crcs += [(crc, rows) for rows in (frames.rows[is_swapped], frames.rows[~is_swapped]) if len(rows)]
        return
    offsets, syndromes = verdicts.at[bad], found ^ expected
    unexplained = np.ones(len(bad), bool)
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
    length, captured = group.extents.to_array(lambda each: each.payload_end) - stack.size, frames.sizes - stack.size
    is_setup = (start == _MPA_KEY).all(axis=1) & (np.minimum(length, captured) >= len(_MPA_KEY))
    high, low, ddp, rdmap = start[:, :4].astype(np.int64).T
    padded = (high << 8 | low) + _FPDU_LENGTH_SIZE + 3 & ~3
    # DDP (RFC 5041) and RDMAP (RFC 5040) are both at version 1, with their reserved bits clear.
    is_fpdu = (padded + _FPDU_CRC_SIZE == length) & (ddp & 0x3F == 0x01) & (rdmap & 0xF0 == 0x40) & (captured >= 4)
    rows: Ints = frames.rows[is_setup | is_fpdu]
    return rows
