"""Finds the management queries that got no reply, by the method of `topology`."""

from dataclasses import replace

import numpy as np

from ibwire.fabric.attributes import AttributeApplier
from ibwire.fabric.columns import MadColumns, read_mads
from ibwire.fabric.matcher import MadMatcher
from ibwire.fabric.pairing import MadPairer
from ibwire.fabric.state import FabricState
from ibwire.findings import Detection
from ibwire.findings.evidence import Tally
from ibwire.headers import ManagementClass
from ibwire.headers.management.codes import RESPONSE_BIT
from ibwire.table.table import Table, get_integers, has_field

_MISSED_RATIO = 8


def extract_mads(table: Table) -> MadColumns | None:
    """Return the frames of a table that are native MADs, but for path queries and the CM."""
    if not {"lrh", "mad"} <= table.headers:
        return None
    # `gateways` matches path queries, and `transport` the CM.
    is_path_query = has_field(table, "path_record") & (get_integers(table, "mad.method") & RESPONSE_BIT == 0)
    is_cm = get_integers(table, "mad.management_class") == ManagementClass.CM
    table = table.where(has_field(table, "mad") & has_field(table, "lrh") & ~is_path_query & ~is_cm)
    return read_mads(table) if len(table) else None


class QueryAnalyzer:
    """Matches MADs with their replies, in frame order."""

    def __init__(self) -> None:
        self._state = FabricState()
        self._attributes = AttributeApplier(self._state)
        self._matcher = MadMatcher(self._state, self._attributes, "The capture")
        self._pairer = MadPairer()

    def feed(self, mads: MadColumns | None) -> None:
        # A MAD with a bad ICRC still shows that a query was answered.
        for mad in self._pairer.pair(mads, is_damaged=np.zeros(len(mads), bool)) if mads else ():
            self._matcher.feed(mad, mad.frame.frame)

    def detect(self, *, is_sampled: bool = False) -> list[Detection]:
        """Return mad.unanswered, if a query has no reply. Call it once, after the last `feed`.

        `is_sampled` says that the tap is known to miss other packets.
        """
        self._matcher.resolve_known_nodes()
        self._matcher.add_unknown_nodes()
        self._attributes.finish()
        self._matcher.log_findings()
        unanswered = [each for each in self._state.log.make_findings() if each.code == "query.unanswered"]
        if not unanswered:
            return []
        # A tap misses about as many replies as queries. Only a retry then shows that the sender had no reply either.
        tries = self._matcher.open_tries
        is_doubtful = (is_sampled or _MISSED_RATIO * self._matcher.missed_queries >= len(tries)) and max(tries) == 1
        facts = {"messages": [each.message for each in unanswered], "is_doubtful": is_doubtful}
        tally = Tally.of([number for _, number in self._state.log.list_frames("query.unanswered")])
        return [replace(tally.detect("mad.unanswered", **facts), severity="info" if is_doubtful else None)]
