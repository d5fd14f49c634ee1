"""Which senders of pause frames are the two ends of one link."""

from collections import defaultdict
from collections.abc import Iterable

from ibwire.analysis.links.events import AddressSample

# A capture port and a MAC address.
Sender = tuple[int, int]

_MAX_WAYS = 1 << 14


class Wiring:
    """Learns from a sample of the frames who talks to whom, on which capture port."""

    def __init__(self) -> None:
        self._ways: set[tuple[int, int, int]] = set()

    def add(self, sample: AddressSample) -> None:
        if len(self._ways) < _MAX_WAYS:
            self._ways.update(zip(*(column.tolist() for column in sample[1:]), strict=True))

    def _find_two_way_ports(self) -> set[int]:
        return {port for port, src, dst in self._ways if (port, dst, src) in self._ways}

    def _find_split_ports(self) -> set[int]:
        """Return the ports that have one direction of a link, whose other is on `port ^ 1`."""
        ways, two_way = self._ways, self._find_two_way_ports()
        answered = {port for port, src, dst in ways if (port ^ 1, dst, src) in ways}
        return {port for port in answered if two_way.isdisjoint((port, port ^ 1))}

    def find_facing_ports(self, ports: Iterable[int]) -> dict[int, int]:
        """Return for each port the one with the traffic that its pauses stop. One way of a link may have only those."""
        split, used = self._find_split_ports(), {way[0] for way in self._ways}
        one_way = used - self._find_two_way_ports()
        return {port: port ^ (port in split or (port not in used and port ^ 1 in one_way)) for port in ports}

    def find_peers(self, senders: Iterable[Sender]) -> dict[Sender, Sender]:
        """Return the other end of each sender's link, where the capture has it."""
        split, links = self._find_split_ports(), defaultdict[int, list[Sender]](list)
        for port, mac in sorted(set(senders)):
            links[port & ~1 if port in split else port].append((port, mac))
        pairs = {way[1:] for way in self._ways}
        talkers, peers = {mac for pair in pairs for mac in pair}, dict[Sender, Sender]()
        # More than two are on a mirror of several links. So are two that talk only to others.
        for one, other in (ends for ends in links.values() if len(ends) == 2):
            macs = one[1], other[1]
            are_strangers = talkers.issuperset(macs) and pairs.isdisjoint((macs, macs[::-1]))
            if one[1] != other[1] and not are_strangers and (one[0] in split) == (one[0] != other[0]):
                peers |= {one: other, other: one}
        return peers
