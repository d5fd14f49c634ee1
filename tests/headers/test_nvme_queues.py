"""NVMe's admin and I/O commands share opcodes, and its statuses share codes. Neither may be named as the other."""

import io
import struct

import pytest

import ibwire
from ibwire.headers import CMIPv4, CMReply, CMRequest

from support import ibwire_command
from support.conversations import A, B, Tape, cm, pair
from support.queues import list_ios
from support.storage import path_of

# As (opcode, NSID, bytes of data, dword 10). Its dword 10 asks for 128 dwords of log 2, or for the block at 0x7F0002.
SMART_LOG = 0x02, 1, 512, 0x7F0002
KEEP_ALIVE, WRITE = (0x18, 0, 0, 0), (0x01, 1, 512, 0)


def pack(tag, opcode, nsid, length, dword10):
    sgl = struct.pack("<Q", 0x1000) + length.to_bytes(3, "little") + struct.pack("<IB", 7, 0x40)
    return struct.pack("<BBHI16x", opcode, 0x40, tag, nsid) + sgl + struct.pack("<I20x", dword10)


def record(*commands, qid=None, status=0):
    """Return the commands of one queue, with a handshake if `qid` is given. The target leaves each SQID empty."""
    tape, link = Tape(), pair()
    if qid is not None:
        request = CMRequest(local_comm_id=1, service_id=0x1060000 + 4420, local_qpn=0x100)
        reply = CMReply(local_comm_id=2, remote_comm_id=1, local_qpn=0x200)
        tape.add(cm(request / CMIPv4(src=A, dst=B) / struct.pack("<4H", 0, qid, 128, 127)), cm(reply, B, A))
    for tag, command in enumerate(commands, 1):
        for each in link.send(pack(tag, *command)), link.reverse.send(struct.pack("<12xHH", tag, status << 1)):
            tape.add(*each, each.ack())
    return tape


def name_of(summary):
    return summary.partition("NVMe ")[2].partition(" cid=")[0]


def list_names(tape, **options):
    """Return each command's name, once frames, tables and `io` have agreed on it."""
    frames = ibwire.read(io.BytesIO(bytes(tape)), filter="nvme_cmd", **options)
    names = [name_of(frame["_ws.col.info"]) for frame in frames]
    table = ibwire.scan(io.BytesIO(bytes(tape)), fields=["_ws.col.info"], filter="nvme_cmd", **options).collect()
    assert list(map(name_of, table.to_series())) == list_ios(tape, **options)["operation"].to_list() == names
    return names


@pytest.mark.parametrize(
    ("command", "admin", "other"),
    [
        (SMART_LOG, "Get Log Page", "Read"),
        ((0x02, 0, 512, 0x7F0002), "Get Log Page", "Read"),
        ((0x08, 1, 0, 0), "Abort", "Write Zeroes"),
        ((0x09, 1, 4096, 3), "Set Features", "Dataset Management"),
        ((0x0D, 1, 0, 1), "Namespace Management", "Reservation Register"),
        ((0x15, 1, 4096, 0), "Namespace Attachment", "Reservation Release"),
        ((0x19, 1, 0, 0), "Directive Send", "Copy"),
        ((0x81, 1, 512, 0), "Security Send", "opcode 0x81"),
        ((0x01, 1, 512, 0), "opcode 0x01", "Write"),
    ],
)
def test_the_handshake_tells_the_queue(command, admin, other):
    assert list_names(record(command, qid=0)) + list_names(record(command, qid=3)) == [admin, other]


@pytest.mark.parametrize("place", [0, 5])
@pytest.mark.parametrize(("other", "name"), [(KEEP_ALIVE, "Get Log Page"), (WRITE, "Read")])
def test_without_one_an_earlier_or_later_command_does(other, name, place):
    commands = [SMART_LOG] * 40
    commands.insert(place, other)
    assert list_names(record(*commands)).count(name) == 40


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (SMART_LOG, "Get Log Page or Read"),
        ((0x02, 1, 512, 0x17F0002), "Read"),
        ((0x02, 1, 64, 0xF0001), "Get Log Page"),
        ((0x02, 0xFFFFFFFF, 512, 0x7F0002), "Get Log Page"),
        ((0x08, 1, 0, 0), "Write Zeroes"),
        ((0x09, 1, 0, 5), "Set Features"),
        ((0x09, 1, 16, 0), "Dataset Management"),
        ((0x09, 1, 4096, 3), "Set Features or Dataset Management"),
        ((0x0D, 1, 0, 1), "Namespace Management"),
        ((0x0D, 1, 16, 0), "Reservation Register"),
        ((0x15, 1, 4096, 0), "Namespace Attachment"),
        ((0x15, 1, 8, 0), "Reservation Release"),
        ((0x81, 1, 512, 0), "Security Send or opcode 0x81"),
    ],
)
def test_alone_a_command_has_every_name_that_its_bytes_allow(command, name):
    tape = record(command, command)
    assert list_names(tape) == list_names(tape, storage="nvme") == [name] * 2


def test_the_user_may_name_the_queue():
    tape = record(SMART_LOG)
    assert list_names(tape, storage="nvme-admin") + list_names(tape, storage="nvme-io") == ["Get Log Page", "Read"]


@pytest.mark.parametrize(
    ("qid", "dword10", "block", "failed"), [(0, 0x7F0002, None, False), (1, None, 0x7F0002, True), (None,) * 4]
)
def test_the_fields_and_the_verdict_are_those_of_the_queue(qid, dword10, block, failed):
    tape = record(SMART_LOG, qid=qid, status=0x002)
    (frame,), (row,) = ibwire.read(io.BytesIO(bytes(tape)), filter="nvme_cmd"), list_ios(tape).rows(named=True)
    assert (frame["nvme.cmd.dword10"], frame["nvme.cmd.slba"]) == (dword10, block)
    assert (row["offset"], row["failed"]) == (block, failed)


@pytest.mark.parametrize(
    ("status", "alone", "of_a_write"),
    [
        (0x182, "Connect Invalid Parameters or Read-only Range", "Read-only Range"),
        (0x184, "Connect Invalid Host", "command-specific status 0x84"),
        (0x10D, "Feature Not Saveable", "Feature Not Saveable"),
        (0x1B9, "Zone Full", "Zone Full"),
        (0x7C1, "vendor-specific status 0xc1", "vendor-specific status 0xc1"),
    ],
)
def test_a_status_has_the_names_that_its_command_allows(status, alone, of_a_write):
    tape = record(WRITE, status=status)
    (frame,) = ibwire.read(io.BytesIO(bytes(tape)), filter="nvme_cqe")
    assert f"sqid=0 {alone} icrc" in frame["_ws.col.info"]
    assert list_ios(tape)["status"].to_list() == [of_a_write]


def test_the_tree_explains_a_status():
    tree = ibwire_command("dissect", path_of("nvme-errors"), "-V", "-Y", "frame.number == 8").stdout
    assert "0x8304 (Connect Invalid Parameters or Read-only Range, do not retry)" in tree
