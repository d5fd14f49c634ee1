"""`check` over tables. It finds what `Checker.see` finds, judging one frame of each kind."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ibwire.analysis.check import CRCS, TRIES_ON_A_PORT, Checker
from ibwire.analysis.findings import EVIDENCE
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.diagnosis import Rewrite, changed_field, rewritable
from ibwire.codec.judge import problems
from ibwire.headers import UDP
from ibwire.headers.crcs import ICRC
from ibwire.registry.crcs import Crc
from ibwire.table.columns import Ints, Kinds, kinds
from ibwire.table.groups import Group
from ibwire.table.pipeline import in_parallel
from ibwire.table.seals import BAD, STATUSES, Verdicts, crc_verdicts, judged_kinds
from ibwire.table.table import Table


@dataclass
class _Sorted:
    """A table's frames, by their rows in its batch, sorted by what is to be said of them."""

    table: Table
    statuses: list[tuple[Crc, Ints]] = field(default_factory=list)
    alike: list[Ints] = field(default_factory=list)
    rewritten: list[tuple[Rewrite, Ints]] = field(default_factory=list)
    bad_icrcs: list[Ints] = field(default_factory=list)
    bad_crcs: list[tuple[Crc, Ints]] = field(default_factory=list)
    first_to_a_port: list[tuple[int, int]] = field(default_factory=list)


def check_tables(checker: Checker, tables: Iterable[Table]) -> None:
    for result in in_parallel(_sort, tables):
        _enter(checker, result)


def _split(rows: Ints, sorting: Kinds) -> Iterator[Ints]:
    return (rows[part] for part in sorting.split())


def _sort(table: Table) -> _Sorted:
    result = _Sorted(table)
    for group in table.groups:
        frames, placed = group.frames, group.stack.placed
        result.alike += _split(frames.rows, judged_kinds(group))
        for crc in CRCS:
            if verdicts := crc_verdicts(group, crc):
                status = verdicts.status.values
                result.statuses.append((crc, np.bincount(status, minlength=len(STATUSES))))
                if len(bad := np.flatnonzero(status == BAD)):
                    _sort_bad(result, group, crc, verdicts, bad)
        if placed and placed[-1].spec is UDP._spec:
            ports = frames.read(placed[-1].bits(UDP._spec.fields["dst_port"]))
            order = np.argsort(ports, kind="stable")
            early = order[np.arange(len(order)) - np.searchsorted(ports[order], ports[order]) < TRIES_ON_A_PORT]
            result.first_to_a_port += zip(frames.rows[early].tolist(), ports[early].tolist(), strict=True)
    return result


def _sort_bad(result: _Sorted, group: Group, crc: Crc, verdicts: Verdicts, bad: Ints) -> None:
    frames, found, expected = group.frames.take(bad), verdicts.value.values[bad], verdicts.expected.values[bad]
    if crc is not ICRC:
        is_swapped = found.byteswap() >> 8 * (4 - crc.size) == expected
        result.bad_crcs += [(crc, rows) for rows in (frames.rows[is_swapped], frames.rows[~is_swapped]) if len(rows)]
        return
    at, syndromes = verdicts.at[bad], found ^ expected
    firsts, which = kinds(len(bad), [at, syndromes])
    changes = [
        changed_field(group.stack, *pair) for pair in zip(at[firsts].tolist(), syndromes[firsts].tolist(), strict=True)
    ]
    result.bad_icrcs.append(frames.rows[np.array([change is None for change in changes])[which]])
    for name, bits in rewritable(group.stack).items():
        flipped = np.array([change[1] if change and change[0] == name else 0 for change in changes])[which]
        if len(some := np.flatnonzero(flipped)):
            present = frames.read(bits)[some].astype(np.int64)
            original = present ^ flipped[some]
            sorting = kinds(len(some), [present, original])
            pairs = zip(present[sorting.firsts].tolist(), original[sorting.firsts].tolist(), strict=True)
            result.rewritten += zip(
                (Rewrite(name, *pair) for pair in pairs), _split(frames.rows[some], sorting), strict=True
            )


def _enter(checker: Checker, result: _Sorted) -> None:
    table, first = result.table, result.table.batch.first_number

    def packet(row: int) -> DecodedPacket:
        return table.frame(int(row)).packet

    def evidence(rows: Ints) -> tuple[list[int], int]:
        return [first + row for row in rows[:EVIDENCE].tolist()], len(rows)

    checker.frames += len(table)
    for crc, counts in result.statuses:
        checker.statuses[crc.name].update(dict(zip(STATUSES, counts.tolist(), strict=True)))
    for rows in result.alike:
        for problem in problems(packet(rows[0])):
            checker.note(problem, *evidence(rows))
    for crc, rows in result.bad_crcs:
        checker.note(checker.bad_crc(crc, packet(rows[0])), *evidence(rows))
    # The checker's limits apply to the earliest frames, so these go in order.
    for rewrite, rows in sorted(result.rewritten, key=lambda pair: pair[1][0]):
        checker.rewrites.add(rewrite, *evidence(rows))
    for row, port in sorted(result.first_to_a_port):
        if checker.wants_port(port):
            checker.try_port(packet(row), first + row)
    if result.bad_icrcs:
        examined, rest = np.split(np.sort(np.concatenate(result.bad_icrcs)), [checker.examinations_left])
        for row in examined.tolist():
            checker.note(checker.bad_crc(ICRC, packet(row)), [first + row])
        if len(rest):
            checker.note(checker.unexamined(), *evidence(rest))
