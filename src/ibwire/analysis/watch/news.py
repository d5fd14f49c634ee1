"""Compares each diagnosis with those before it, to give each finding once, when it is certain."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from ibwire.analysis.analyze import Diagnosed
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.watch import waits
from ibwire.analysis.watch.clock import SECOND, Clock
from ibwire.analysis.watch.updates import LiveFinding
from ibwire.findings import Detection
from ibwire.findings.catalogue import rank_severity
from ibwire.findings.evidence import collect_frames

# A fault that comes back after so long without it is news again.
QUIET_NS = 300 * SECOND
# After a code has been given twice, its next news is held for so long. That doubles each time, up to `QUIET_NS`.
_FIRST_HOLD_NS = 2 * SECOND
# Of each code, so many of the worst connections are looked at, and so many are remembered.
_MAX_SUBJECTS, _MAX_REMEMBERED = 256, 4096
_INFO = rank_severity(Detection("capture.gap"))


class _Subject(NamedTuple):
    """What has a finding: a connection, some hosts, or else the link."""

    # It is the same subject as one that had any of these. A connection has its flows' keys, so pairing changes nothing.
    names: tuple[Hashable, ...]
    detection: Detection
    count: int
    frames: tuple[int, ...]
    # Its places among the code's cases, if it has them. A resend that has had no answer yet may come to mean worse.
    places: tuple[int, ...] = ()
    is_open: bool = False


@dataclass(eq=False)
class _History:
    """What is known of one code and subject."""

    # The rank of the worst severity at which it was given.
    rank: int | None = None
    # How often it has occurred; and the time and the last frame of the diagnosis that found the latest.
    count: int = 0
    changed_ns: int = 0
    changed_frame: int = 0
    # While it is news that has not been given: since when, at which rank, and by which first frame.
    pending: tuple[int, int, tuple[int, ...]] | None = None


@dataclass
class _Code:
    histories: dict[Hashable, _History] = field(default_factory=dict)
    given_ns: int = -QUIET_NS
    hold_ns: int = 0


class News:
    """All times are of `Clock.steady_ns`."""

    def __init__(self) -> None:
        self._codes = defaultdict[str, _Code](_Code)
        # When something that is not certain yet may be.
        self.due_ns: int | None = None
        # The last frame of the diagnosis before.
        self._frame = 0

    def start_period(self) -> None:
        """Say that the next diagnoses count from zero."""
        for history in (each for code in self._codes.values() for each in code.histories.values()):
            history.count = 0

    def select(self, diagnosed: Diagnosed, clock: Clock, *, is_last: bool) -> list[LiveFinding]:
        """Return the findings that are new and certain. In the last diagnosis of some frames, all are certain."""
        by_code, found, self.due_ns = defaultdict[str, list[Detection]](list), list[LiveFinding](), None
        for each in diagnosed.detections:
            by_code[each.code].append(each)
        for name in [*by_code, *self._codes.keys() - by_code.keys()]:
            code, cases = self._codes[name], diagnosed.results.find_cases(name)
            present = _match(code, _list_subjects(by_code[name], cases, diagnosed))
            times = {each: self._find_due_time(each, subject, clock) for each, subject in present.items()}
            held = code.given_ns + code.hold_ns
            due = {each: max(time, held) for each, time in times.items() if time is not None}
            ready = [each for each, time in due.items() if is_last or time <= clock.steady_ns]
            if later := [due[each] for each in due.keys() - ready]:
                self.due_ns = min(later if self.due_ns is None else [*later, self.due_ns])
            if ready:
                found += self._word({each: present[each] for each in ready}, cases, diagnosed, clock)
                _note_given(code, {each: present[each] for each in ready}, clock)
        self._frame = clock.frames
        return found

    def _find_due_time(self, history: _History, subject: _Subject, clock: Clock) -> int | None:
        """Bring a history up to date, and return from when its subject is to be given, or None if it is no news."""
        code, rank, now = subject.detection.code, rank_severity(subject.detection), clock.steady_ns
        # Where periods overlap, the second finds again what the first has.
        has_grown = subject.count > history.count
        is_fresh = bool(history.count) or max(subject.frames, default=clock.frames) > history.changed_frame
        is_back = has_grown and is_fresh and rank < _INFO and now - history.changed_ns >= QUIET_NS
        if history.rank is not None and rank >= history.rank and not is_back:
            if has_grown:
                history.changed_ns, history.changed_frame = now, clock.frames
            history.count, history.pending = subject.count, None
            return None
        state = rank, subject.frames[:1] if code in waits.OF_ONE_PACKET else ()
        wait = waits.DEFAULT_NS if subject.is_open else waits.get_wait(code)
        if not history.pending or history.pending[1:] != state:
            is_dated = wait == waits.PROMPT_NS and subject.frames
            history.pending = clock.find_time(max(subject.frames)) if is_dated else now, *state
        return history.pending[0] + wait

    def _word(
        self, ready: dict[_History, _Subject], cases: Cases | None, diagnosed: Diagnosed, clock: Clock
    ) -> Iterator[LiveFinding]:
        groups = defaultdict[int, list[_History]](list)
        for history, subject in ready.items():
            groups[id(subject.detection)].append(history)
        for histories in groups.values():
            detection, places = ready[histories[0]].detection, [at for each in histories for at in ready[each].places]
            # If those that were looked at are all new, the rest go with them.
            if cases and len(histories) < min(len(detection.connections), _MAX_SUBJECTS):
                detection = diagnosed.results.detect_among(cases, np.sort(places))
            frames = detection.frames
            if is_repeat := all(each.rank is not None and each.rank <= rank_severity(detection) for each in histories):
                known = min(each.changed_frame for each in histories)
                later = islice((each for each in collect_frames(detection) if each > known), len(frames))
                frames = tuple(later) or (min(self._frame + 1, clock.frames),)
            finding = diagnosed.formatter.make_diagnosis(detection)
            yield LiveFinding(**vars(finding), frame_numbers=frames, is_repeat=is_repeat)


def _note_given(code: _Code, given: dict[_History, _Subject], clock: Clock) -> None:
    now = clock.steady_ns
    is_run = now - code.given_ns < code.hold_ns + QUIET_NS
    code.given_ns, code.hold_ns = now, min(max(2 * code.hold_ns, _FIRST_HOLD_NS), QUIET_NS) * is_run
    for history, subject in given.items():
        history.rank, history.count, history.pending = rank_severity(subject.detection), subject.count, None
        history.changed_ns, history.changed_frame = now, clock.frames


def _match(code: _Code, subjects: Iterator[_Subject]) -> dict[_History, _Subject]:
    """Return each subject by its history, and forget what was uncertain and has gone."""
    histories, present = code.histories, dict[_History, _Subject]()
    for subject in subjects:
        history = next(filter(None, map(histories.get, subject.names)), None) or _History()
        for name in subject.names:
            histories.pop(name, None)
            histories[name] = history
        # A QP may have had several connections.
        if other := present.get(history):
            subject = other._replace(
                count=other.count + subject.count,
                frames=other.frames + subject.frames,
                places=other.places + subject.places,
            )
        present[history] = subject
    for history in set(histories.values()) - present.keys():
        history.count, history.pending = 0, None
    kept = [(name, each) for name, each in histories.items() if each.rank is not None or each in present]
    code.histories = dict(kept[-2 * _MAX_REMEMBERED :])
    return present


def _list_subjects(detections: list[Detection], cases: Cases | None, diagnosed: Diagnosed) -> Iterator[_Subject]:
    """Yield the subjects of one code."""
    keys, rows = diagnosed.found.ends.rows["key"].reshape(-1, 2), diagnosed.results.rows
    for at, each in enumerate(sorted(detections, key=lambda each: each.frames[:1])):
        if each.code.startswith("job.") and each.hosts:
            yield _Subject(each.hosts, each, each.count, each.frames)
        elif not each.connections or each.code.startswith("job."):
            yield _Subject((at,), each, each.count, each.frames)
        else:
            for row in rows[np.array(each.connections[:_MAX_SUBJECTS]) - 1].tolist():
                subject = _Subject(tuple(filter(None, keys[row].tolist())), each, each.count, each.frames)
                yield _narrow(subject, cases, row) if cases else subject


def _narrow(subject: _Subject, cases: Cases, row: int) -> _Subject:
    """Return a subject with the occurrences of only the connection in this row."""
    places = range(*cases.direction.searchsorted([2 * row, 2 * row + 2]).tolist())
    own = list(map(cases.get_case, places))
    return subject._replace(
        count=sum(each.times for each in own),
        frames=tuple(frame for each in own for frame in each.frames),
        places=tuple(places),
        is_open=cases.code == "loss.timeout" and all(each.total["is_open"] == each.times for each in own),
    )
