"""A case: what is given to a target, and what is wrong with it."""

from typing import NamedTuple

from ibwire.codec.packet import Packet

UNMUTATED = "none"


class Case(NamedTuple):
    """One packet, or a conversation."""

    packets: tuple[Packet, ...]
    mutator: str = UNMUTATED
    description: str = "well formed"
    # The code that `check` gives the packet; None if it is legal, or if what `check` says depends on more.
    finding: str | None = None

    @property
    def packet(self) -> Packet:
        return self.packets[0]
