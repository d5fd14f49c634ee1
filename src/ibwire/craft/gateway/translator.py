"""A whole capture across the gateway: addresses are made up, messages joined, and what is left out counted."""

from collections import Counter
from collections.abc import Iterable

from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Packet
from ibwire.craft import Message
from ibwire.craft.gateway.addresses import Addresses, link_address_of, p_key_of
from ibwire.craft.gateway.datagrams import datagram_in, datagram_of, is_connected_send, require_intact
from ibwire.craft.gateway.dropped import DroppedError, Reason
from ibwire.craft.gateway.ends import Ends, ends_on_link, mac_for
from ibwire.craft.gateway.forwarding import IPOIB_MTU, checked_ipoib_mtu, crossed, framed, ipoib_group, is_group, sent
from ibwire.craft.gateway.neighbours import MAC_SIZE, Mention
from ibwire.errors import EncodeError
from ibwire.headers import LRH, Ethernet
from ibwire.headers.host import LINK_ADDRESS_SIZE
from ibwire.transport.reassembly import Reassembler, received
from ibwire.transport.segments import PSNS

# Each target, with the links that are there already.
TARGETS = {"ethernet": ("ethernet",), "ipoib": ("infiniband", "flow-control")}
# For messages that wait for a resend. One of IPoIB has at most 64 KB.
_MAX_HELD = 1 << 26


class Translator:
    """Translates to "ethernet" or "ipoib". Call it with each packet or frame in turn, and then call `finish`.

    It returns the packet on the other link, or None for one that is left out or whose message has not ended.
    `mtu` is the largest IP packet: by default 2044 on IPoIB, and any on Ethernet.
    """

    def __init__(self, to: str, *, mtu: int | None = None, decrement_ttl: bool = False) -> None:
        if to not in TARGETS:
            raise EncodeError(f"a gateway translates to {' or '.join(TARGETS)}, not {to!r}")
        self._to, self._decrement_ttl = to, decrement_ttl
        self._mtu = checked_ipoib_mtu(IPOIB_MTU if mtu is None else mtu) if to == "ipoib" else mtu
        self._known, self._psns = Addresses(), Counter[bytes]()
        self._dropped = Counter[Reason]()
        # How many SENDs the reassembler was given, and how many of those it has given back in messages.
        self._messages, self._fed, self._joined = Reassembler(), 0, 0

    def __call__(self, packet: Packet | Frame) -> DecodedPacket | None:
        packet = received(packet)
        if packet.link in TARGETS[self._to]:
            return packet
        message = None
        try:
            if is_connected_send(packet) and not (message := self._message_ended_by(packet)):
                return None
            datagram = datagram_in(message) if message else datagram_of(packet)
            ends = ends_on_link(packet, datagram, self._known)
            new = self._on_ipoib(datagram, ends) if self._to == "ipoib" else self._on_ethernet(datagram, ends)
        except DroppedError as error:
            self._dropped[error.reason] += len(message.frames) if message else 1
            return None
        return packet._with_bytes(bytes(new), new.link, new.wire_length)

    def finish(self) -> dict[Reason, int]:
        """Give up on unfinished messages, and say how many packets were left out for each reason."""
        self._give_up(self._messages.shrink(0))
        self._dropped["resent"] = self._fed - self._joined
        return dict(+self._dropped)

    def _message_ended_by(self, packet: DecodedPacket) -> Message | None:
        require_intact(packet)
        self._fed += 1
        ended = list(self._messages.feed(packet, self._fed))
        self._joined += sum(len(message.frames) for message in ended)
        self._give_up(self._messages.shrink(_MAX_HELD))
        return ended[0] if ended else None

    def _give_up(self, messages: Iterable[Message]) -> None:
        count = sum(len(message.frames) for message in messages)
        self._dropped["incomplete"] += count
        self._joined += count

    def _on_ethernet(self, datagram: DecodedPacket, ends: Ends) -> DecodedPacket:
        datagram = crossed(
            datagram, lambda mention: mac_for(mention, ends, self._known), MAC_SIZE, self._mtu, self._decrement_ttl
        )
        return framed(datagram, Ethernet(src=ends.src.hex(":"), dst=ends.dst.hex(":")), ends.vlan)

    def _on_ipoib(self, datagram: DecodedPacket, ends: Ends) -> DecodedPacket:
        known, p_key = self._known, p_key_of(ends.vlan)

        def rename(mention: Mention) -> bytes:
            mac = mac_for(mention, ends, known)
            return (ipoib_group(datagram, p_key) if is_group(mac) else link_address_of(mac)).packed

        new = crossed(datagram, rename, LINK_ADDRESS_SIZE, self._mtu, self._decrement_ttl)
        dst = ipoib_group(datagram, p_key) if is_group(ends.dst) else link_address_of(ends.dst)
        lrh = LRH(
            slid=known.lid(ends.src), dlid=known.group_lid(dst.gid) if is_group(ends.dst) else known.lid(ends.dst)
        )
        psn = self._psns[ends.src] % PSNS
        self._psns[ends.src] += 1
        return sent(new, lrh, link_address_of(ends.src), dst, p_key=p_key, psn=psn)
