"""Tells a capture path that rewrites a field from packets that are damaged in that field."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ibwire.analysis.findings import Finding, Tally
from ibwire.codec.diagnosis import Rewrite
from ibwire.units import counted

# So many different rewrites of one field cannot be chance, so the rest need not be told apart.
_MAX_DISTINCT = 10_000
_SHOWN = 4


class Rewrites:
    def __init__(self) -> None:
        self._fields: dict[str, dict[Rewrite | None, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def add(self, rewrite: Rewrite, frames: Sequence[int], count: int = 1) -> None:
        seen = self._fields[rewrite.field]
        seen[rewrite if rewrite in seen or len(seen) < _MAX_DISTINCT else None].add(frames, count)

    def findings(self) -> Iterator[Finding]:
        for name, seen in self._fields.items():
            presents, originals = Counter[int](), Counter[int]()
            for rewrite, tally in seen.items():
                if rewrite:
                    presents[rewrite.present] += tally.count
                    originals[rewrite.original] += tally.count
            explained, alone, first_alone = Tally(), Tally(), None
            for rewrite, tally in sorted(seen.items(), key=lambda item: item[1].frames):
                if rewrite and presents[rewrite.present] == originals[rewrite.original] == 1:
                    alone.add(tally.frames)
                    first_alone = first_alone or rewrite
                    del presents[rewrite.present], originals[rewrite.original]
                else:
                    explained.add(tally.frames, tally.count)
            if alone.count:
                yield alone.finding("icrc.bad", "error", f"The ICRC is wrong. {first_alone}")
            if explained.count:
                yield explained.finding("icrc.rewritten", "info", _explanation(name, presents, originals))


def _explanation(name: str, presents: Counter[int], originals: Counter[int]) -> str:
    what = {"udp.src_port": "the UDP source port", "udp.dst_port": "the UDP destination port", "ipv4.id": "the IP id"}
    return (
        f"The capture path rewrote {what.get(name, name)}: it reads {_values(presents)} but was {_values(originals)}. "
        "With that put back these ICRCs are good, so the link did no damage. If the receiver got the packets "
        "as captured (through a NAT, or from a sender that sets the field after the ICRC), it dropped them."
    )


def _values(counts: Counter[int]) -> str:
    if len(counts) == 1:
        return str(*counts)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    shown = [f"{value} ({counted(count, 'packet')})" for value, count in ranked[:_SHOWN]]
    if len(counts) > _SHOWN:
        shown.append(counted(len(counts) - _SHOWN, "other value"))
    return f"{', '.join(shown[:-1])} or {shown[-1]}"
