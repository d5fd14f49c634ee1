"""Why a gateway does not forward a packet."""

from typing import Literal

from ibwire.errors import Error

Reason = Literal["not-ip", "bad-crc", "malformed", "cut", "incomplete", "resent", "too-big", "expired"]

# Each goes after "a packet" or "3 frames".
WORDS: dict[Reason, str] = {
    "not-ip": "with no IP or ARP to forward",
    "bad-crc": "with a bad ICRC or VCRC",
    "malformed": "with a wrong length or version in a header",
    "cut": "cut inside the IP header, ARP or neighbour discovery",
    "incomplete": "of a message that lacks packets",
    "resent": "sent before",
    "too-big": "with more IP than the MTU allows",
    "expired": "whose TTL or hop limit ran out",
}


class DroppedError(Error):
    """A gateway would not forward this packet. `reason` is a word for programs to match."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"cannot forward a packet {WORDS[self.reason]}"
