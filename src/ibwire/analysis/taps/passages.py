"""What was found between the taps, as the report has it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from ibwire.analysis.report import LostPacket, Passage, Remark, Tap, format_address
from ibwire.analysis.taps.losses import MAX_LISTED, Crossing
from ibwire.findings import EVIDENCE, Detection
from ibwire.findings.evidence import unite
from ibwire.headers.operations import format_opcode
from ibwire.transport.columns import Addresses

_NAMED = 3


Way = tuple[int, int, int, int]


def make_passages(found: Iterable[Crossing], taps: Sequence[str], addresses: Addresses) -> list[Passage]:
    """Return a passage for each direction between hosts that two taps have in common. The lossiest come first."""
    by_way = defaultdict[Way, list[Crossing]](list)
    for each in found:
        by_way[each.src, each.dst, each.tap, each.other].append(each)

    def count(name: str, *ways: Way) -> int:
        return sum(getattr(each, name) for way in ways for each in by_way.get(way, ()))

    passages = []
    for src, dst, tap, other in sorted({way for a, b, c, d in by_way for way in ((a, b, c, d), (a, b, d, c))}):
        ours, theirs = (src, dst, tap, other), (src, dst, other, tap)
        # What shows that this tap is first shows that it is last on the way back.
        agreeing, against = (ours, (dst, src, other, tap)), (theirs, (dst, src, tap, other))
        bearing = count("order", ours) - count("order", theirs) or count("resent", *agreeing) - count(
            "resent", *against
        )
        is_listed = bearing > 0 if bearing else count("lost", ours) or (not count("lost", theirs) and tap < other)
        if not is_listed or not count("passed", *agreeing):
            continue
        listed = sorted(
            row for each in by_way.get(ours, ()) for row in each.lost_packets[["frame", "opcode", "qp", "psn"]].tolist()
        )
        delays = [each.delay for each in by_way.get(ours, ()) if each.delay]
        passages.append(
            Passage(
                addresses.get_address(src),
                addresses.get_address(dst),
                taps[tap],
                taps[other],
                is_direction_known=bool(bearing),
                passed=count("passed", ours),
                lost=count("lost", ours),
                missed_at_from=count("missed_by_other", theirs) + count("lost", theirs) * bool(bearing),
                missed_at_to=count("missed_by_other", ours),
                unjudged=count("unjudged", ours, theirs),
                lost_packets=tuple(LostPacket(*row) for row in listed[:MAX_LISTED]),
                delays=tuple(sorted(delays, key=lambda each: -each.median_ns)),
                remarks=_add_up(remark for each in by_way.get(ours, ()) for remark in each.remarks),
                _lost_frames=unite(each.lost_frames for each in by_way.get(ours, ())),
            )
        )
    return sorted(passages, key=lambda each: (-each.lost, -each.passed))


def _add_up(remarks: Iterable[Remark]) -> tuple[Remark, ...]:
    """Return one remark for each change of a field, the commonest first."""
    sums: dict[tuple[str, int, int], Remark] = {}
    for each in remarks:
        if known := sums.get(key := (each.name, each.before, each.after)):
            frames = unite([known._evidence, each._evidence])
            sums[key] = replace(known, packets=known.packets + each.packets, _evidence=frames)
        else:
            sums[key] = each
    return tuple(sorted(sums.values(), key=lambda each: -each.packets))


def detect_tap_problems(passages: Sequence[Passage], taps: Sequence[Tap]) -> Iterator[Detection]:
    names = [tap.name for tap in taps]
    lossy, missed = defaultdict[tuple[str, str], list[Passage]](list), dict.fromkeys(names, 0)
    losses = {(each.source, each.destination, each.from_tap, each.to_tap): each.lost for each in passages}
    for each in passages:
        missed[each.from_tap] += each.missed_at_from
        missed[each.to_tap] += each.missed_at_to
        if each.lost and not any(_divides_passage(tap, each, losses) for tap in names):
            lossy[each.from_tap, each.to_tap].append(each)
    for several in lossy.values():
        yield _detect_loss(several, is_doubtful=bool(missed[several[0].to_tap]))
    yield from map(_detect_delay, _group_nearest(passages, names, lambda each: {"delay"} if each.delays else set()))
    yield from map(_detect_remarks, _group_nearest(passages, names, lambda each: {r.name for r in each.remarks}))
    yield from (Detection("tap.missed", {"tap": name}, count) for name, count in missed.items() if count)
    related = {name for each in passages for name in (each.from_tap, each.to_tap)}
    if alone := [tap for tap in taps if tap.name not in related]:
        facts = {"taps": [tap.name for tap in alone], "empty_taps": [tap.name for tap in alone if not tap.frames]}
        yield Detection("tap.unrelated", facts, len(alone))


def _divides_passage(tap: str, passage: Passage, losses: Mapping[tuple[str | int, str | int, str, str], int]) -> bool:
    """Return whether a third tap divides the passage into two parts that account for all of its loss."""
    parts = (passage.from_tap, tap), (tap, passage.to_tap)
    first, second = (losses.get((passage.source, passage.destination, *part)) for part in parts)
    return first is not None and second is not None and first + second == passage.lost


def _group_nearest(
    passages: Sequence[Passage], taps: Sequence[str], list_faults: Callable[[Passage], set[str]]
) -> Iterable[list[Passage]]:
    """Return by pair of taps the passages with a fault that no third tap places in a part of them."""
    faults = {(each.source, each.destination, each.from_tap, each.to_tap): list_faults(each) for each in passages}
    groups = defaultdict[tuple[str, str], list[Passage]](list)
    for each in passages:
        own, hosts = list_faults(each), (each.source, each.destination)
        for tap in taps if own else ():
            first, second = faults.get((*hosts, each.from_tap, tap)), faults.get((*hosts, tap, each.to_tap))
            if first is not None and second is not None:
                own -= first | second
        if own:
            groups[each.from_tap, each.to_tap].append(each)
    return groups.values()


def _describe(worst: Passage, several: Sequence[Passage]) -> dict[str, object]:
    hosts = {"source": format_address(worst.source), "destination": format_address(worst.destination)}
    return vars(worst) | hosts | {"host_pairs": len(several)}


def _detect_delay(several: Sequence[Passage]) -> Detection:
    worst = max(several, key=lambda each: each.delays[0].median_ns)
    count = sum(delay.packets for each in several for delay in each.delays)
    evidence = unite(delay._evidence for each in several for delay in each.delays)
    return Detection("tap.delay", _describe(worst, several), count, worst.delays[0].frames, evidence=evidence)


def _detect_remarks(several: Sequence[Passage]) -> Detection:
    worst = max(several, key=lambda each: each.remarks[0].packets)
    count = sum(each.remarks[0].packets for each in several)
    evidence = unite(remark._evidence for each in several for remark in each.remarks)
    return Detection("tap.remarked", _describe(worst, several), count, worst.remarks[0].frames, evidence=evidence)


def _detect_loss(several: Sequence[Passage], *, is_doubtful: bool) -> Detection:
    worst = several[0]
    facts = _describe(worst, several) | {
        "examples": [(format_opcode(each.opcode), each.psn, each.dest_qp) for each in worst.lost_packets[:_NAMED]],
        "is_doubtful": is_doubtful,
    }
    frames = tuple(each.frame for each in worst.lost_packets[:EVIDENCE])
    evidence = unite(each._lost_frames for each in several)
    return Detection("tap.loss", facts, sum(each.lost for each in several), frames, evidence=evidence)
