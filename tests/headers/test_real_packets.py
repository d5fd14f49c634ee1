"""Bytes that others made: hardware, the Linux kernel and scapy."""

import json
import re

import pytest

import ibwire
from ibwire import crc
from ibwire.headers import AETH, BTH, GRH, LRH, UDP, XRCETH, FlowControl, IPv4, IPv6, Opcode

from support import PCAPS, SHARED, ibwire_command, needs_shared, shared_captures, shared_table
from support.in_process import ibwire_in_process
from support.packets import rebuilt


@pytest.mark.parametrize("path", [*shared_captures(), *PCAPS.glob("*.pcap*")], ids=lambda path: path and path.stem)
def test_every_frame_is_rebuilt_from_its_fields(path):
    for frame in ibwire.read(path):
        assert bytes(rebuilt(frame.packet)) == frame.data, frame.number
        assert bytes(frame.packet.replace()) == frame.data, frame.number


@pytest.mark.parametrize("path", shared_captures())
def test_computing_everything_afresh_gives_what_the_sender_computed(path):
    for frame in ibwire.read(path):
        packet = frame.packet
        if packet["icrc.status"] == "good":
            assert bytes(packet / b"") == frame.data[: packet.declared_length], frame.number


@needs_shared
def test_crc_counts_match_the_manifest():
    rows = shared_table("public/MANIFEST.tsv")
    assert len(rows) > 20
    for row in rows:
        report = ibwire.check(SHARED / "public" / row["file"])
        stated = row["icrc_verified"]
        good, checked = (0, 0) if stated == "n/a" else map(int, re.match(r"(\d+)/(\d+)", stated).groups())
        cut = int((re.search(r"(\d+) cut", stated) or [0, 0])[1])
        vcrcs = int((re.search(r"VCRC (\d+)/", stated) or [0, 0])[1])
        assert report.frames == int(row["packets"]), row["file"]
        assert (report.icrc.good, report.icrc.bad, report.icrc.unchecked) == (good, checked - good, cut), row["file"]
        assert (report.vcrc.good, report.vcrc.bad) == (vcrcs, 0), row["file"]


@needs_shared
def test_check_agrees_with_the_expected_verdicts():
    for row in shared_table("expected.tsv"):
        findings = ibwire.check(SHARED / row["file"]).findings
        ours = {"icrc.bad", "icrc.rewritten", "capture.cut"}
        assert {finding.code for finding in findings} & ours == set(row["must_raise"].split()) & ours, row["file"]
        assert {finding.code for finding in findings if finding.severity != "info"} <= {"icrc.bad"}, row["file"]


@needs_shared
def test_the_hex_vectors_decode():
    rows = shared_table("public/hex-vectors.tsv")
    assert rows
    for row in rows:
        data = bytes.fromhex(row["ethernet_frame_hex"])
        packet = ibwire.decode(data)
        verdict, opcode, traits = row["icrc_check"].split("; ")
        seen = {
            "v1": packet.grh is not None,
            "v2ip4": packet.ipv4 is not None,
            "v2ip6": packet.ipv6 is not None,
            "vlan": packet.vlan is not None,
            f"ecn{packet['ipv4.ecn'] or packet['ipv6.ecn']}": packet["ipv4.ecn"] or packet["ipv6.ecn"],
            "becn": packet.bth.becn,
            "pad": packet.pad,
            "udpsum": packet["udp.checksum_status"] == "good",
        }
        assert (verdict, packet.icrc.status) == ("ok", "good"), row["name"]
        assert opcode == f"opcode {packet.bth.opcode:02x}", row["name"]
        assert {name for name, holds in seen.items() if holds} == set(re.split("[ /]", traits)), row["name"]
        assert bytes(rebuilt(packet)) == data
        assert crc.icrc(data[:-4]) == int.from_bytes(data[-4:], "little")


@needs_shared
def test_the_vectors_of_the_fact_sheet():
    text = (SHARED.parent / "wire-format.md").read_text()
    vectors = re.findall(r"^\d+ (native|rocev1|rocev2|link) ([0-9a-f ]+)$", text, re.MULTILINE)
    assert len(vectors) == 10
    for kind, digits in vectors:
        link = {"native": "infiniband", "rocev1": "grh", "rocev2": "ip", "link": "flow-control"}[kind]
        shown = json.loads(ibwire_in_process("decode", "--json", digits).stdout)
        assert shown["frame"]["link"] == link
        assert {shown[name]["status"] for name in ("icrc", "vcrc", "lpcrc") if name in shown} == {"good"}


@needs_shared
def test_a_mirror_that_rewrites_the_source_port():
    done = ibwire_command("check", SHARED / "public/rocev2-hw-mirror-rc-write.pcap")
    assert done.returncode == 0
    assert "capture path rewrote the UDP source port: it reads 4791 but was 53427." in " ".join(done.stdout.split())


@needs_shared
def test_no_cut_frame_is_bad():
    frames = list(ibwire.read(SHARED / "public/rocev2-hw-mirror-uccl-cut.pcap"))
    assert [frame["icrc.status"] for frame in frames if frame.packet.stop] == ["unchecked"] * 489


@needs_shared
def test_real_dc_is_not_read_as_rd():
    packets = [frame.packet for frame in ibwire.read(SHARED / "public/rocev2-hw-mirror-dc-write.pcap")]
    assert all(packet.dceth and not packet.rdeth and not packet.deth for packet in packets)
    assert {(packet.reth.dma_length, len(packet.payload)) for packet in packets if packet.reth} == {(8, 8)}
    for packet in packets:
        # The lengths alone are enough, should the byte that RD reserves be zero.
        assert packet.replace({"dceth.flags": 0}).dceth


@pytest.mark.parametrize(
    ("packet", "digits"),
    [
        (
            IPv6(dscp=26, ecn=2, flow_label=0x12345)
            / UDP(checksum=0)
            / BTH(Opcode.RC_ACKNOWLEDGE, dest_qp=17, psn=5)
            / AETH(msn=1),
            "66a12345001c1140 20010db8000000000000000000000001 20010db8000000000000000000000002"
            "c00012b7001c0000 1100ffff0000001100000005 1f000001 d32f3885",
        ),
        (
            IPv4(dscp=26, ecn=2, id=1, options=b"\1\1\1\0") / UDP(checksum=0) / BTH(dest_qp=17, psn=5) / b"ABCDEFGH",
            "466a0038000140004011b345c0000201c000020201010100 c00012b700200000 0400ffff0000001100000005"
            "4142434445464748 7bf2f110",
        ),
        (
            LRH(vl=3) / BTH(Opcode.XRC_SEND_ONLY, dest_qp=17, psn=5) / XRCETH(srq=0x42) / b"A",
            "3002000200080001 a430ffff0000001100000005 00000042 41000000 077d0064 0578",
        ),
        (FlowControl(fctbs=0x10D, vl=5, fccl=0x21B) / b"", "010d521b f9c9"),
    ],
)
def test_computed_vectors(packet, digits):
    assert bytes(packet) == bytes.fromhex(digits)


def test_the_crc_functions_give_the_known_values():
    native = bytes(LRH() / GRH() / BTH() / b"data")
    assert crc.vcrc(b"123456789") == 0x0A3D
    assert crc.lpcrc(bytes.fromhex("010d521b")) == 0xC9F9
    assert crc.vcrc(native[:-2]).to_bytes(2, "little") == native[-2:]
    assert crc.icrc(native[:-6], "infiniband").to_bytes(4, "little") == native[-6:-2]
    with pytest.raises(ibwire.EncodeError, match="no BTH"):
        crc.icrc(bytes(60))
