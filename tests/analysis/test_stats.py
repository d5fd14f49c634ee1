"""`stats`, against tshark and against sums made one frame at a time."""

import csv
import io
import random
import re
from collections import Counter, defaultdict

import polars as pl
import pytest

import ibwire
from ibwire.capture import limits
from ibwire.flow_control import pause_ns
from ibwire.headers import AETH, CNP, PFC, Ethernet, Opcode

from support import NO_GUESSING, PCAPS, ibwire_command, needs_program, run, shared_captures
from support.in_process import ibwire_in_process
from support.packets import roce, write_only

LOSS = PCAPS / "rxe-loss.pcap.gz"
CAPTURES = [
    *shared_captures(),
    *(PCAPS / name for name in ("native.pcap", "pauses.pcap", "rxe-allreduce-late.pcap.gz")),
]
RATE = 100 * 10**9


def parse_io_stat(text):
    """The numbers of each row."""
    return [list(map(int, re.findall(r"\| *(\d+) +(?=\|)", line))) for line in text.splitlines() if "<>" in line]


def parse_conversations(text):
    """The frames that go each way."""
    rows = re.findall(r"(?m)^(\S+) +<-> (\S+) +(\d+) [\d,]+ \w+ +(\d+) ", text)
    return +Counter({way: int(count) for a, b, to_a, to_b in rows for way, count in (((b, a), to_a), ((a, b), to_b))})


@needs_program("tshark")
@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: path and path.stem)
def test_counts_agree_with_tshark(path):
    frames = list(ibwire.read(path))
    times = [each.time_ns for each in frames] or [0]
    step = 10 ** max(3, len(str(times[-1] - times[0])) - 2)
    tables = ["-q", "-z", f"io,stat,{step / 1e9:.6f},,infiniband.bth.psn > 99", "-z", "conv,ip"]
    theirs = run("tshark", "-n", "-r", path, *NO_GUESSING, *tables)
    ours = ibwire_command("dissect", path, *tables).stdout
    # tshark counts the zeros after a link packet, and cannot decode all mirrors.
    is_plain = not any(each.packet.flow_control or each.packet.nvidia_mirror for each in frames)
    if is_plain:
        assert parse_conversations(ours) == parse_conversations(theirs)
    if is_plain and times == sorted(times) and times[0] < times[-1]:
        rows = parse_io_stat(theirs)
        assert parse_io_stat(ours)[: len(rows)] == rows != []
        table = ibwire.stats(path, by="total", interval=step / 1e9).collect()
        assert {
            start // step: [count, size] for start, count, size in table["start_ns", "packets", "bytes"].rows()
        } == {at: row[:2] for at, row in enumerate(parse_io_stat(ours)) if row[0]}
    pairs = ibwire.stats(path).collect()
    assert pairs["packets"].sum() == sum(any(header._spec.ends for header in each.packet) for each in frames)
    if all(len(each.all("ip.src")) == 1 and not each.packet.lrh for each in frames):
        assert {(src, dst): count for src, dst, count in pairs["src", "dst", "packets"].rows()} == parse_conversations(
            theirs
        )


@needs_program("tshark")
def test_bytes_agree_with_tsharks_conversations():
    path = PCAPS / "rxe-rping-vlan.pcap"
    a, b, to_a, to_b = re.search(
        r"(\S+) +<-> (\S+) +\d+ (\d+) bytes +\d+ (\d+) bytes", run("tshark", "-nr", path, "-qz", "conv,ip")
    ).groups()
    assert set(ibwire.stats(path).collect()["src", "dst", "bytes"].rows()) == {(a, b, int(to_b)), (b, a, int(to_a))}


