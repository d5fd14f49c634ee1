"""The `rdma.*` and `finding.*` fields, and each finding's filter."""

import io
import json
import pickle
from decimal import Decimal

import polars as pl
import pytest

import ibwire
from ibwire.capture.analysis_fields import list_analysis_fields
from ibwire.capture.limits import BatchLimits
from ibwire.findings.evidence import MAX_RANGES, FrameSet, list_ranges
from ibwire.headers import AETH, BTH, PFC, UDP, Ethernet, IPv4, Opcode

from support import PCAPS, SHARED, ibwire_command, needs_program, needs_shared, run, shared_captures
from support.in_process import ibwire_in_process
from support.packets import roce, write_only

LOSS = PCAPS / "rxe-loss.pcap.gz"
AT_A, AT_B = (PCAPS / f"rxe-timeout-at-{end}.pcap.gz" for end in "ab")
CAPTURES = [*shared_captures(), *(pytest.param(path, id=path.name) for path in sorted(PCAPS.glob("*.pcap*")))]
FIELDS = list_analysis_fields()


def select(source, text):
    return ibwire.scan(source, fields=["frame.number"], filter=text).collect().to_series().to_list()


def select_with_files(source, text):
    return set(ibwire.scan(source, fields=["frame.file", "frame.number"], filter=text).collect().rows())


@pytest.mark.parametrize("path", CAPTURES)
def test_the_fields_agree_with_the_reports(path):
    try:
        report = ibwire.analyze(path)
    except ibwire.CaptureError:
        with pytest.raises(ibwire.CaptureError):
            list(ibwire.read(path, filter="rdma.gap"))
        return
    rows = ibwire.scan(path, fields=["frame.number", *FIELDS]).collect()
    resent = rows.filter(pl.col("rdma.retransmission") == 1)["rdma.connection"].to_list()
    assert {each: resent.count(each) for each in resent} == {
        each.number: each.resent_packets for each in report.connections if each.resent_packets
    }
    messages = ibwire.messages(path).collect()
    assert sorted(messages["message"]) == list(range(1, len(messages) + 1))
    firsts = rows[messages["first_frame"] - 1]
    assert firsts["rdma.message"].to_list() == messages["message"].to_list()
    assert firsts["rdma.connection"].to_list() == messages["connection"].to_list()

    frames = list(ibwire.read(path))
    of_connections = [finding for each in report.connections[:8] for finding in each.findings]
    for finding in (*report.findings, *of_connections, *ibwire.check(path).findings):
        selected = {frame.number for frame in filter(ibwire.filters.Filter(finding.filter).matches, frames)}
        assert selected >= set(finding.frames), finding
        assert bool(selected) == bool(finding.frames), finding
        # These count frames.
        if finding.code.startswith(("icrc.", "length.", "capture.cut")):
            assert len(selected) == finding.count, finding
    for name in FIELDS:
        column = [[] if each is None else each if isinstance(each, list) else [each] for each in rows[name].to_list()]
        assert column == [frame.all(name) for frame in frames], name


def test_the_evidence_of_loss_is_every_nak_and_every_resend_that_it_asked_for(tmp_path):
    done = ibwire_command("rewrite", LOSS, tmp_path / "out.pcap", "-Y", 'finding.code == "loss.nak"')
    assert (done.returncode, done.stderr) == (0, "")
    report = ibwire.analyze(LOSS)
    evidence = set(select(LOSS, 'finding.code == "loss.nak"'))
    assert [each.data for each in ibwire.read(tmp_path / "out.pcap")] == [
        each.data for each in ibwire.read(LOSS) if each.number in evidence
    ]
    naks = set(select(LOSS, "aeth.kind == nak"))
    assert len(naks) == sum(each.sequence_naks for each in report.connections) > 0
    assert naks < evidence
    # Every resend has exactly one cause.
    causes = [each.all("finding.code") for each in ibwire.read(LOSS, filter="rdma.retransmission")]
    assert len(causes) == sum(each.resent_packets for each in report.connections) > 20
    assert all({"loss.nak", "loss.timeout", "peer.silent"} & set(each) for each in causes)
    assert len(evidence - naks - set(select(LOSS, "rdma.retransmission"))) <= len(naks)


