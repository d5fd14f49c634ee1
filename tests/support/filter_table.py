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

    frame[0:6] == 02:00:00:00:0a:02
    frame[12] == 8
    frame[14] == 45
    frame[0x0e] == 0x45
    frame[14] == 'E'
    frame[14] > 45
    frame[12-13] == 86:dd
    eth and frame[12:2] != 0800
    frame[:2] == 01.80
    frame[100]
    frame[62:]
    frame[60:10]
    frame[-100:2]
    frame[-4:] == de:ad:be:ef
    frame[-4--3] == de:ad
    frame[-1] == ef
    frame[12,14,23] == 08:45:11
    frame[0:2,12-13] == 02:00:81:00
    frame[0:12] == 02:00:00:00:0a:02:02:00:00:00:0a:01
    frame[0:70] contains c0:00:02:02
    frame[12:4][1] == dd
    frame[0:6] == eth.dst
    frame[26:2] == frame[30:2] and eth
    eth[0:3] == 01:80:c2
    eth[-2:] == 08:06
    vlan[0:2] == 60:64
    ip[9] == 2f
    ip[12:4] == c6:33:64:01
    udp[2:2] == 12:b7
    udp[-2:] != 00:00
    infiniband[0:2] == 0a:00
    infiniband.bth[0] == 04
    infiniband.bth[9:3] > 00:00:05
    infiniband.reth[12:] == 00:00:00:05
    data[0:4] == "rdma"
    data.data[1:3] == 64:6d:61
    eth.src[4:] == 0a:01
    eth.addr[0:3] == 01:80:c2
    ip.src[3] == 1
    ip.addr[0:2] === c0:00
    ipv6.src[0] == fe
    tcp.options[0:2] == 01:01
    infiniband.immdt[0] == de
    frame.protocols[0:3] == "sll"
    frame.protocols[-4:] == "icmp" or frame.protocols[-3:] == "arp"

    frame contains "ping"
    frame contains de:ad:be:ef
    eth contains "ping"
    ip contains "ping"
    udp contains "rdma-ping-1"
    infiniband contains "ping"
    data contains "ping"
    frame matches "RDMA-PING-[0-9]+"
    frame ~ "(?-i)RDMA-PING|\\x88\\x08"
    frame matches "\\xde\\xad"
    frame matches "\\xfe\\xad|[\\xdf-\\xdf]\\xff|\\x12\\xb5"
    frame matches r"^.{14}E"
    udp matches "ping-\\d: [a-z]{3}"
    data.data matches "^rdma"
    eth.dst matches "^\\x01"
    frame.protocols matches "VLAN.*ipv6"
    frame.protocols[0:3] matches "SLL"
    not frame.protocols matches ":(gre|vxlan):"

    frame.len - 14 == ip.len
    frame.len -14 == ip.len
    frame.len == 14 + ip.len
    frame.len+1==63
    frame.len/2==31
    frame.len == 124/2
    frame.len == 60 + 2
    frame.len + 2 * 2 == 66
    {frame.len + 2} * 2 == 128
    frame.len - 10 - 2 == 50
    frame.len / 4 / 2 == 7
    frame.len % 4 == 2 and eth
    frame.len % 2
    frame.len - 62
    -frame.len == -62
    -frame.time_delta > 0
    frame.len / infiniband.bth.padcnt > 30
    frame.len % infiniband.bth.padcnt == 0
    infiniband.bth.psn % 8 == 5
    infiniband.reth.va / 4096 > 1000
    infiniband.reth.va % 4096 == 4095
    udp.length - 24 == infiniband.reth.dmalen + 16
    udp.port + 1 == 4790
    frame.time_delta + 1 > 1.000002
    frame.time_relative - frame.time_delta > 0.0001
    frame.len & 3 + 1 == 4 and eth
    frame.len + 1 & 3 == 3 and eth
    frame.len & frame.cap_len == 62
    frame.len & 2 == infiniband.bth.psn & 2
    ip.src & ip.dst == 192.0.2.0
    frame[14] & 0x0f == 5
    frame[0] & 1
    frame[12:2] & 00:ff
    frame[12:2] & ff:00 == 08:00
    eth.dst[0] & 1 == 1
    frame.len in {frame.cap_len}
    udp.srcport in {udp.dstport, 40000}

    len(frame) == 62
    len(frame) < frame.len
    len(ip) == 20
    len(ipv6.src) == 16
    len(infiniband.bth.psn) == 3
    len(tcp.options) > 12
    len(data.data) == 16
    count(ip.src) == 1
    count(ip.addr) > 2
    count(eth) == 3
    count(infiniband) == 1
    count(vlan.id) < 2
    upper(frame.protocols) contains "VXLAN"
    lower(frame.protocols) == "eth:ethertype:macc"
    string(ip.src) == "192.0.2.1"
    string(infiniband.bth.destqp) == "17"
    string(eth.src) contains "0a:01"
    string(frame.number) matches "[13579]$"
    max(udp.srcport, udp.dstport) == 4791
    min(udp.port) == 4789
    min(udp.port, 5000) == 5000
    max(ip.ttl, ipv6.hlim) == 64
    max(ip.src, ip.dst) == 192.0.2.2
    abs(ip.ttl) == 64

    ip#2
    eth#3
    ip.src#2
    ip.src#1 == 198.51.100.1
    ip.addr#1 == 192.0.2.2
    ip.src#[-1] == 192.0.2.1
    ip.dst#[2-3] == 192.0.2.2
    ip.src#[2:] == 198.51.100.1 or ip.src#[1,3] == 192.0.2.2
    udp.port#2 == 4791
    ip.src#2[3] == 02

    frame.time >= "2023-11-14T22:13:20.0001Z"
    frame.time == "2023-11-14 22:13:20.000001001 UTC"
    frame.time < "2023-11-14 23:13:20.0002+01:00"
    frame.time < "2023-11-14T16:43:20.00005-0530"
    frame.time > "Nov 14, 2023 22:13:20.0003 UTC"
    frame.time in {"2023-11-14 22:13:20.0001Z".."2023-11-14 22:13:20.0002Z"}

    eth
    udp
    arp
    frame.protocols == "eth:ethertype:ip:udp:infiniband" and frame.cap_len == frame.len
    frame.protocols contains "erspan:eth"
    data and frame.cap_len == frame.len
    data.len == 64
    data.len > 1000
    _ws.malformed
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
    "udp[8:1] == 04": "udp.payload[0] == 04",
    "bth[0] == 0x11": "infiniband.bth.opcode == 17",
    "bth[0] in {04, 0a..0b}": "infiniband.bth.opcode in {4, 10, 11}",
    "bth[5:3] == 0x11": "infiniband.bth.destqp == 17",
    "ip#2[9] == 11": "ip.proto#2 == 17",
    "payload[0:4] == 72:64:6d:61": 'data[0:4] == "rdma"',
    "frame.len-14 == ip.len": "frame.len - 14 == ip.len",
    "(frame.len + 2) * 2 == 128": "frame.len == 62",
    "100 - frame.len > 30": "frame.len < 70",
    "frame.len + 1 in {63, 70 + 9}": "frame.len in {62, 78}",
    "frame.len in {ip.len..ip.len + 14}": "ip.len <= frame.len and ip.len + 14 >= frame.len",
    "abs(frame.time_delta) > 0.0000019": "frame.time_delta > 0.0000019 or frame.time_delta < -0.0000019",
    "ip.ttl * 8 == 512": "ip.ttl == 64",
    "reth.va + 1 == 0x10000000000000000": "infiniband.reth.va == 0xffffffffffffffff",
    "frame.time_delta * 2 > 3 / 1000000": "frame.time_delta > 0.0000015",
    'frame.time - "2023-11-14T22:13:20Z" < 0.0001': "frame.time_epoch < 1700000000.0001",
    "frame.time + 60 > 2023-11-14T22:14:20.0001Z": "frame.time_epoch > 1700000000.0001",
    'hex(bth.dest_qp) == "0x000011"': "infiniband.bth.destqp == 17",
    'dec(bth.opcode) matches "^1.$"': "infiniband.bth.opcode in {10..19}",
    'vals(bth.opcode) contains "RC_ACK"': "infiniband.bth.opcode == 17",
    'string(frame.time_delta) == "-0.000001993"': "frame.time_delta == -0.000001993",
    "max(pfc.quanta) == 65535": "macc.cbfc.pause_time.c3 == 65535",
    '_ws.col.Info contains "RC Acknowledge"': "infiniband.bth.opcode == 17",
    '_ws.col.protocol == "ARP"': "arp",
    "_ws.col.Source == 192.0.2.2 and bth": "ip.src#[-1] == 192.0.2.2 and infiniband.bth",
    '_ws.col.Destination == "LID 1"': "infiniband.lrh.dlid == 1 and not infiniband.grh",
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
        frame.time_ns * frame.time_ns % 7 == 2
        frame[20:] & frame[40:] contains 40:00
        data.data != payload.data
        frame contains ip.dst
        len(_ws.col.info) > 80
        string(frame.time) matches r"\.0001"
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
