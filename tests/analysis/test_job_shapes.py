"""Traffic that is nearly a job, jobs that end untidily, and jobs of which a tap sees a part."""

import runpy
import struct
from functools import cache
from itertools import pairwise, permutations, product
from random import Random

import pytest

import ibwire
from ibwire.craft import Connection, End
from ibwire.headers import UDP, Ethernet, IPv4

from support import ROOT
from support.conversations import MEMORY, MS, SECOND, US, alarms, finding, says

SERVER = 100


def address(host):
    return f"192.0.2.{host}"


class Network:
    """Transfers between numbered hosts, by WRITEs or by READs."""

    def __init__(self, seed=1, *, reads=False):
        self.random, self.reads, self.frames = Random(seed), reads, []
        self.connect = cache(self._connect)

    def _connect(self, src, dst):
        psn = self.random.randrange(1 << 23)
        return Connection(End(address(src), 0x100 + dst, psn=psn), End(address(dst), 0x1000 + src))

    def send(self, src, dst, time, size=2048):
        """Add a transfer, and return when it has arrived."""
        if self.reads:
            request = self.connect(dst, src).read(size, **MEMORY)
            packets, offsets = [*request, *request.response(bytes(size))], [0, *range(2000, 9000, 100)]
        else:
            request = self.connect(src, dst).write(bytes(size), **MEMORY)
            packets, offsets = [*request, request.ack()], [*range(0, 100 * len(request), 100), 4000]
        self.frames += [(time + offset, each, {src, dst}) for offset, each in zip(offsets, packets, strict=False)]
        return time + 4 * US

    def train(self, count=4, late=None, steps=12):
        """Add ring all-reduces with 20 ms of compute before each, and return when they end. `late` is by host."""
        ready = [0] * count
        for _ in range(steps):
            ready = [
                each + 20 * MS + self.random.randrange(50 * US) + (late or {}).get(rank + 1, 0)
                for rank, each in enumerate(ready)
            ]
            for _ in range(2 * count - 2):
                done = [self.send(rank + 1, (rank + 1) % count + 1, each + 2 * US) for rank, each in enumerate(ready)]
                ready = [max(done[rank], done[rank - 1]) for rank in range(count)]
        return max(ready)

    def analyze(self, at=None):
        """Return the report of the whole network or of one host's tap. The capture goes on for a minute more."""
        frames = sorted((each[:2] for each in self.frames if at in (None, *each[2])), key=lambda each: each[0])
        return ibwire.analyze([*frames, (frames[-1][0] + 60 * SECOND, Ethernet() / IPv4() / UDP(dst_port=123))])


@pytest.mark.parametrize("seed", range(5))
def test_at_one_hosts_tap_compute_is_no_delay(seed):
    (network := Network(seed)).train()
    for host in range(1, 5):
        report = network.analyze(host)
        assert (alarms(report), len(report.jobs[0].steps)) == ({}, 12)


@pytest.mark.parametrize(
    "late", [{2: 5 * MS, 6: 3 * MS}, {3: 201 * MS, 2: 200 * MS}, {3: 6 * MS, 2: 5 * MS, 4: 4 * MS}]
)
def test_ranks_that_are_late_together(late):
    (network := Network()).train(8, late)
    found = finding(network.analyze(), "job.straggler")
    assert (found.severity, found.hosts) == ("warning", tuple(map(address, late)))
    says(found, "12 of 12 steps", f"Late along with it: {found.hosts[1]}")


def test_with_only_reads_either_end_may_be_late():
    (network := Network(reads=True)).train(late={2: 5 * MS})
    says(finding(network.analyze(), "job.straggler"), f"{address(2)} is late to send", "5.0", "only READs")


def test_storage_that_is_read_and_written_is_no_rank():
    (network := Network()).train(late={3: 5 * MS})
    for at in range(600):
        ends = at // 2 % 4 + 1, SERVER
        network.send(*ends[:: (-1) ** at], at * 500 * US)
    report = network.analyze()
    assert (len(report.jobs[0].ranks), finding(report, "job.straggler").hosts) == (4, (address(3),))


@pytest.mark.parametrize(
    "last", [[(1, 2, 8)], [(1, 2, 8), (2, 3, 8), (3, 4, 8)], [(host, 1, 2048) for host in (2, 3, 4)] * 8]
)
def test_a_last_message_or_gather_is_no_hang(last):
    end = (network := Network()).train()
    for at, (src, dst, size) in enumerate(last):
        network.send(src, dst, end + MS + 10 * US * at, size)
    assert alarms(network.analyze()) == {}


def test_a_rank_that_stops_in_the_first_rounds_of_a_large_ring():
    network, ready = Network(), [0] * 16
    for step in range(30):
        done = [
            None if each is None or (rank == 2 and step >= 5) else network.send(rank + 1, (rank + 1) % 16 + 1, each)
            for rank, each in enumerate(ready)
        ]
        ready = [None if None in (done[at], done[at - 1]) else max(done[at], done[at - 1]) + US for at in range(16)]
    assert finding(network.analyze(), "job.hang").hosts == (address(3),)


