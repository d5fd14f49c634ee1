"""The storage headers, against what Linux's initiators and targets did and against layouts from the specifications."""

import json
import pickle
import struct
from collections import Counter

import pytest

import ibwire
from ibwire import headers
from ibwire.capture.summary import summarize_packet
from ibwire.craft.anonymizer import Anonymizer
from ibwire.headers import Opcode, SCSICommand
from ibwire.headers.rules import validate
from ibwire.headers.storage import nfs_codes, scsi
from ibwire.scapy import from_scapy, to_scapy

from support import PCAPS
from support.packets import rebuilt
from support.storage import RECORDINGS, command, frames_of, one_of_each_kind, path_of, send

every_recording = pytest.mark.parametrize("name", RECORDINGS)


def truth_of(name):
    return json.loads((PCAPS / f"rxe-{name}.truth.json").read_text())


def values_of(name, field):
    return [value for frame in frames_of(name) for value in frame.all(field)]


def words(*numbers):
    return struct.pack(f">{len(numbers)}I", *numbers)


def as_nfs(message):
    return ibwire.decode(bytes(send(message)), storage="nfs")


@pytest.mark.parametrize("name", ["iser", "srp"])
def test_scsi_commands_and_statuses_are_those_that_the_kernel_counted(name):
    names = (scsi.name_opcode(opcode).removeprefix("opcode ") for opcode in values_of(name, "scsi_cdb.opcode"))
    statuses = values_of(name, "iscsi.status") + values_of(name, "srp_rsp.status")
    assert Counter(names) == truth_of(name)["commands"]
    assert Counter(map(scsi.name_status, statuses)) == truth_of(name)["statuses"]
    assert len(values_of(name, "scsi.sns.key")) == truth_of(name)["statuses"]["CHECK_CONDITION"]


def test_the_buffers_of_an_srp_command_hold_its_blocks():
    packets = [frame.packet for frame in frames_of("srp") if frame["scsi_cdb.blocks"]]
    # The longest lists go on in the next packet.
    packets = [packet for packet in packets if packet.scsi_cdb.blocks < 256]
    assert {packet.srp_cmd.out_format or packet.srp_cmd.in_format for packet in packets} == {1, 2, 3}
    for packet in packets:
        assert sum(packet.all("srp_buffer.length") + packet.all("srp_immediate.length")) == 512 * packet.scsi_cdb.blocks


def test_nfs_procedures_and_operations_are_those_that_the_kernel_counted():
    calls = [call for frame in frames_of("nfs3") if (call := frame.packet.rpc_call)]
    names = (nfs_codes.name_procedure(call.program, call.program_version, call.procedure) for call in calls)
    assert Counter(names) == truth_of("nfs3")["commands"]
    assert not values_of("nfs3", "nfs4_reply")
    # The server counts those that it carried out, and it stops at a failure.
    asked, done = Counter(map(nfs_codes.name_operation, values_of("nfs4", "nfs4_op.opcode"))), truth_of("nfs4")
    assert asked >= Counter(done["operations"])
    assert asked.total() == sum(values_of("nfs4", "nfs4_call.count"))
    assert len(values_of("nfs4", "nfs4_result")) == sum(values_of("nfs4", "nfs4_reply.count"))
    assert not values_of("nfs4", "nfs_reply")


def test_a_reply_that_came_by_write_decodes_from_bare_bytes():
    xids = {frame["rpcordma.xid"] for frame in frames_of("nfs4") if frame["rpcordma.type"] == 1}
    writes = (frame.packet.payload for frame in frames_of("nfs4") if frame.packet.reth and frame.packet.payload)
    replies = [reply for reply in (ibwire.decode(data, "rpc") for data in writes) if reply["rpc.xid"] in xids]
    assert len(replies) == len(xids) > 10
    assert all(len(reply.all("nfs4_result")) == reply.nfs4_reply.count for reply in replies)


def test_a_packet_cut_at_any_byte_is_to_the_transport_what_it_was():
    for whole in one_of_each_kind():
        data = bytes(whole)
        for size in range(50, min(len(data), whole._stack.size + 8)):
            cut = ibwire.decode(data[:size], wire_length=len(data), storage=whole._source[-1])
            opaque = cut._with_storage(None)
            assert cut.headers == whole.headers[: len(cut.headers)]
            assert (cut._transport_payload(), validate(cut)) == (opaque._transport_payload(), validate(opaque))
            assert summarize_packet(cut).isprintable()


