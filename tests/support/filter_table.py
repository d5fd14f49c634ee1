"""Filters that cover the language, and a capture in which each selects some frames and not all."""

import ibwire
from ibwire.headers import AETH, BTH, IETH, LRH, UDP, Ethernet, ImmDt, IPv4, Opcode

from support import PCAPS
from support.packets import roce, write_only
from support.wrappers import WRAPPERS

_START_NS = 1_700_000_000 * 10**9
# After the BTH, in the RETH, in the payload and in the ICRC. tshark shows the start of a cut header; ibwire does not.
_CUTS = (54, 60, 72, 80)


def _lines(text):
    return [line.strip() for line in text.strip().splitlines() if line.strip()]


# tshark 4.0 accepts these, and selects the same frames.
FILTERS = _lines(r"""
    infiniband
    infiniband.bth
    infiniband.reth
    infiniband.aeth.msn
    infiniband_link
    ip
    ipv6
    vlan
    macc
    erspan
    tcp.options
    !udp
    frame and not eth

    infiniband.bth.opcode == 10
    infiniband.bth.opcode eq 0x11
    infiniband.bth.opcode == 021
    infiniband.bth.opcode == 0b10001
    infiniband.bth.opcode == '\x04'
    infiniband.bth.opcode != 17
    infiniband.bth.opcode ne 4
    not infiniband.bth.opcode == 17
    infiniband.bth.psn < 6
    infiniband.bth.psn lt 5
    infiniband.bth.psn <= 5
    infiniband.bth.psn le 0
    infiniband.bth.psn > 5
    infiniband.bth.psn gt 16777214
    infiniband.bth.psn >= 5
    infiniband.bth.psn ge 0
    infiniband.bth.a == 1
    infiniband.bth.a == True
    infiniband.bth.se == FALSE
    infiniband.reth.va == 0xffffffffffffffff
    infiniband.reth.va > 0x7fffffffffffffff
    infiniband.reth.r_key != 7
    infiniband.aeth.syndrome.opcode == 3
    infiniband.aeth.syndrome.error_code != 2
    infiniband.lrh.dlid == 2
    infiniband.deth.q_key == 0x80010000
    macc.cbfc.pause_time.c3 > 0
    sll.pkttype == 4
    vlan.id == 100

    udp.port == 4791
    udp.port != 4791
    udp.port === 4791
    udp.port !== 4791
    udp.port any_eq 4789
    udp.port all_eq 4791
    udp.port any_ne 4791
    udp.port all_ne 4789
    udp.dstport != 4789
    all udp.port > 4790
    any udp.dstport != 4791
    all udp.dstport == 4791
    ip.version != 4

    infiniband.bth.opcode in {4, 10, 17}
    infiniband.bth.opcode in {6..11, 0x13 .. 0x14, 8}
    infiniband.bth.opcode not in {0..16}
    udp.port in {4789, 6081}
    udp.port not in {4789, 6081}
    all udp.port in {4790..65535}
    all udp.dstport not in {4789}
    frame.number in {1, 20..30, 100}

    infiniband.bth.psn & 1
    infiniband.bth.opcode bitwise_and 0x60
    infiniband.bth.psn & 3 == 2
    infiniband.bth.psn & 0xf != 5
    infiniband.aeth.syndrome & 0x60 >= 0x20
    not infiniband.bth.psn & 1
    infiniband.reth.va & 0x8000000000000000
    udp.port & 1 === 1

    ip.src == 192.0.2.1
    ip.src != 192.0.2.1
    ip.src !== 192.0.2.1
    ip.addr == 198.51.100.10
    ip.addr != 192.0.2.2
    !(ip.addr == 192.0.2.2)
    ip.addr == 198.51.100.0/24
    ip.addr === 192.0.2.77/24
    ip.src != 198.51.100.8/29
    ip.dst == 0.0.0.0/0
    ip.src > 192.0.2.1
    ip.src > 192.0.2.0/24
    ip.src <= 192.0.2.0/24
    ip.src in {198.51.100.2..198.51.100.9, 192.0.2.2}
    ip.dst in {10.0.0.0/8, 198.51.100.0/30}
    ip.src & 0.0.0.255 == 0.0.0.2
    ipv6.src == 2001:DB8:A:0:0:0:0:1
    ipv6.addr == 2001:db8:a::/48
    ipv6.dst != 2001:db8:a::/127
    infiniband.grh.dgid == ::/0
    eth.src == 02:00:00:00:0a:01
    eth.addr != 02-00-00-00-0A-02
    eth.dst == 0180.c200.0001
    eth.dst & 01:00:00:00:00:00
    eth.dst contains c2:00

    tcp.options contains 01:01:08:0a
    tcp.options contains "\x02\x04"
    tcp.options > ff:ff
    geneve.options == ff:ff:01:01:61:62:63:64
    geneve.options contains "abc"
    infiniband.immdt == de:ad:be:ef
    infiniband.immdt == 01020304
    infiniband.immdt != de.ad.be.ef
    infiniband.ieth in {00:00:12:34, 00:00:12:35}

    frame.len > 1000
    frame.time_relative < 0.00005
    frame.time_relative in {0.00001..0.000100001}
    frame.time_delta < 0
    frame.time_delta == -0.000001993
    frame.time_epoch >= 1700000000.000050008

    frame.cap_len < frame.len
    udp.srcport == udp.dstport
    udp.srcport != udp.dstport
    ip.src < ip.dst
    ip.src === ip.src
    frame.time_delta >= frame.time_relative

    ip and udp && infiniband.aeth
    vlan or ipv6 || macc
    macc or ipv6 and infiniband.aeth
    (macc or ipv6) and infiniband.aeth
    not ip and infiniband
    not (ip and infiniband)
    not not vxlan
    infiniband.bth.opcode==17&&(ip.src==192.0.2.2||!ip)
""")