@pytest.mark.parametrize("steps", [7, 8])
def test_a_hang_of_nccl_that_sends_on_four_qps_in_turn(steps):
    frames, random = [], Random(steps)
    edges = [
        [Connection(End(address(at + 1), 16 + qp), End(address((at + 1) % 4 + 1), 32 + qp)) for qp in range(4)]
        for at in range(4)
    ]
    for step in range(steps + 1):
        starts = [20 * MS * step + random.randrange(5 * US) for _ in edges]
        for phase, sender in product(range(6), range(4)):
            index, time, receiver = 6 * step + phase + 1, starts[sender] + 20 * US * phase, (sender + 1) % 4
            # Rank 2 never enters the last step, in which the others get no further than their first transfer.
            is_last = step == steps
            if is_last and (phase or receiver == 2):
                continue
            offer = struct.pack("<QIIIIIIQ24x", MEMORY["va"], 4096, MEMORY["r_key"], 0, 1, sender, 0, index)
            writes = [edges[sender][0].reverse.write(offer, va=0x5000, r_key=9)]
            if not (is_last and sender == 2):
                writes.append(edges[sender][index % 4].write(bytes(1024), immediate=1024, **MEMORY))
            packets = (packet for each in writes for packet in (*each, each.ack()))
            frames += [(time + 2 * US * at, each, ()) for at, each in enumerate(packets)]
    (network := Network()).frames = frames
    report = network.analyze()
    assert (report.jobs[0].library, finding(report, "job.hang").hosts) == ("nccl", (address(3),))


def serve_clients(network, time):
    for client in range(1, 5):
        time = network.send(SERVER, client, network.send(client, SERVER, time + 50 * US) + 200 * US)
    return time


def serve_parameters(network, time):
    time = MS + max(network.send(each, SERVER, time + 10 * MS + network.random.randrange(MS)) for each in range(1, 6))
    return max(network.send(SERVER, each, time + each * US) for each in range(1, 6))


def run_pipeline(network, time):
    for src, dst in pairwise([1, 2, 3, 4, 3, 2, 1]):
        time = network.send(src, dst, time + (6 * MS if src == 4 else 2 * MS))
    return time


def send_heartbeats(network, time):
    for src, dst in permutations(range(1, 5), 2):
        network.send(src, dst, time + src * 170 * MS + dst * US, 64)
    return time + SECOND


def talk_at_random(network, time):
    for _ in range(20):
        time = network.send(*network.random.sample(range(1, 5), 2), time + network.random.randrange(2 * MS))
    return time


@pytest.mark.parametrize("run", [serve_clients, serve_parameters, run_pipeline, send_heartbeats, talk_at_random])
def test_other_applications_raise_no_alarm(run):
    network, time = Network(), 0
    for _ in range(30):
        time = run(network, time)
    assert alarms(network.analyze()) == {}


SHAPES = {
    "ring": [(1, 2), (2, 3), (3, 4), (4, 1)],
    "tree": [(1, 2), (2, 1), (1, 3), (3, 1)],
    "all-to-all": list(permutations(range(1, 5), 2)),
    "path": [(1, 2), (2, 3)],
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("bursts", "length"), [(8, 1), (8, 6), (100, 1)])
def test_independent_senders_are_no_job_though_their_totals_are_equal(shape, bursts, length):
    network = Network(bursts + length)
    for ends in SHAPES[shape]:
        for time in sorted(network.random.sample(range(0, SECOND, MS), bursts)):
            for at in range(length):
                network.send(*ends, time + 10 * US * at, 1024)
    report = network.analyze()
    assert (report.jobs, alarms(report)) == ((), {})


@pytest.mark.parametrize(("connections", "hosts"), [(50, 4), (200, 30), (200, 200)])
def test_random_connections_are_no_job(connections, hosts, tmp_path):
    traffic = runpy.run_path(ROOT / "benchmarks/traffic.py")
    traffic["mixed"].__globals__.update(CONNECTIONS=connections, HOSTS=hosts)
    traffic["write"]([path := tmp_path / "mixed.pcap"], traffic["mixed"](), 20_000)
    assert ibwire.analyze(path).jobs == ()


def test_all_to_all_whose_messages_differ_in_each_step_is_a_job():
    network = Network()
    for step, ends in product(range(10), SHAPES["all-to-all"]):
        time = step * 5 * MS + network.random.randrange(50 * US)
        for _ in range(network.random.randint(1, 8)):
            time = network.send(*ends, time, network.random.randrange(1, 2000))
    assert [(each.pattern, len(each.steps)) for each in network.analyze().jobs] == [("all-to-all", 10)]
