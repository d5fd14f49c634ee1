"""Sorts the frames of one batch by what `check` has to say of them. It runs on any thread."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ibwire.analysis.check.fcs import FcsRows, check_fcs
from ibwire.analysis.check.iwarp import find_iwarp
from ibwire.analysis.check.report import CRCS
from ibwire.codec.crcs import Crc
from ibwire.codec.places import Bits
from ibwire.headers import BTH, LACP, LLDP, PFC, UDP, Pause
from ibwire.headers.crcs import ICRC
from ibwire.headers.icrc_errors import Rewrite, backwards, rewritable, times
from ibwire.headers.rules import Problem, problems
from ibwire.table.checksums import BAD, STATUSES, UNCHECKED, Verdicts, crc_verdicts, judged
from ibwire.table.columns import Array, Kinds, kinds
from ibwire.table.groups import Group
from ibwire.table.table import Table
from ibwire.table.udp_ports import find_possible_roce

# The problems that can hide a BTH, and their causes in `coverage.CAUSES`.
_HIDING = {"capture.cut": "cut", "length.long": "cut", "capture.fragments": "fragment"}


@dataclass
class Classified:
    """A table's frames, as rows of its batch."""

    table: Table
    fcs: FcsRows
    examined: int = 0
    cut_after_bth: int = 0
    # A cause, its rows, and the link types or ports that it is about.
    skipped: list[tuple[str, Array, frozenset[str]]] = field(default_factory=list)
    statuses: list[tuple[Crc, Array]] = field(default_factory=list)
    problems: list[tuple[Problem, Array]] = field(default_factory=list)
    rewritten: list[tuple[Rewrite, Array]] = field(default_factory=list)
    bad_icrcs: list[Array] = field(default_factory=list)
    bad_crcs: list[tuple[Crc, Array]] = field(default_factory=list)


def classify(table: Table) -> Classified:
    result = Classified(table, check_fcs(table))
    for group in table.groups:
        found = list(_problems(table, group))
        result.problems += [*found, *_list_other_ports(table, group)]
        _add_coverage(result, group, found)
        for crc in CRCS:
            if verdicts := crc_verdicts(group, crc):
                status = verdicts.status.values
                result.statuses.append((crc, counts := np.bincount(status, minlength=len(STATUSES))))
                if crc is ICRC and BTH._spec in group.stack.innermost:
                    result.cut_after_bth += int(counts[UNCHECKED])
                if len(bad := np.flatnonzero(status == BAD)):
                    _sort_bad(result, group, crc, verdicts, bad)
    return result


def _add_coverage(result: Classified, group: Group, found: list[tuple[Problem, Array]]) -> None:
    frames, headers = group.frames, {spec.cls for spec in group.stack.innermost}
    if BTH in headers or headers & {Pause, PFC} or (group.stack.crcs and not group.blocked):
        result.examined += len(frames)
    elif not headers and not group.blocked:
        link_types = frozenset(f"link type {each}" for each in result.table.unknown_link_types)
        result.skipped.append(("link", frames.rows, link_types))
    elif not headers & {LLDP, LACP}:
        result.skipped += [(_HIDING[each.code], rows, frozenset()) for each, rows in found if each.code in _HIDING]
        result.skipped.append(("iwarp", find_iwarp(group), frozenset()))
        if len(rows := find_possible_roce(group)):
            ports = np.unique(frames.read(group.stack.bits("udp.dst_port"))[np.isin(frames.rows, rows)])
            result.skipped.append(("udp_port", rows, frozenset(f"port {each}" for each in ports.tolist())))


def _list_other_ports(table: Table, group: Group) -> Iterator[tuple[Problem, Array]]:
    if table.found_ports and (udp := next((each for each in group.stack.carriers if each.spec.cls is UDP), None)):
        ports = group.frames.read(udp.bits(udp.spec.fields["dst_port"]))
        for port in np.intersect1d(ports, table.found_ports).tolist():
            message = f"UDP port {port} carries RoCE v2, as its ICRCs prove, and was read as RoCE."
            yield Problem("capture.other_port", "info", message, str(port)), group.frames.rows[ports == port]


def _split(rows: Array, sorting: Kinds) -> Iterator[Array]:
    return (rows[part] for part in sorting.split())


def _problems(table: Table, group: Group) -> Iterator[tuple[Problem, Array]]:
    """Each sort of problem, as the first frame that has it has it, with all the frames that do."""
    rows = group.frames.rows
    found, which = judged(group, problems, lambda at: problems(table.frame(int(rows[at])).packet))
    kinds_by_topic: dict[Hashable, dict[int, Problem]] = defaultdict(dict)
    for kind, several in enumerate(found):
        for problem in several:
            kinds_by_topic[problem.topic][kind] = problem
    for by_kind in kinds_by_topic.values():
        has_it = np.flatnonzero(np.isin(which, list(by_kind), kind="table"))
        yield by_kind[which[has_it[0]]], rows[has_it]


def _sort_bad(result: Classified, group: Group, crc: Crc, verdicts: Verdicts, bad: Array) -> None:
    frames, found, expected = group.frames.take(bad), verdicts.value.values[bad], verdicts.expected.values[bad]
    if crc is not ICRC:
        is_swapped = found.byteswap() >> 8 * (4 - crc.size) == expected
        result.bad_crcs += [(crc, rows) for rows in (frames.rows[is_swapped], frames.rows[~is_swapped]) if len(rows)]
        return
    at, syndromes = verdicts.at[bad], found ^ expected
    unexplained = np.ones(len(bad), bool)
    for name, bits in rewritable(group.stack).items():
        flipped = _flipped(bits, at, syndromes) * unexplained
        unexplained &= flipped == 0
        if len(some := np.flatnonzero(flipped)):
            present = frames.read(bits)[some].astype(np.int64)
            original = present ^ flipped[some]
            sorting = kinds(len(some), [present, original])
            pairs = zip(present[sorting.firsts].tolist(), original[sorting.firsts].tolist(), strict=True)
            result.rewritten += zip(
                (Rewrite(name, *pair) for pair in pairs), _split(frames.rows[some], sorting), strict=True
            )
    result.bad_icrcs.append(frames.rows[unexplained])


def _flipped(bits: Bits, at: Array, syndromes: Array) -> Array:
    """The bits of this field whose change gives each syndrome, or 0; as `diagnosis.changed_field`."""
    firsts, which = kinds(len(at), [at, syndromes])
    places, place = np.unique(at[firsts], return_inverse=True)
    factors = np.array([backwards(8 * (each - bits.start)) for each in places.tolist()], np.uint32)
    change, size = times(syndromes[firsts], factors[place]), bits.stop - bits.start
    flipped = change.byteswap() >> 8 * (4 - size)
    fits = (change >> 8 * size == 0) & (flipped | bits.mask << bits.shift == bits.mask << bits.shift)
    return np.where(fits, flipped >> bits.shift, 0).astype(np.int64)[which]
