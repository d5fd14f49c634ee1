"""Reports the bad ICRCs that one changed field explains.

The change may be a rewrite by the capture path, a sender's mistake or damage. How often it recurs tells which.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ibwire.findings import Detection, Frames
from ibwire.findings.evidence import FrameSet, Tally, to_frame_set
from ibwire.headers.icrc_errors import Rewrite

# So many different rewrites of one field cannot be chance, so the rest need not be told apart.
_MAX_DISTINCT = 10_000


@dataclass
class _Changes:
    """The rewrites of one field."""

    frames: FrameSet = field(default_factory=FrameSet)
    counts: Counter[Rewrite] = field(default_factory=Counter)
    # The frames of those that may yet turn out to be damage: of one bit, or seen once.
    suspects: dict[Rewrite, FrameSet] = field(default_factory=dict)

    def count(self, rewrite: Rewrite, count: int, frames: FrameSet | None) -> None:
        if rewrite in self.counts or len(self.counts) < _MAX_DISTINCT:
            self.counts[rewrite] += count
            if frames and (_is_one_bit(rewrite) or self.counts[rewrite] == 1):
                self.suspects.setdefault(rewrite, FrameSet()).update(frames)


class ChangedFieldCounter:
    """Counts the frames that have each rewrite of each field."""

    def __init__(self) -> None:
        self._by_field = defaultdict[str, _Changes](_Changes)

    def add(self, rewrite: Rewrite, frames: Frames) -> None:
        changes, own = self._by_field[rewrite.field], to_frame_set(frames)
        changes.frames |= own
        changes.count(rewrite, len(own), own)

    def merge(self, later: "ChangedFieldCounter") -> None:
        for name, changes in later._by_field.items():
            self._by_field[name].frames |= changes.frames
            for rewrite, count in changes.counts.items():
                self._by_field[name].count(rewrite, count, changes.suspects.get(rewrite))

    def detect(self, *, has_good_icrcs: bool) -> Iterator[Detection]:
        """Yield icrc.rewritten for the rewrites that recur, and icrc.bad for the rest."""
        for name, changes in self._by_field.items():
            seen, frames = changes.counts, changes.frames
            present, original = _count_values(seen)
            if name == "ipv4.id" and list(original) == [0] and len(present) > 1:
                yield Tally.of(frames).detect("icrc.bad", "zero_ip_id")
                continue
            # One flipped bit among good packets is damage however often it happens, so it is no evidence.
            evidence = {each: count for each, count in seen.items() if not (has_good_icrcs and _is_one_bit(each))}
            present, original = _count_values(evidence)
            recurring = {
                each: count for each, count in seen.items() if max(present[each.present], original[each.original]) > 1
            }
            if damaged := {each: changes.suspects[each] for each in seen if each not in recurring}:
                first, own = min(damaged, key=lambda each: damaged[each].min()), FrameSet.union(*damaged.values())
                frames = frames - own
                yield Tally.of(own).detect_first(Detection("icrc.bad", first._asdict(), variant="changed_field"))
            if frames:
                now, before = map(_rank_values, _count_values(recurring or seen))
                yield Tally.of(frames).detect("icrc.rewritten", field=name, present=now, original=before)


def _is_one_bit(rewrite: Rewrite) -> bool:
    return (rewrite.present ^ rewrite.original).bit_count() == 1


def _count_values(seen: Mapping[Rewrite, int]) -> tuple[Counter[int], Counter[int]]:
    """Return the number of frames with each present value of a field, and with each original value."""
    present, original = Counter[int](), Counter[int]()
    for rewrite, count in seen.items():
        present[rewrite.present] += count
        original[rewrite.original] += count
    return present, original


def _rank_values(counts: Counter[int]) -> list[tuple[int, int]]:
    """Return each value with its count: the commonest first, and the lowest of those that tie."""
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))
