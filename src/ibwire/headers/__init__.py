"""Every header that ibwire knows, and the enums of their fields. Importing this fills the registry."""

from ibwire.headers import graph as _graph  # noqa: F401
from ibwire.headers.ethernet import VLAN, Ethernet, EtherType, LinuxSLL, LinuxSLL2, PacketType
from ibwire.headers.extensions import (
    AETH,
    CNP,
    DCETH,
    DETH,
    FETH,
    IETH,
    RDETH,
    RETH,
    XRCETH,
    AtomicAckETH,
    AtomicETH,
    ImmDt,
)
from ibwire.headers.flow_control import PFC, FlowControl, LinkOp, Pause
from ibwire.headers.host import ARP, ICMP, TCP, ICMPv6
from ibwire.headers.ip import ECN, UDP, IPProtocol, IPv4, IPv6, IPv6Extension
from ibwire.headers.opcodes import Opcode, Service
from ibwire.headers.routing import GRH, LRH, RWH, LinkNextHeader
from ibwire.headers.syndromes import AckKind, NakCode, credit_count, rnr_wait_ns
from ibwire.headers.transport import BTH
from ibwire.headers.tunnels import ERSPAN1, ERSPAN2, ERSPAN3, GRE, VXLAN, Geneve, NvidiaMirror
from ibwire.headers.vendor import define_opcode

__all__ = [
    "AETH",
    "ARP",
    "BTH",
    "CNP",
    "DCETH",
    "DETH",
    "ECN",
    "ERSPAN1",
    "ERSPAN2",
    "ERSPAN3",
    "FETH",
    "GRE",
    "GRH",
    "ICMP",
    "IETH",
    "LRH",
    "PFC",
    "RDETH",
    "RETH",
    "RWH",
    "TCP",
    "UDP",
    "VLAN",
    "VXLAN",
    "XRCETH",
    "AckKind",
    "AtomicAckETH",
    "AtomicETH",
    "EtherType",
    "Ethernet",
    "FlowControl",
    "Geneve",
    "ICMPv6",
    "IPProtocol",
    "IPv4",
    "IPv6",
    "IPv6Extension",
    "ImmDt",
    "LinkNextHeader",
    "LinkOp",
    "LinuxSLL",
    "LinuxSLL2",
    "NakCode",
    "NvidiaMirror",
    "Opcode",
    "PacketType",
    "Pause",
    "Service",
    "credit_count",
    "define_opcode",
    "rnr_wait_ns",
]