# These use ibwire's names, or syntax that tshark 4.0 lacks. Each has one that selects the same frames.
EQUIVALENTS = {
    "bth.opcode == RC_RDMA_WRITE_ONLY": "infiniband.bth.opcode == 10",
    'bth.opcode != "rc_acknowledge"': "infiniband.bth.opcode != 17",
    "bth.opcode in {RC_SEND_FIRST..RC_SEND_ONLY, UD_SEND_ONLY}": "infiniband.bth.opcode in {0..4, 100}",
    "bth.service == ud": "infiniband.bth.opcode & 0xe0 == 0x60",
    "aeth.kind == nak": "infiniband.aeth.syndrome.opcode == 3",
    "aeth.nak_code == Remote_Access_Error": "infiniband.aeth.syndrome.error_code == 2",
    "ip.proto == gre": "ip.proto == 47",
    "bth.ack_req == true": "infiniband.bth.a == 1",
    "immdt.value == 0xdeadbeef": "infiniband.immdt == de:ad:be:ef",
    "infiniband.ieth == 0x1234": "infiniband.ieth == 00:00:12:34",
    "5 < bth.psn": "infiniband.bth.psn > 5",
    "192.0.2.0/24 != ipv4.src": "ip.src != 192.0.2.0/24",
    "RC_ACKNOWLEDGE == bth.opcode": "infiniband.bth.opcode == 17",
    "(bth.psn & 3) == 2": "infiniband.bth.psn & 3 == 2",
    "1 & bth.psn": "infiniband.bth.psn & 1",
    "bth.psn & 3 in {1, 2}": "infiniband.bth.psn & 3 == 1 or infiniband.bth.psn & 3 == 2",
    "any udp.port not in {4791}": "udp.port !== 4791 or not udp.port",
    "ipv4 xor bth": "(ip and not infiniband.bth) or (infiniband.bth and not ip)",
    "vlan or ipv6 ^^ gre and ipv4": "vlan or (ipv6 and not (gre and ip)) or (gre and ip and not ipv6)",
    "lrh AND NOT grh": "infiniband.lrh and not infiniband.grh",
    "frame.time_ns > 1700000000000050008": "frame.time_epoch > 1700000000.000050008",
    "frame.time_delta > 1e-6": "frame.time_delta > 0.000001",
    'ethernet.src == "02:00:00:00:0a:01"': "eth.src == 02:00:00:00:0a:01",
    'pfc.quanta == "0 0 0 65535 0 0 0 0"': "macc.cbfc.pause_time.c3 == 65535",
    "frame.link == flow-control": "infiniband_link",
    'frame.headers contains "udp:vxlan"': "vxlan",
    "stop.limit == snaplen": "frame.cap_len < frame.len",
}

OWN_FILTERS = [
    *EQUIVALENTS,
    *_lines(r"""
        all udp.port in {4791, 49152..65535}
        icrc
        stop
        payload.data
        icrc.status == bad
        icrc.status != GOOD
        icrc.status in {bad, "unchecked"}
        vcrc.status == good
        udp.checksum_status == good
        icrc.value != icrc.expected
        icrc.status == vcrc.status
        stop.layer in {bth..reth}
        payload.length > 0 and not pad.data
        payload.data == "hello"
        payload.data != 68:65:6c:6c:6f
        payload.data contains "rdma-ping"
        payload.data contains pad.data
        grh.sgid <= grh.dgid
        frame.time_ns & 1
        frame.number < frame.time_ns and bth.psn < reth.va
    """),
]


def _packets():
    for path in sorted(PCAPS.glob("*.pcap")):
        yield from (frame.packet for frame in ibwire.read(path))
    whole = bytes(write_only())
    # tshark has no `vlan.id` for an 802.1ad tag, and does not look inside NVIDIA's mirror header.
    wrapped = (wrap(whole) for name, wrap in WRAPPERS.items() if name not in ("qinq", "nvidia"))
    yield from (ibwire.decode(data, link) for link, data in wrapped)
    yield from (ibwire.decode(whole[:size], wire_length=len(whole)) for size in _CUTS)
    yield Ethernet() / IPv4() / UDP(src_port=40000, dst_port=9) / b"not RDMA"
    yield write_only(bytes(5))
    yield write_only(psn=2**24 - 1).replace({"reth.va": 2**64 - 1})
    yield roce(Opcode.RC_SEND_ONLY_WITH_IMMEDIATE) / ImmDt(0xDEADBEEF) / bytes(8)
    yield roce(Opcode.RC_SEND_ONLY_WITH_IMMEDIATE) / ImmDt(0x01020304) / bytes(8)
    yield roce(Opcode.RC_SEND_ONLY_WITH_INVALIDATE) / IETH(0x1234) / bytes(8)
    yield LRH(slid=2, dlid=1) / BTH(Opcode.RC_ACKNOWLEDGE, dest_qp=17) / AETH(0x60)


def write_capture(path):
    """Write a pcapng of the bundled captures, and of tunnelled, cut and rare packets. Some times run backwards."""
    timed = (
        (_START_NS + 1000 * index + index % 7 - 2994 * (index % 10 == 9), packet)
        for index, packet in enumerate(_packets())
    )
    ibwire.write(path, timed, format="pcapng")
    return path
