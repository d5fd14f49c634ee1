"""Keeps the capsules, and the tracker's output from the first capsule on, until the connections are known."""

from collections.abc import Sequence

import numpy as np

from ibwire.analysis.annotations.log import Scratch
from ibwire.analysis.storage.capsules import BUFFER_COLUMNS, CAPSULE_COLUMNS, Capsules, Kind, Refusal
from ibwire.analysis.storage.spool import Spool
from ibwire.findings.evidence import FrameSet
from ibwire.headers import Opcode
from ibwire.table.columns import Records
from ibwire.transport import events, opcodes
from ibwire.transport.engine import Flow
from ibwire.transport.events import Cause
from ibwire.transport.rows import Burst

_COPIED = ("flow", "number", "opcode", "psn", "length", "last_frame", "start", "latency", "status", "va", "r_key")
# `order` is its place in the capture. `end` is the time of its last packet; `done` that of its ACK, if it was resent.
_MESSAGE_COLUMNS = ("order", *_COPIED, "end", "done", "is_resent")
_ROUND_COLUMNS = ("at", "flow", "cause", "wait", "time", "frame")
_MAX_REFUSALS = 1 << 16
_KIND = opcodes.OPERATION_MASK | opcodes.STARTS | opcodes.IS_RELIABLE | opcodes.IS_RESPONSE
_FIRST_SEND = opcodes.OPCODE_FLAGS[Opcode.RC_SEND_FIRST] & _KIND


class StorageLog:
    """It does nothing until a capsule has come. A capsule must be added before the tracker is given its packet."""

    def __init__(self, size: int, scratch: Scratch, *, has_taps: bool) -> None:
        """About `size` rows of each kind are in memory. With several taps, frames are not in order of time."""
        self.size, self.scratch, self._order = size, scratch, "start" if has_taps else "number"
        self.capsules, self.buffers, self.messages, self.rounds, self.naks = self.spools = [
            Spool(names, size, scratch)
            for names in (CAPSULE_COLUMNS, BUFFER_COLUMNS, _MESSAGE_COLUMNS, _ROUND_COLUMNS, ("resend_frame", "frame"))
        ]
        # The frames that follow PSNs which the capture lacks; and the flows whose last PSNs it lacks.
        self.after_gaps, self.cut_flows = FrameSet(), list[int]()
        self.refusals: list[Refusal] = []
        # Of the RC SENDs before the first capsule, which may be storage that was not recognised.
        self.has_sends = self.has_cut_sends = False

    @property
    def is_used(self) -> bool:
        return bool(self.capsules.count or self.refusals)

    def add_capsules(self, found: Capsules | None, records: Records) -> None:
        """Add those of a batch, whose packets are `records`."""
        if not self.capsules.count and len(sends := records["flags"][records["flags"] & _KIND == _FIRST_SEND]):
            self.has_sends = True
            self.has_cut_sends |= not (sends & (opcodes.GOOD_ICRC | opcodes.BAD_ICRC)).all()
        # Any WRITE may look like the body of a reply.
        if found and (self.is_used or found.refusals or (found.capsules["kind"] != Kind.BODY).any()):
            self.capsules.add(found.capsules)
            self.buffers.add(found.buffers)
            self.refusals += found.refusals[: _MAX_REFUSALS - len(self.refusals)]

    def add(self, messages: Records, bursts: Records, new: Sequence[events.Event]) -> None:
        """Add what the tracker has put out."""
        if not self.capsules.count:
            return
        # Each message ends one burst, in the same order.
        last = np.flatnonzero(bursts["messages"])
        end, is_resent = bursts["end"][last], bursts["flags"][last] & Burst.IS_RESENT != 0
        times = {"end": end, "done": np.where(is_resent, bursts["done"][last], end), "is_resent": is_resent}
        self.messages.add({"order": messages[self._order]} | {name: messages[name] for name in _COPIED} | times)
        rounds = [each for each in new if type(each) is events.Resend and each.cause != Cause.SPURIOUS]
        naks = [each for each in new if type(each) is events.Nak]
        for spool, kind, some in ((self.rounds, events.Resend, rounds), (self.naks, events.Nak, naks)):
            spool.add(dict(zip(kind._fields, np.array(some, np.int64).reshape(-1, len(kind._fields)).T, strict=True)))
        # A READ that lacks only responses is before and after its own gap.
        self.after_gaps.update(
            each.frame for each in new if type(each) is events.Gap and each.before_frame != each.frame
        )

    def close(self, flow: Flow) -> None:
        """Add a connection that has ended."""
        if self.capsules.count:
            flows = filter(None, (flow, flow.partner))
            self.cut_flows += [each.id for each in flows if each.ack and each.acknowledged > each.retired_psn]