def test_each_field_of_a_short_conversation(tmp_path):
    def request(psn):
        return write_only().replace({"bth.psn": psn, "bth.ack_req": 1})

    def answer(psn, syndrome=0):
        packet = (roce(Opcode.RC_ACKNOWLEDGE) / AETH(syndrome)).replace({"bth.psn": psn})
        return packet.replace({"ipv4.src": packet["ipv4.dst"], "ipv4.dst": packet["ipv4.src"]})

    packets = [request(1), answer(1), request(3), answer(2, 0x60), request(2), request(3), answer(3)]
    timed = [(100_000 * at, each) for at, each in enumerate(packets)]
    ibwire.write(path := tmp_path / "talk.pcap", [*timed, (600_500, packets[-1])])
    frames = list(ibwire.read(path))

    def values(name):
        return {frame.number: frame[name] for frame in frames if frame.all(name)}

    assert values("rdma.connection") == dict.fromkeys(range(1, 9), 1)
    assert values("rdma.message") == {1: 1, 2: 1, 3: 2, 5: 3, 6: 2, 7: 2, 8: 2}
    assert values("rdma.gap") == {3: 1}
    assert values("rdma.retransmission") == {5: 1, 6: 1}
    assert values("rdma.duplicate") == {8: 1}
    assert values("rdma.repeat_of") == {6: 3, 8: 7}
    assert values("rdma.response_to") == {2: 1, 7: 3}
    assert values("rdma.acked_in") == {1: 2, 3: 7, 5: 7}
    assert values("rdma.ack_rtt") == {1: Decimal("0.0001")}
    assert select(path, 'finding.code == "loss.nak" && finding.severity == warning') == [3, 4, 5, 6]
    assert select(path, "rdma.ack_rtt > 0.00005") == [1]


def test_two_findings_of_one_code_have_their_own_filters(tmp_path):
    good = write_only()
    wrong = [good.replace(icrc=0), good.replace(icrc=bytes(good)[-4:][::-1])]
    ibwire.write(path := tmp_path / "bad.pcap", [good, *wrong * 12])
    for report in (ibwire.check(path), ibwire.analyze(path)):
        found = [select(path, each.filter) for each in report.findings if each.code == "icrc.bad"]
        assert sorted(found) == [list(range(2, 26, 2)), list(range(3, 26, 2))]


def test_with_a_window_or_taps_a_filter_lists_the_frames():
    whole = set(select(LOSS, 'finding.code == "loss.nak"'))
    (finding,) = (each for each in ibwire.analyze(LOSS, end=1000).findings if each.code == "loss.nak")
    assert finding.filter.startswith("frame.number in")
    assert set(select(LOSS, finding.filter)) == whole

    report = ibwire.analyze(taps={"a": AT_A, "b": AT_B})
    for finding in (each for each in report.findings if each.frames):
        assert select_with_files([AT_A, AT_B], finding.filter) >= set(zip(finding.files, finding.frames, strict=True))
    loss = next(each for each in report.findings if each.code == "tap.loss")
    assert len(select_with_files([AT_A, AT_B], loss.filter)) == loss.count


def test_a_ring_of_files_has_the_fields_of_the_whole(tmp_path):
    frames = list(ibwire.read(LOSS))
    for at in range(0, len(frames), 100):
        ibwire.write(tmp_path / f"ring{at}.pcap", frames[at : at + 100])
    names = [name for name in FIELDS if not name.endswith(("_in", "_of", "_to"))]
    assert ibwire.scan(tmp_path, fields=names).collect().equals(ibwire.scan(LOSS, fields=names).collect())
    acks = ibwire.scan(tmp_path, fields=["rdma.acked_in"]).collect().to_series().to_list()
    assert acks == [each["rdma.acked_in"] and (each["rdma.acked_in"] - 1) % 100 + 1 for each in frames]
    done = ibwire_command("rewrite", tmp_path / "ring*.pcap", tmp_path / "out.pcapng", "-Y", "rdma.retransmission")
    assert (done.returncode, done.stderr) == (0, "")
    assert [each.data for each in ibwire.read(tmp_path / "out.pcapng")] == [
        each.data for each in frames if each["rdma.retransmission"]
    ]


def test_a_pipe_gives_what_its_file_does():
    words = "dissect", "-Y", "rdma.retransmission", "-e", "frame.number", "-e", "finding.code"
    piped = ibwire_command(*words, "-", input=LOSS.read_bytes())
    assert piped.stdout.decode() == ibwire_command(*words, LOSS).stdout != ""
    frames = ibwire.read(io.BytesIO(LOSS.read_bytes()), filter="rdma.retransmission")
    assert [each.number for each in frames] == select(LOSS, "rdma.retransmission")
    with pytest.raises(ibwire.UnknownNameError, match="second pass"):
        next(ibwire.read(io.BytesIO(LOSS.read_bytes())))["rdma.gap"]


def test_only_an_analysis_field_starts_the_analysis(monkeypatch):
    monkeypatch.setattr("ibwire.analysis.analyze.Analyzer", None)
    assert ibwire.scan(LOSS).select("bth.psn").collect().height == len(list(ibwire.read(LOSS, filter="frame.len")))
    with pytest.raises(TypeError):
        next(ibwire.read(LOSS))["rdma.gap"]


