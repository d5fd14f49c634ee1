"""Tells a capture path that rewrites a field from a sender's mistake, and from damage to that field."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from ibwire.findings import Finding, Tally
from ibwire.headers.icrc_errors import Rewrite
from ibwire.units import counted

# So many different rewrites of one field cannot be chance, so the rest need not be told apart.
_MAX_DISTINCT = 10_000
_SHOWN = 4
_IN_WORDS = {"udp.src_port": "the UDP source port", "udp.dst_port": "the UDP destination port", "ipv4.id": "the IP id"}

Tallies = dict[Rewrite, Tally]


class Rewrites:
    def __init__(self) -> None:
        self._fields: dict[str, Tallies] = defaultdict(partial(defaultdict, Tally))
        self._overflow: dict[str, Tally] = defaultdict(Tally)

    def add(self, rewrite: Rewrite, frames: Sequence[int], count: int = 1) -> None:
        seen = self._fields[rewrite.field]
        has_room = rewrite in seen or len(seen) < _MAX_DISTINCT
        (seen[rewrite] if has_room else self._overflow[rewrite.field]).add(frames, count)

    def absorb(self, later: "Rewrites") -> None:
        for seen in later._fields.values():
            for rewrite, tally in seen.items():
                self.add(rewrite, tally.frames, tally.count)
        for name, tally in later._overflow.items():
            self._overflow[name].add(tally.frames, tally.count)

    def findings(self, *, some_are_good: bool) -> Iterator[Finding]:
        for name, seen in self._fields.items():
            presents, originals = _counts(seen)
            overflow = [self._overflow[name]] if name in self._overflow else []
            if name == "ipv4.id" and list(originals) == [0] and len(presents) > 1:
                message = (
                    "The sender computed the ICRC with an IP id of 0, but the packets have other ids, as when a "
                    "kernel's UDP socket fills them in. A receiver drops them."
                )
                yield _total([*seen.values(), *overflow]).finding("icrc.bad", "error", message)
                continue
            # One flipped bit among good packets is damage however often it happens, so it is no evidence.
            presents, originals = _counts({r: t for r, t in seen.items() if not (some_are_good and _is_one_bit(r))})
            explained = {
                rewrite: tally
                for rewrite, tally in seen.items()
                if max(presents[rewrite.present], originals[rewrite.original]) > 1
            }
            if damaged := {rewrite: tally for rewrite, tally in seen.items() if rewrite not in explained}:
                first = min(damaged, key=lambda rewrite: damaged[rewrite].frames)
                yield _total(damaged.values()).example("icrc.bad", "error", f"The ICRC is wrong. {first}")
            if explained or overflow:
                total = _total([*explained.values(), *overflow])
                yield total.finding("icrc.rewritten", "info", _explanation(name, *_counts(explained or seen)))


def _is_one_bit(rewrite: Rewrite) -> bool:
    return (rewrite.present ^ rewrite.original).bit_count() == 1


def _counts(seen: Tallies) -> tuple[Counter[int], Counter[int]]:
    presents, originals = Counter[int](), Counter[int]()
    for rewrite, tally in seen.items():
        presents[rewrite.present] += tally.count
        originals[rewrite.original] += tally.count
    return presents, originals


def _total(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.add(tally.frames, tally.count)
    return total


def _explanation(name: str, presents: Counter[int], originals: Counter[int]) -> str:
    return (
        f"The capture path rewrote {_IN_WORDS.get(name, name)}: it reads {_values(presents)} but was "
        f"{_values(originals)}. With that put back these ICRCs are good, so the link did no damage. If the receiver "
        "got the packets as captured, as it would through a NAT, it dropped them."
    )


def _values(counts: Counter[int]) -> str:
    if len(counts) == 1:
        return str(*counts)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    shown = [f"{value} ({counted(count, 'packet')})" for value, count in ranked[:_SHOWN]]
    if len(counts) > _SHOWN:
        shown.append(counted(len(counts) - _SHOWN, "other value"))
    return f"{', '.join(shown[:-1])} or {shown[-1]}"
