"""Each kind of failure that the targets in fuzz/ have found, in its plainest form."""

import pytest

import ibwire
from ibwire.capture.batch import Batch
from ibwire.capture.record import Record
from ibwire.craft.anonymizer import Anonymizer
from ibwire.craft.editing import FieldSetter, repair_checksums
from ibwire.headers import BTH, DCETH, LRH, RETH, TCP, UDP, Ethernet, IPv4, IPv6, IPv6Extension, Opcode
from ibwire.table.dataframes import build_schema, to_data_frame
from ibwire.table.table import Table

from support.packets import roce


def test_a_frame_counts_once_though_two_of_its_headers_have_the_problem(tmp_path):
    ibwire.write(tmp_path / "a.pcap", Ethernet() / IPv6() / IPv6Extension() / IPv6Extension() / UDP() / BTH())
    findings = ibwire.check(tmp_path / "a.pcap").findings
    assert [(each.code, each.count, each.frames) for each in findings] == [("ip.options", 1, (1,))]


@pytest.mark.parametrize("length", [14, 9000])
def test_a_checksum_that_claims_the_crc_over_it_is_unchecked_and_left_alone(length):
    data = bytes(LRH() / IPv6() / UDP(dst_port=9, length=length, checksum=7) / b"data")
    packet = ibwire.decode(data, "infiniband")
    assert bytes(packet.replace()) == bytes(repair_checksums(packet)) == data
    for edited in (packet.replace({"lrh.dlid": 5}), FieldSetter(["lrh.dlid=5"])(packet)):
        assert (edited.udp.checksum, edited["udp.checksum_status"], edited.vcrc.status) == (7, "unchecked", "good")
    table = Table(Batch.of([Record(1, 0, data, len(data), "infiniband")]))
    assert to_data_frame(table, build_schema(["udp.checksum_status"])).item() == "unchecked"


@pytest.mark.parametrize(
    ("built", "size", "left"),
    [
        (Ethernet() / IPv4(protocol=4) / IPv4(options=b"secrets!"), 58, b"\x47"),
        (Ethernet() / IPv4() / TCP(options=b"secrets!"), 58, b"\x70"),
        (roce(Opcode.RD_RDMA_WRITE_ONLY) / DCETH(data=b"s" * 19) / RETH(), 70, b"\x10"),
        (IPv6() / UDP(), 30, b"\x60"),
        # As zeros, this is two whole headers and a third, which ends where the true one does.
        (IPv6() / IPv6Extension(next_header=0, length=2), 62, b"\x02"),
    ],
    ids=["ipv4 options", "tcp options", "dc", "raw ip", "ipv6 options"],
)
def test_the_anonymiser_makes_no_whole_header_of_a_cut_one(built, size, left):
    old = ibwire.decode(bytes(built)[:size], built.link, wire_length=len(bytes(built)))
    new = Anonymizer(b"key")(old)
    assert (new.stop, len(new.headers)) == (old.stop, len(old.headers))
    assert (new.payload + new.trailer).strip(b"\0") == left
