"""Jobs, their steps, and the rank that the others wait for: on real stacks, and on an independent model."""

import io
import json
import runpy
from dataclasses import replace
from functools import cache
from random import Random

import pytest

import ibwire
from ibwire.analysis.analyze import Analyzer, open_files
from ibwire.analysis.limits import Limits
from ibwire.craft import Connection, End
from ibwire.headers import UDP, Ethernet, IPv4

from support import PCAPS, ROOT, SHARED, needs_shared
from support.conversations import MEMORY, MS, SECOND, US, Tape, alarms, codes, finding, pair, says
from support.in_process import output_of

MODEL = runpy.run_path(ROOT / "benchmarks/job_model.py")
Job, play = MODEL["Job"], cache(MODEL["play"])
PATTERNS = {"ring": "same", "tree": "single", "all-to-all": "pairwise"}
FAULTS = {
    "late compute": ("job.straggler", 500 * US, "is late to"),
    "late sends": ("job.straggler", 200 * US, "is late to send"),
    "slow link": ("job.straggler", 0.25, "which is slow"),
    "loss": ("job.straggler", 0.03, "which loses packets"),
    "never enters": ("job.hang", 0, "never entered"),
    "stops": ("job.hang", 0.5, "stopped first"),
    "dead NIC": ("job.hang", 0.3, "stopped first"),
}
OPEN_MPI = [f"192.0.2.{rank + 1}" for rank in range(3)]


def analyze(job, **options):
    capture, truth = play(job)
    return ibwire.analyze(io.BytesIO(capture), **options), truth


def blames(report):
    return {
        each.code: each.hosts for each in report.findings if each.code.startswith("job.") and each.severity != "info"
    }


def make_job(pattern, nccl, **changes):
    return Job(pattern=pattern, variant=PATTERNS[pattern], ranks=8, chunks=2, size=16384, nccl=nccl, tail=30, **changes)


KINDS = [("ring", None), ("ring", "2.20"), ("tree", None), ("tree", "2.24"), ("all-to-all", None)]


@pytest.mark.parametrize(("pattern", "nccl"), KINDS)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_of_the_model_is_blamed_on_its_host(fault, pattern, nccl):
    code, amount, phrase = FAULTS[fault]
    report, truth = analyze(
        make_job(pattern, nccl, fault=fault, culprit=6, onset=4 * (code == "job.hang"), amount=amount)
    )
    assert blames(report) == {code: (truth.culprit,)}
    assert report.findings[0].code == code
    says(report.findings[0], truth.culprit, phrase)


@pytest.mark.parametrize(("pattern", "nccl"), KINDS)
@pytest.mark.parametrize("cuts", [{}, {"cut_start": 0.4}, {"cut_end": 0.5, "tail": 0}], ids=["whole", "late", "early"])
def test_a_job_or_a_capture_that_just_ends_is_no_fault(pattern, nccl, cuts):
    report, truth = analyze(replace(make_job(pattern, nccl), **cuts))
    (job,) = report.jobs
    assert (alarms(report), job.pattern, job.library, len(job.steps)) == ({}, pattern, nccl and "nccl", 10)
    assert {each.address for each in job.ranks} == set(truth.addresses)


@pytest.mark.parametrize(
    ("release", "versions"),
    [*zip(MODEL["LAYOUTS"], ["2.3-2.11"] * 2 + ["2.12-2.19", "2.20-2.23", "2.24-2.29", "2.30"], strict=True)],
)
def test_each_clear_to_send_gives_the_ranks_and_channels(release, versions):
    report, truth = analyze(Job(seed=3, nccl=release, ranks=5, channels=2, steps=3))
    (job,) = report.jobs
    assert (job.library, job.version, job.channels, job.has_own_ranks) == ("nccl", versions, 2, versions != "2.3-2.11")
    assert not job.has_own_ranks or tuple(each.address for each in job.ranks) == truth.addresses
    assert {(each.transfers, each.bytes, len(each.connections)) for each in job.edges} == {(48, 48 * 8192, 2)}


def test_with_a_short_snap_length_timing_alone_finds_the_receiver():
    report, truth = analyze(Job(nccl="2.20", snap=72, fault="late compute", culprit=1, amount=MS))
    assert (report.jobs[0].library, blames(report)) == (None, {"job.straggler": (truth.culprit,)})
    says(report.findings[0], "late to receive")


def test_one_late_step_is_a_row_and_no_straggler():
    report, truth = analyze(Job(fault="late compute", culprit=2, onset=9, amount=2 * MS))
    last = report.jobs[0].steps[-1]
    assert (alarms(report), last.late_address, last.late_ns) == ({}, truth.culprit, pytest.approx(2 * MS, rel=0.15))