def test_connections_have_the_figures_of_analyze():
    (connection,), (row,) = ibwire.analyze(LOSS).connections, ibwire.stats(LOSS, by="connection").collect().to_dicts()
    assert (row["connection"], row["resent_packets"], row["naks"], row["packets"]) == (
        connection.number,
        connection.resent_packets,
        connection.sequence_naks,
        sum(end.packets for end in connection.ends),
    )


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    """Four senders and two receivers, with marks, CNPs and pauses, and timestamps that are a little out of order."""
    draw, timed, time = random.Random(1), [], 10**9
    for psn in range(1500):
        time += draw.choice([0, 300, 2000, 30_000])
        src, dst = f"192.0.2.{draw.randint(1, 4)}", f"192.0.2.{draw.randint(8, 9)}"
        fields = {"ipv4.src": src, "ipv4.dst": dst, "bth.psn": psn, "ipv4.dscp": draw.choice([26, 48])}
        fields |= {"ipv4.ecn": draw.choice([2, 2, 3]), "udp.src_port": draw.choice([50000, 50001])}
        kind = draw.choice([write_only()] * 6 + [roce(Opcode.CNP) / CNP(), roce(Opcode.RC_ACKNOWLEDGE) / AETH(0x60)])
        timed.append((time - draw.choice([0, 0, 0, 50_000]), kind.replace(fields)))
        if draw.random() < 0.05:
            timed.append((time, Ethernet() / PFC(enable=8, quanta=[0, 0, 0, draw.choice([0, 900, 65535]), 0, 0, 0, 0])))
    ibwire.write(path := tmp_path_factory.mktemp("stats") / "traffic.pcap", timed)
    return path


def list_pauses(frames):
    """The start and stop of each pause."""
    asked = [(each.time_ns, each["pfc.quanta3"]) for each in frames if each.packet.pfc]
    follows = [*(time for time, _ in asked[1:]), float("inf")]
    return [
        (time, min(time + round(pause_ns(quanta, RATE)), end))
        for (time, quanta), end in zip(asked, follows, strict=True)
    ]


KEYS = {
    "pair": lambda frame: (frame["ip.src"] or frame["eth.src"], frame["ip.dst"] or frame["eth.dst"]),
    "host": lambda frame: (frame["ip.src"] or frame["eth.src"],),
    "dscp": lambda frame: (frame["ipv4.dscp"],),
    "udp-port": lambda frame: (frame["udp.src_port"],),
    "total": lambda frame: (),
}


