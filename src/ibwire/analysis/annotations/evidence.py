"""Which frames are the evidence of the connections' findings."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ibwire.analysis.annotations.log import FrameLog
from ibwire.analysis.arrays import NONE, find_sorted
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.connections.ends import Ends
from ibwire.analysis.connections.results import number_connections
from ibwire.analysis.connections.symptoms import SOURCES, SymptomLog
from ibwire.findings.catalogue import list_entries
from ibwire.findings.evidence import FrameSet, to_frame_set, unite
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.rows import Label

# On a connection that has one of these codes, a packet is evidence if its label has all the bits of one of the values.
_LABELS = {
    "capture.duplicate": [Label.COPY],
    "reorder.seen": [Label.OVERTAKEN],
    "request.unanswered": [Label.UNANSWERED],
}
_LABELS |= {code: [Label.MARKED, Label.CNP] for code in ("ecn.marked", "ecn.no_cnp", "ecn.no_marks")}
_LABELS |= {code: [Label.ANSWER | Label.AFTER_GAP] for code in ("loss.timeout", "loss.read_response")}


def is_in(frames: Ints, members: FrameSet) -> Bools:
    """Return which of some frame numbers, or NONE, are in a set."""
    is_member, known = np.zeros(len(frames), bool), np.flatnonzero(frames != NONE)
    if members and len(known):
        low, high = int(frames[known].min()), int(frames.max())
        near = np.frombuffer((members & FrameSet(range(low, high + 1))).to_array(), np.int64)
        is_member[known] = find_sorted(near, frames[known]) != NONE
    return is_member


class _Code(NamedTuple):
    """What makes a frame the evidence of one code."""

    # Those of `Cases.list_evidence`, in order, with the numbers of their connections.
    examples: Ints
    connections: Ints
    # On those connections: the frames of the tracker's events, and the first frames of rounds of resends.
    frames: FrameSet
    rounds: FrameSet


class ConnectionEvidence:
    """Finds the frames of each code: its examples and, if there is a log, all the others."""

    def __init__(self, cases: Iterable[Cases], symptoms: SymptomLog, log: FrameLog | None, ends: Ends) -> None:
        self._symptoms, self._log, self._ends = symptoms, log, ends
        self.cases = {each.code: each for each in cases if each.code in list_entries() and len(each.times)}
        self._codes: dict[str, _Code] = {}

    @cached_property
    def _numbers(self) -> Ints:
        return np.append(number_connections(self._ends.rows)[0], 0)

    @cached_property
    def by_flow(self) -> Ints:
        """For each flow's id, and for NONE, the number of its connection or 0."""
        return np.append(self._numbers[self._ends.directions[:-1] >> 1], 0)

    def _get_code(self, code: str) -> _Code:
        if code not in self._codes:
            (directions, frames), sources = self.cases[code].list_evidence(), SOURCES.get(code, [code])
            order, symptoms = np.argsort(frames), self._symptoms
            sets = (unite(each.get(name, ()) for name in sources) for each in (symptoms.frames, symptoms.rounds))
            self._codes[code] = _Code(frames[order], self._numbers[directions[order] >> 1], *sets)
        return self._codes[code]

    def find(self, code: str, frames: Ints) -> tuple[Ints, Ints]:
        """Return the places among some ascending frames of a code's evidence, each once, and their connections."""
        own, log, connections = self._get_code(code), self._log, np.zeros(len(frames), np.int64)
        if log and log.has_evidence and (own.frames or code in _LABELS):
            is_evidence = is_in(frames, own.frames)
            if own.rounds:
                is_evidence |= is_in(log.take("round", frames), own.rounds)
            for bits in _LABELS.get(code, ()):
                is_evidence |= log.take_labels(frames) & bits == bits
            rows = np.flatnonzero(is_evidence)
            numbers = self.by_flow[log.take("flow", frames[rows])]
            connections[rows] = numbers * np.isin(numbers, own.connections)
        near = slice(*own.examples.searchsorted([frames[0], frames[-1] + 1]))
        rows = find_sorted(frames, own.examples[near])
        connections[rows[rows != NONE]] = own.connections[near][rows != NONE]
        return (rows := np.flatnonzero(connections)), connections[rows]

    def collect(self, prefixes: Sequence[str]) -> dict[str, dict[int, FrameSet]]:
        """Return all the frames, by code and connection, of the codes that start with one of these."""
        found = {code: defaultdict[int, FrameSet](FrameSet) for code in self.cases if code.startswith(tuple(prefixes))}
        for code, by_connection in found.items():
            own = self._get_code(code)
            _add_frames(by_connection, own.examples, own.connections)
            for frames in self._log.split() if self._log and (own.frames or code in _LABELS) else ():
                rows, connections = self.find(code, frames)
                _add_frames(by_connection, frames[rows], connections)
        return {code: dict(each) for code, each in found.items()}


def _add_frames(by_connection: defaultdict[int, FrameSet], frames: Ints, connections: Ints) -> None:
    if len(frames):
        groups = factorize(len(frames), [connections])
        for number, rows in zip(connections[groups.first_rows].tolist(), groups.split(), strict=True):
            by_connection[number] |= to_frame_set(frames[rows])
