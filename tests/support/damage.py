"""Frames of every kind: whole, mutated and cut."""

from hypothesis import strategies as st

from ibwire import flow_control
from ibwire.codec.graph import LINKS
from ibwire.fuzzing.strategies import management_packets, rdma_packets
from ibwire.headers import (
    AETH,
    ARP,
    BTH,
    DCETH,
    DETH,
    LACP,
    LLDP,
    LRH,
    RETH,
    RWH,
    TCP,
    UDP,
    Ethernet,
    FlowControl,
    ICMPv6,
    IPoIB,
    IPoIBCapture,
    IPv4,
    IPv6,
    IPv6Extension,
    LinkAddressOption,
    LLDPChassis,
    LLDPEnd,
    LLDPOther,
    LLDPSystemName,
    NeighborDiscovery,
    Opcode,
    PFCConfiguration,
)

from support.packets import roce, write_only
from support.wrappers import WRAPPERS

_OTHERS = [
    flow_control.pfc_frame({3: 9}),
    flow_control.pause_frame(9),
    FlowControl(fctbs=1) / b"",
    Ethernet() / ARP(),
    Ethernet() / IPv4(options=bytes(8)) / TCP(options=bytes(4)) / b"odd",
    Ethernet() / IPv6() / IPv6Extension() / ICMPv6() / bytes(8),
    Ethernet() / IPv4() / UDP(dst_port=4792) / BTH(),
    LRH() / RWH() / bytes(8),
    LRH() / BTH(Opcode.UD_SEND_ONLY) / DETH() / IPoIB() / IPv4() / TCP() / b"odd",
    LRH() / BTH() / IPoIB() / IPv6() / ICMPv6(135) / NeighborDiscovery() / LinkAddressOption(address=bytes(22)),
    IPoIBCapture() / IPoIB() / ARP(32, sender_hardware=bytes(20), target_hardware=bytes(20)),
    Ethernet()
    / LLDP()
    / LLDPChassis()
    / LLDPSystemName(system_name="leaf")
    / PFCConfiguration()
    / LLDPOther()
    / LLDPEnd(),
    Ethernet() / LACP(),
    LRH() / IPv6() / UDP() / BTH(),
    roce(Opcode.RD_RDMA_WRITE_ONLY) / DCETH() / RETH() / bytes(8),
    roce(Opcode.RD_ACKNOWLEDGE) / DCETH(flags=0) / AETH(),
]
SEEDS = [wrap(bytes(write_only())) for wrap in WRAPPERS.values()] + [(each.link, bytes(each)) for each in _OTHERS]

# Made once: making and validating a strategy costs more than drawing from it.
_MADE = rdma_packets() | rdma_packets("native") | management_packets()
_NOISE = st.tuples(st.sampled_from(list(LINKS)), st.binary(max_size=120))
_FRAMES = st.one_of(_MADE.map(lambda packet: (packet.link, bytes(packet))), st.sampled_from(SEEDS), _NOISE)
_CHANGES = st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), max_size=6)


@st.composite
def damaged_frames(draw):
    link, wire = draw(_FRAMES)
    data = bytearray(wire)
    for at, value in draw(_CHANGES):
        data[at : at + 1] = [value]
    return link, bytes(data[: draw(st.none() | st.integers(0, len(data)))]) + draw(st.binary(max_size=8))
