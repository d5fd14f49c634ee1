"""Reports the bad ICRCs that one changed field explains.

The change may be a rewrite by the capture path, a sender's mistake or damage. How often it recurs tells which.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from ibwire.findings import Detection, Tally
from ibwire.headers.icrc_errors import Rewrite

# So many different rewrites of one field cannot be chance, so the rest need not be told apart.
_MAX_DISTINCT = 10_000


class ChangedFieldCounter:
    """Counts the frames that have each rewrite of each field."""

    def __init__(self) -> None:
        self._by_field: dict[str, dict[Rewrite, Tally]] = defaultdict(partial(defaultdict, Tally))
        self._overflow: dict[str, Tally] = defaultdict(Tally)

    def add(self, rewrite: Rewrite, frames: Sequence[int], count: int = 1) -> None:
        seen = self._by_field[rewrite.field]
        has_room = rewrite in seen or len(seen) < _MAX_DISTINCT
        (seen[rewrite] if has_room else self._overflow[rewrite.field]).add(frames, count)

    def merge(self, later: "ChangedFieldCounter") -> None:
        for seen in later._by_field.values():
            for rewrite, tally in seen.items():
                self.add(rewrite, tally.frames, tally.count)
        for name, tally in later._overflow.items():
            self._overflow[name].merge(tally)

    def detect(self, *, has_good_icrcs: bool) -> Iterator[Detection]:
        """Yield icrc.rewritten for the rewrites that recur, and icrc.bad for the rest."""
        for name, seen in self._by_field.items():
            present, original = _count_values(seen)
            overflow = [self._overflow[name]] if name in self._overflow else []
            if name == "ipv4.id" and list(original) == [0] and len(present) > 1:
                yield _sum_tallies([*seen.values(), *overflow]).detect("icrc.bad", "zero_ip_id")
                continue
            # One flipped bit among good packets is damage however often it happens, so it is no evidence.
            evidence = {each: tally for each, tally in seen.items() if not (has_good_icrcs and _is_one_bit(each))}
            present, original = _count_values(evidence)
            recurring = {
                each: tally for each, tally in seen.items() if max(present[each.present], original[each.original]) > 1
            }
            if damaged := {each: tally for each, tally in seen.items() if each not in recurring}:
                first = min(damaged, key=lambda each: damaged[each].frames)
                detection = Detection("icrc.bad", first._asdict(), variant="changed_field")
                yield _sum_tallies(damaged.values()).detect_first(detection)
            if recurring or overflow:
                now, before = map(_rank_values, _count_values(recurring or seen))
                total = _sum_tallies([*recurring.values(), *overflow])
                yield total.detect("icrc.rewritten", field=name, present=now, original=before)


def _is_one_bit(rewrite: Rewrite) -> bool:
    return (rewrite.present ^ rewrite.original).bit_count() == 1


def _count_values(seen: Mapping[Rewrite, Tally]) -> tuple[Counter[int], Counter[int]]:
    """Return the number of frames with each present value of a field, and with each original value."""
    present, original = Counter[int](), Counter[int]()
    for rewrite, tally in seen.items():
        present[rewrite.present] += tally.count
        original[rewrite.original] += tally.count
    return present, original


def _rank_values(counts: Counter[int]) -> list[tuple[int, int]]:
    """Return each value with its count: the commonest first, and the lowest of those that tie."""
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def _sum_tallies(tallies: Iterable[Tally]) -> Tally:
    total = Tally()
    for tally in tallies:
        total.merge(tally)
    return total
