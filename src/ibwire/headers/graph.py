"""Which header follows which. The first binding that holds is taken. A MAD's are in `management/attributes.py`."""

from typing import Any

from ibwire.codec import graph
from ibwire.codec.spec import Heuristic
from ibwire.declare import Header, add_link, bind, bind_port
from ibwire.headers import ipoib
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
from ibwire.headers.management import attributes, summary  # noqa: F401  # they register the bindings and the summary
from ibwire.headers.management.common import MAD, MAD_SIZE
from ibwire.headers.opcodes import Opcode, Service
from ibwire.headers.operations import get_service, list_dc_headers, list_extension_headers, make_dc_length_test
from ibwire.headers.routing import GRH, LRH, NEXT_IS_BTH, RWH, LinkNextHeader
from ibwire.headers.storage import iser, nfs, nvme, srp  # noqa: F401  # they register their bindings
from ibwire.headers.transport import BTH
from ibwire.headers.tunnels import ERSPAN1, ERSPAN2, ERSPAN3, GRE, VXLAN, Geneve, NvidiaMirror

add_link("ethernet", Ethernet)
add_link("infiniband", LRH)
add_link("flow-control", FlowControl)
add_link("ipoib", IPoIBCapture, evidence=ipoib.has_capture_header)
add_link("ipoib", IPoIB)
add_link("ip", IPv4, version=4)
add_link("ip", IPv6, version=6)
add_link("linux-sll", LinuxSLL)
add_link("linux-sll2", LinuxSLL2)
add_link("unknown")

# InfiniBand
bind(LRH, BTH, lnh=LinkNextHeader.LOCAL)
bind(LRH, GRH, lnh=LinkNextHeader.GLOBAL)
bind(LRH, IPv6, lnh=LinkNextHeader.RAW_IPV6)
bind(LRH, RWH, lnh=LinkNextHeader.RAW)
bind(GRH, BTH, next_header=NEXT_IS_BTH)

# A MAD is a datagram to or from QP 0 or 1. The size is tested first, so that other traffic is not cached by QP.
_DATAGRAM = {"bth.opcode": Opcode.UD_SEND_ONLY}
_IS_MAD_SIZED = Heuristic(lambda _, start, end: end - start == MAD_SIZE, reads_payload_end=True)
_IS_MANAGEMENT = Heuristic(lambda _data, _start, _end, *qps: min(qps) <= 1, ["bth.dest_qp", "deth.src_qp"])
bind(DETH, MAD, after=_DATAGRAM, evidence=[_IS_MAD_SIZED, _IS_MANAGEMENT])

bind(IPoIBCapture, IPoIB)

# No field of a SEND announces IPoIB, so heuristics find it. RoCE has no IPoIB.
_NATIVE = {"lrh.version": 0}
for ethertype, inner in ipoib.HEADERS_BY_ETHERTYPE.items():
    bind(IPoIB, inner, ethertype=ethertype)
    bind(DETH, IPoIB, after=_NATIVE | _DATAGRAM, evidence=ipoib.make_heuristics(ethertype, is_whole=True))
    if inner is not ARP:
        for opcode in (Opcode.RC_SEND_ONLY, Opcode.RC_SEND_FIRST, Opcode.UC_SEND_ONLY, Opcode.UC_SEND_FIRST):
            evidence = ipoib.make_heuristics(ethertype, is_whole=opcode.is_last)
            bind(BTH, IPoIB, opcode=opcode, after=_NATIVE, evidence=evidence)

# A native CNP may come with the RoCE one's body or without.
bind(BTH, CNP, opcode=Opcode.NATIVE_CNP, evidence=lambda data, start, end: end - start >= CNP._spec.size)
for opcode in Opcode:
    if get_service(opcode) == Service.RD:
        bind(BTH, *list_dc_headers(opcode), opcode=opcode, peek={"flags": range(1, 256)})
        bind(BTH, *list_dc_headers(opcode), opcode=opcode, evidence=make_dc_length_test(opcode))
    bind(BTH, *list_extension_headers(opcode), opcode=opcode)

# By EtherType
_ETHERTYPE_HEADERS = (Ethernet, VLAN, LinuxSLL, LinuxSLL2)
bind(_ETHERTYPE_HEADERS, IPv4, ethertype=EtherType.IPV4)
bind(_ETHERTYPE_HEADERS, IPv6, ethertype=EtherType.IPV6)
bind(_ETHERTYPE_HEADERS, GRH, ethertype=EtherType.ROCE_V1)
bind(_ETHERTYPE_HEADERS, VLAN, ethertype=EtherType.VLAN)
bind(_ETHERTYPE_HEADERS, VLAN, ethertype=EtherType.QINQ)
bind(_ETHERTYPE_HEADERS, VLAN, ethertype=EtherType.OLD_QINQ)
bind(_ETHERTYPE_HEADERS, Pause, ethertype=EtherType.MAC_CONTROL, peek={"opcode": PAUSE_OPCODE})
bind(_ETHERTYPE_HEADERS, PFC, ethertype=EtherType.MAC_CONTROL, peek={"opcode": PFC_OPCODE})
bind(_ETHERTYPE_HEADERS, ARP, ethertype=EtherType.ARP, peek={"protocol_type": EtherType.IPV4, "protocol_size": 4})
bind(_ETHERTYPE_HEADERS, LLDP, ethertype=EtherType.LLDP)
bind(_ETHERTYPE_HEADERS, LACP, ethertype=EtherType.SLOW_PROTOCOLS, peek={"subtype": 1})