def test_the_cost_of_a_straggler_is_what_the_job_takes_longer():
    late, healthy = (analyze(Job(fault=fault, amount=3 * MS))[0] for fault in ("late compute", "none"))
    extra_ms = (late.duration_ns - healthy.duration_ns) / MS
    assert float(late.findings[0].message.partition("That cost ")[2].split()[0]) == pytest.approx(extra_ms, rel=0.03)


@pytest.mark.parametrize("limit", [2000, 500])
def test_in_bounded_memory_only_the_short_waits_are_lost(limit):
    capture, truth = play(job := Job(ranks=8, steps=40, chunks=2, fault="late compute", culprit=3, amount=4 * MS))
    with Analyzer(open_files(io.BytesIO(capture), None, ()), limits=Limits(bursts=limit)) as analyzer:
        analyzer.read()
        report = analyzer.report()
    assert (blames(report), report.jobs[0].resolution_ns > 0) == ({"job.straggler": (truth.culprit,)}, True)
    assert (report.jobs[0].since_ns > 0, len(report.jobs[0].steps) < 40) == (limit == 500,) * 2
    assert report.jobs[0].edges == analyze(job)[0].jobs[0].edges


def play_ring(addresses, late=None, stop=None):
    """Return a ring with no compute phase, in which each rank sends once it has sent and received the last round."""
    count, frames = len(addresses), []
    edges = [
        Connection(End(addresses[at], 17, psn=1000 * at), End(addresses[(at + 1) % count], 18)) for at in range(count)
    ]
    ready = [0] * count
    for step in range(40):
        done = [None] * count
        for rank, connection in enumerate(edges):
            if ready[rank] is None or (rank == stop and step >= 20):
                continue
            start = ready[rank] + (MS if rank == late and step >= 20 else 2 * US)
            request = connection.write(bytes(4096), **MEMORY)
            frames += [(start + 100 * at, each) for at, each in enumerate([*request, request.ack()])]
            done[rank] = start + US
        ready = [None if None in (done[at], done[at - 1]) else max(done[at], done[at - 1]) for at in range(count)]
    return [*sorted(frames, key=lambda each: each[0]), (9 * SECOND, Ethernet() / IPv4() / UDP(dst_port=123))]


@pytest.mark.parametrize("addresses", [[1, 2, 3], [f"2001:db8::{n}" for n in range(1, 8)]], ids=["LIDs", "IPv6"])
def test_inherited_waits_are_followed_back(addresses, tmp_path):
    def find_blames(**fault):
        ibwire.write(path := tmp_path / "ring.pcapng", play_ring(addresses, **fault))
        return blames(ibwire.analyze(path))

    assert find_blames(late=1) == {"job.straggler": (addresses[1],)}
    assert find_blames(stop=2) == {"job.hang": (addresses[2],)}
    assert find_blames() == {}


def test_a_step_includes_the_wait_for_the_rank_that_begins_it():
    steps = ibwire.analyze(play_ring([1, 2, 3], late=1)[:-1]).jobs[0].steps
    assert [each.duration_ns for each in steps[1:-1]] == pytest.approx([MS] * 18, rel=0.02)


