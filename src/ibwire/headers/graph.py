"""What follows what: the parse graph, but for the inside of a MAD. The first binding that holds is taken."""

from typing import Any

from ibwire.codec.graph import link
from ibwire.codec.spec import Clue
from ibwire.declare import Header, bind
from ibwire.headers import ipoib
from ibwire.headers.dc import adds_up_only_as_dc, dc_chain
from ibwire.headers.ethernet import VLAN, Ethernet, EtherType, LinuxSLL, LinuxSLL2
from ibwire.headers.extensions import CNP, DETH
from ibwire.headers.flow_control import PAUSE_OPCODE, PFC, PFC_OPCODE, FlowControl, Pause
from ibwire.headers.host import (
    ARP,
    ICMP,
    NEIGHBOR_ADVERTISEMENT,
    NEIGHBOR_SOLICITATION,
    ROUTER_SOLICITATION,
    TCP,
    ICMPv6,
    LinkAddressOption,
    NeighborDiscovery,
    RouterSolicitation,
)
from ibwire.headers.ip import ROCE_V2_PORT, UDP, IPProtocol, IPv4, IPv6, IPv6Extension
from ibwire.headers.ipoib import IPoIB, IPoIBCapture
from ibwire.headers.lacp import LACP
from ibwire.headers.lldp import DCBX_TLVS, LLDP, STANDARD_TLVS, LLDPEnd, LLDPOther
from ibwire.headers.management import graph as _inside_mads  # noqa: F401
from ibwire.headers.management.common import MAD, MAD_SIZE
from ibwire.headers.opcodes import Opcode, Service
from ibwire.headers.operations import chain, service_of
from ibwire.headers.routing import GRH, LRH, NEXT_IS_BTH, RWH, LinkNextHeader
from ibwire.headers.transport import BTH
from ibwire.headers.tunnels import ERSPAN1, ERSPAN2, ERSPAN3, GRE, VXLAN, Geneve, NvidiaMirror

link("ethernet", Ethernet)
link("infiniband", LRH)
link("flow-control", FlowControl)
link("ipoib", IPoIBCapture, evidence=ipoib.has_capture_header)
link("ipoib", IPoIB)
link("ip", IPv4, version=4)
link("ip", IPv6, version=6)
link("linux-sll", LinuxSLL)
link("linux-sll2", LinuxSLL2)
link("unknown")

# InfiniBand
bind(LRH, BTH, lnh=LinkNextHeader.LOCAL)
bind(LRH, GRH, lnh=LinkNextHeader.GLOBAL)
bind(LRH, IPv6, lnh=LinkNextHeader.RAW_IPV6)
bind(LRH, RWH, lnh=LinkNextHeader.RAW)
bind(GRH, BTH, next_header=NEXT_IS_BTH)

# A datagram to or from QP 0 or 1. The size is asked first, so that other traffic need not be told apart by QP.
_DATAGRAM = {"bth.opcode": Opcode.UD_SEND_ONLY}
_IS_MAD_SIZED = Clue(lambda _, start, end: end - start == MAD_SIZE, measures=True)
_IS_MANAGEMENT = Clue(lambda _data, _start, _end, *qps: min(qps) <= 1, ["bth.dest_qp", "deth.src_qp"])
bind(DETH, MAD, after=_DATAGRAM, evidence=[_IS_MAD_SIZED, _IS_MANAGEMENT])

bind(IPoIBCapture, IPoIB)

# In a SEND nothing announces IPoIB, and RoCE has none.
_NATIVE = {"lrh.version": 0}
for ethertype, carried in ipoib.CARRIED.items():
    bind(IPoIB, carried, ethertype=ethertype)
    bind(DETH, IPoIB, after=_NATIVE | _DATAGRAM, evidence=ipoib.clues(ethertype, is_whole=True))
    if carried is not ARP:
        for opcode in (Opcode.RC_SEND_ONLY, Opcode.RC_SEND_FIRST, Opcode.UC_SEND_ONLY, Opcode.UC_SEND_FIRST):
            evidence = ipoib.clues(ethertype, is_whole=opcode.name.endswith("ONLY"))
            bind(BTH, IPoIB, opcode=opcode, after=_NATIVE, evidence=evidence)

# A native CNP may come with the RoCE one's body or without.
bind(BTH, CNP, opcode=Opcode.NATIVE_CNP, evidence=lambda data, start, end: end - start >= CNP._spec.size)
for opcode in Opcode:
    if service_of(opcode) == Service.RD:
        bind(BTH, *dc_chain(opcode), opcode=opcode, peek={"flags": range(1, 256)})
        bind(BTH, *dc_chain(opcode), opcode=opcode, evidence=adds_up_only_as_dc(opcode))
    bind(BTH, *chain(opcode), opcode=opcode)

