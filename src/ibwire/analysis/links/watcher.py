"""Credits, pauses and DCBX, in one report."""

from dataclasses import dataclass

from ibwire.analysis.links.credits import MOST_LANES, Credit, CreditWatcher
from ibwire.analysis.links.dcbx import DCBX, MOST_ANNOUNCERS, DCBXWatcher
from ibwire.analysis.links.notes import LinkNotes
from ibwire.analysis.links.pauses import MOST_SENDERS, Pauses, PauseWatcher
from ibwire.analysis.report import Series
from ibwire.findings import Diagnosis

_CHARTS = 12


@dataclass(frozen=True)
class Links:
    """In each table and timeline the worst come first."""

    findings: tuple[Diagnosis, ...]
    credits: tuple[Credit, ...]
    pauses: tuple[Pauses, ...]
    dcbx: tuple[DCBX, ...]
    # The priorities that DCBX enables or PFC frames pause. None if the capture does not say.
    lossless: tuple[int, ...] | None
    # From DCBX's application tables.
    dscp_priorities: dict[int, int]
    roce_priority: int | None
    # The share of each interval that was spent paused; none without the link's rate.
    pause_timelines: tuple[Series, ...]
    # The fewest blocks on hand in each interval.
    credit_timelines: tuple[Series, ...]


class LinkWatcher:
    def __init__(self, link_rate: int | None = None) -> None:
        self._credits, self._pauses, self._dcbx = CreditWatcher(), PauseWatcher(link_rate), DCBXWatcher()

    def see(self, notes: LinkNotes | None) -> None:
        if notes is None:
            return
        if notes.lanes:
            self._credits.see(notes.lanes)
        if notes.pauses:
            self._pauses.see(notes.pauses)
        for announcement in notes.announcements:
            self._dcbx.see(announcement)

    def report(self, first_ns: int, last_ns: int) -> Links:
        """Once, after the last notes."""
        credits, of_credits, credit_series = self._credits.report(first_ns)
        pauses, of_pauses, pause_series = self._pauses.report(first_ns, last_ns, _CHARTS)
        dcbx, of_dcbx = self._dcbx.report()
        enabled = [each.pfc for each in dcbx if each.pfc is not None]
        paused = {each.priority for each in pauses if each.frames and each.priority is not None}
        # Where tables differ, that of a port that will not give way counts.
        tables = sorted(dcbx, key=lambda each: not each.willing)
        roce = [each.roce_priority for each in tables if each.roce_priority is not None]
        return Links(
            findings=(*of_credits, *of_pauses, *of_dcbx, *self._left_out()),
            credits=tuple(credits),
            pauses=tuple(pauses),
            dcbx=tuple(dcbx),
            lossless=tuple(sorted(paused.union(*enabled))) if enabled or paused else None,
            dscp_priorities={dscp: priority for each in tables for dscp, priority in each.dscp_priorities.items()},
            roce_priority=roce[-1] if roce else None,
            pause_timelines=tuple(pause_series),
            credit_timelines=tuple(credit_series[:_CHARTS]),
        )

    def _left_out(self) -> list[Diagnosis]:
        limits = [
            (self._credits.is_full, f"{MOST_LANES:,} lanes"),
            (self._pauses.is_full, f"{MOST_SENDERS:,} paused queues"),
            (self._dcbx.is_full, f"{MOST_ANNOUNCERS:,} senders of DCBX"),
        ]
        if not (reached := " and ".join(limit for is_full, limit in limits if is_full)):
            return []
        message = f"Only the first {reached} were followed."
        return [Diagnosis("link.too_many", "info", message, 0, (), "Filter the capture down to the links in question.")]