@pytest.mark.parametrize("jobs", [[], ["--jobs=2"]])
def test_the_second_pass_has_the_storage_and_the_ports_that_a_single_pass_has(tmp_path, jobs):
    other_port = [Ethernet() / IPv4() / UDP(dst_port=5000) / BTH(psn=psn) for psn in range(3)]
    ibwire.write(tmp_path / "port.pcap", [write_only(), *other_port])
    for path, field in ((tmp_path / "port.pcap", "bth.psn"), (PCAPS / "rxe-nvme-errors.pcap.gz", "nvme.cmd.opc")):
        command = "export", path, "-o-", "--format=jsonl", "-e", field, *jobs
        one, two = (
            [json.loads(line)[field] for line in ibwire_command(*command, *more).stdout.splitlines()]
            for more in ([], ["-erdma.connection"])
        )
        assert one == two
        assert sum(each is not None for each in two) >= 4


def test_a_frame_can_be_pickled_with_its_fields():
    frame = next(ibwire.read(LOSS, filter="rdma.retransmission"))
    assert pickle.loads(pickle.dumps(frame))["rdma.retransmission"] == 1


def test_damage_is_reported_once_after_the_good_frames(tmp_path):
    ibwire.write(path := tmp_path / "cut.pcap", ibwire.read(LOSS))
    whole = ibwire_command("dissect", path, "-Y", "rdma.retransmission").stdout
    path.write_bytes(path.read_bytes() + b"\xff" * 40)
    done = ibwire_command("dissect", path, "-Y", "rdma.retransmission")
    assert (done.returncode, done.stdout, done.stderr.count("ibwire:")) == (2, whole, 1)


def test_frames_that_come_after_the_first_pass_are_not_read(tmp_path):
    frames, path = list(ibwire.read(LOSS)), tmp_path / "growing.pcap"
    ibwire.write(path, frames[:50])
    table = ibwire.scan(path, fields=["rdma.connection"])
    assert table.collect().height == 50
    ibwire.write(path, frames)
    assert table.collect().height == 50


def test_the_listing_the_tree_and_json_show_the_analysis():
    number = select(LOSS, "rdma.retransmission && rdma.repeat_of")[0]
    assert "[" not in ibwire_command("dissect", LOSS, "-Y", f"frame.number == {number}").stdout
    assert "[retransmission] [loss." in ibwire_command("dissect", "-2", LOSS, "-Y", f"frame.number == {number}").stdout
    tree = ibwire_command("dissect", "-V", LOSS, "-Y", f"frame.number == {number}").stdout
    assert all(f"\n    {name} " in tree for name in ("rdma.retransmission", "rdma.repeat_of", "finding.code"))
    line = json.loads(ibwire_command("dissect", "-2", "--json", LOSS, "-Y", f"frame.number == {number}").stdout)
    assert (line["rdma"]["retransmission"], line["finding"][0]["severity"]) == (1, "warning")


def test_the_listing_by_tables_has_the_same_marks(tmp_path):
    frames = list(ibwire.read(LOSS))
    filler = ibwire.decode(bytes(60))
    ibwire.write(path := tmp_path / "long.pcap", [*[(frames[0].time_ns, filler)] * 4000, *frames])
    late, early = (ibwire_command("dissect", "-2", each).stdout.splitlines()[-len(frames) :] for each in (path, LOSS))
    assert [line[5:] for line in late] == [line[5:] for line in early]


def test_analyze_refuses_a_filter_on_its_own_result():
    done = ibwire_command("analyze", LOSS, "-Y", "rdma.connection == 1")
    assert (done.returncode, "cannot use rdma.connection" in done.stderr) == (2, True)


@needs_program("tshark")
def test_wireshark_shows_the_comments_of_annotate(tmp_path):
    out, again = tmp_path / "out.pcapng", tmp_path / "again.pcapng"
    for source, target in ((LOSS, out), (out, again)):
        assert ibwire_command("rewrite", source, target, "--annotate").returncode == 0
    shown = run("tshark", "-r", out, "-Y", 'frame.comment contains "warning loss.nak"', "-Tfields", "-eframe.number")
    assert list(map(int, shown.split())) == select(LOSS, 'finding.code == "loss.nak"')
    assert [each.comment for each in ibwire.read(again)] == [each.comment for each in ibwire.read(out)]
    assert [each.data for each in ibwire.read(out)] == [each.data for each in ibwire.read(LOSS)]


def test_annotate_needs_pcapng_and_names_no_host_when_anonymising(tmp_path):
    assert "only pcapng" in ibwire_command("rewrite", LOSS, tmp_path / "out.pcap", "--annotate").stderr
    host = next(ibwire.read(LOSS))["ipv4.src"].encode()
    for options, has_host in (((), True), (("--anonymize",), False)):
        assert ibwire_command("rewrite", LOSS, out := tmp_path / "out.pcapng", "--annotate", *options).returncode == 0
        assert (b"loss.nak" in out.read_bytes(), host in out.read_bytes()) == (True, has_host)