def test_a_message_that_ends_at_any_byte_is_not_malformed():
    for whole in (packet for packet in one_of_each_kind() if not packet.mad):
        message = whole._transport_payload()
        for size in range(min(len(message), whole._stack.upper_headers_size + 4)):
            packet = ibwire.decode(bytes(send(message[:size])), storage=whole._source[-1])
            assert (packet.stop, validate(packet), packet._transport_payload()) == (None, (), message[:size])
            assert summarize_packet(packet).isprintable()


def test_packets_are_rebuilt_pickled_and_converted_to_scapy():
    for packet in one_of_each_kind():
        layers = to_scapy(packet)
        layers.clear_cache()
        for copy in (rebuilt(packet), pickle.loads(pickle.dumps(packet)), from_scapy(layers)):
            assert (bytes(copy), copy.headers) == (bytes(packet), packet.headers)


def test_a_lone_packet_is_opaque_unless_its_protocol_is_named():
    data = bytes(command(0x1234))
    message = "02403412 01000000" + "00" * 16 + "0010000000000000 000200 07000000 40 3412" + "00" * 22
    assert ibwire.decode(data).payload == bytes.fromhex(message)
    assert ibwire.decode(data, storage="nvme").payload == b""
    assert to_scapy(command(0x1234)).cid == 0x1234
    with pytest.raises(ibwire.UnknownNameError, match="use one of"):
        ibwire.decode(data, storage="smb")


def test_an_edit_of_a_name_keeps_the_rest_of_the_message():
    old = next(frame.packet for frame in frames_of("nfs4") if frame["nfs_name"] and frame["nfs4_op.opcode"] == 9)
    for name in ("a", "abcd", "abcdefg"):
        new = old.replace({"nfs_name.name": name})
        assert (new.nfs_name.name, new.all("nfs4_op"), new.icrc.status) == (name, old.all("nfs4_op"), "good")
    assert bytes(headers.NFSName(name="abcde")) == words(5) + b"abcde\0\0\0"


@pytest.mark.parametrize(
    ("cdb", "lba", "blocks"),
    [
        ("08 3f fffe 00 00", 0x1FFFFE, 256),
        ("0a 01 0002 05 00", 0x10002, 5),
        ("28 08 fffffffe 1f 0102 00", 0xFFFFFFFE, 0x102),
        ("aa 00 00000009 01020304 00 00", 9, 0x1020304),
        ("88 00 8102030405060708 090a0b0c 00 00", 0x8102030405060708, 0x90A0B0C),
        ("12 01 80 00ff 00", None, None),
    ],
)
def test_the_range_of_a_cdb(cdb, lba, blocks, tmp_path):
    header = ibwire.decode(bytes.fromhex(cdb).ljust(16, b"\0"), SCSICommand).scsi_cdb
    assert (header.lba, header.blocks) == (lba, blocks)
    ibwire.write(tmp_path / "a.pcap", [send(headers.SRPCommand() / header)])
    columns = ibwire.scan(tmp_path / "a.pcap", fields=["scsi_cdb.lba", "scsi_cdb.blocks"], storage="srp")
    assert columns.collect().rows() == [(lba, blocks)]


def test_the_lists_of_rpc_over_rdma():
    reads = words(1, 8, 11, 100, 0, 0x10, 1, 8, 12, 50, 0, 0x20, 0)
    writes = words(1, 2, 21, 1, 0, 0x30, 22, 2, 0, 0x40, 1, 0, 1, 1, 23, 4, 0, 0x50, 0)
    packet = as_nfs(words(9, 1, 32, 0) + reads + writes + words(1, 1, 31, 7, 1, 0) + words(9, 1, 0, 0, 0, 3))
    assert packet.all("rpcordma.rdma_handle") == [11, 12, 21, 22, 23, 31]
    assert packet.all("rpcordma.segment_count") == [2, 0, 1, 1]
    assert "RPC reply xid=0x9 PROC_UNAVAIL read_chunk=150 write_chunk=7 reply_chunk=7" in summarize_packet(packet)


def test_a_list_that_is_too_long_stays_payload():
    packet = as_nfs(words(9, 1, 32, 0, 0, 1, 200) + words(1, 1, 0, 0) * 200 + words(0, 0, 9, 0))
    assert (len(packet.headers), packet.rpc, packet.stop, validate(packet)) == (128, None, None, ())


REPLY = words(9, 1, 32, 0, 0, 0, 0, 9, 1, 0, 0, 0, 0)


def test_only_a_reply_that_shows_it_is_a_compound_is_read_as_one():
    assert as_nfs(REPLY + words(0, 4) + b"read" + words(1, 22, 0)).nfs4_reply.tag == "read"
    # NFSv3's READ of 22 bytes without attributes, and its WRITE with only those after it.
    for result in (words(0, 0, 22, 1, 22) + bytes(24), words(0, 0, 1, 1) + bytes(96)):
        assert as_nfs(REPLY + result).payload == result[4:]


