"""Sorts the tracker's events by the finding that each is a case of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from ibwire.analysis.arrays import NONE, Columns, sum_by_group
from ibwire.analysis.connections.cases import Cases
from ibwire.analysis.connections.drops import Drops
from ibwire.analysis.connections.ends import Ends
from ibwire.findings.evidence import FrameSet, to_frame_set
from ibwire.headers import AETH, NakCode, Service, rnr_wait_ns
from ibwire.table.columns import Bools, Ints, Records
from ibwire.transport import events, opcodes
from ibwire.transport.events import Cause, Event, PsnError
from ibwire.transport.recovery import RESPONSE_TIMEOUT_NS, RESPONSE_WAITS
from ibwire.transport.rules.faults import list_faults

# These are no findings, but are kept as findings are: the lost PSNs, the rounds of resends, and the NAKs.
LOST_PSNS, RESENDS, NAKS = "lost", "resends", "naks"
RELIABLE = (Service.RC, Service.XRC)

_FATAL = {
    NakCode.INVALID_REQUEST: "nak.invalid_request",
    NakCode.REMOTE_ACCESS_ERROR: "nak.remote_access",
    NakCode.REMOTE_OPERATIONAL_ERROR: "nak.remote_operational",
}
FATAL_NAKS = [*_FATAL.values(), "nak.other"]
_WITHOUT_A_NAK = {
    Cause.TIMEOUT: "loss.timeout",
    Cause.SILENCE: "peer.silent",
    Cause.SPURIOUS: "resend.spurious",
    Cause.MISSING_RESPONSE: "loss.read_response",
    Cause.UNKNOWN: "resend.unexplained",
}
# The codes whose evidence a round of resends is. After a sequence NAK, that is told by the NAK's event.
_ROUND_CODES = {cause: [code] for cause, code in _WITHOUT_A_NAK.items()}
_ROUND_CODES |= {Cause.RNR_NAK: ["nak.rnr"], Cause.FATAL_NAK: FATAL_NAKS}
# The codes that `finish` and the collector make of other codes' events.
SOURCES = {
    "mtu.mismatch": ["nak.invalid_request"],
    "capture.gap": ["capture.gap", "psn.gap"],
    "reorder.seen": ["reorder.seen", "late responses"],
    "nak.rnr_exhausted": ["nak.rnr_exhausted", "nak.rnr"],
}
_OPCODE_FLAGS, _SYNDROME_FLAGS = np.asarray(opcodes.OPCODE_FLAGS), np.array(opcodes.SYNDROME_FLAGS)
_CODES = np.array([AETH(syndrome).code for syndrome in range(len(_SYNDROME_FLAGS))])
_RNR_WAITS_NS = np.array(list(map(rnr_wait_ns, _CODES.tolist())))
# Events are converted to arrays this many at a time.
_AT_ONCE = 1 << 13


class SymptomLog:
    """Keeps the cases of each finding by flow; and with `keeps_frames`, all their frames by code."""

    def __init__(self, drops: Drops, *, keeps_frames: bool) -> None:
        self._drops, self._keeps_frames = drops, keeps_frames
        # Those of the events, and the first frames of the rounds of resends that they led to.
        self.frames, self.rounds = (defaultdict[str, FrameSet](FrameSet) for _ in range(2))
        self._events: list[Event] = []
        self._cases: dict[str, list[Cases]] = defaultdict(list)

    def add(self, new: Iterable[Event]) -> None:
        self._events += new
        if len(self._events) >= _AT_ONCE:
            self._convert()

    def _convert(self) -> None:
        by_type: dict[Any, list[Event]] = defaultdict(list)
        for event in self._events:
            by_type[type(event)].append(event)
        self._events = []
        for kind, some in by_type.items():
            matrix: Ints = np.fromiter(chain.from_iterable(some), np.int64).reshape(len(some), -1)
            columns = dict(zip(kind._fields, matrix.T, strict=True))
            flow = columns.pop("flow")
            if self._keeps_frames and kind is events.Resend:
                self._keep_rounds(columns)
            for code, keep, own in _classify(kind, columns, self._drops):
                if len(rows := np.flatnonzero(np.broadcast_to(keep, flow.shape))):
                    parts, kept = self._cases[code], {name: each[rows] for name, each in own.items()}
                    parts.append(Cases.collect(code, flow[rows], **kept))
                    if self._keeps_frames:
                        self._keep_frames(code, kept)
                    # Merged as a binary counter carries, so that each is copied only a few times.
                    while len(parts) > 1 and 2 * len(parts[-1].example_direction) > len(parts[-2].example_direction):
                        parts[-2:] = [Cases.merge(parts[-2:])]

    def _keep_rounds(self, resends: Columns) -> None:
        causes, frames = resends["cause"], resends["frame"]
        # Where the lost packet never passed the tap, this is the one that showed the gap.
        self.frames["loss.nak"] |= to_frame_set(resends["sent_frame"][causes == Cause.SEQUENCE_NAK])
        for cause, codes in _ROUND_CODES.items():
            for code in codes:
                self.rounds[code] |= to_frame_set(frames[causes == cause])

    def _keep_frames(self, code: str, columns: Columns) -> None:
        for name in (name for name in columns if name.endswith("frame")):
            self.frames[code] |= (frames := to_frame_set(columns[name][columns[name] != NONE]))
            if name == "resend_frame":
                self.rounds[code] |= frames

    def list_flows_to_keep(self) -> Ints:
        """Return the flows whose responses show something even if they are to no known QP: a NAK, or a broken rule."""
        self._convert()
        kept = (
            each for code, parts in self._cases.items() if code == NAKS or code.startswith("rule.") for each in parts
        )
        return np.concatenate([np.zeros(0, np.int64), *(each.direction for each in kept)])

    def finish(self, ends: Ends) -> dict[str, Cases]:
        """Return the cases by code and direction, as far as they can be judged without other connections."""
        self._convert()
        rows, found = ends.rows, dict[str, Cases]()
        while self._cases:
            code, parts = self._cases.popitem()
            found[code] = Cases.merge(parts).map_directions(ends.directions)
        if copies := found.get("capture.duplicate"):
            found[copies.code] = copies._replace(times=np.maximum(rows["copies"][copies.direction], copies.times))
        if refusals := found.get("nak.invalid_request"):
            found["mtu.mismatch"] = refusals.select(_has_other_mtu(refusals, rows), "mtu.mismatch")
        # A gap that nothing acknowledges is the tap's too, if others are.
        if (gaps := found.get("psn.gap")) and (missed := found.get("capture.gap")):
            found[gaps.code] = gaps.select(~np.isin(gaps.direction >> 1, missed.direction >> 1))
        late = [found.pop(code) for code in ("reorder.seen", "late responses") if code in found]
        if late:
            found["reorder.seen"] = _merge_overtaken(late, rows)
        return {code: cases for code, cases in found.items() if len(cases.direction)}


def _classify(kind: type, columns: Columns, drops: Drops) -> Iterator[tuple[str, Bools | bool, Columns]]:
    """Yield each code that some of these events have, which those are, and the columns to keep."""

    def pick(names: str) -> Columns:
        return {name: columns[name] for name in names.split()}

    match kind:
        case events.Resend:
            cause = columns.pop("cause")
            is_stall = cause == Cause.RNR_NAK
            is_loss = ~is_stall & (cause != Cause.SPURIOUS) & (cause != Cause.FATAL_NAK)
            times = {"lost": columns["time"] * is_loss, "stalled": columns["time"] * is_stall, "stalls": is_stall}
            yield RESENDS, True, pick("packets bytes") | times
            yield from ((code, cause == each, columns) for each, code in _WITHOUT_A_NAK.items())
        case events.Nak:
            is_rnr, is_late = (
                _SYNDROME_FLAGS[columns["syndrome"]] & opcodes.IS_RNR_NAK != 0,
                columns["was_overtaken"] == 1,
            )
            yield NAKS, True, {"rnr": is_rnr, "sequence": ~is_rnr}
            own = pick("psn frame sent_frame resend_frame packets bytes time was_trimmed was_damaged was_missing")
            own |= pick("is_selective") | {"was_seen": columns["sent_frame"] != NONE}
            is_sequence = ~is_rnr & (columns["is_broken"] == 0)
            yield from (("loss.nak", is_sequence & ~is_late, own), ("reorder.nak", is_sequence & is_late, own))
            yield (
                "nak.rnr",
                is_rnr,
                pick("psn frame is_open packets bytes time") | {"code": _CODES[columns["syndrome"]]},
            )
            patience = RESPONSE_TIMEOUT_NS + RESPONSE_WAITS * _RNR_WAITS_NS[columns["syndrome"]]
            has_given_up = is_rnr & (columns["is_open"] == 1) & (columns["silence"] > patience)
            yield "nak.rnr_exhausted", has_given_up, pick("psn frame") | {"wait": columns["silence"]}
        case events.Refusal:
            code = columns["code"] = _CODES[columns.pop("syndrome")]
            yield NAKS, True, dict.fromkeys(("rnr", "sequence"), 0 * code)
            yield from ((name, code == each, columns) for each, name in _FATAL.items())
            yield "nak.other", ~np.isin(code, list(_FATAL)), columns
        case events.Gap:
            dropped = np.minimum(columns["packets"], drops.count_between(columns["before_frame"], columns["frame"]))
            own, is_acknowledged = (
                pick("psn frame answer_frame packets") | {"dropped": dropped},
                columns["answer_frame"] != NONE,
            )
            yield from (
                ("capture.gap", is_acknowledged, own),
                ("psn.gap", ~is_acknowledged & (columns["was_naked"] == 0), own),
            )
        case events.Overtaken:
            is_response = columns.pop("is_response") == 1
            yield from (("reorder.seen", ~is_response, columns), ("late responses", is_response, columns))
        case events.WrongPsn:
            is_announced = columns["kind"] == PsnError.NOT_ANNOUNCED
            yield from (("psn.unexpected", is_announced, columns), ("psn.wrong", ~is_announced, columns))
        case events.Violation:
            codes = np.array([code for code, _ in list_faults()])[columns["fault"]]
            yield from ((code, codes == code, columns) for code in np.unique(codes).tolist())
        case events.Copy:
            yield "capture.duplicate", True, columns
        case events.Unanswered:
            yield "request.unanswered", True, columns
        case events.Lost:
            yield LOST_PSNS, True, columns


def _has_other_mtu(refusals: Cases, ends: Records) -> Bools:
    """A responder refuses the first packet of a message at once, if that is no MTU by its own count."""
    responders, size = ends[refusals.direction ^ 1], refusals.get_first("first_size")
    known = np.maximum(responders["mtu"], responders["agreed_mtu"])
    is_segment = _OPCODE_FLAGS[refusals.get_first("opcode")] & opcodes.ENDS == 0
    misfits = np.where(is_segment, responders["mtu"] != size, (known > 0) & (size > known))
    result: Bools = (refusals.get_first("is_at_start") == 1) & misfits & (responders["agreed_mtu"] != size)
    return result


def _merge_overtaken(parts: list[Cases], ends: Records) -> Cases:
    """Return the late packets by their sender. Only a flow's first few are events, so the rest are added here."""
    rest = ends["overtaken"] - sum(sum_by_group(each.direction, len(ends), each.times) for each in parts)
    merged = []
    for cases in parts:
        cases = cases._replace(times=cases.times + np.maximum(rest[cases.direction], 0))
        rest[cases.direction] = 0
        merged.append(cases.map_directions(np.arange(len(ends)) ^ (cases.code != "reorder.seen")))
    return Cases.merge(merged)._replace(code="reorder.seen")
