import copy
import ipaddress
import pickle
import subprocess
import sys
import zlib

import construct
import pytest
from scapy.contrib import roce as scapy_roce
from scapy.layers.inet import IP
from scapy.layers.inet import UDP as ScapyUDP  # noqa: N811
from scapy.layers.inet6 import IPv6 as ScapyIPv6
from scapy.layers.l2 import Ether

import ibwire
from ibwire import EncodeError, Packet, schemas
from ibwire.headers import (
    AETH,
    BTH,
    CNP,
    DCETH,
    DETH,
    ERSPAN1,
    GRE,
    GRH,
    LRH,
    RDETH,
    RETH,
    RWH,
    UDP,
    VLAN,
    VXLAN,
    Ethernet,
    IPv4,
    IPv6,
    Opcode,
    credit_count,
    rnr_wait_ns,
)
from ibwire.headers.operations import list_extension_headers

from support.packets import roce, write_only


@pytest.mark.parametrize("size", range(5))
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (IPv4(id=1), IP(src="192.0.2.1", dst="192.0.2.2", flags="DF")),
        (IPv6(), ScapyIPv6(src="2001:db8::1", dst="2001:db8::2")),
    ],
)
def test_scapy_builds_the_same_bytes(ours, theirs, size):
    payload, pad = b"x" * size, -size % 4
    expected = (
        Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")
        / theirs
        / ScapyUDP(sport=0xC000, dport=4791)
        / scapy_roce.BTH(opcode=4, dqpn=17, psn=5, ackreq=1, padcount=pad)
        / (payload + bytes(pad))
    )
    assert bytes(Ethernet() / ours / UDP() / BTH(dest_qp=17, psn=5, ack_req=1) / payload) == bytes(expected)


@pytest.mark.parametrize(
    ("opcode", "names"),
    [
        (0x0B, "reth immdt"), (0x0E, ""), (0x12, "aeth atomicacketh"), (0x16, "ieth"), (0x1C, "feth reth"),
        (0x1D, "reth"), (0x4C, "rdeth deth reth"), (0x4E, "rdeth"), (0x51, "rdeth aeth"), (0x55, "rdeth deth"),
        (0x65, "deth immdt"), (0x81, "cnp"), (0xA1, "xrceth"), (0xB3, "xrceth atomiceth"), (0xB1, "aeth"),
    ],
)  # fmt: skip
def test_each_opcode_has_its_extension_headers(opcode, names):
    assert [cls._spec.name for cls in list_extension_headers(opcode)] == names.split()


def test_credit_and_rnr_codes_give_their_values():
    assert [credit_count(code) for code in (0, 1, 4, 5, 7, 16, 29, 30, 31)] == [0, 1, 4, 6, 12, 256, 24576, 32768, None]
    assert [rnr_wait_ns(code) / 1e6 for code in (0, 1, 5, 12, 16, 31)] == [655.36, 0.01, 0.06, 0.64, 2.56, 491.52]
    assert AETH(0x62, 4).summary() == "msn=4 (NAK, remote access error)"
    assert (AETH(0x62).nak_code, AETH(0x62).rnr_code) == (2, None)


def test_a_native_cnp_decodes_with_or_without_a_body():
    bare = LRH() / BTH(Opcode.NATIVE_CNP, becn=1)
    assert [ibwire.decode(bytes(packet), "infiniband").cnp for packet in (bare, bare / CNP())] == [None, CNP()]


def test_rd_is_told_from_dc():
    start = roce(Opcode.RD_RDMA_WRITE_ONLY)
    as_rd, as_dc = (
        ibwire.decode(bytes(start / own / RETH(va=8) / bytes(16))) for own in (RDETH(ee_context=3) / DETH(), DCETH())
    )
    assert (as_rd.rdeth.ee_context, as_rd.dceth, as_rd.reth.va) == (3, None, 8)
    assert (as_dc.rdeth, as_dc.dceth, as_dc.reth.va) == (None, DCETH(), 8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BTH(psn=2**24), r"bth.psn must be uint24 \(0 to 16777215\), not 16777216"),
        (lambda: BTH(psn=-1), "bth.psn"),
        (lambda: BTH(psn=1.0), "bth.psn"),
        (lambda: BTH(psn=None), "bth.psn"),
        (lambda: BTH(opcode="WRITE"), "bth.opcode"),
        (lambda: IPv4(src="192.0.2"), "ipv4.src must be IPv4 address"),
        (lambda: IPv4(src=bytearray(3)), "ipv4.src"),
        (lambda: Ethernet(dst="02:00:00:00:00:0g"), "ethernet.dst"),
        (lambda: BTH().replace(pns=1), "did you mean bth.psn"),
        (lambda: Ethernet() / IPv4, r"stack IPv4\(\)"),
        (lambda: GRE() / ibwire.decode(bytes(write_only())[:72]), "a cut packet"),
        (lambda: write_only() / BTH(), "cannot follow a payload"),
        (lambda: write_only().replace({"aeth.msn": 1}), "has no aeth.msn"),
        (lambda: write_only().replace(payload="text"), "payload must be bytes"),
        (lambda: ibwire.encode(write_only(), icrc=2**32), "32-bit number"),
        (lambda: ibwire.encode(write_only(), vcrc=1), "no header that brings"),
        (lambda: bytes(write_only(bytes(65536))), "udp.length cannot describe"),
        (lambda: bytes(IPv4(options=b"\1") / b""), "ipv4.ihl cannot describe 1 bytes"),
        (lambda: bytes(LRH() / RWH() / b"odd"), "not a multiple of 4"),
        (lambda: bytes(BTH() / b"data"), "this packet has none"),
    ],
)
def test_a_callers_mistake_raises(make, message):
    with pytest.raises(EncodeError, match=message):
        make()


