"""How a model's hosts, levels and marks look in packets: on InfiniBand, or as RoCE v2."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from ipaddress import IPv4Address

from ibwire.codec.packet import Packet
from ibwire.craft import Connection, End
from ibwire.craft.request import Request
from ibwire.headers import ECN
from ibwire.headers.flow_control import PRIORITIES

_FIRST_ADDRESS = IPv4Address("192.0.2.1")
CNP_PRIORITY = 6


def mac_of(number: int) -> str:
    return (0x0200_0000_0001 + number).to_bytes(6).hex(":")


class Wire(ABC):
    """All messages of a model have one size. A *level* is an SL or a priority, and `lanes` has the lane of each."""

    def __init__(self, mtu: int, message: int, lanes: Sequence[int]) -> None:
        self.mtu, self.lanes, self._data = mtu, lanes, bytes(message)
        connection = self.connection(End(self.address(0), 2), End(self.address(1), 2))
        sample = self.write(connection, 0)
        self.sizes = [len(bytes(packet)) for packet in sample]
        self.ack_size, self.cnp_size = len(bytes(sample.ack())), len(bytes(connection.cnp()))
        self.largest = max(*self.sizes, self.ack_size, self.cnp_size)
        self.payloads = [len(packet.payload) for packet in sample]

    def connection(self, requester: End, responder: End) -> Connection:
        return Connection(requester, responder, mtu=self.mtu)

    def write(self, connection: Connection, message: int) -> Request:
        return connection.write(self._data, va=0x1000_0000 + message * len(self._data), r_key=0x100)

    @abstractmethod
    def address(self, host: int) -> int | str: ...

    def mac(self, host: int) -> str | None:
        return None

    @abstractmethod
    def dress(self, packet: Packet, level: int, *, may_be_marked: bool, is_marked: bool) -> Packet: ...


class InfiniBand(Wire):
    def address(self, host: int) -> int:
        return host + 1

    def dress(self, packet: Packet, level: int, *, may_be_marked: bool, is_marked: bool) -> Packet:
        return packet.replace({"lrh.sl": level, "lrh.vl": self.lanes[level], "bth.fecn": is_marked})


class RoCE(Wire):
    """The priority is the top three bits of the DSCP. It is 26 for priority 3 and 48 for CNPs, as is usual."""

    def __init__(self, mtu: int, message: int) -> None:
        super().__init__(mtu, message, PRIORITIES)

    def address(self, host: int) -> str:
        return str(_FIRST_ADDRESS + host)

    def mac(self, host: int) -> str:
        return mac_of(host)

    def dress(self, packet: Packet, level: int, *, may_be_marked: bool, is_marked: bool) -> Packet:
        dscp = level << 3 | (0 if level == CNP_PRIORITY else 2)
        return packet.replace({"ipv4.dscp": dscp, "ipv4.ecn": ECN.CE if is_marked else ECN.ECT0 * may_be_marked})
