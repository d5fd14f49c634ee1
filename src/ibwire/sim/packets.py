"""The simulated packets of an RC connection, and how they become real InfiniBand or RoCE v2 packets for a tap.

A *level* is an SL or a priority, and a *lane* is the VL or priority that it maps to. Simulated PSNs count from 0 and
never wrap. Packets refer to no host or flow: an adapter finds the flow by the destination QPN.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from ipaddress import IPv4Address
from zlib import crc32

from ibwire.codec.packet import Packet
from ibwire.craft import Connection, End
from ibwire.craft.connection import Request
from ibwire.headers import ECN
from ibwire.headers.flow_control import PRIORITIES
from ibwire.sim.network import Cable, SimPacket
from ibwire.transport.psn_and_opcodes import MSN_MODULUS, PSN_MODULUS

CNP_PRIORITY = 6
_FIRST_HOST_IP = IPv4Address("192.0.2.1")
_MAX_CACHED_WRITES = 16


def make_mac(number: int) -> str:
    return (0x0200_0000_0001 + number).to_bytes(6).hex(":")


class WireFormat(ABC):
    """The addresses, packet sizes and level-to-lane map of a model, whose messages are all WRITEs of one size."""

    def __init__(self, mtu: int, message_size: int, lanes: Sequence[int]) -> None:
        self.mtu, self.lanes, self._data = mtu, lanes, bytes(message_size)
        connection = Connection(End(self.get_address(0), 2), End(self.get_address(1), 2), mtu=mtu)
        sample = self.build_write(connection, 0)
        self.packet_sizes = [len(bytes(packet)) for packet in sample]
        self.payload_sizes = [len(packet.payload) for packet in sample]
        self.ack_size, self.cnp_size = len(bytes(sample.ack())), len(bytes(connection.cnp()))
        self.max_packet_size = max(*self.packet_sizes, self.ack_size, self.cnp_size)

    def build_write(self, connection: Connection, message_number: int) -> Request:
        return connection.write(self._data, va=0x1000_0000 + message_number * len(self._data), r_key=0x100)

    def compute_message_time(self, cable: Cable) -> int:
        """Return the picoseconds that it takes to put one message on the cable."""
        return sum(map(cable.compute_send_time, self.packet_sizes))

    @abstractmethod
    def get_address(self, host: int) -> int | str:
        """Return the LID or IP address of a host."""

    def get_mac(self, host: int) -> str | None:
        return None

    @abstractmethod
    def set_qos(self, packet: Packet, level: int, *, is_ecn_capable: bool, is_marked: bool) -> Packet:
        """Return the packet with its level and congestion mark filled in."""


class InfiniBandFormat(WireFormat):
    def get_address(self, host: int) -> int:
        return host + 1

    def set_qos(self, packet: Packet, level: int, *, is_ecn_capable: bool, is_marked: bool) -> Packet:
        return packet.replace({"lrh.sl": level, "lrh.vl": self.lanes[level], "bth.fecn": is_marked})


class RoCEFormat(WireFormat):
    """RoCE v2, with the priority in the top three bits of the DSCP: the usual 26 for priority 3, and 48 for CNPs."""

    def __init__(self, mtu: int, message_size: int) -> None:
        super().__init__(mtu, message_size, PRIORITIES)

    def get_address(self, host: int) -> str:
        return str(_FIRST_HOST_IP + host)

    def get_mac(self, host: int) -> str:
        return make_mac(host)

    def set_qos(self, packet: Packet, level: int, *, is_ecn_capable: bool, is_marked: bool) -> Packet:
        dscp = level << 3 | (0 if level == CNP_PRIORITY else 2)
        return packet.replace({"ipv4.dscp": dscp, "ipv4.ecn": ECN.CE if is_marked else ECN.ECT0 * is_ecn_capable})


class ConnectionAddress:
    """The host numbers and QPNs of a connection, requester first, from which its real packets are built."""

    def __init__(self, wire: WireFormat, source_name: str, hosts: tuple[int, int], qpns: tuple[int, int]) -> None:
        self.wire, self.source_name, self.hosts, self.qpns = wire, source_name, hosts, qpns
        self._writes: dict[int, Request] = {}

    @cached_property
    def _first_psn(self) -> int:
        # A reader can tell connections between the same hosts apart only if their PSNs differ.
        return crc32(f"{self.hosts[0]} {self.qpns}".encode()) % PSN_MODULUS

    def to_wire_psn(self, psn: int) -> int:
        return (self._first_psn + psn) % PSN_MODULUS

    @cached_property
    def connection(self) -> Connection:
        requester, responder = (
            End(self.wire.get_address(host), qpn, mac=self.wire.get_mac(host))
            for host, qpn in zip(self.hosts, self.qpns, strict=True)
        )
        return Connection(requester, responder, mtu=self.wire.mtu)

    def get_write(self, psn: int) -> Request:
        """Return the real packets of the RDMA WRITE that contains a simulated PSN."""
        number, index = divmod(psn, len(self.wire.packet_sizes))
        if number not in self._writes:
            if len(self._writes) == _MAX_CACHED_WRITES:
                del self._writes[next(iter(self._writes))]
            self.connection.psn, self.connection.msn = self.to_wire_psn(psn - index), number % MSN_MODULUS
            self._writes[number] = self.wire.build_write(self.connection, number)
        return self._writes[number]


class RCPacket(SimPacket):
    """A simulated packet of an RC connection, in either direction."""

    # Whether it goes from the responder to the requester.
    is_reply = False

    def __init__(self, address: ConnectionAddress, psn: int, level: int, size: int) -> None:
        self.address, self.psn, self.level, self.lane, self.size = address, psn, level, address.wire.lanes[level], size
        if self.is_reply:
            (self.dst, self.src), self.dest_qpn = address.hosts, address.qpns[0]
        else:
            (self.src, self.dst), self.dest_qpn = address.hosts, address.qpns[1]

    def build(self) -> Packet:
        wire, packet = self.address.wire, self._build_without_qos()
        return wire.set_qos(packet, self.level, is_ecn_capable=self.is_ecn_capable, is_marked=self.is_marked)

    def _build_without_qos(self) -> Packet:
        raise NotImplementedError


class DataPacket(RCPacket):
    """One packet of an RDMA WRITE. `index` is its position in the message."""

    is_ecn_capable = True

    def __init__(self, address: ConnectionAddress, psn: int, level: int) -> None:
        sizes = address.wire.packet_sizes
        self.index = psn % len(sizes)
        self.is_last = self.index == len(sizes) - 1
        super().__init__(address, psn, level, sizes[self.index])

    def _build_without_qos(self) -> Packet:
        return self.address.get_write(self.psn)[self.index]

    def __str__(self) -> str:
        return f"PSN {self.address.to_wire_psn(self.psn)} from {self.address.source_name}"


class Ack(RCPacket):
    is_reply = True

    def _build_without_qos(self) -> Packet:
        return self.address.get_write(self.psn).ack()

    def __str__(self) -> str:
        return f"ACK of PSN {self.address.to_wire_psn(self.psn)} to {self.address.source_name}"


class Nak(RCPacket):
    """A NAK for a PSN sequence error. Its PSN is that of the missing packet."""

    is_reply = True

    def _build_without_qos(self) -> Packet:
        return self.address.get_write(self.psn).nak(at=self.psn % len(self.address.wire.packet_sizes))

    def __str__(self) -> str:
        return f"NAK for PSN {self.address.to_wire_psn(self.psn)} to {self.address.source_name}"


class Cnp(RCPacket):
    is_reply = is_urgent = True

    def _build_without_qos(self) -> Packet:
        return self.address.connection.cnp()

    def __str__(self) -> str:
        return f"CNP to {self.address.source_name}"
