"""Go-back-N on PSNs alone, for the endpoint and the simulator. These PSNs never wrap, and the caller keeps the time."""

from typing import Literal

from ibwire.transport.psn_and_opcodes import PSN_MODULUS

# "gap" is the first packet past a missing one, which gets a NAK. Those that follow are "discarded" without one.
Arrival = Literal["expected", "duplicate", "gap", "discarded"]


def unwrap_psn(psn: int, near: int) -> int:
    """Return the number that is closest to `near` and has the 24 bits of `psn`. Half way round counts as behind."""
    half = PSN_MODULUS // 2
    return near + (psn - near + half) % PSN_MODULUS - half


class SendWindow:
    """A requester's PSNs. Those below `acked` are acknowledged, below `sent` sent at least once, below `posted` queued.

    `next` is the one to send next, which is below `sent` during a retransmission.
    """

    __slots__ = ("acked", "next", "posted", "sent")

    def __init__(self, psn: int = 0) -> None:
        self.acked = self.next = self.sent = self.posted = psn

    def take(self, count: int = 1) -> int:
        """Return the next PSN to send, and move past `count` PSNs."""
        psn = self.next
        self.next = psn + count
        if self.next > self.sent:
            self.sent = self.next
        return psn

    def acknowledge(self, end: int) -> bool:
        """Acknowledge all PSNs below `end`, so that none is sent again. Return whether any was outstanding."""
        if end <= self.acked:
            return False
        self.acked = end
        if end > self.next:
            self.next = end
        return True

    def go_back(self) -> None:
        """Send everything again from the first unacknowledged PSN."""
        self.next = self.acked


class ReceiveWindow:
    """A responder's expected PSN, and whether it has asked for that PSN with a NAK."""

    __slots__ = ("expected", "has_sent_nak")

    def __init__(self, psn: int = 0) -> None:
        self.expected, self.has_sent_nak = psn, False

    def classify(self, psn: int) -> Arrival:
        """Return what an arriving packet is. The caller must answer a "gap" with a NAK."""
        if psn == self.expected:
            return "expected"
        if psn < self.expected:
            return "duplicate"
        if self.has_sent_nak:
            return "discarded"
        self.has_sent_nak = True
        return "gap"

    def accept(self, count: int = 1) -> None:
        """Move past the `count` PSNs of the expected packet."""
        self.expected += count
        self.has_sent_nak = False
