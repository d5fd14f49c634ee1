"""Findings about a fabric. They are worded last, because a node's name may come long after the event."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import get_args

from ibwire.fabric.model import Place
from ibwire.findings import EVIDENCE, Finding, Severity

# Every code. docs/topology.md explains them.
SEVERITIES: dict[str, Severity] = {
    "route.loop": "error",
    "route.dead_end": "error",
    "lid.duplicate": "error",
    "sm.several_masters": "error",
    "link.down": "warning",
    "link.moved": "warning",
    "link.rate_changed": "warning",
    "node.lost": "warning",
    "lid.changed": "warning",
    "sm.changed": "warning",
    "trap.sent": "warning",
    "port.errors": "warning",
    "link.slow": "warning",
    "link.below_supported": "warning",
    "query.unanswered": "warning",
    "set.refused": "warning",
    "reply.incomplete": "warning",
    "reply.repeated": "warning",
    "reply.contradictory": "warning",
    "mad.damaged": "warning",
    "capture.one_way": "warning",
    "file.unread": "warning",
    "graph.partial": "warning",
    "graph.ambiguous": "warning",
    "link.up": "info",
    "node.renamed": "info",
    "route.changed": "info",
    "trap.routine": "info",
    "port.wait": "info",
    "link.slow_end": "info",
    "link.all_below_supported": "info",
    "query.retried": "info",
    "query.refused": "info",
    "node.unidentified": "info",
    "capture.cut": "info",
    "capture.unexamined": "info",
    "capture.no_management": "info",
}

_NAMED = 8


@dataclass
class _Seen:
    count: int = 0
    places: list[Place] = field(default_factory=list)


class Notes:
    def __init__(self) -> None:
        self._seen: dict[tuple[str, str, tuple[Hashable, ...]], _Seen] = {}

    def add(self, code: str, places: Iterable[Place | None], wording: str, *subjects: Hashable) -> None:
        """`subjects` fill the braces in `wording`. The same note again only adds its frames."""
        seen = self._seen.setdefault((code, wording, subjects), _Seen())
        for place in places:
            if place and place not in seen.places:
                seen.count += 1
                if len(seen.places) < EVIDENCE:
                    seen.places.append(place)

    def findings(self) -> tuple[Finding, ...]:
        """Worst first, and those of one code together."""
        found = []
        for (code, wording, subjects), seen in self._seen.items():
            places = sorted(seen.places)
            frames, files = tuple(place.frame for place in places), tuple(place.file for place in places)
            found.append(Finding(code, SEVERITIES[code], wording.format(*subjects), seen.count, frames, files=files))
        severities, codes = get_args(Severity), list(SEVERITIES)
        return tuple(sorted(found, key=lambda each: (severities.index(each.severity), codes.index(each.code))))


def some_of(things: Iterable[object]) -> str:
    """The first few, and how many more there are."""
    every = list(things)
    named = ", ".join(map(str, every[:_NAMED]))
    return f"{named} and {len(every) - _NAMED:,} more" if len(every) > _NAMED else named