def test_values_may_be_given_in_other_types():
    class Index:
        def __index__(self):
            return 5

    assert BTH(opcode="RC_ACKNOWLEDGE", psn=Index()) == BTH(opcode=17, psn=5)
    assert IPv4(src=ipaddress.ip_address("10.0.0.1")) == IPv4(src=b"\x0a\0\0\1") == IPv4(src="10.0.0.1")
    assert Ethernet(src="0A-00-00-00-00-01").src == Ethernet(src="0a00.0000.0001").src == "0a:00:00:00:00:01"
    assert bytes(roce() / bytearray(b"abc")) == bytes(roce() / b"a" / memoryview(b"bc"))


def test_given_lengths_and_crcs_are_written_even_if_wrong():
    right = bytes(write_only())
    assert ibwire.encode(write_only().replace({"udp.checksum": 0}), icrc=0)[-4:] == bytes(4)
    assert ibwire.encode(write_only(), trailer=b"FCS!") == right + b"FCS!"
    assert len(ibwire.encode(write_only(), icrc=b"")) == len(right) - 4
    assert ibwire.decode(ibwire.encode(write_only(), pad=b"\1\2\3")).pad == b"\1\2\3"
    lying = ibwire.decode(bytes(Ethernet() / IPv4() / UDP(length=24) / BTH() / bytes(8)))
    assert (lying.udp.length, lying.ipv4.total_length) == (24, 52)


def test_headers_and_packets_are_immutable_values():
    packet = ibwire.decode(bytes(write_only()))
    for thing, attribute in ((packet.bth, "psn"), (packet.bth, "pns"), (packet, "bth"), (packet, "payload")):
        with pytest.raises(AttributeError):
            setattr(thing, attribute, 1)
    assert {packet, write_only(), copy.deepcopy(packet), pickle.loads(pickle.dumps(write_only()))} == {packet}
    assert eval(repr(write_only()), vars(ibwire.headers)) == packet


def test_absent_headers_and_fields_read_as_none():
    packet = ibwire.decode(bytes(write_only()))
    assert (packet.aeth, packet["aeth.msn"], packet.vcrc, packet.all(AETH), AETH in packet) == (
        None,
        None,
        None,
        [],
        False,
    )
    with pytest.raises(KeyError):
        packet[AETH]
    with pytest.raises(ibwire.UnknownNameError, match=r"did you mean bth\.psn"):
        packet["psn"]
    with pytest.raises(ibwire.UnknownNameError, match="no link is called"):
        ibwire.decode(b"", "token-ring")


def test_a_truncated_packet_reports_its_lengths_and_where_it_stops():
    data = bytes(write_only())
    packet = ibwire.decode(data[:63], wire_length=len(data) + 4)
    assert (packet.captured_length, packet.wire_length, packet.declared_length) == (63, 86, 82)
    assert (packet.bth.psn, packet.reth, packet.stop) == (5, None, ibwire.Stop("reth", 54, 16, 9, "snaplen"))
    assert ibwire.decode(bytes(roce(Opcode.RC_ACKNOWLEDGE)) + bytes(20)).stop == ibwire.Stop(
        "aeth", 54, 4, 0, "udp.length"
    )


def test_decoding_stops_at_the_limit_on_headers():
    packet = ibwire.decode(bytes(Packet([Ethernet(), *[VLAN()] * 100])))
    assert (len(packet.headers), packet.stop.limit) == (48, "depth")


