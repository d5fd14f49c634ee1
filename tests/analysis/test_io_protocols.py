"""What no recording has: NFS's rarer messages, exhausted credits, refused logins and routine statuses."""

import struct

import pytest

from ibwire.headers import CMIPv4, CMReject, CMRequest, RejectReason

from support.conversations import MS, A, B, Tape, alarms, cm, codes, finding, pair, says
from support.queues import Queue, list_ios


def words(*values):
    return struct.pack(f">{len(values)}I", *values)


def exchange(tape, link, command, reply):
    for request in (link.send(command), link.reverse.send(reply)):
        tape.add(*request, request.ack())


def nfs_call(xid, procedure=1, program=100003):
    return words(xid, 1, 128, 0, 0, 0, 0, xid, 0, 2, program, 3, procedure, 0, 0, 0, 0, 4, 7)


def nfs_reply(xid, status=0, credits=64):
    return words(xid, 1, credits, 0, 0, 0, 0, xid, 1, 0, 0, 0, 0, status)


def start_nfs():
    tape, link = Tape(), pair()
    for xid in (1, 2):
        exchange(tape, link, nfs_call(xid), nfs_reply(xid))
    return tape, link


@pytest.mark.parametrize(
    ("reply", "status", "failed"),
    [
        (nfs_reply(9, 13), "ACCESS", False),
        (nfs_reply(9, 5), "IO", True),
        (words(9, 1, 64, 4, 2), "ERR_CHUNK", True),
        (words(9, 1, 64, 0, 0, 0, 0, 9, 1, 0, 0, 0, 4), "GARBAGE_ARGS", True),
        (words(9, 1, 64, 0, 0, 0, 0, 9, 1, 1, 1, 5), "AUTH_ERROR", True),
    ],
)
def test_an_nfs_call_may_fail_at_any_layer(reply, status, failed):
    tape, link = start_nfs()
    exchange(tape, link, nfs_call(9), reply)
    assert list_ios(tape)["operation", "status", "failed"].row(-1) == ("GETATTR", status, failed)


def test_a_callback_runs_the_other_way_with_its_own_xid():
    tape, link = start_nfs()
    call = link.send(nfs_call(9))
    tape.add(*call, call.ack())
    exchange(tape, link.reverse, nfs_call(9, program=0x40000000), nfs_reply(9))
    tape.add(*link.reverse.send(nfs_reply(9, 2)), after=MS)
    assert list_ios(tape)[2:]["initiator", "status"].rows() == [(A, "NOENT"), (B, "OK")]


def test_a_call_in_a_read_chunk_has_its_time_and_no_operation():
    tape, link = start_nfs()
    call, read = (
        link.send(words(9, 1, 128, 1, 1, 0, 7, 600, 0, 0x1000, 0, 0, 0)),
        link.reverse.read(600, va=0x1000, r_key=7),
    )
    tape.add(*call, call.ack(), *read, *read.response(bytes(600)), *link.reverse.send(nfs_reply(9)))
    assert list_ios(tape)["operation", "rdma_bytes", "latency_ns", "status"].row(-1) == (None, 600, 4000, "OK")


def test_nfs_runs_out_of_credits():
    tape, link = start_nfs()
    tape.add(*(link.send(nfs_call(xid))[0] for xid in range(10, 14)))
    tape.add(*(link.reverse.send(nfs_reply(xid, credits=4))[0] for xid in range(10, 14)))
    says(finding(tape.analyze(), "io.credits"), "once", "4 commands")


def iser(opcode, tag, rest, status=0, data=b""):
    return (
        b"\x10"
        + bytes(27)
        + struct.pack(">BBBBI8xI", opcode, 0x80, 0, status, len(data), tag)
        + rest.ljust(28, b"\0")
        + data
    )


def scsi_exchange(tape, link, tag, opcode, sense=None, window=64):
    data = struct.pack(">HBBB4xB4xBB4x", 18, 0x70, 0, sense[0], 10, *sense[1:]) if sense else b""
    response = iser(0x21, tag, words(0, tag, tag + 1, tag + window), 2 * bool(sense), data)
    exchange(tape, link, iser(0x01, tag, words(0, tag, tag) + bytes([opcode])), response)


@pytest.mark.parametrize(
    ("opcode", "sense", "failed"),
    [(0x00, (6, 0x29, 0), False), (0x28, (6, 0x2A, 9), False), (0x12, (5, 0x24, 0), False), (0x28, (3, 0x11, 0), True)],
    ids=["unit attention at login", "capacity changed", "unsupported VPD page", "medium error"],
)
def test_routine_sense_does_not_alarm(opcode, sense, failed):
    tape, link = Tape(), pair()
    scsi_exchange(tape, link, 1, 0x00)
    scsi_exchange(tape, link, 2, opcode, sense)
    row = list_ios(tape).row(-1, named=True)
    assert (row["failed"], row["status_code"], f"{sense[1]:02x}/{sense[2]:02x}" in row["status"]) == (failed, 2, True)
    assert set(alarms(tape.analyze())) == ({"io.failed"} if failed else set())


@pytest.mark.parametrize(("window", "expected"), [(1, {"io.credits"}), (30, set())])
def test_iser_runs_out_of_its_command_window(window, expected):
    tape, link = Tape(), pair()
    commands = [link.send(iser(0x01, tag, words(0, tag, 0))) for tag in (1, 2)]
    for each in (*commands, *(link.reverse.send(iser(0x21, tag, words(0, tag, 3, 2 + window))) for tag in (1, 2))):
        tape.add(*each, each.ack())
    assert {code for code in codes(tape.analyze()) if code.startswith("io.")} == expected


def test_an_iscsi_login_is_refused():
    tape, link = Tape(), pair()
    exchange(tape, link, iser(0x43, 0, b""), iser(0x23, 0, words(0, 0, 1, 1, 0x0203 << 16)))
    found = finding(tape.analyze(), "io.refused")
    says(found, "iSER", "the target was not found")
    assert (found.hosts, found.frames, len(list_ios(tape))) == ((B,), (3,), 0)


def test_a_rej_is_one_error_with_the_reason_of_its_storage_protocol():
    tape = Tape()
    for number, status in enumerate((4, 6, 4), 1):
        request = CMRequest(local_comm_id=number, service_id=0x1060000 + 4420) / CMIPv4(src=A, dst=B)
        reject = CMReject(remote_comm_id=number, reason=RejectReason.CONSUMER_REJECT) / struct.pack("<HH", 0, status)
        tape.add(cm(request / struct.pack("<4H", 0, 1, 128, 127)), cm(reject, B, A))
    first, second = tape.analyze().findings
    assert [(each.code, each.frames) for each in (first, second)] == [
        ("cm.reject", (1, 2, 5, 6)),
        ("cm.reject", (3, 4)),
    ]
    says(first, "NVMe", "invalid host send queue size")
    says(second, "NVMe", "no resources")


@pytest.mark.parametrize(("opcode", "status", "expected"), [(0x02, 0x109, set()), (0x18, 0x019, {"io.keep_alive"})])
def test_an_admin_command_may_ask_for_what_is_not_there_but_a_keep_alive_must_not_fail(opcode, status, expected):
    queue = Queue(queue=0)
    queue.complete(queue.submit(5, opcode, 0), status)
    assert codes(queue.tape.analyze()) == expected
