"""How long a finding must stand before it is given, because later packets could take it back."""

from ibwire.analysis.watch.clock import SECOND
from ibwire.findings.catalogue import list_entries

# A packet shows it. The wait is for the few that are in flight, such as one that was only overtaken.
PROMPT_NS = SECOND // 10
# A silence shows it. The rule has had a wait of its own by then.
SILENCE_NS = 2 * SECOND
# It compares connections or times, or may still turn out to be another finding.
LONG_NS = 30 * SECOND

# These are codes, or their starts up to the dot.
_PROMPT = (
    "loss.", "reorder.nak", "nak.", "mtu.mismatch", "mac.zero", "cm.reject", "cm.timeout", "cm.slow", "cm.retried",
    "psn.wrong", "psn.unexpected", "rule.", "io.failed", "io.refused", "pause.storm", "pause.mutual", "credit.exceeded",
    "capture.", "ecn.marked", "gateway.failover",
)  # fmt: skip
_SILENCE = (
    "job.hang", "request.unanswered", "peer.silent", "nak.rnr_exhausted", "cm.unanswered", "flow.stall", "io.",
    "resend.spurious", "pause.time", "rule.unanswered", "rule.response_missing", "mad.unanswered", "capture.gap",
)  # fmt: skip
_WAITS = dict.fromkeys(_PROMPT, PROMPT_NS) | dict.fromkeys(_SILENCE, SILENCE_NS)
# Most of what is only `info` says that something is absent or in doubt, and is not certain before the end. But these:
_NOTES = (
    "capture.dropped", "capture.gap", "capture.cut", "capture.unread", "capture.unexamined", "capture.other_port",
    "ecn.marked",
)  # fmt: skip
# Each of these may hold for a moment of whatever is in flight, so it must stand for the same packet throughout.
OF_ONE_PACKET = (
    "request.unanswered", "peer.silent", "nak.rnr_exhausted", "io.incomplete", "io.keep_alive", "cm.unanswered",
    "mad.unanswered", "gateway.unanswered", "rule.unanswered", "rule.response_missing", "psn.gap",
)  # fmt: skip


def get_wait(code: str, *, is_info: bool, is_open: bool) -> int | None:
    """Return a finding's wait in nanoseconds, or None if it waits for the end. An open one may become another."""
    if is_info and code not in _NOTES:
        return None
    if is_open:
        return LONG_NS
    default = PROMPT_NS if list_entries()[code].subject == "packets" else LONG_NS
    return _WAITS.get(code) or _WAITS.get(code.partition(".")[0] + ".", default)
