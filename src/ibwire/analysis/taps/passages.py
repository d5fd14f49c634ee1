"""What was found between the taps, as the report has it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ibwire.analysis.report import LostPacket, Passage, Tap, address_text
from ibwire.analysis.taps.losses import MOST_LISTED, Crossing
from ibwire.analysis.transport.addresses import Addresses
from ibwire.findings import EVIDENCE, Diagnosis
from ibwire.headers.operations import label
from ibwire.units import counted

_NAMED = 3


Way = tuple[int, int, int, int]


def passages_of(found: Iterable[Crossing], taps: Sequence[str], addresses: Addresses) -> list[Passage]:
    """Of the hosts that two taps have in common. Those that lost most come first."""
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
        passages.append(
            Passage(
                addresses.address(src),
                addresses.address(dst),
                taps[tap],
                taps[other],
                is_direction_known=bool(bearing),
                passed=count("passed", ours),
                lost=count("lost", ours),
                missed_at_from=count("missed_by_other", theirs) + count("lost", theirs) * bool(bearing),
                missed_at_to=count("missed_by_other", ours),
                unjudged=count("unjudged", ours, theirs),
                lost_packets=tuple(LostPacket(*row) for row in listed[:MOST_LISTED]),
            )
        )
    return sorted(passages, key=lambda each: (-each.lost, -each.passed))


def findings_of(passages: Sequence[Passage], taps: Sequence[Tap]) -> Iterator[Diagnosis]:
    names = [tap.name for tap in taps]
    lossy, missed = defaultdict[tuple[str, str], list[Passage]](list), dict.fromkeys(names, 0)
    losses = {(each.source, each.destination, each.from_tap, each.to_tap): each.lost for each in passages}
    for each in passages:
        missed[each.from_tap] += each.missed_at_from
        missed[each.to_tap] += each.missed_at_to
        if each.lost and not any(_places_it(tap, each, losses) for tap in names):
            lossy[each.from_tap, each.to_tap].append(each)
    for several in lossy.values():
        yield _loss(several, is_doubtful=bool(missed[several[0].to_tap]))
    for name, count in missed.items():
        if count:
            message = (
                f"Tap {name} lacks {counted(count, 'packet')} that passed it, to judge by the other taps. They count "
                "all the same."
            )
            advice = "Check that none of its files is missing; capture there with a larger buffer, or a snap length."
            yield Diagnosis("tap.missed", "info", message, count, (), advice)
    related = {name for each in passages for name in (each.from_tap, each.to_tap)}
    if alone := [tap for tap in taps if tap.name not in related]:
        message = f"No packet of {' or '.join(f'tap {tap.name}' for tap in alone)} was seen at another tap."
        message += "".join(f" Tap {tap.name} has no frames." for tap in alone if not tap.frames)
        advice = (
            "Check that the captures are of the same time and traffic, and that nothing between them rewrites IP "
            "addresses or ids. RD and DC are not compared."
        )
        yield Diagnosis("tap.unrelated", "warning", message, len(alone), (), advice)


def _places_it(tap: str, passage: Passage, losses: Mapping[tuple[str | int, str | int, str, str], int]) -> bool:
    """This third tap divides the passage in two, and those parts account for all of its loss."""
    parts = (passage.from_tap, tap), (tap, passage.to_tap)
    first, second = (losses.get((passage.source, passage.destination, *part)) for part in parts)
    return first is not None and second is not None and first + second == passage.lost


def _loss(several: Sequence[Passage], *, is_doubtful: bool) -> Diagnosis:
    worst = several[0]
    source, destination = map(address_text, (worst.source, worst.destination))
    named = ", ".join(
        f"{label(each.opcode)} with PSN {each.psn} to QP {each.dest_qp:#x}" for each in worst.lost_packets[:_NAMED]
    )
    message = (
        f"{worst.lost:,} of {counted(worst.lost + worst.passed, 'packet')} from {source} to {destination} passed tap "
        f"{worst.from_tap} and never reached tap {worst.to_tap}: {named}{' and more' * (worst.lost > _NAMED)}."
    )
    count = sum(each.lost for each in several)
    if several[1:]:
        message += f" {counted(len(several), 'pair')} of hosts lost {count:,} there in all."
    if not worst.is_direction_known:
        message += f" But nothing shows which tap comes first: if it is tap {worst.to_tap}, its sniffer missed them."
    elif is_doubtful:
        message += f" Tap {worst.to_tap} also misses packets that did arrive, so some of these may be its own."
    advice = "Look at the drop and CRC error counters of each port between the two taps, in that direction."
    frames = tuple(each.frame for each in worst.lost_packets[:EVIDENCE])
    return Diagnosis("tap.loss", "warning", message, count, frames, advice)