def test_what_rpcsec_gss_may_have_wrapped_stays_payload():
    call = words(9, 1, 32, 0, 0, 0, 0, 9, 0, 2, 100003, 3, 1, 6, 4, 0, 6, 4, 0)
    assert as_nfs(call + words(4, 1234)).payload == words(4, 1234)


def test_a_header_that_goes_on_in_the_next_packet_is_payload():
    first = next(frame.packet for frame in frames_of("nvme-errors") if frame["nvme_connect_data"])
    packet = ibwire.decode(bytes(send(first._transport_payload()[:512], opcode=Opcode.RC_SEND_FIRST)), storage="nvme")
    assert (packet.nvme_connect.qid, packet.nvme_connect_data, len(packet.payload)) == (1, None, 448)
    assert (packet.stop, validate(packet)) == (None, ())


@every_recording
def test_check_finds_nothing_and_messages_are_whole(name):
    assert [finding.code for finding in ibwire.check(path_of(name)).findings if finding.severity != "info"] == []
    decoded, opaque = (ibwire.analyze(path_of(name), storage=storage) for storage in (None, "none"))
    assert [each.messages for each in decoded.connections] == [each.messages for each in opaque.connections]


@every_recording
def test_the_anonymiser_hides_names_and_keeps_the_structure(name, tmp_path):
    anonymize, old = Anonymizer(b"key"), [frame.packet for frame in frames_of(name)]
    ibwire.write(tmp_path / "a.pcap", (anonymize(packet) for packet in old if not packet.mad))
    old, new = (
        [packet for packet in old if not packet.mad],
        [frame.packet for frame in ibwire.read(tmp_path / "a.pcap")],
    )
    assert [packet._stack.placed for packet in new] == [packet._stack.placed for packet in old]

    secret = "nfs_handle.handle nfs_name.name rpc_auth_sys.machine_name nfs4_sequence.session nvme_connect_data.host_id"
    values = {value for packet in old for field in secret.split() for value in packet.all(field)}
    data = (tmp_path / "a.pcap").read_bytes()
    for text in {
        b"nqn.",
        b"iqn.",
        b"example",
        *(each if isinstance(each, bytes) else each.encode() for each in values),
    }:
        assert len(text) < 4 or text not in data

    keys = "reth.r_key ieth.r_key nvme_keyed_sgl.key rpcordma.rdma_handle iser.read_stag iser.write_stag srp_buffer.key"
    addresses = "reth.va nvme_keyed_sgl.address rpcordma.rdma_offset iser.read_address srp_buffer.address"
    for fields in (keys, addresses, "nfs_handle.handle reth.r_key"):
        pairs = {
            pair
            for before, after in zip(old, new, strict=True)
            for field in fields.split()
            for pair in zip(before.all(field), after.all(field), strict=True)
            if pair[0]
        }
        assert len(dict(pairs)) == len({after for _, after in pairs}) == len(pairs) > 0
        assert all(before != after for before, after in pairs)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("nvme-errors", "NVMe Connect cid=0x0 qid=1 entries=32 in-capsule=1024 to nqn.2025-01.org.example:disk"),
        ("nvme-errors", "sqid=1 Capacity Exceeded dnr"),
        ("nfs3", 'NFSv3 CREATE call xid=0x883befe9 "quarterly-ledger.dat"'),
        ("nfs4", "NFSv4 SEQUENCE,PUTFH,LOOKUP reply xid=0xce188197 NOENT"),
        ("iser", "iSER READ_10 lba=10256 blocks=16 tag=0x21000000 lun=0 length=8192"),
        ("srp", "the application refused (SRP: channel limit reached)"),
        ("srp", "CHECK_CONDITION NOT_READY 08/00 (logical unit communication failure)"),
    ],
)
def test_summaries(name, text):
    assert any(text in frame["_ws.col.info"] for frame in frames_of(name) if frame._storage)


def test_a_reply_that_the_snap_length_cuts_is_the_same_once_anonymised():
    anonymize = Anonymizer(b"key")
    for result in (words(0, 0, 1, 22, 0), words(0, 1, 1) + bytes(80), words(0, 4) + b"read" + words(1, 22, 0)):
        data = bytes(send(REPLY + result))
        for size in range(100, len(data)):
            cut = ibwire.decode(data[:size], wire_length=len(data), storage="nfs")
            assert anonymize(cut)["nfs.status"] == cut["nfs.status"]
            assert bool(anonymize(cut).nfs4_reply) == bool(cut.nfs4_reply)
