"""How long a finding must stand before it is given, because later packets could take it back."""

from ibwire.analysis.watch.clock import SECOND
from ibwire.findings.catalogue import list_entries

# A packet shows it. The wait is for the few that are in flight, such as one that was only overtaken.
PROMPT_NS = SECOND // 10
# A silence shows it, or the answer to a resend. The rule has had a wait of its own by then.
SILENCE_NS = 2 * SECOND
# It compares connections, or says that something is absent.
DEFAULT_NS = 30 * SECOND

_PROMPT = (
    "loss.nak", "loss.read_response", "reorder.nak", "nak.", "mtu.mismatch", "cm.reject", "cm.timeout", "cm.slow",
    "cm.retried", "psn.wrong", "rule.", "io.failed", "io.refused", "pause.storm", "pause.mutual", "credit.exceeded",
    "capture.dropped", "capture.cut", "capture.unread", "capture.unexamined", "capture.other_port", "gateway.failover",
)  # fmt: skip
_SILENCE = (
    "job.hang", "request.unanswered", "peer.silent", "nak.rnr_exhausted", "cm.unanswered", "flow.stall", "loss.timeout",
    "resend.spurious", "io.", "pause.time", "rule.unanswered", "rule.response_missing", "mad.unanswered",
)  # fmt: skip
_WAITS = dict.fromkeys(_PROMPT, PROMPT_NS) | dict.fromkeys(_SILENCE, SILENCE_NS)
# Each of these may hold for a moment of whatever is in flight, so it must stand for the same packet throughout.
OF_ONE_PACKET = ("request.unanswered", "peer.silent", "nak.rnr_exhausted", "psn.gap", "io.incomplete", "cm.unanswered")


def get_wait(code: str) -> int:
    """Return a code's wait in nanoseconds."""
    default = PROMPT_NS if list_entries()[code].subject == "packets" else DEFAULT_NS
    return _WAITS.get(code) or _WAITS.get(code.partition(".")[0] + ".", default)