@pytest.mark.parametrize("start", [400, 410, 800, 1700])
def test_a_capture_that_begins_late_tells_a_job_that_ends_from_one_that_hangs(start):
    healthy, stopped = (list(ibwire.read(PCAPS / f"rxe-allreduce-{run}.pcap.gz")) for run in ("healthy", "stopped"))
    assert blames(ibwire.analyze(healthy[start:])) == {}
    assert blames(ibwire.analyze(stopped[start // 2 :])) == {"job.hang": (OPEN_MPI[2],)}


def test_a_sampled_tap_makes_no_hang():
    frames, random = list(ibwire.read(io.BytesIO(play(Job(tail=30))[0]))), Random(1)
    for share in (0.99, 0.9, 0.5, 0.1):
        for _ in range(5):
            kept = [each for each in frames if random.random() < share or not each.packet.bth]
            assert blames(ibwire.analyze(kept)) == {}


def test_clients_that_share_a_server_are_no_job_with_a_straggler():
    tape, random = Tape(), Random(2)
    clients = [pair(number, a=f"192.0.2.{10 + number}") for number in range(5)]
    for connection in random.choices(clients, [1, 1, 1, 1, 0.1], k=400):
        tape.writes(connection).writes(connection.reverse, size=random.choice([64, 2000])).now += random.randrange(MS)
    tape.now += 30 * SECOND
    assert alarms(tape.writes(pair(9)).analyze()) == {}


@pytest.mark.parametrize(
    ("run", "blamed"),
    [("healthy", {}), ("late", {"job.straggler": (OPEN_MPI[1],)}), ("stopped", {"job.hang": (OPEN_MPI[2],)})],
)
def test_open_mpi_at_the_switch(run, blamed):
    report = ibwire.analyze(PCAPS / f"rxe-allreduce-{run}.pcap.gz")
    (job,) = report.jobs
    assert (blames(report), set(alarms(report))) == (blamed, set(blamed))
    assert (job.pattern, sum((each.bus_bandwidth or 0) > 10_000 for each in job.steps)) == (
        "ring",
        6 if run == "stopped" else 12,
    )
    late = [each.late_ns for each in job.steps if each.late_address == OPEN_MPI[1]]
    assert run != "late" or sorted(late)[5] == pytest.approx(500 * MS, rel=0.03)


@pytest.mark.parametrize(("run", "code", "culprit"), [("late", "job.straggler", 1), ("stopped", "job.hang", 2)])
def test_open_mpi_at_each_host_and_at_all_three_with_their_own_clocks(run, code, culprit):
    taps = {str(rank): PCAPS / f"rxe-allreduce-{run}-rank{rank}.pcap.gz" for rank in range(3)}
    assert blames(ibwire.analyze(taps=taps)) == {code: (OPEN_MPI[culprit],)}
    for rank, path in enumerate(taps.values()):
        # Another host's tap shows only that the wait comes from upstream.
        suspect = OPEN_MPI[culprit if rank == culprit else rank - 1]
        assert blames(report := ibwire.analyze(path)) == {code: (suspect,)}
        assert (f"apture at {suspect}" in finding(report, code).advice) == (rank != culprit)


@pytest.mark.parametrize("address", OPEN_MPI)
def test_one_hosts_view_of_healthy_open_mpi(address):
    assert alarms(ibwire.analyze(PCAPS / "rxe-allreduce-healthy.pcap.gz", filter=f"ip.addr == {address}")) == {}


def analyze_two_ranks(pattern, fault, channels):
    job = make_job(pattern, "2.20", fault=fault, culprit=1, amount=500 * US)
    return analyze(replace(job, ranks=2, channels=channels))


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("fault", ["none", "late compute"])
def test_a_ring_of_two_ranks(fault, channels):
    report, truth = analyze_two_ranks("ring", fault, channels)
    (job,) = report.jobs
    assert (job.pattern, job.channels, len(job.steps)) == ("ring", channels, 10)
    assert all(each.is_observed for each in job.ranks)
    assert all(each.bus_bandwidth for each in job.steps)
    assert blames(report) == ({} if fault == "none" else {"job.straggler": (truth.culprit,)})


@pytest.mark.parametrize(("pattern", "fault"), [("tree", "none"), ("ring", "late sends")])
def test_two_ranks_of_which_one_only_answers_have_no_known_pattern(pattern, fault):
    report, _ = analyze_two_ranks(pattern, fault, 1)
    assert ([job.pattern for job in report.jobs], blames(report)) == ([None], {})


def list_nccl_rows():
    if not SHARED.is_dir():
        return []
    names, *rows = (line.split("\t") for line in (SHARED.parent / "cases/nccl-expected.tsv").read_text().splitlines())
    return [dict(zip(names, row, strict=True)) for row in rows]


@needs_shared
@pytest.mark.parametrize("row", list_nccl_rows(), ids=lambda row: row["file"].rpartition("/")[2])
def test_real_nccl(row):
    report = json.loads(output_of("analyze", SHARED.parent / row["file"], "--json"))
    (job,) = report["jobs"]
    assert (job["library"], job["pattern"]) == ("nccl", row["algorithm"].split()[0])
    assert ",".join(f"{each['rank']}={each['address']}" for each in job["ranks"]) == row["hosts"]
    assert ",".join(f"{each['from']}>{each['to']}" for each in job["edges"]) == row["edges"]
    totals = [sum(each[name] for each in job["edges"]) for name in ("transfers", "bytes")]
    assert totals == [int(row["data_transfers"]), int(row["data_bytes"])]
    _, step = job["steps"]
    assert (step["duration_ns"], step["first_frame"]) == (
        int(row["allreduce_span_us"]) * US,
        int(row["allreduce_frames"].split("-")[0]),
    )
    if job["pattern"] == "ring":
        assert (step["late_rank"], step["late_ns"]) == (1, pytest.approx(3.9 * MS, rel=0.03))
        assert step["bus_bandwidth"] == 32768 * SECOND // step["duration_ns"]
    assert {each["severity"] for each in report["findings"]} <= {"info"}


@needs_shared
def test_uccl_is_not_taken_for_nccl():
    assert ibwire.analyze(SHARED / "public/rocev2-hw-mirror-uccl-cut.pcap").jobs == ()


def test_a_write_that_only_looks_like_a_clear_to_send_is_none():
    tape, connection = Tape(), pair()
    for index in range(1, 9):
        cts = (0x5000).to_bytes(8, "little") + b"".join(n.to_bytes(4, "little") for n in (64, 7, 0, 1, 0, 0, index))
        tape.add(*connection.reverse.write(cts.ljust(64, b"\0"), **MEMORY))
        tape.writes(connection)
    assert (tape.analyze().jobs, codes(tape.analyze()) & {"job.hang"}) == ((), set())
