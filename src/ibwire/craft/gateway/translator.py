"""Translation of a whole capture between IPoIB and Ethernet, with generated addresses for the other link."""

from collections import Counter
from collections.abc import Hashable, Iterable
from ipaddress import IPv4Address, ip_address
from typing import NamedTuple

from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Packet
from ibwire.craft.conversion import ASSIGNABLE_LIDS, decode_lid_mac, encode_lid_mac, pack_mac
from ibwire.craft.gateway import datagrams, forwarding
from ibwire.craft.gateway.datagrams import MAC_SIZE, DroppedError, DropReason, EmbeddedAddress
from ibwire.craft.gateway.forwarding import BROADCAST_MAC, DEFAULT_P_KEY, IPOIB_MTU, is_group_mac
from ibwire.errors import EncodeError
from ibwire.headers import ARP, LRH, VLAN, Ethernet, IPoIBCapture, IPv4, LinuxSLL, LinuxSLL2
from ibwire.headers.ethernet import PacketType
from ibwire.headers.host import ETHERNET_HARDWARE, LINK_ADDRESS_SIZE
from ibwire.transport.message import Message
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.transport.reassembly import Reassembler, received
from ibwire.values import GID, GUID, LID, MULTICAST_LIDS, LinkAddress, PKey

# Each value of `to`, with the links whose packets need no translation.
TARGET_LINKS = {"ethernet": ("ethernet",), "ipoib": ("infiniband", "flow-control")}
# The memory for messages that wait for a retransmission. An IPoIB message has at most 64 KB.
_MAX_PENDING_BYTES = 1 << 26
# Hosts with neither a MAC nor a LID get the MACs after this one.
_GENERATED_MAC_BASE = 0x02_00_01_00_00_00
_IPOIB_QPN = 0x48
_VLAN_IDS = range(1, 4095)
_LIMITED_BROADCAST = IPv4Address("255.255.255.255")
_ARP_REQUEST = 1


class _FrameAddresses(NamedTuple):
    """A packet's source MAC, destination MAC and VLAN, whatever link it was captured on."""

    src: bytes
    dst: bytes
    vlan: int | None


class Translator:
    """A gateway to "ethernet" or "ipoib" for a whole capture. Call it with each packet or frame, then call `finish`.

    A call returns the packet on the other link, or None if the packet is dropped or its message has not ended.
    `mtu` is the largest IP packet in bytes: by default 2044 on IPoIB, and unlimited on Ethernet.
    """

    def __init__(self, to: str, *, mtu: int | None = None, decrement_ttl: bool = False) -> None:
        if to not in TARGET_LINKS:
            raise EncodeError(f"a gateway translates to {' or '.join(TARGET_LINKS)}, not {to!r}")
        self._to, self._decrement_ttl = to, decrement_ttl
        self._mtu = forwarding.check_ipoib_mtu(IPOIB_MTU if mtu is None else mtu) if to == "ipoib" else mtu
        self._addresses, self._next_psns = _AddressTable(), Counter[bytes]()
        self._dropped = Counter[DropReason]()
        self._reassembler = Reassembler(_MAX_PENDING_BYTES, looks_ahead=False)
        # SEND packets given to the reassembler, and those that it returned in messages. The rest were duplicates.
        self._sends_in = self._sends_out = 0

    def __call__(self, packet: Packet | Frame) -> DecodedPacket | None:
        packet = received(packet)
        if packet.link in TARGET_LINKS[self._to]:
            return packet
        message = None
        try:
            if datagrams.is_native_connected_send(packet) and not (message := self._reassemble(packet)):
                return None
            datagram = datagrams.extract_from_message(message) if message else datagrams.extract_datagram(packet)
            frame = _infer_frame_addresses(packet, datagram, self._addresses)
            new = self._to_ipoib(datagram, frame) if self._to == "ipoib" else self._to_ethernet(datagram, frame)
        except DroppedError as error:
            self._dropped[error.reason] += len(message.frames) if message else 1
            return None
        return packet._with_bytes(bytes(new), new.link, new.wire_length)

    def finish(self) -> dict[DropReason, int]:
        """Drop the unfinished messages, and return how many packets were dropped for each reason."""
        self._drop_incomplete(self._reassembler.finish())
        self._dropped["resent"] = self._sends_in - self._sends_out
        return dict(+self._dropped)

    def _reassemble(self, packet: DecodedPacket) -> Message | None:
        """Add a connected-mode SEND packet, and return the message that it completes, if any."""
        datagrams.require_intact(packet)
        self._sends_in += 1
        ended = list(self._reassembler.feed(packet, self._sends_in))
        whole = next((each for each in ended if self._sends_in in each.frames and each.length is not None), None)
        self._sends_out += len(whole.frames) if whole else 0
        self._drop_incomplete(each for each in ended if each is not whole)
        return whole

    def _drop_incomplete(self, messages: Iterable[Message]) -> None:
        count = sum(len(message.frames) for message in messages)
        self._dropped["incomplete"] += count
        self._sends_out += count

    def _to_ethernet(self, datagram: DecodedPacket, frame: _FrameAddresses) -> DecodedPacket:
        def map_address(embedded: EmbeddedAddress) -> bytes:
            return _resolve_embedded_address(embedded, frame, self._addresses)

        new = forwarding.adapt_datagram(datagram, map_address, MAC_SIZE, self._mtu, self._decrement_ttl)
        return forwarding.wrap_in_ethernet(new, Ethernet(src=frame.src.hex(":"), dst=frame.dst.hex(":")), frame.vlan)

    def _to_ipoib(self, datagram: DecodedPacket, frame: _FrameAddresses) -> DecodedPacket:
        table, p_key = self._addresses, PKey(frame.vlan).full() if frame.vlan else DEFAULT_P_KEY

        def map_mac(mac: bytes) -> LinkAddress:
            return forwarding.choose_ipoib_group(datagram, p_key) if is_group_mac(mac) else _derive_link_address(mac)

        def map_address(embedded: EmbeddedAddress) -> bytes:
            return map_mac(_resolve_embedded_address(embedded, frame, table)).packed

        new = forwarding.adapt_datagram(datagram, map_address, LINK_ADDRESS_SIZE, self._mtu, self._decrement_ttl)
        src, dst = _derive_link_address(frame.src), map_mac(frame.dst)
        slid = table.assign_lid(frame.src)
        dlid = table.multicast_lids.allocate(dst.gid) if is_group_mac(frame.dst) else table.assign_lid(frame.dst)
        psn = self._next_psns[frame.src] % PSN_MODULUS
        self._next_psns[frame.src] += 1
        return forwarding.wrap_in_ud_send(new, LRH(slid=slid, dlid=dlid), src, dst, p_key=p_key, psn=psn)


