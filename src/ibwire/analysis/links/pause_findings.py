"""Judges the pauses: a deadlock, a storm, or a bad window."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from ibwire.analysis.links.pause_timers import Stretch
from ibwire.analysis.links.pauses import PauseQueue, Pauses, compute_share
from ibwire.analysis.links.wiring import Sender
from ibwire.findings import Detection, Severity
from ibwire.findings.evidence import FrameSet, list_first, unite

# Pausing is a warning from this share of the capture, in at least this many frames, even if no window is long enough.
_WARNING_SHARE, _WARNING_FRAMES = 0.05, 3
_STORM_FRAMES, _STORM_NS, _STORM_SHARE, _STORM_FRAMES_WITHOUT_RATE = 10, 10**6, 0.9, 100
# Both ends must have renewed their pause, and the two must overlap for as long as a storm.
_MUTUAL_FRAMES = 3
# A filter names at most so many queues.
_MAX_TERMS = 64

Judged = tuple[Pauses, PauseQueue]


def detect_pause_problems(
    pausing: Sequence[Judged], peers: Mapping[Sender, Sender], first_ns: int, last_ns: int
) -> Iterator[Detection]:
    """Yield each finding for its worst case. The queues that were paused longest must come first."""
    storms, others = list[Judged](), list[Judged]()
    for each in pausing:
        (storms if _is_storm(*each) else others).append(each)
    yield from _detect_mutual(pausing, peers, first_ns, last_ns)
    if storms:
        yield _detect_storm(storms)
    if others:
        yield _detect_paused_time(others, last_ns - first_ns)


def _list_holds(queue: PauseQueue, frames: int) -> list[tuple[Stretch, int | None]]:
    """Return the long unbroken pauses, longest first, with the rate that is assumed for them, if one is."""
    sure, assumed = (
        [each for each in timer.longest if each.frames >= least and each.paused_ns >= _STORM_NS]
        for timer, least in ((queue.sure, frames), (queue.assumed, _STORM_FRAMES_WITHOUT_RATE))
    )
    return [(each, None) for each in sure] or [(each, queue.assumed.rate) for each in assumed]


def _is_storm(pauses: Pauses, queue: PauseQueue) -> bool:
    is_constant = pauses.frames >= _STORM_FRAMES and (pauses.share or 0) >= _STORM_SHARE
    return is_constant or bool(_list_holds(queue, _STORM_FRAMES))


def _detect_mutual(
    pausing: Sequence[Judged], peers: Mapping[Sender, Sender], first_ns: int, last_ns: int
) -> Iterator[Detection]:
    by_sender, found, queues = defaultdict[Sender, list[Judged]](list), list[Detection](), list[PauseQueue]()
    for each in pausing:
        by_sender[each[1].sender].append(each)
    links = (product(by_sender[one], by_sender[other]) for one, other in peers.items() if one < other)
    for (pauses, queue), (_, peer) in (pair for link in links for pair in link):
        if queue.priority != peer.priority and None not in (queue.priority, peer.priority):
            continue
        overlaps = [
            (min(one.stop, other.stop), max(one.start, other.start), one, other, rate or peers_rate)
            for (one, rate), (other, peers_rate) in product(
                *(_list_holds(end, _MUTUAL_FRAMES) for end in (queue, peer))
            )
        ]
        if overlaps := [each for each in overlaps if each[0] - each[1] >= _STORM_NS]:
            stop, start, one, other, rate = max(overlaps, key=lambda each: each[0] - each[1])
            (_, first), (_, second) = sorted([(one.first_frame, queue.mac), (other.first_frame, peer.mac)])
            facts = vars(pauses) | {"sender": first, "peer": second, "assumed_rate": rate}
            facts["priority"] = peer.priority if queue.priority is None else queue.priority
            facts |= {"start_ns": start - first_ns, "mutual_ns": stop - start, "is_unended": stop >= last_ns}
            frames = tuple(sorted((one.first_frame, other.first_frame)))
            found.append(Detection("pause.mutual", facts, one.frames + other.frames, frames))
            queues += queue, peer
    if found:
        worst = max(found, key=lambda each: each.facts["mutual_ns"])
        yield _add_evidence(replace(worst, facts={**worst.facts, "others": len(found) - 1}), queues)


def _add_evidence(detection: Detection, queues: Sequence[PauseQueue]) -> Detection:
    """Return a detection with the frames that pause these queues, and a filter for them that needs no link rate."""
    terms = [f"({each.filter})" for each in queues]
    text = queues[0].filter if len(terms) == 1 else " || ".join(terms) if len(terms) <= _MAX_TERMS else "pfc || pause"
    return replace(detection, evidence=unite(each.pausing.frames for each in queues), filter=text)


def _detect_storm(storms: Sequence[Judged]) -> Detection:
    def find_longest(queue: PauseQueue) -> tuple[Stretch, int | None]:
        return next(iter(_list_holds(queue, _STORM_FRAMES)), None) or (queue.sure.longest[0], None)

    pauses, queue = max(storms, key=lambda each: find_longest(each[1])[0].paused_ns)
    longest, rate = find_longest(queue)
    facts = vars(pauses) | {"others": len(storms) - 1, "longest": longest, "assumed_rate": rate}
    return _add_evidence(queue.pausing.detect("pause.storm", **facts), [each for _, each in storms])


def _detect_paused_time(pausing: Sequence[Judged], duration_ns: int) -> Detection:
    def is_serious(pauses: Pauses) -> bool:
        share = compute_share(pauses.least_paused_ns, duration_ns)
        return bool(pauses.window_ns) or (pauses.frames >= _WARNING_FRAMES and share >= _WARNING_SHARE)

    pauses, queue = max(pausing, key=lambda each: (each[0].window_paused_ns or 0, is_serious(each[0])))
    facts = vars(pauses) | {"others": len(pausing) - 1}
    facts["paused_share"] = compute_share(pauses.least_paused_ns, duration_ns)
    # The frames that it names are those of the window.
    frames = list_first(queue.pausing.frames - FrameSet(range(queue.window.first_frame if queue.window else 0)))
    severity: Severity = "warning" if is_serious(pauses) else "info"
    detection = Detection("pause.time", facts, pauses.frames, frames, severity=severity)
    return _add_evidence(detection, [each for _, each in pausing])