class TestEditing:
    packet = ibwire.decode(bytes(write_only()) + b"FCS!")

    def test_right_stays_right(self):
        edited = self.packet.replace({"ip.src": "10.0.0.1", "ipv4.options": bytes(4)}, payload=b"much longer")
        expected = write_only(b"much longer").replace(ipv4=IPv4(src="10.0.0.1", options=bytes(4)), trailer=b"FCS!")
        assert edited == expected

    def test_wrong_stays_wrong_by_as_much(self):
        wrong = self.packet.replace({"ipv4.total_length": self.packet.ipv4.total_length + 2}, icrc=1)
        edited = wrong.replace(payload=bytes(64))
        assert edited.ipv4.total_length - edited.udp.length == 22
        assert edited.icrc.value ^ edited.icrc.expected == wrong.icrc.value ^ wrong.icrc.expected != 0

    def test_none_repairs(self):
        wrong = self.packet.replace({"ipv4.checksum": 1}, icrc=1)
        assert wrong.replace({"ipv4.checksum": None}, icrc=None) == self.packet

    def test_a_zero_udp_checksum_stays_zero(self):
        bare = self.packet.replace({"udp.checksum": 0})
        assert bare.replace({"bth.psn": 1}).udp.checksum == ibwire.decode(bytes(bare / b"more")).udp.checksum == 0

    def test_a_header_is_replaced_whole(self):
        assert self.packet.replace(bth=self.packet.bth.replace(psn=6)) == write_only(psn=6).replace(trailer=b"FCS!")

    def test_stacking_computes_afresh(self):
        old = self.packet.replace({"ipv4.checksum": 1}, icrc=1)
        assert old.ethernet / old.ipv4 / old.udp / old.bth / old.reth / b"ab" == write_only(b"ab")
        assert (
            old.ethernet / GRH() / old.bth / old.reth / old.payload
            == Ethernet() / GRH() / write_only().bth / write_only().reth / b"hello"
        )

    def test_stacking_keeps_what_cannot_be_computed(self):
        read = ibwire.decode(bytes(roce(Opcode.RC_RDMA_READ_REQUEST) / RETH(dma_length=4096)))
        assert (LRH() / read.bth / read.reth).reth.dma_length == 4096
        assert (read.ipv4 / read.udp.replace(length=9) / b"")["udp.length"] == 9

    def test_a_good_fcs_stays_good(self):
        data = bytes(write_only())
        edited = ibwire.decode(data + zlib.crc32(data).to_bytes(4, "little")).replace(payload=b"other")
        assert edited.trailer == zlib.crc32(bytes(write_only(b"other"))).to_bytes(4, "little")

    @pytest.mark.parametrize("tunnel", [[GRE(checksum_present=1), ERSPAN1()], [UDP(), VXLAN()]], ids=["gre", "vxlan"])
    def test_a_good_fcs_inside_a_tunnel_stays_good(self, tunnel):
        def with_fcs(data):
            return data + zlib.crc32(data).to_bytes(4, "little")

        def mirrored(payload):
            outer = Packet([Ethernet(), IPv4(), *tunnel], with_fcs(bytes(write_only(payload))))
            return ibwire.decode(with_fcs(bytes(outer)))

        assert mirrored(b"hello").replace(payload=b"much longer") == mirrored(b"much longer")

    def test_roce_on_another_port_stays_roce(self):
        moved = self.packet.replace({"udp.dst_port": 5000})
        assert (moved.icrc.status, moved.replace({"udp.dst_port": 4791})) == ("good", self.packet)

    def test_a_cut_packet_stays_cut(self):
        data = bytes(write_only(bytes(99)))
        edited = ibwire.decode(data[:80], wire_length=len(data)).replace({"bth.psn": 6}, icrc=None)
        assert (edited.wire_length, edited.captured_length, edited.icrc.status) == (len(data), 80, "unchecked")


class TestSchemas:
    def test_they_nest_in_other_constructs(self):
        first, second = bytes(LRH() / BTH(psn=1) / b"abc"), bytes(LRH() / GRH() / BTH(psn=2))
        log = construct.Struct(
            "magic" / construct.Const(b"LOG"), "packets" / construct.GreedyRange(schemas.native_schema())
        )
        parsed = log.parse(b"LOG" + first + second)
        assert [(each.bth.psn, each.vcrc_status) for each in parsed.packets] == [(1, "good"), (2, "good")]
        assert log.build(parsed) == b"LOG" + first + second

    def test_a_bad_crc_parses_and_builds(self):
        data = ibwire.encode(write_only(), icrc=0)
        parsed = schemas.roce_v2_schema().parse(data)
        assert (parsed.icrc_status, schemas.roce_v2_schema().build(parsed)) == ("bad", data)

    def test_tags_dc_and_link_packets(self):
        data = bytes(Ethernet() / VLAN(id=1) / VLAN(id=2) / GRH() / BTH(Opcode.RD_ACKNOWLEDGE) / DCETH() / AETH(msn=3))
        parsed = schemas.roce_v1_schema().parse(data)
        assert ([tag.id for tag in parsed.vlan], parsed.rdeth, parsed.aeth.msn) == ([1, 2], None, 3)
        assert schemas.roce_v1_schema().build(parsed) == data
        fields = {"fctbs": 0x10D, "vl": 5, "fccl": 0x21B}
        assert schemas.link_packet_schema().build({"flow_control": fields}).hex() == "010d521bf9c9"
        assert schemas.header_schema(GRE).build({"key": 7}).hex() == "200088b500000007"

    @pytest.mark.parametrize(
        "data", [bytes(write_only())[:size] for size in range(82)] + [bytes(Ethernet() / GRH() / BTH())], ids=len
    )
    def test_what_is_not_a_whole_roce_v2_packet_is_refused(self, data):
        with pytest.raises(construct.ConstructError):
            schemas.roce_v2_schema().parse(data)


def test_importing_loads_nothing_heavy():
    program = "import sys, ibwire; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "ibwire.codec" in loaded
    assert not loaded & {"numpy", "polars", "scapy", "click", "hypothesis"}
