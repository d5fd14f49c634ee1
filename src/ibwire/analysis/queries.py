"""Management queries that got no reply, as `topology` finds them."""

from typing import NamedTuple

from ibwire.capture import Record
from ibwire.capture.frames import Frame
from ibwire.fabric.attributes import Learner
from ibwire.fabric.chart import Chart
from ibwire.fabric.listener import Listener
from ibwire.findings import EVIDENCE, Diagnosis
from ibwire.headers import ManagementClass
from ibwire.headers.management.codes import RESPONSE
from ibwire.table.accessors import has, numbers
from ibwire.table.table import Table
from ibwire.units import counted

_NAMED = 3


class QueryNotes(NamedTuple):
    records: list[Record]


def query_notes(table: Table) -> QueryNotes | None:
    if not {"lrh", "mad"} <= table.headers:
        return None
    # The gateways' watcher judges path queries, and the transport's the CM.
    is_path_query = has(table, "path_record") & (numbers(table, "mad.method") & RESPONSE == 0)
    is_cm = numbers(table, "mad.management_class") == ManagementClass.CM
    rows = table.rows[has(table, "mad") & has(table, "lrh") & ~is_path_query & ~is_cm]
    return QueryNotes(list(map(table.batch.record, rows.tolist()))) if len(rows) else None


class QueryWatcher:
    def __init__(self) -> None:
        self._chart = Chart()
        self._learner = Learner(self._chart)
        self._listener = Listener(self._chart, self._learner, "The capture")

    def see(self, notes: QueryNotes | None) -> None:
        for record in notes.records if notes else ():
            self._listener.see(Frame(record, None, None), record.number)

    def findings(self) -> tuple[Diagnosis, ...]:
        """Once, after the last notes."""
        self._listener.recognise()
        self._listener.add_the_rest()
        self._learner.finish()
        self._listener.report()
        silent = [each for each in self._chart.notes.findings() if each.code == "query.unanswered"]
        if not silent:
            return ()
        message = " ".join(each.message for each in silent[:_NAMED])
        if len(silent) > _NAMED:
            message += f" No reply from {counted(len(silent) - _NAMED, 'other address', 'other addresses')} either."
        frames = tuple(sorted(frame for each in silent for frame in each.frames)[:EVIDENCE])
        advice = (
            "Check the cable and the state of the port by which the path leaves the last known node, and whether "
            "the node behind it is up. `ibwire topology` lists every such query, and draws the fabric."
        )
        count = sum(each.count for each in silent)
        return (Diagnosis("mad.unanswered", "warning", message, count, frames, advice),)