# By EtherType
_FRAMES = (Ethernet, VLAN, LinuxSLL, LinuxSLL2)
bind(_FRAMES, IPv4, ethertype=EtherType.IPV4)
bind(_FRAMES, IPv6, ethertype=EtherType.IPV6)
bind(_FRAMES, GRH, ethertype=EtherType.ROCE_V1)
bind(_FRAMES, VLAN, ethertype=EtherType.VLAN)
bind(_FRAMES, VLAN, ethertype=EtherType.QINQ)
bind(_FRAMES, VLAN, ethertype=EtherType.OLD_QINQ)
bind(_FRAMES, Pause, ethertype=EtherType.MAC_CONTROL, peek={"opcode": PAUSE_OPCODE})
bind(_FRAMES, PFC, ethertype=EtherType.MAC_CONTROL, peek={"opcode": PFC_OPCODE})
bind(_FRAMES, ARP, ethertype=EtherType.ARP, peek={"protocol_type": EtherType.IPV4, "protocol_size": 4})
bind(_FRAMES, LLDP, ethertype=EtherType.LLDP)
bind(_FRAMES, LACP, ethertype=EtherType.SLOW_PROTOCOLS, peek={"subtype": 1})


def _fixed(cls: type[Header]) -> dict[str, int | range]:
    """What makes a TLV this one: its codes, and a length that covers its fixed part."""
    fields, least = cls._spec.fields, cls._spec.size - LLDPOther._spec.size
    length = range(least, fields["length"].largest + 1) if cls._spec.tail else least
    owner = {name: fields[name].default for name in ("oui", "subtype") if cls in DCBX_TLVS}
    return {"type": fields["type"].default, "length": length, **owner}


def _has_bytes(count: int) -> Clue:
    return Clue(lambda *_: True, ahead=[count - 1])


# LLDP's closing TLV may be left out, so a frame that ends after any other is whole.
_TLVS = [cls for cls in (LLDP, *STANDARD_TLVS, *DCBX_TLVS, LLDPOther) if cls is not LLDPEnd]
for tlv in (*STANDARD_TLVS, *DCBX_TLVS):
    bind(_TLVS, tlv, evidence=[_has_bytes(LLDPOther._spec.size)], peek=_fixed(tlv))
bind(_TLVS, LLDPOther)

# By IP protocol. A fragment is not reassembled, so what it carries stays opaque.
_OVER_IP: dict[IPProtocol, type[Header]] = {
    IPProtocol.UDP: UDP,
    IPProtocol.TCP: TCP,
    IPProtocol.GRE: GRE,
    IPProtocol.ICMP: ICMP,
    IPProtocol.ICMPV6: ICMPv6,
    IPProtocol.IPV4: IPv4,
    IPProtocol.IPV6: IPv6,
}
for protocol, carried in _OVER_IP.items():
    bind(IPv4, carried, protocol=protocol, more_fragments=0, fragment_offset=0)
    bind((IPv6, IPv6Extension), carried, next_header=protocol)
for protocol in (IPProtocol.DESTINATION_OPTIONS, IPProtocol.HOP_BY_HOP, IPProtocol.ROUTING):
    bind((IPv6, IPv6Extension), IPv6Extension, next_header=protocol)
for kind in (NEIGHBOR_SOLICITATION, NEIGHBOR_ADVERTISEMENT):
    bind(ICMPv6, NeighborDiscovery, type=kind)
bind(ICMPv6, RouterSolicitation, type=ROUTER_SOLICITATION)
bind(
    (NeighborDiscovery, RouterSolicitation),
    LinkAddressOption,
    evidence=[_has_bytes(1)],
    peek={"type": range(1, 3), "length": range(1, 4)},
)

# By destination port alone: replies go to the same port, and the source port is only entropy.
bind(UDP, BTH, dst_port=ROCE_V2_PORT)
bind(UDP, VXLAN, dst_port=4789)
bind(UDP, Geneve, dst_port=6081)

# Mirrors and overlays
_PLAIN_GRE: dict[str, Any] = {"version": 0, "routing_present": 0}
bind(GRE, ERSPAN1, protocol=EtherType.ERSPAN, sequence_present=0, **_PLAIN_GRE)
bind(GRE, ERSPAN2, protocol=EtherType.ERSPAN, sequence_present=1, **_PLAIN_GRE)
bind(GRE, ERSPAN3, protocol=EtherType.ERSPAN_III, sequence_present=1, **_PLAIN_GRE)
bind(GRE, ERSPAN3, protocol=EtherType.ERSPAN_III, sequence_present=0, **_PLAIN_GRE)
bind(GRE, NvidiaMirror, protocol=EtherType.NVIDIA_MIRROR, **_PLAIN_GRE)
for ethertype, carried in ((EtherType.BRIDGED_ETHERNET, Ethernet), (EtherType.IPV4, IPv4), (EtherType.IPV6, IPv6)):
    bind(GRE, carried, protocol=ethertype, **_PLAIN_GRE)
    bind(Geneve, carried, protocol=ethertype)
bind((ERSPAN1, ERSPAN2, NvidiaMirror, VXLAN), Ethernet)
bind(ERSPAN3, Ethernet, frame_type=0)
bind(ERSPAN3, IPv4, frame_type=2, peek={"version": 4})
bind(ERSPAN3, IPv6, frame_type=2, peek={"version": 6})
