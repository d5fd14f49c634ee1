"""Functions that wrap an Ethernet frame in each tunnel, tag and trailer, without ibwire. Each returns (link, bytes)."""

import struct

from scapy.contrib.erspan import ERSPAN_II, ERSPAN_III, ERSPAN_PlatformSpecific
from scapy.contrib.geneve import GENEVE, GeneveOptions
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, CookedLinux, CookedLinuxV2, Dot1AD, Dot1Q, Ether
from scapy.layers.vxlan import VXLAN

ETHER = Ether(src="02:00:00:00:0a:01", dst="02:00:00:00:0a:02")
OVER_IPV4 = ETHER / IP(src="198.51.100.1", dst="198.51.100.2", id=7, tos=0x6A)
OVER_IPV6 = ETHER / IPv6(src="2001:db8:a::1", dst="2001:db8:a::2", fl=9, tc=0x6A)


def _tunnel(outer):
    return lambda frame: ("ethernet", bytes(outer / frame))


def _ethertype(frame):
    return struct.unpack_from(">H", frame, 12)[0]


def _tagged(*tags):
    def wrap(frame):
        layers = ETHER
        for tag in tags:
            layers = layers / tag
        layers.lastlayer().type = _ethertype(frame)
        return "ethernet", bytes(layers / frame[14:])

    return wrap


_ERSPAN_II = GRE(proto=0x88BE, seqnum_present=1, sequence_number=5) / ERSPAN_II(vlan=3, cos=2, session_id=9, index=77)
_ERSPAN_III = GRE(proto=0x22EB, seqnum_present=1, sequence_number=6)
_VXLAN = UDP(sport=50000, dport=4789) / VXLAN(flags=8, vni=1234)
_GENEVE_OPTION = GeneveOptions(classid=0xFFFF, type=1, data=b"abcd")

WRAPPERS = {
    "fcs": lambda frame: ("ethernet", frame + b"\xde\xad\xbe\xef"),
    "trailer": lambda frame: ("ethernet", frame + bytes(range(19))),
    "vlan": _tagged(Dot1Q(vlan=100, prio=3)),
    "qinq": _tagged(Dot1AD(vlan=7), Dot1Q(vlan=100, dei=1)),
    "sll": lambda frame: (
        "linux-sll",
        bytes(CookedLinux(proto=_ethertype(frame), lladdrtype=1, pkttype=4) / frame[14:]),
    ),
    "sll2": lambda frame: (
        "linux-sll2",
        bytes(CookedLinuxV2(proto=_ethertype(frame), lladdrtype=1, ifindex=3) / frame[14:]),
    ),
    "gre": _tunnel(OVER_IPV4 / GRE(proto=0x6558)),
    "gre-options": _tunnel(OVER_IPV6 / GRE(proto=0x6558, chksum_present=1, key_present=1, key=99, seqnum_present=1)),
    "erspan1": _tunnel(OVER_IPV4 / GRE(proto=0x88BE)),
    "erspan2": _tunnel(OVER_IPV4 / _ERSPAN_II),
    "erspan2-fcs": lambda frame: _tunnel(OVER_IPV6 / _ERSPAN_II)(frame + b"\xde\xad\xbe\xef"),
    "erspan3": _tunnel(OVER_IPV4 / _ERSPAN_III / ERSPAN_III(session_id=9, timestamp=123456, hw=5, d=1, gra=3)),
    "erspan3-platform": _tunnel(OVER_IPV4 / _ERSPAN_III / ERSPAN_III(o=1) / ERSPAN_PlatformSpecific(platf_id=3)),
    "nvidia": _tunnel(OVER_IPV6 / GRE(proto=0x8949) / bytes(range(22))),
    "vxlan": _tunnel(OVER_IPV4 / _VXLAN),
    "geneve": _tunnel(
        OVER_IPV6 / UDP(sport=50000, dport=6081) / GENEVE(proto=0x6558, vni=77, options=[_GENEVE_OPTION])
    ),
    "nested": _tunnel(OVER_IPV6 / _ERSPAN_II / OVER_IPV4 / _VXLAN),
}

# These lose the Ethernet header, so they carry only IP.
IP_WRAPPERS = {
    "raw-ip": lambda frame: ("ip", frame[14:]),
    "gre-ip": lambda frame: _tunnel(OVER_IPV4 / GRE(proto=_ethertype(frame)))(frame[14:]),
    "erspan3-ip": lambda frame: _tunnel(OVER_IPV4 / _ERSPAN_III / ERSPAN_III(ft=2))(frame[14:]),
}
