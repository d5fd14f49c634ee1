"""The model of an I/O on constructed traffic: pairing, the split of its time, partial views and the findings."""

import io
import struct
from random import Random

import polars as pl
import pytest

import ibwire
from ibwire.analysis.analyze import Analyzer, open_files
from ibwire.analysis.limits import Limits
from ibwire.analysis.storage.spool import Spool
from ibwire.analysis.storage.table import make_io_table
from ibwire.flow_control import pfc_frame
from ibwire.headers import NakCode, NVMeCommand, NVMeKeyedSGL, NVMeNamespace, NVMeReadWrite

from support.conversations import MS, SECOND, US, A, B, Tape, alarms, codes, finding, pair, says, verdicts
from support.queues import ASYNC_EVENT, KEEP_ALIVE, READ, VA, WRITE, Queue, last_io, list_ios

PARTS = ["target_ns", "transfer_ns", "recovery_ns", "paused_ns"]


def split(row):
    return [row[name] // US for name in PARTS]


def select(tape, text):
    return [each.number for each in ibwire.read(io.BytesIO(bytes(tape)), filter=text)]


def test_a_write_is_divided_between_the_target_and_its_read():
    queue = Queue()
    queue.submit(1, WRITE, 4096)
    read = queue.link.reverse.read(4096, va=VA, r_key=7)
    queue.tape.add(*read, *read.response(bytes(4096)), after=19 * US, gap=5 * US)
    queue.complete(1, after=300 * US)
    row = last_io(queue.tape)
    assert (row["operation"], row["length"], row["rdma_bytes"], row["inline_bytes"]) == ("Write", 4096, 4096, 0)
    assert (row["latency_ns"], split(row), row["held_by"]) == (340 * US, [320, 20, 0, 0], None)


def test_with_one_key_for_all_a_transfer_is_tied_by_its_address():
    queue = Queue()
    for tag in range(3):
        queue.submit(tag, READ, 4096, va=VA + 4096 * tag)
    for skipped, length in ((4096, 1024), (0, 4096), (8192, 4096), (5120, 1024), (6144, 2048), (12288, 512)):
        queue.put(queue.data(length, va=VA + skipped))
    for tag in range(3):
        queue.complete(tag)
    assert list_ios(queue.tape)[-3:]["transfers", "rdma_bytes", "depth"].rows() == [
        (1, 4096, 1),
        (3, 4096, 2),
        (1, 4096, 3),
    ]


@pytest.mark.parametrize("is_seen", [True, False], ids=["lost after the tap", "lost before it"])
def test_a_nak_holds_the_io_whose_data_was_lost_and_no_other(is_seen):
    queue = Queue()
    queue.submit(9, key=9)
    queue.submit(1, READ, 3072)
    data, completion = queue.data(3072), queue.completion(1)
    queue.tape.add(*(data if is_seen else data[::2]), *completion, after=100 * US)
    (nak,) = queue.tape.add(data.nak(at=1))
    queue.tape.add(*data.resend(at=1), *completion, completion.ack(), after=20 * MS)
    queue.put(queue.data(key=9), MS)
    queue.complete(9)
    other, row = list_ios(queue.tape)[-2:].rows(named=True)
    assert (row["held_by"], row["held_frame"], row["transfers"]) == ("sequence NAK", nak, 1)
    assert row["recovery_ns"] == pytest.approx(20 * MS, abs=10 * US)
    assert row["latency_ns"] == sum(row[name] for name in PARTS) == pytest.approx(20_100 * US, abs=10 * US)
    assert (other["held_by"], other["recovery_ns"]) == (None, 0)
    slow = finding(queue.tape.analyze(), "io.slow")
    assert (slow.severity, slow.count, nak in slow.frames) == ("warning", 2, True)


def test_an_rnr_nak_holds_a_command():
    queue = Queue()
    command = queue.command(1)
    nak = queue.tape.add(*command, command.rnr_nak(18))[1]
    queue.put(command, 5 * MS)
    queue.put(queue.data(), 100 * US)
    queue.complete(1)
    row = last_io(queue.tape)
    assert (row["held_by"], row["held_frame"], row["recovery_ns"]) == ("RNR NAK", nak, 5001 * US)
    slow = finding(queue.tape.analyze(), "io.slow")
    says(slow, f"5.001 ms to the RNR NAK of frame {nak}")
    assert slow.hosts == ()


@pytest.mark.parametrize(("lost", "latency"), [("completion", 67_101), ("ACK", 100), ("ACK before the tap", 100)])
def test_a_completion_that_is_sent_again_is_late_only_if_it_was_lost(lost, latency):
    queue = Queue()
    queue.submit(1)
    queue.put(queue.data(), 97 * US)
    completion = queue.completion(1)
    queue.tape.add(*completion, *[completion.ack()] * (lost == "ACK"))
    if lost == "ACK before the tap":
        queue.submit(1)
    queue.put(completion, 67 * MS)
    assert list_ios(queue.tape)["latency_ns"][20] == latency * US


@pytest.mark.parametrize(("wait", "paused"), [(330 * US, 335), (5 * MS, 0)], ids=["sent at its end", "sent long after"])
def test_a_pause_holds_an_io_only_if_its_data_waited(wait, paused):
    queue = Queue(traffic_class=26 << 2)
    queue.submit(1)
    queue.tape.add(pfc_frame({3: 65535}, "02:00:00:00:00:01"), after=50 * US)
    queue.put(queue.data(), wait + 10 * US)
    queue.complete(1)
    row = last_io(queue.tape, link_rate="100G")
    assert (row["paused_ns"] // US, row["held_by"]) == (paused, "pause" if paused else None)
    assert row["latency_ns"] == sum(row[name] for name in PARTS)


@pytest.mark.parametrize("swaps", [1, 5])
def test_a_completion_may_be_captured_before_its_command(swaps):
    queue = Queue()
    for _ in range(swaps):
        command, completion = queue.command(0), queue.completion(0)
        queue.tape.add(command.ack(), *completion, *command, completion.ack(), after=300 * US)
    for _ in range(3):
        queue.read(0)
    queue.tape.writes(Queue(queue.tape, 1, warm_up=0).link).now += 2 * SECOND
    rows = list_ios(queue.tape)[20:]
    assert rows["latency_ns"].to_list() == [None] * swaps + [100 * US] * 3
    assert set(rows["status"]) == {"Success"}
    assert rows["note"][0] == "the completion was captured first"


def test_the_next_command_may_be_captured_before_the_completion():
    queue = Queue()
    queue.submit(0)
    queue.submit(0, after=50 * US)
    queue.complete(0)
    queue.complete(0, after=70 * US)
    queue.read(0)
    assert list_ios(queue.tape)["latency_ns"][20:].to_list() == [53 * US, 73 * US, 100 * US]


def test_a_capture_may_begin_and_end_within_an_io():
    queue = Queue(warm_up=0)
    queue.complete(0)
    for _ in range(20):
        queue.read(0)
    queue.submit(0)
    rows = list_ios(queue.tape)
    assert rows["latency_ns"].to_list() == [None, *[100 * US] * 20, None]
    assert (rows["note"][0], rows["operation"][0], rows["status"][-1]) == (
        "the capture lacks its command",
        None,
        "open",
    )
    assert not codes(queue.tape.analyze())


def test_a_capture_that_begins_within_a_message_still_shows_what_never_completes():
    queue = Queue(warm_up=0)
    queue.tape.add(*queue.link.send(bytes(3000))[1:], *queue.data(3000)[1:])
    for tag in range(20):
        queue.read(tag)
    queue.submit(1)
    queue.put(queue.data(key=3), 3 * SECOND)
    assert last_io(queue.tape)["status"] == "incomplete"


def test_a_full_queue_is_a_note():
    queue = Queue(warm_up=0)
    connect = struct.pack("<BBHB34xBHHH18x", 0x7F, 0x40, 99, 1, 0x40, 0, 1, 4)
    queue.put(queue.link.send(connect))
    queue.complete(99)
    for depth in (3, 4):
        assert not codes(queue.tape.analyze())
        for tag in [queue.submit(each) for each in range(depth)]:
            queue.complete(tag)
    found = finding(queue.tape.analyze(), "io.credits")
    assert (found.severity, found.count) == ("info", 1)
    says(found, "4 commands outstanding")


def test_a_target_may_leave_the_queue_id_of_its_completions_empty():
    queue = Queue(warm_up=0)
    for tag in range(1, 4):
        queue.submit(tag)
        queue.put(queue.link.reverse.send(struct.pack("<QHHHH", 0, tag, 0, tag, 0)))
    assert set(list_ios(queue.tape)["operation"]) == {"Read"}


def test_a_command_that_was_aborted_does_not_take_the_next_completion():
    queue = Queue()
    queue.submit(0)
    queue.tape.now += 30 * SECOND
    queue.read(0)
    queue.read(0)
    assert list_ios(queue.tape)[20:]["status", "latency_ns"].rows() == [
        ("incomplete", None),
        *[("Success", 100 * US)] * 2,
    ]


@pytest.mark.parametrize(("silence", "expected"), [(50 * MS, set()), (3 * SECOND, {"io.incomplete", "io.keep_alive"})])
def test_only_an_old_command_is_incomplete_and_never_an_async_event(silence, expected):
    admin = Queue(queue=0)
    admin.submit(31, ASYNC_EVENT, 0)
    admin.submit(1, KEEP_ALIVE, 0)
    queue = Queue(admin.tape, 1)
    queue.submit(1)
    queue.put(queue.data(key=3), silence)
    report = queue.tape.analyze()
    assert codes(report) == expected
    assert [each.incomplete for each in report.storage] == [len(expected) // 2] * 2
    if expected:
        says(finding(report, "io.keep_alive"), "the transport worked")
        says(finding(report, "io.incomplete"), f"reached {B}")
        assert finding(report, "io.incomplete").hosts == (B,)


@pytest.mark.parametrize(
    ("skipped", "is_late", "phrase"),
    [(0, False, "inside the buffer"), (256, False, "outside the buffer"), (4096, False, "outside"), (0, True, "after")],
)
def test_an_access_error_names_its_io(skipped, is_late, phrase):
    queue = Queue()
    queue.submit(1, key=99)
    if is_late:
        queue.complete(1)
    data = queue.data(key=99, va=VA + skipped)
    frames = queue.tape.add(*data, data.nak(NakCode.REMOTE_ACCESS_ERROR))
    report = queue.tape.analyze()
    assert alarms(report).keys() == {"nak.remote_access"}
    says(finding(report, "nak.remote_access"), "I/O 21", f"frame {frames[0]}", phrase)
    assert (report.storage[0].failed, last_io(queue.tape)["failed"]) == (1, True)


@pytest.mark.parametrize("nak", [NakCode.INVALID_REQUEST, NakCode.REMOTE_OPERATIONAL_ERROR])
def test_a_refused_command_is_one_error_with_its_io(nak):
    tape, host = Tape(), pair()
    for cid in (1, 2):
        buffer = NVMeKeyedSGL(address=VA, length=512, key=cid)
        command = host.send(bytes(NVMeCommand(opcode=READ, cid=cid) / NVMeNamespace() / buffer / NVMeReadWrite()))
        tape.add(*command, command.ack() if cid == 1 else command.nak(nak))
    (found,) = (each for each in tape.analyze().findings if each.severity != "info")
    assert found.code.startswith("nak.")
    says(found, "the command of the Read of 512 B (I/O 2")


def test_a_slow_failed_read_leads_to_its_packets():
    queue = Queue()
    completion = queue.read(5, 2 * SECOND, 0x281)
    queue.read(5)
    report = queue.tape.analyze()
    assert verdicts(report) == {"io.failed": "error", "io.slow": "warning"}
    says(finding(report, "io.failed"), "Unrecovered Read Error")
    says(finding(report, "io.slow"), "2 s went to the target", "100 µs is usual")
    assert [select(queue.tape, each.filter) for each in report.findings] == [[completion - 4, completion]] * 2
    assert select(queue.tape, "io.number == 21 && bth.opcode != 0x11") == [completion - 4, completion - 2, completion]
    assert select(queue.tape, "io.latency > 1") == select(queue.tape, "nvme.cmd_latency > 1999") == [completion]
    assert not select(queue.tape, "rpc.time")


def make_load(seed, count=300, depth=4):
    """Return a tape of Reads whose tags recur at once, which ends with seconds of other traffic."""
    random, queue, waiting = Random(seed), Queue(), []
    for _ in range(count):
        waiting += [queue.submit(tag, key=tag) for tag in range(depth) if tag not in waiting]
        tag = waiting.pop(random.randrange(depth))
        queue.put(queue.data(key=tag), random.randrange(1, 50) * US)
        queue.complete(tag)
    for tag in waiting:
        queue.complete(tag)
    queue.tape.now += 3 * SECOND
    return queue.tape.writes(Queue(queue.tape, 1, warm_up=0).link)


@pytest.fixture(scope="module")
def load():
    return make_load(1)


def keep(tape, records):
    (kept := Tape()).records = [tape.records[0], *(each for each in records if each is not tape.records[0])]
    return kept


@pytest.mark.parametrize(("seed", "share", "run"), [(1, 0.02, 1), (2, 0.3, 1), (3, 0.01, 12), (4, 0.05, 5)])
def test_a_tap_that_drops_packets_makes_no_false_figure(load, seed, share, run):
    random = Random(seed)
    dropped = {at + step for at in range(len(load.records)) if random.random() < share for step in range(run)}
    tape = keep(load, (each for at, each in enumerate(load.records) if at not in dropped))
    both = list_ios(tape).join(list_ios(load), on="start_ns", suffix="_true")
    for name in ("latency_ns", "target_ns", "rdma_bytes"):
        assert both.filter(pl.col(name) != pl.col(f"{name}_true")).is_empty()
    assert both["latency_ns"].count() > (share < 0.1) * len(both) / 2
    assert both.filter(pl.col("latency_ns").is_null() & pl.col("note").is_null()).is_empty()
    assert not alarms(tape.analyze())


def test_a_tap_that_drops_the_last_completion_does_not_make_it_incomplete(load):
    tape = keep(load, [*load.records[:-4], *load.records[-3:]])
    assert list_ios(tape)["status"].to_list().count("unknown") == 1
    assert not alarms(tape.analyze())


@pytest.mark.parametrize("host", [A, B])
def test_one_direction_gives_no_latency(load, host):
    rows = list_ios(load, filter=f"ip.src == {host}")
    assert (len(rows), rows["latency_ns"].count(), rows["note"].null_count()) == (len(list_ios(load)), 0, 0)
    assert not alarms(load.analyze(filter=f"ip.src == {host}"))


def test_a_capture_with_no_clock_gives_no_latency(load):
    (tape := Tape()).records = [each._replace(time_ns=0) for each in load.records]
    rows = list_ios(tape)
    assert (rows["latency_ns"].count(), set(rows["note"])) == (0, {"the capture has no times"})
    assert rows["depth", "rdma_bytes"].equals(list_ios(load)["depth", "rdma_bytes"])


def test_copies_and_a_second_tap_count_once(load):
    expected, columns = list_ios(load), ["tag", "start_ns", "latency_ns", "depth", "rdma_bytes"]
    mirrored = keep(load, (copy for each in load.records for copy in (each, each._replace(number=0))))
    assert list_ios(mirrored)[columns].equals(expected[columns])
    taps = {name: io.BytesIO(bytes(load)) for name in ("near", "far")}
    assert ibwire.io(taps=taps).collect()[columns].equals(expected[columns])


@pytest.mark.parametrize("size", [32, 100])
def test_the_result_does_not_depend_on_how_much_is_held_at_once(load, size):
    files = open_files(io.BytesIO(bytes(load)), None, ())
    with Analyzer(files, limits=Limits(storage_rows=size)) as analyzer:
        analyzer.read()
        maker = analyzer.list_ios()
        parts = [make_io_table(maker, files, each) for each in maker.ios]
    assert len(parts) > 2
    assert pl.concat(parts).equals(list_ios(load))


def test_the_sums_are_those_of_the_rows(load):
    rows, (queue,) = list_ios(load), load.analyze().storage
    assert (queue.commands, queue.bytes, queue.max_depth) == (len(rows), rows["length"].sum(), 4)
    assert queue.latency_ns.p50 == pytest.approx(rows["latency_ns"].quantile(0.5, "lower"), rel=0.002)
    assert [each.latency_ns for each in queue.slowest] == rows["latency_ns"].sort(descending=True)[:5].to_list()
    assert queue.iops == pytest.approx(len(rows) * SECOND / (rows["start_ns"] + rows["latency_ns"]).max())


def test_hosts_that_serve_each_other_are_no_job():
    hosts, tape = ["192.0.2.1", "192.0.2.2", "192.0.2.3"], Tape()
    queues = [Queue(tape, at, a=host, b=hosts[at - 1], mtu=4096) for at, host in enumerate(hosts)]
    for _ in range(12):
        tape.now += 50 * MS
        for queue in queues:
            queue.submit(1, READ, 65536)
            queue.put(queue.data(65536))
            queue.complete(1)
    report = tape.analyze()
    assert (report.jobs, len(report.storage), alarms(report)) == ((), 3, {})
    assert tape.analyze(storage="none").jobs


def test_an_application_that_thinks_as_long_as_a_retry_timer_is_no_stall():
    queue = Queue()
    for count in (10, 17, 12, 25):
        queue.tape.now += 4096 << 14
        for tag in range(count):
            queue.read(tag)
    assert (codes(queue.tape.analyze()), codes(queue.tape.analyze(storage="none"))) == (set(), {"flow.stall"})


def test_a_target_that_sends_at_the_pace_of_a_slower_disk_is_no_slow_flow():
    tape = Tape()
    for number, gap in enumerate((US, US, US, 4 * US)):
        queue = Queue(tape, number, b=f"192.0.2.{10 + number}", warm_up=0)
        for tag in range(1, 6):
            queue.submit(tag, READ, 16384)
            data = queue.data(16384)
            tape.add(*data, data.ack(), gap=gap, after=100 * US)
            queue.complete(tag)
    assert (set(alarms(tape.analyze())), set(alarms(tape.analyze(storage="none")))) == (set(), {"flow.slow"})


@pytest.mark.parametrize("seed", range(25))
def test_any_order_of_messages_gives_consistent_rows(load, seed):
    random = Random(seed)
    records = [each for each in load.records[:400] for _ in range(random.choice([0, 1, 1, 1, 1, 1, 2]))]
    for _ in range(seed * 3):
        records.insert(random.randrange(len(records)), records.pop(random.randrange(len(records))))
    times = [each.time_ns for each in records]
    (tape := Tape()).records = [
        each._replace(time_ns=at) for each, at in zip(records, sorted(times) if seed % 2 else times, strict=True)
    ]
    rows, report = list_ios(tape), tape.analyze()
    assert sum(each.commands for each in report.storage) == len(rows) > 0
    divided = rows.drop_nulls("target_ns")
    assert (
        divided.select(pl.min_horizontal(PARTS).ge(0) & pl.sum_horizontal(PARTS).eq(pl.col("latency_ns")))
        .to_series()
        .all()
    )
    assert rows["depth"].fill_null(1).min() >= 1


def test_a_spool_gives_its_rows_back_in_order(tmp_path):
    random, spool = Random(1), Spool(("key", "value"), 64, tmp_path)
    rows = [(random.randrange(500), random.choice([-1, 2**63 - 1, -(2**63), at])) for at in range(1000)]
    for at in range(0, len(rows), 10):
        spool.add(dict(zip(("key", "value"), zip(*rows[at : at + 10], strict=True), strict=True)))
    rows.sort(key=lambda each: each[0])

    def unpack(part):
        return list(zip(part["key"].tolist(), part["value"].tolist(), strict=True))

    assert [row for each in spool.list_ranges() for row in unpack(spool.read(*each))] == rows
    assert unpack(spool.select([499, 3, 77])) == [each for each in rows if each[0] in (3, 77, 499)]
