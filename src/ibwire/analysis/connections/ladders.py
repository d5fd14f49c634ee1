"""The ladder diagrams of the selected connections."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, find_run_starts, rank_in_run
from ibwire.analysis.connections.ends import Ends
from ibwire.analysis.report import Step
from ibwire.headers import AETH
from ibwire.headers.extensions import format_syndrome
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport import events
from ibwire.transport.events import Cause, Event
from ibwire.transport.opcodes import get_operation
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.rows import Status

MAX_LADDERS = 4
# Of messages, and again of what went wrong.
MAX_STEPS = 10_000

_CAUSES = {
    Cause.SEQUENCE_NAK: "after a NAK",
    Cause.RNR_NAK: "after an RNR NAK",
    Cause.FATAL_NAK: "after a fatal NAK",
    Cause.TIMEOUT: "after a timeout",
    Cause.SILENCE: "with no answer",
    Cause.SPURIOUS: "though nothing was lost",
    Cause.MISSING_RESPONSE: "for a missing response",
    Cause.UNKNOWN: "for no cause that shows",
}
Trouble = events.Resend | events.Nak | events.Refusal | events.Gap


class LadderLog:
    """Keeps the first messages and events of the flows that may yet have a ladder."""

    def __init__(self) -> None:
        self._messages: list[Records] = []
        self._trouble: dict[int, list[Trouble]] = defaultdict(list)
        self._dropped = np.zeros(0, np.int64)
        self.size = 0

    def add(self, messages: Records, new: Iterable[Event]) -> None:
        self._messages.append(messages[~np.isin(messages["flow"], self._dropped)])
        self.size += len(self._messages[-1])
        for event in new:
            if isinstance(event, Trouble) and len(own := self._trouble[event.flow]) < 2 * MAX_STEPS:
                own.append(event)
                self.size += 1

    def drop(self, flows: Ints) -> None:
        """Forget these flows, and any flow's later messages."""
        self._dropped = np.union1d(self._dropped, flows)
        messages = np.concatenate(self._messages)
        messages = messages[argsort_groups(messages["flow"])]
        self._messages = [
            messages[(rank_in_run(find_run_starts(messages["flow"])) < MAX_STEPS) & ~np.isin(messages["flow"], flows)]
        ]
        for flow in np.intersect1d(list(self._trouble), self._dropped).tolist():
            del self._trouble[flow]
        self.size = len(self._messages[0]) + sum(map(len, self._trouble.values()))

    def finish(self, ends: Ends, is_selected: Bools) -> dict[int, tuple[Step, ...]]:
        """Return the ladders by connection, of the earliest selected ones that have a message."""
        self.drop(self._dropped[:0])
        messages = self._messages[0][np.argsort(self._messages[0]["first_frame"], kind="stable")]
        directions = ends.message_directions[messages["flow"]]
        is_wanted = np.append(is_selected, False)[directions >> 1]
        ladders = {}
        for connection in list(dict.fromkeys((directions[is_wanted] >> 1).tolist()))[:MAX_LADDERS]:
            rows = np.flatnonzero(directions >> 1 == connection)
            sent = [describe_message(messages[row], int(directions[row]) & 1) for row in rows.tolist()]
            flows = np.flatnonzero(ends.directions[:-1] >> 1 == connection).tolist()
            trouble = [
                describe_event(each, int(ends.directions[flow]) & 1) for flow in flows for each in self._trouble[flow]
            ]
            ladders[connection] = tuple(sort_steps(sort_steps(sent)[:MAX_STEPS] + sort_steps(trouble)[:MAX_STEPS]))
        return ladders


def sort_steps(steps: list[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: (step.time_ns, step.frame, step.kind != "gap"))


def describe_message(row: np.void, sender: int) -> Step:
    frame, time, opcode, psn, packets, size, latency, status = (
        int(row[name]) for name in ("first_frame", "start", "opcode", "psn", "packets", "bytes", "latency", "status")
    )
    notes = ["not acknowledged"] * (
        status & (Status.AWAITS_ANSWER | Status.IS_ANSWERED | Status.HAS_GAP) == Status.AWAITS_ANSWER
    )
    notes += ["partly captured"] * bool(status & Status.HAS_GAP or not status & Status.HAS_START)
    took = None if latency == NONE else latency
    return Step(frame, time, sender, get_operation(opcode), psn % PSN_MODULUS, packets, size, took, ", ".join(notes))


def describe_event(event: Trouble, requester: int) -> Step:
    if isinstance(event, events.Resend):
        note = _CAUSES[event.cause] + ", selectively" * event.is_selective
        return Step(event.frame, event.at, requester, "resend", event.psn, event.packets, event.bytes, None, note)
    if isinstance(event, events.Gap):
        return Step(event.frame, event.at, requester, "gap", event.psn, event.packets, 0, None, "missing here")
    aeth = AETH(event.syndrome)
    kind, note = format_syndrome(aeth.kind, aeth.code).split(", ")
    return Step(event.frame, event.at, requester ^ 1, kind, event.psn, 1, 0, None, note)