@pytest.mark.parametrize("interval", [None, 1000, 50_000, 3_000_000])
@pytest.mark.parametrize("by", KEYS)
def test_every_column_is_the_sum_of_its_frames(traffic, by, interval, monkeypatch):
    # Small batches, so that windows, intervals and pauses span several.
    monkeypatch.setattr("ibwire.analysis.stats.totals._AT_ONCE", 40)
    monkeypatch.setattr("ibwire.capture.reader.Reader.batches.__defaults__", (limits.BatchLimits(max_frames=100),))
    frames = list(ibwire.read(traffic))
    first, pauses = frames[0].time_ns, list_pauses(frames)
    begin, end = (pick(each.time_ns for each in frames) - first for pick in (min, max))
    step, window = interval or 10**18, min(interval or 10**18, 20_000)
    groups, senders = defaultdict(list), defaultdict(set)
    for frame in frames:
        start = (frame.time_ns - first) // step * step if interval else begin
        if None not in (key := KEYS[by](frame)):
            groups[*key, start].append(frame)
            if frame.packet.reth:
                senders[frame["ip.dst"], start].add(frame["ip.src"])
    table = ibwire.stats(traffic, by=by, interval=interval and f"{interval}ns", link_rate=RATE).collect()
    assert table["start_ns"].is_sorted()
    rows = {tuple(row.values())[: table.columns.index("start_ns") + 1]: row for row in table.to_dicts()}
    assert len(rows) == len(table)
    assert {key for key, row in rows.items() if row["packets"]} == set(groups)
    for (*key, start), own in groups.items():
        row, size = rows[*key, start], sum(each.wire_length for each in own)
        low, high = max(start, begin), min(start + step, end)
        windows = Counter()
        for each in own:
            windows[(each.time_ns - first - start) // window] += each.wire_length
        paused = sum(max(0, min(stop - first, high) - max(time - first, low)) for time, stop in pauses)
        receivers = key if by == "host" else [each["ip.dst"] for each in own if each.packet.reth]
        expected = {
            "packets": len(own),
            "bytes": size,
            "duration_ns": high - low,
            "rate": (rate := 8e9 * size / max(high - low, window)),
            "peak_rate": max(rate, 8e9 * max(windows.values()) / window),
            "ecn_marked": sum(each["ipv4.ecn"] == 3 for each in own),
            "cnps": sum(each.packet.cnp is not None for each in own),
            "naks": sum(each.packet.aeth is not None for each in own),
            "fan_in": max((len(senders[each, start]) for each in receivers), default=0),
            "pause_share": paused / max(high - low, 1) * any(each["ipv4.dscp"] != 48 for each in own),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected), (key, start)
    if by == "host":
        assert table["received_bytes"].sum() == table["bytes"].sum()
        pairs = ibwire.stats(traffic, by="total", interval=interval and f"{interval}ns", filter="ip.dst == 192.0.2.8")
        received = table.filter(host="192.0.2.8")["received_bytes", "received_rate", "received_peak_rate"]
        assert received.rows() == pairs.collect()["bytes", "rate", "peak_rate"].rows()


def test_a_peak_is_taken_over_a_tick_of_a_coarse_clock(tmp_path):
    packet = write_only()
    ibwire.write(path := tmp_path / "coarse.pcap", [(10**6 * (at // 10), packet) for at in range(100)])
    assert ibwire.stats(path).collect()["peak_rate"][0] == pytest.approx(80_000 * len(bytes(packet)), rel=0.12)


def test_a_pause_of_unknown_length_has_no_share():
    path = PCAPS / "pauses.pcap"
    assert ibwire.stats(path, by="total").collect()["pause_share"].to_list() == [None]
    assert "needs --link-rate" in ibwire_command("stats", path).stdout
    (share,) = ibwire.stats(path, by="total", link_rate="100G").collect()["pause_share"]
    assert share == pytest.approx(max(each.share for each in ibwire.analyze(path, link_rate="100G").links.pauses))


def test_the_filter_comes_after_the_tracker():
    (row,) = ibwire.stats(LOSS, by="total", filter="rdma.retransmission", start=1, end="1.5").collect().to_dicts()
    count = len(list(ibwire.read(LOSS, filter="rdma.retransmission && frame.time_relative in {1..1.5}")))
    assert (row["packets"], row["resent_packets"], row["start_ns"], row["duration_ns"]) == (
        count,
        count,
        10**9,
        5 * 10**8,
    )
    assert count


def test_files_and_the_terminal_have_the_same_rows(tmp_path):
    words = "stats", LOSS, "--by", "host", "--interval", "100ms"
    expected = ibwire.stats(LOSS, by="host", interval=0.1).collect()
    for suffix, load in (("parquet", pl.read_parquet), ("csv", pl.read_csv), ("jsonl", pl.read_ndjson)):
        assert ibwire_command(*words, "-o", out := tmp_path / f"out.{suffix}").returncode == 0
        assert load(out).rows() == expected.rows()
    piped = ibwire_command("stats", "-", *words[2:], "--format", "csv", input=LOSS.read_bytes()).stdout.decode()
    assert len(list(csv.DictReader(io.StringIO(piped)))) == len(expected)
    heading, *lines = ibwire_command(*words).stdout.splitlines()
    assert heading.split()[:3] == ["Time", "Host", "Packets"]
    assert [line.split()[1] for line in lines] == expected["host"].to_list()


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["--interval", "10ns"], 2, "a microsecond or more"),
        (["--by", "connection"], 0, "left out 41 frames with no connection"),
        (["-Y", "arp.operation == 9"], 0, "no frame matches"),
    ],
)
def test_what_is_wrong_or_left_out_is_said(words, status, text):
    done = ibwire_command("stats", LOSS, *words)
    assert (done.returncode, text in done.stderr) == (status, True), done.stderr


def test_two_taps_are_not_added_up():
    done = ibwire_command("stats", *PCAPS.glob("rxe-timeout-at-*.pcap.gz"))
    assert (done.returncode, "would count twice" in done.stderr) == (2, True)


def test_the_frames_before_damage_are_summed(tmp_path):
    whole = PCAPS / "rxe-rnr-nak.pcap"
    (damaged := tmp_path / "damaged.pcap").write_bytes(whole.read_bytes() + b"\xff" * 32)
    done = ibwire_in_process("stats", damaged)
    assert (done.returncode, done.stdout) == (2, ibwire_in_process("stats", whole).stdout)
    assert "192.0.2.1" in done.stdout
