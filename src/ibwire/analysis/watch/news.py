"""Compares each diagnosis with those before it, to give each finding once, when it is certain."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ibwire.analysis.analyze import Diagnosed
from ibwire.analysis.watch import waits
from ibwire.analysis.watch.clock import SECOND, Clock
from ibwire.analysis.watch.subjects import Subject, list_subjects
from ibwire.analysis.watch.updates import LiveFinding
from ibwire.findings import Detection
from ibwire.findings.catalogue import get_severity, rank_severity
from ibwire.findings.evidence import collect_frames

# A fault that comes back after so long without it is news again.
QUIET_NS = 300 * SECOND
# After a code has been given twice, its next news is held for so long. That doubles each time, up to a limit.
_FIRST_HOLD_NS, _LONGEST_HOLD_NS = 2 * SECOND, 60 * SECOND
# Of each code, so many names are remembered beside those of the last diagnosis.
_MAX_REMEMBERED = 4096


@dataclass(eq=False, slots=True)
class _History:
    """What is known of one code and subject."""

    # The rank of the worst severity at which it was given.
    rank: int | None = None
    # How often it has occurred; and the time and the last frame of the diagnosis that found the latest.
    times: int = 0
    changed_ns: int = 0
    changed_frame: int = 0
    # While it is news that has not been given: since when, and in which state.
    pending: tuple[int, Hashable] | None = None


@dataclass
class _Code:
    histories: dict[Hashable, _History] = field(default_factory=dict)
    given_ns: int = -QUIET_NS
    hold_ns: int = 0


class News:
    """Times are of `Clock.steady_ns`, but for the waits that a silent input must not shorten."""

    def __init__(self) -> None:
        self._codes = defaultdict[str, _Code](_Code)
        # When something that is not certain yet may be.
        self.due_ns: int | None = None
        # The last frame of the diagnosis before.
        self._frame = 0

    def start_period(self) -> None:
        """Say that the next diagnoses count from zero."""
        for history in (each for code in self._codes.values() for each in code.histories.values()):
            history.times = 0

    def select(self, diagnosed: Diagnosed, clock: Clock, *, holds: bool, is_last: bool) -> list[LiveFinding]:
        """Return the findings that are new and certain; in the last diagnosis, all are. It `holds` frequent ones."""
        by_code, found, delays = defaultdict[str, list[Detection]](list), list[LiveFinding](), list[int]()
        for each in diagnosed.detections:
            by_code[each.code].append(each)
        for name in [*by_code, *self._codes.keys() - by_code.keys()]:
            code, ready = self._codes[name], dict[_History, Subject]()
            held = (code.given_ns + code.hold_ns - clock.steady_ns) * holds
            subjects = list_subjects(by_code[name], diagnosed) if name in by_code else iter(())
            for history, subject in _match(code, subjects).items():
                if not _is_news(history, subject, clock):
                    continue
                delay = 0 if is_last else _find_delay(history, subject, clock)
                if delay is not None and max(delay, held) <= 0:
                    ready[history] = subject
                elif delay is not None:
                    delays.append(max(delay, held))
            if ready:
                found += self._word(ready, diagnosed, clock)
                _note_given(code, ready, clock)
        self.due_ns, self._frame = clock.steady_ns + min(delays) if delays else None, clock.frames
        return found

    def _word(self, ready: dict[_History, Subject], diagnosed: Diagnosed, clock: Clock) -> Iterator[LiveFinding]:
        groups = defaultdict[int, list[_History]](list)
        for history, subject in ready.items():
            groups[id(subject.detection)].append(history)
        for histories in groups.values():
            detection, places = ready[histories[0]].detection, [at for each in histories for at in ready[each].places]
            if places and (cases := diagnosed.results.find_cases(detection.code)):
                detection = diagnosed.results.detect_among(cases, np.sort(places))
            frames = detection.frames
            if is_repeat := all(each.rank is not None and each.rank <= rank_severity(detection) for each in histories):
                known = min(each.changed_frame for each in histories)
                later = islice((each for each in collect_frames(detection) if each > known), len(frames))
                frames = tuple(later) or (min(self._frame + 1, clock.frames),)
            finding = diagnosed.formatter.make_diagnosis(detection)
            yield LiveFinding(**vars(finding), frame_numbers=frames, is_repeat=is_repeat)


def _is_news(history: _History, subject: Subject, clock: Clock) -> bool:
    """Return whether a subject is new, worse, or back after a quiet time. If not, bring its history up to date."""
    if history.rank is None or rank_severity(subject.detection) < history.rank:
        return True
    if subject.times > history.times:
        # Where periods overlap, the second finds again what the first has.
        is_fresh = history.times or not 0 < subject.last_frame <= history.changed_frame
        if is_fresh and clock.steady_ns - history.changed_ns >= QUIET_NS and get_severity(subject.detection) != "info":
            return True
        history.changed_ns, history.changed_frame = clock.steady_ns, clock.frames
    history.times, history.pending = subject.times, None
    return False


def _find_delay(history: _History, subject: Subject, clock: Clock) -> int | None:
    """Return for how much longer some news must stand, or None if until the end."""
    code, severity = subject.detection.code, get_severity(subject.detection)
    wait = waits.get_wait(code, is_info=severity == "info", is_open=subject.is_open)
    is_prompt = wait == waits.PROMPT_NS
    now = clock.steady_ns if is_prompt else clock.link_ns
    state = severity, wait, subject.first_frame if code in waits.OF_ONE_PACKET else None
    if not history.pending or history.pending[1] != state:
        history.pending = clock.find_time(subject.last_frame) if is_prompt else now, state
    return wait and history.pending[0] + wait - now


def _note_given(code: _Code, given: dict[_History, Subject], clock: Clock) -> None:
    now = clock.steady_ns
    is_run = now - code.given_ns < code.hold_ns + QUIET_NS
    code.given_ns, code.hold_ns = now, min(max(2 * code.hold_ns, _FIRST_HOLD_NS), _LONGEST_HOLD_NS) * is_run
    for history, subject in given.items():
        history.rank, history.times, history.pending = rank_severity(subject.detection), subject.times, None
        history.changed_ns, history.changed_frame = now, clock.frames


def _match(code: _Code, subjects: Iterator[Subject]) -> dict[_History, Subject]:
    """Return each subject by its history, and forget what was uncertain and has gone."""
    histories, named, present = code.histories, dict[Hashable, _History](), dict[_History, Subject]()
    for subject in subjects:
        history = next(filter(None, map(histories.get, subject.names)), None) or _History()
        for name in subject.names:
            histories[name] = named[name] = history
        # A QP may have had several connections.
        if other := present.get(history):
            subject = other._replace(
                times=other.times + subject.times,
                last_frame=max(other.last_frame, subject.last_frame),
                places=[*other.places, *subject.places],
            )
        present[history] = subject
    for history in set(histories.values()) - present.keys():
        history.times, history.pending = 0, None
    absent = [(name, each) for name, each in histories.items() if each.rank is not None and name not in named]
    code.histories = dict(absent[-_MAX_REMEMBERED:]) | named
    return present