def _make_tlv_peek(cls: type[Header]) -> dict[str, int | range]:
    """Return the field values that identify this TLV: its codes, and a length that covers its fixed part."""
    fields, least = cls._spec.fields, cls._spec.size - LLDPOther._spec.size
    length = range(least, fields["length"].largest + 1) if cls._spec.tail else least
    owner = {name: fields[name].default for name in ("oui", "subtype") if cls in DCBX_TLVS}
    return {"type": fields["type"].default, "length": length, **owner}


def _require_bytes(count: int) -> Heuristic:
    return Heuristic(lambda *_: True, ahead=[count - 1])


# LLDP's closing TLV may be left out, so a frame that ends after any other is whole.
_TLVS = [cls for cls in (LLDP, *STANDARD_TLVS, *DCBX_TLVS, LLDPOther) if cls is not LLDPEnd]
for tlv in (*STANDARD_TLVS, *DCBX_TLVS):
    bind(_TLVS, tlv, evidence=[_require_bytes(LLDPOther._spec.size)], peek=_make_tlv_peek(tlv))
bind(_TLVS, LLDPOther)

# By IP protocol. A fragment is not reassembled, so its payload is not decoded.
_OVER_IP: dict[IPProtocol, type[Header]] = {
    IPProtocol.UDP: UDP,
    IPProtocol.TCP: TCP,
    IPProtocol.GRE: GRE,
    IPProtocol.ICMP: ICMP,
    IPProtocol.ICMPV6: ICMPv6,
    IPProtocol.IPV4: IPv4,
    IPProtocol.IPV6: IPv6,
}
for protocol, inner in _OVER_IP.items():
    bind(IPv4, inner, protocol=protocol, more_fragments=0, fragment_offset=0)
    bind((IPv6, IPv6Extension), inner, next_header=protocol)
for protocol in (IPProtocol.DESTINATION_OPTIONS, IPProtocol.HOP_BY_HOP, IPProtocol.ROUTING):
    bind((IPv6, IPv6Extension), IPv6Extension, next_header=protocol)
for icmp_type in (NEIGHBOR_SOLICITATION, NEIGHBOR_ADVERTISEMENT):
    bind(ICMPv6, NeighborDiscovery, type=icmp_type)
bind(ICMPv6, RouterSolicitation, type=ROUTER_SOLICITATION)
bind(
    (NeighborDiscovery, RouterSolicitation),
    LinkAddressOption,
    evidence=[_require_bytes(1)],
    peek={"type": range(1, 3), "length": range(1, 4)},
)

# By destination port alone: replies go to the same port, and the source port is only entropy.
bind_port(UDP, BTH, "dst_port", ROCE_V2_PORT)
bind(UDP, VXLAN, dst_port=4789)
bind(UDP, Geneve, dst_port=6081)

# Mirrors and overlays
_PLAIN_GRE: dict[str, Any] = {"version": 0, "routing_present": 0}
bind(GRE, ERSPAN1, protocol=EtherType.ERSPAN, sequence_present=0, **_PLAIN_GRE)
bind(GRE, ERSPAN2, protocol=EtherType.ERSPAN, sequence_present=1, **_PLAIN_GRE)
bind(GRE, ERSPAN3, protocol=EtherType.ERSPAN_III, sequence_present=1, **_PLAIN_GRE)
bind(GRE, ERSPAN3, protocol=EtherType.ERSPAN_III, sequence_present=0, **_PLAIN_GRE)
bind(GRE, NvidiaMirror, protocol=EtherType.NVIDIA_MIRROR, **_PLAIN_GRE)
for ethertype, inner in ((EtherType.BRIDGED_ETHERNET, Ethernet), (EtherType.IPV4, IPv4), (EtherType.IPV6, IPv6)):
    bind(GRE, inner, protocol=ethertype, **_PLAIN_GRE)
    bind(Geneve, inner, protocol=ethertype)
bind((ERSPAN1, ERSPAN2, NvidiaMirror, VXLAN), Ethernet)
bind(ERSPAN3, Ethernet, frame_type=0)
bind(ERSPAN3, IPv4, frame_type=2, peek={"version": 4})
bind(ERSPAN3, IPv6, frame_type=2, peek={"version": 6})

graph.checks_edges = True
