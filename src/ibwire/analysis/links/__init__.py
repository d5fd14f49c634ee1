"""Flow control on the captured links: InfiniBand's credits, Ethernet's pauses, and what DCBX announces.

`events` takes from a table what matters here, on any thread. A `LinkAnalyzer` is fed those events in frame order.
"""

from dataclasses import dataclass, field

from ibwire.analysis.limits import DEFAULT_LIMITS, Limits
from ibwire.analysis.links.credits import Credit, CreditAnalyzer
from ibwire.analysis.links.dcbx import DCBX, DCBXAnalyzer
from ibwire.analysis.links.events import LinkEvents
from ibwire.analysis.links.pause_analyzer import PauseAnalyzer
from ibwire.analysis.links.pause_timers import PauseCurve
from ibwire.analysis.links.pauses import Pauses
from ibwire.analysis.series import Series
from ibwire.findings import Detection, Diagnosis
from ibwire.table.columns import Records

__all__ = ["DCBX", "Credit", "LinkAnalyzer", "Links", "PauseCurve", "Pauses"]

_MAX_TIMELINES = 12


@dataclass(frozen=True)
class Links:
    """The flow-control part of a report. In each table and list of timelines, the worst come first."""

    findings: tuple[Diagnosis, ...]
    credits: tuple[Credit, ...]
    pauses: tuple[Pauses, ...]
    dcbx: tuple[DCBX, ...]
    # The priorities that DCBX enables or PFC frames pause. None if the capture does not say.
    lossless: tuple[int, ...] | None
    # From DCBX's application tables.
    dscp_priorities: dict[int, int]
    roce_priority: int | None
    # The share of each interval that was spent paused; none where the link's rate leaves it open.
    pause_timelines: tuple[Series, ...]
    # The least credit in each interval, in blocks.
    credit_timelines: tuple[Series, ...]
    # The time that each queue was surely paused: where the rate is open, the least.
    pause_curves: tuple[PauseCurve, ...] = field(default=(), compare=False)


class LinkAnalyzer:
    """Follows the credits, pauses and DCBX that one tap saw. `link_rate` is in bits a second."""

    def __init__(self, link_rate: int | None = None, limits: Limits = DEFAULT_LIMITS) -> None:
        self._limits, self._credits = limits, CreditAnalyzer(limits)
        self._pauses, self._dcbx = PauseAnalyzer(link_rate, limits.pause_queues), DCBXAnalyzer(limits.dcbx_senders)

    def feed(self, events: LinkEvents | None, records: Records | None = None, origin_ns: int = 0) -> None:
        """Add a batch. The tracker's records of it, which are timed from `origin_ns`, show the link's rate."""
        self._pauses.feed(events, records, origin_ns)
        if events is None:
            return
        if events.lanes:
            self._credits.feed(events.lanes)
        for announcement in events.announcements:
            self._dcbx.feed(announcement)

    def release_batches(self) -> None:
        """Let go of the records that were fed, since other taps may be read before `finish`."""
        self._pauses.release_batches()

    def finish(self, first_ns: int, last_ns: int, *, is_sampled: bool = False) -> tuple[Links, list[Detection]]:
        """Return the tables, with no findings yet, and the detections to word. Call it once, after the last `feed`."""
        credits, on_credits, credit_series = self._credits.finish(first_ns, is_sampled=is_sampled)
        pauses, on_pauses, pause_series, curves = self._pauses.finish(first_ns, last_ns, _MAX_TIMELINES)
        dcbx, on_dcbx = self._dcbx.finish()
        detections = [*on_credits, *on_pauses, *on_dcbx]
        is_full = {
            "lanes": self._credits.is_full,
            "pause_queues": self._pauses.is_full,
            "dcbx_senders": self._dcbx.is_full,
        }
        if reached := {name: getattr(self._limits, name) for name in is_full if is_full[name]}:
            detections.append(Detection("link.too_many", {"reached": reached}, count=0))
        enabled = [each.pfc for each in dcbx if each.pfc is not None]
        paused = {each.priority for each in pauses if each.frames and each.priority is not None}
        # Where application tables differ, that of a port which is not willing wins.
        tables = sorted(dcbx, key=lambda each: not each.willing)
        roce = [each.roce_priority for each in tables if each.roce_priority is not None]
        links = Links(
            findings=(),
            credits=tuple(credits),
            pauses=tuple(pauses),
            dcbx=tuple(dcbx),
            lossless=tuple(sorted(paused.union(*enabled))) if enabled or paused else None,
            dscp_priorities={dscp: priority for each in tables for dscp, priority in each.dscp_priorities.items()},
            roce_priority=roce[-1] if roce else None,
            pause_timelines=tuple(pause_series),
            credit_timelines=tuple(credit_series[:_MAX_TIMELINES]),
            pause_curves=tuple(curves),
        )
        return links, detections