class _NumberPool:
    """An allocator that gives each owner a unique number, and the same one every time."""

    def __init__(self, numbers: range, exhausted_text: str) -> None:
        self._unused, self._exhausted_text = iter(numbers), exhausted_text
        self._by_owner: dict[Hashable, int] = {}
        self._taken: set[int] = set()

    def allocate(self, owner: Hashable, preferred: int | None = None) -> int:
        if owner not in self._by_owner:
            number = preferred
            while number is None or number in self._taken:
                if (number := next(self._unused, None)) is None:
                    raise EncodeError(f"the capture has more {self._exhausted_text}")
            self._by_owner[owner] = number
            self._taken.add(number)
        return self._by_owner[owner]


class _AddressTable:
    """The MACs, LIDs and VLANs assigned so far. A host is identified by a MAC, which determines its GID and LID."""

    def __init__(self) -> None:
        self.mac_by_ip: dict[str, bytes] = {}
        self._mac_by_gid: dict[GID, bytes] = {}
        self._macs_with_gid: set[bytes] = set()
        self._generated_count = 0
        self._unicast_lids = _NumberPool(ASSIGNABLE_LIDS, "hosts than a subnet has LIDs")
        self._vlans = _NumberPool(_VLAN_IDS[::-1], "partitions than there are VLANs")
        self.multicast_lids = _NumberPool(MULTICAST_LIDS, "groups than a subnet has LIDs")
        self.multicast_lids.allocate(GID.ipoib_broadcast())

    def learn_mac(self, mac: bytes, gid: GID | None = None, ip: str | None = None) -> bytes:
        if gid:
            self._mac_by_gid[gid] = mac
            self._macs_with_gid.add(mac)
        if ip:
            self.mac_by_ip[ip] = mac
        return mac

    def assign_mac(self, gid: GID | None, ip: str | None) -> bytes:
        """Return the MAC of the host with this GID or IP address. An IP address under a new GID is on a new host."""
        mac = self._mac_by_gid.get(gid) if gid else None
        if not mac and ip in self.mac_by_ip and not (gid and self.mac_by_ip[ip] in self._macs_with_gid):
            mac = self.mac_by_ip[ip]
        if not mac:
            self._generated_count += 1
            mac = (_GENERATED_MAC_BASE + self._generated_count).to_bytes(6)
        return self.learn_mac(mac, gid, ip)

    def assign_lid(self, mac: bytes) -> int:
        lid = decode_lid_mac(mac)
        return self._unicast_lids.allocate(mac, lid if lid and LID(lid).kind == "unicast" else None)

    def assign_vlan(self, p_key: int) -> int | None:
        partition = PKey(p_key).partition
        if partition == PKey(DEFAULT_P_KEY).partition:
            return None
        return self._vlans.allocate(partition, partition if partition in _VLAN_IDS else None)