@pytest.mark.parametrize("step", [1, 2, 7])
@pytest.mark.parametrize("count", [1, 400, 3000, 50_000])
def test_ranges_hold_every_number_and_are_exact_while_they_are_few(count, step):
    numbers = FrameSet([*range(1, count * step + 1, step), 10**7])
    ranges = list_ranges(numbers)
    covered = FrameSet.union(*(FrameSet(range(first, last + 1)) for first, last in ranges))
    assert len(ranges) <= MAX_RANGES
    assert covered >= numbers
    assert covered == numbers or count > MAX_RANGES


def test_the_fields_are_the_same_when_they_come_from_disk(monkeypatch):
    in_memory = ibwire.scan(LOSS, fields=FIELDS).collect()
    monkeypatch.setattr("ibwire.analysis.annotations.log._RECENT", 16)
    monkeypatch.setattr("ibwire.analysis.connections.collector._STEP", 8)
    monkeypatch.setattr("ibwire.capture.reader.Reader.batches.__defaults__", (BatchLimits(max_frames=20),))
    assert ibwire.scan(LOSS, fields=FIELDS).collect().equals(in_memory)


@pytest.mark.parametrize("path", [LOSS, PCAPS / "rxe-allreduce-late.pcap.gz"], ids=lambda path: path.name)
@pytest.mark.parametrize("name", [name for name in FIELDS if name.startswith("rdma.")])
def test_a_field_is_the_same_when_it_is_the_only_one(path, name):
    done = ibwire_in_process("export", path, "-e", name, "-o", "-", "--format", "jsonl")
    alone = [json.loads(line)[name] for line in done.stdout.splitlines()]
    assert [each and Decimal(each) for each in alone] == [each[name] for each in ibwire.read(path)]


def test_severities_compare_by_their_order():
    path = PCAPS / "rxe-remote-access-error.pcap"
    errors = select(path, "finding.severity == error")
    assert select(path, "finding.severity >= warning") == select(path, "finding.severity > info") == errors != []
    assert [each.number for each in ibwire.read(path, filter="finding.severity in {warning..error}")] == errors
    assert select(LOSS, "finding.severity >= error") == []


@needs_shared
def test_the_evidence_of_a_lost_read_response_has_the_gap_and_the_repeats():
    path = SHARED / "lab" / "rxe-loss-read-at-a.pcap"
    for flag in ("rdma.gap", "rdma.repeated_response", "rdma.retransmission"):
        assert select(path, f'{flag} && finding.code matches "^loss"') == select(path, flag) != []


def test_the_evidence_of_unanswered_requests_is_all_of_them(tmp_path):
    requests = [write_only().replace({"bth.psn": psn, "bth.ack_req": 1}) for psn in range(30)]
    ack = (roce(Opcode.RC_ACKNOWLEDGE) / AETH()).replace({"ipv4.src": "192.0.2.2", "ipv4.dst": "192.0.2.1"})
    ibwire.write(
        path := tmp_path / "silent.pcap", [requests[0], ack, *requests[1:], (10**10, ibwire.decode(bytes(60)))]
    )
    assert select(path, "finding.code == request.unanswered") == list(range(3, 32))


def test_the_filter_of_pauses_has_every_queue_within_the_window(tmp_path):
    pauses = [Ethernet(src=f"02:00:00:00:00:0{at % 3}") / PFC(enable=8, quanta=[65535] * 8) for at in range(900)]
    ibwire.write(path := tmp_path / "storm.pcap", [(20_000 * at, each) for at, each in enumerate(pauses)])
    for end, count in ((None, 900), ("10ms", 500)):
        (storm,) = (
            each for each in ibwire.analyze(path, link_rate="100G", end=end).findings if each.code == "pause.storm"
        )
        assert select(path, storm.filter) == list(range(1, count + 1))


def test_each_of_two_taps_has_the_fields_that_it_has_alone():
    both = ibwire.scan([AT_A, AT_B], fields=["frame.file", *FIELDS]).collect()
    for path in (AT_A, AT_B):
        assert (
            both.filter(pl.col("frame.file") == str(path))
            .drop("frame.file")
            .equals(ibwire.scan(path, fields=FIELDS).collect())
        )


def test_a_capture_without_a_clock_has_no_round_trips_or_rates(tmp_path):
    ibwire.write(path := tmp_path / "timeless.pcap", [(0, each.packet) for each in ibwire.read(LOSS)])
    assert select(path, "rdma.ack_rtt") == []
    assert ibwire.stats(path, by="total").collect()["packets", "rate", "peak_rate"].rows() == [(350, None, None)]