def _derive_link_address(mac: bytes) -> LinkAddress:
    return LinkAddress(qpn=_IPOIB_QPN, gid=GID.from_guid(GUID.from_mac(mac)))


def _infer_frame_addresses(packet: DecodedPacket, datagram: DecodedPacket, table: _AddressTable) -> _FrameAddresses:
    """Return a packet's MACs and VLAN: from its link header where that has them, else from the datagram."""
    if packet.link == "infiniband":
        lrh = packet.lrh
        dst = _pack_group_mac(datagram) if LID(lrh.dlid).kind == "multicast" else encode_lid_mac(lrh.dlid)
        return _FrameAddresses(encode_lid_mac(lrh.slid), dst, table.assign_vlan(packet.bth.p_key))
    link_headers = datagrams.get_link_headers(packet)
    vlan = next((tag.id for tag in link_headers if isinstance(tag, VLAN)), None) or None
    first = link_headers[0] if link_headers else None
    if isinstance(first, Ethernet):
        return _FrameAddresses(pack_mac(first.src), pack_mac(first.dst), vlan)

    # A Linux capture header has at most one address. The other comes from the IP address, ARP or neighbour discovery.
    src_ip, dst_ip = datagrams.get_ip_addresses(datagram)
    embedded = {role: address for role, address in datagrams.find_embedded_addresses(datagram) if any(address)}
    sender, target = embedded.get("sender"), embedded.get("target")
    is_to_group = _is_broadcast_or_multicast(datagram)
    if isinstance(first, IPoIBCapture) and first.dest_qp:
        # Only an outgoing frame has its destination there, so it is used only where the datagram does not decide.
        if first.destination.gid.is_multicast:
            is_to_group |= _may_be_subnet_broadcast(datagram) and dst_ip not in table.mac_by_ip
        elif isinstance(arp := datagram.headers[0], ARP) and arp.operation == _ARP_REQUEST:
            target, is_to_group = first.destination.packed, False
        else:
            target = target or first.destination.packed
    elif isinstance(first, LinuxSLL | LinuxSLL2):
        if (first.device_type, first.address_length) == (ETHERNET_HARDWARE, MAC_SIZE):
            sender = first.address[:MAC_SIZE]
        if first.packet_type != PacketType.SENT_BY_US:
            is_to_group = first.packet_type in (PacketType.BROADCAST, PacketType.MULTICAST)
    src = _resolve_host(sender, src_ip, table)
    dst = _pack_group_mac(datagram) if is_to_group else _resolve_host(target, dst_ip, table)
    return _FrameAddresses(src, dst, vlan)


def _resolve_embedded_address(embedded: EmbeddedAddress, frame: _FrameAddresses, table: _AddressTable) -> bytes:
    """Return the MAC for a link address inside ARP or neighbour discovery, consistent with the frame's own MACs."""
    if len(embedded.address) == MAC_SIZE:
        return embedded.address
    gid = LinkAddress.parse(embedded.address).gid
    if gid.is_multicast:
        return pack_mac(BROADCAST_MAC)
    if embedded.role == "sender":
        return table.learn_mac(frame.src, gid)
    return frame.dst if embedded.role == "target" and not is_group_mac(frame.dst) else table.assign_mac(gid, None)


def _resolve_host(link_address: bytes | None, ip: str, table: _AddressTable) -> bytes:
    """Return the MAC of the host with this IP address and, if it is known, this MAC or IPoIB link address."""
    if link_address and len(link_address) == MAC_SIZE:
        return table.assign_mac(None, ip) if is_group_mac(link_address) else table.learn_mac(link_address, ip=ip)
    gid: GID | None = LinkAddress.parse(link_address).gid if link_address else None
    return table.assign_mac(None if gid and gid.is_multicast else gid, ip)


def _pack_group_mac(datagram: DecodedPacket) -> bytes:
    return pack_mac(forwarding.choose_ethernet_group(datagram))


def _may_be_subnet_broadcast(datagram: DecodedPacket) -> bool:
    """Return whether the IPv4 destination ends in two one bits, as a broadcast address does under any netmask."""
    first = datagram.headers[0]
    return isinstance(first, IPv4) and int(IPv4Address(first.dst)) & 0b11 == 0b11


def _is_broadcast_or_multicast(datagram: DecodedPacket) -> bool:
    if isinstance(arp := datagram.headers[0], ARP):
        return arp.operation == _ARP_REQUEST
    destination = ip_address(datagrams.get_ip_addresses(datagram)[1])
    return destination.is_multicast or destination == _LIMITED_BROADCAST
