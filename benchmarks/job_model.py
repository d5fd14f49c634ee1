"""Training jobs with a known fault, played packet by packet and captured at one switch.

The model imports nothing from ibwire, so that the two cannot share a mistake. Times are nanoseconds. A transfer has a
few packets where a real one has hundreds, and links are slower to match. The switch has room for any queue: there are
no pauses, marks or CNPs.
"""

import math
import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from ipaddress import IPv4Address
from itertools import count
from random import Random
from typing import NamedTuple
from zlib import crc32

import numpy as np

PATTERNS = ("ring", "tree", "all-to-all")
LATE = ("late compute", "late sends")
NETWORK = ("slow link", "loss")
HANGS = ("never enters", "stops", "dead NIC")
FAULTS = ("none", *LATE, *NETWORK, *HANGS)

MTU, SLOTS, SLOT_BYTES, RETRIES, SECOND = 4096, 8, 512 << 10, 7, 10**9
FIRST, MIDDLE, LAST, ONLY, CTS, ACK, NAK, NTP = range(8)
_OPCODES = (6, 7, 9, 11, 10, 17, 17)
_HEADERS, _ICRC, _FCS_AND_GAP = 54, 4, 24
_START = 1_750_000_000 * SECOND


class Layout(NamedTuple):
    """NCCL's clear-to-send: its size, the ring of slots that it is written to, and the offsets of its fields."""

    size: int
    slots: int
    stride: int
    r_key: int
    # Of a constant 1: `nreqs`, or `ready` before 2.12.
    one: int
    tag: int | None
    idx: int


LAYOUTS = {
    "2.7": Layout(24, 128, 24, 16, 20, None, 12),
    "2.11": Layout(32, 8, 32, 16, 20, None, 12),
    "2.18": Layout(32, 64, 256, 12, 16, 20, 24),
    "2.20": Layout(64, 256, 512, 12, 20, 24, 32),
    "2.24": Layout(64, 256, 512, 16, 32, 36, 40),
    "2.30": Layout(64, 256, 512, 16, 48, 52, 56),
}


@dataclass(frozen=True)
class Job:
    """The defaults are a healthy ring."""

    seed: int = 0
    pattern: str = "ring"
    # Rings: "same" or "mixed" orders. Trees: "heap", "single" or "double". All-to-all: "at once" or "pairwise".
    variant: str = "same"
    ranks: int = 4
    channels: int = 1
    steps: int = 10
    # The transfers that are pipelined on each channel, and the bytes of each.
    chunks: int = 1
    size: int = 2 * MTU
    # A key of LAYOUTS, and how many clear-to-sends run ahead. Without NCCL, one QP pair may carry both directions.
    nccl: str | None = None
    credits: int = 4
    shares_qps: bool = False

    gbps: float = 10
    # From the switch to a host and back; a host's time to act on a transfer; and the exponent of the ACK timeout.
    latency: int = 2000
    reaction: int = 4000
    timeout: int = 14
    compute: int = 1_000_000
    # The standard deviation of the compute phase, as a share of it.
    jitter: float = 0.02
    heavy_tails: bool = False

    fault: str = "none"
    culprit: int = 0
    # The first step with the fault, from 0.
    onset: int = 0
    # The delay; the link's share of its rate; the chance of loss; or the share of its sends that a rank stops after.
    amount: float = 0

    snap: int = 134
    # The shares of the first and of the last step that the capture misses.
    cut_start: float = 0
    cut_end: float = 0
    # The seconds for which "ntp" or "rdma" traffic of other hosts goes on after the job.
    tail: int = 0
    chatter: str = "ntp"


class Truth(NamedTuple):
    culprit: str | None
    fault: str
    # Those that were begun. The capture may have only a part of the first and the last.
    steps: int
    pattern: str
    # The address of each rank, in order.
    addresses: tuple[str, ...]


def draw(seed: int) -> Job:
    """A random job. A late host stands clear of the jitter, and a lossy link drops some packets in each step."""
    random = Random(seed)
    choice, uniform, randint = random.choice, random.uniform, random.randint

    def chance(share: float) -> bool:
        return random.random() < share

    def spread(low: float, high: float) -> float:
        return low * (high / low) ** random.random()

    pattern = random.choices(PATTERNS, (40, 35, 25))[0]
    fault = random.choices(FAULTS, (30, 15, 7, 14, 14, 7, 7, 6))[0]
    sizes = (4, 8, randint(5, 15), 16, randint(17, 31), 32, 64, 128, 256)
    ranks = random.choices(sizes, (14, 22, 20, 14, 7, 8, *((7, 4, 4) if pattern == "tree" else (3, 1, 0.6))))[0]
    nccl = choice(list(LAYOUTS)) if pattern != "all-to-all" and chance(0.5) else None
    channels, steps, packets = randint(1, 4), randint(8, 20), randint(2, 6)
    chunks = randint(2, 8) if pattern == "tree" else randint(1, 2)
    sends = {"ring": 2 * (ranks - 1), "tree": 2, "all-to-all": ranks - 1}[pattern]

    if ranks * sends > 10_000:
        channels = 1
    # A large job gives up some of each, to stay near 100,000 packets.
    for _ in range(12):
        if ranks * sends * chunks * channels * steps * (packets + (3 if nccl else 1)) > 100_000:
            steps, packets = max(steps - 3, 8 if ranks <= 64 else 5), max(packets - 1, 2)
            channels, chunks = max(channels - chance(0.25), 1), max(chunks - 1, 2 if pattern == "tree" else 1)

    variants = {"ring": ["same", "mixed"], "tree": ["heap", "single"], "all-to-all": ["at once", "pairwise"]}
    variant = "double" if pattern == "tree" and channels % 2 == 0 and chance(0.8) else choice(variants[pattern])
    size = packets * MTU - choice((0, 128 * randint(1, 24)))
    gbps, latency, reaction = choice((1, 2.5, 10, 25)), randint(1000, 4000), randint(1500, 8000)
    transfer = channels * size * 8 / gbps
    hop = transfer + latency + reaction
    collective = (4 * math.log2(ranks) + 2 * chunks) * hop if pattern == "tree" else sends * chunks * hop

    compute = 0 if chance(0.15) else collective * spread(0.5, 8)
    if compute and fault not in NETWORK and chance(0.4):
        compute = max(compute, spread(5e6, 300e6))
    jitter, heavy_tails = uniform(0.005, 0.04), chance(0.25)
    delay = max(spread(0.05, 1) * (compute + collective), (10 if heavy_tails else 6) * jitter * compute)
    crossings = 2 * sends * chunks * channels * (packets + 1)
    onset = randint(1, max(steps // 2 - 1, 1)) if chance(0.4) else 0
    amount = {
        "late compute": round(delay + 3 * hop),
        "late sends": round(delay / (chunks * (1 if pattern == "tree" else sends)) + uniform(1.5, 4) * hop),
        "slow link": 1 / choice((2, 2.5, 4, 5, 10)),
        "loss": min(max(spread(1.5, 6) / crossings, spread(0.003, 0.02)), 0.05),
    }.get(fault, random.random() if fault in HANGS else 0)
    has_tail = fault in HANGS or chance(0.5)

    return Job(
        seed=seed,
        pattern=pattern,
        variant=variant,
        ranks=ranks,
        channels=channels,
        steps=steps,
        chunks=chunks,
        size=size,
        nccl=nccl,
        credits=choice((2, 4, 4, 8)),
        shares_qps=not nccl and chance(0.5),
        gbps=gbps,
        latency=latency,
        reaction=reaction,
        timeout=choice((14, 14, 18, 20)),
        compute=round(compute),
        jitter=round(jitter, 3),
        heavy_tails=heavy_tails,
        fault=fault,
        culprit=random.randrange(ranks),
        onset=randint(steps // 2, steps - 2) if fault in HANGS else onset,
        amount=round(amount, 4),
        snap=choice((64, 72, 80)) if chance(0.25) else choice((134, 134, 160)),
        cut_start=round(uniform(0.1, 0.9), 2) if chance(0.25) else 0,
        cut_end=round(uniform(0.1, 0.9), 2) if not has_tail and chance(0.5) else 0,
        tail=randint(20, 60) if has_tail else 0,
        chatter=choice(("ntp", "rdma")),
    )


def play(job: Job) -> tuple[bytes, Truth]:
    """The job's capture as a pcap file, and what really happened."""
    run = _Run(job)
    rows = run.play()
    addresses = tuple(str(IPv4Address(host.address)) for host in run.hosts[: job.ranks])
    fault = "none" if job.fault == "loss" and not run.lost else job.fault
    culprit = None if fault == "none" else addresses[job.culprit]
    return _pcap(job, run.qps, rows), Truth(culprit, fault, run.steps, job.pattern, addresses)


# What a rank does on a channel. It works on several lanes at once, and on the moves of a lane in turn. A move takes a
# transfer from each of some ranks, and then sends one to each of some others.
Move = tuple[list[int], list[int]]


def _ring(job: Job, channel: int) -> Iterator[tuple[int, list[Move]]]:
    order = list(range(job.ranks))
    if job.variant == "mixed" and channel % 2:
        Random(job.seed).shuffle(order)
    for place, rank in enumerate(order):
        before, after = [order[place - 1]], [order[(place + 1) % job.ranks]]
        relays = [(before, after)] * (2 * job.ranks - 3)
        yield rank, [move for move in [([], after), *relays, (before, [])] for _ in range(job.chunks)]


def _tree(job: Job, channel: int) -> Iterator[tuple[int, list[Move]]]:
    order = list(range(job.ranks))
    if job.variant == "double" and channel % 2:
        order = [*order[1:], 0] if job.ranks % 2 else order[::-1]

    def above(place: int) -> int:
        if job.variant == "heap":
            return (place - 1) // 2
        bit = place & -place
        up = place ^ bit | bit << 1
        return up if up < job.ranks else place ^ bit

    parents = {order[place]: order[above(place)] for place in range(1, job.ranks)}
    for rank in order:
        children = [child for child, parent in parents.items() if parent == rank]
        if rank in parents:
            yield rank, [(children, [parents[rank]])] * job.chunks
            yield rank, [([parents[rank]], children)] * job.chunks
        else:
            yield rank, [(children, children)] * job.chunks


def _all_to_all(job: Job, channel: int) -> Iterator[tuple[int, list[Move]]]:
    for rank in range(job.ranks):
        peers = [(rank + distance) % job.ranks for distance in range(1, job.ranks)]
        if job.variant == "at once":
            yield rank, [([], peers)] * job.chunks + [(peers, [])] * job.chunks
        else:
            pairs = zip(peers, reversed(peers), strict=True)
            yield rank, [move for to, of in pairs for move in [([], [to])] * job.chunks + [([of], [])] * job.chunks]


class _Host:
    def __init__(self, rank: int, address: int, job: Job, random: Random) -> None:
        self.rank, self.address, self.qp_numbers = rank, address, count(random.randrange(0x100, 0x4000))
        self.byte_ns, self.latency = 8 / job.gbps, job.latency * random.uniform(0.8, 1.2)
        # No two GPUs are quite as fast.
        self.bias = random.gauss(0, job.jitter / 4)
        self.lanes, self.inputs, self.step, self.unfinished = [], [], -1, 0
        self.answers, self.ready, self.is_sending, self.downlink_free = deque(), deque(), False, 0.0
        self.send_delay, self.loss, self.sends_left, self.is_stopped = 0.0, 0.0, math.inf, False


class _QP:
    """One end of a connection, with the state of the messages that it sends. They all have the same packets."""

    def __init__(self, index: int, host: _Host, kinds: tuple[int, ...]) -> None:
        self.index, self.host, self.kinds, self.number = index, host, kinds, next(host.qp_numbers)
        self.peer = self
        # In packets: given to the NIC, sent, taken by the peer, and acknowledged.
        self.posted = self.sent = self.taken = self.acked = 0
        # In messages: made by the sender, used by the receiver, and wanted by it in the steps so far and in each.
        self.written = self.used = self.wanted = self.each_step = 0
        self.ip_id, self.is_ready, self.is_naked, self.retries, self.deadline = 0, False, False, 0, None
        self.readers, self.writers = [], []


class _Run:
    """The hosts, their NICs and the switch."""

    def __init__(self, job: Job) -> None:
        self.job, self.random = job, Random(f"play {job.seed}")
        self.now, self.events, self.order = 0.0, [], count()
        self.rows, self.steps, self.lost = array("q"), 0, 0
        self.wire_bytes = [size + _FCS_AND_GAP for size in _frame_sizes(job)]
        self.has_timers = job.fault in ("loss", "dead NIC")
        self.paces = [self.random.gauss(1, job.jitter) for _ in range(job.steps)]
        self.data = (FIRST, *[MIDDLE] * ((job.size - 1) // MTU - 1), LAST) if job.size > MTU else (ONLY,)

        numbers = self.random.sample(range(job.ranks + 2), job.ranks + 2)
        if self.random.random() < 0.5:
            numbers.sort()
        addresses = [0x0A000001 + (number // 200 << 8) + number % 200 for number in numbers]
        self.hosts = [_Host(rank, address, job, self.random) for rank, address in enumerate(addresses)]
        self.qps, self.routes = [], {}
        plan = {"ring": _ring, "tree": _tree, "all-to-all": _all_to_all}[job.pattern]
        for channel in range(job.channels):
            for rank, moves in plan(job, channel):
                self.add_lane(rank, channel, moves)

    def add_lane(self, rank: int, channel: int, moves: list[Move]) -> None:
        host, lane = self.hosts[rank], []
        for sources, targets in moves:
            inputs = [self.connect(source, rank, channel) for source in sources]
            lane.append((inputs, [self.connect(rank, target, channel) for target in targets]))
            for qp in inputs:
                if not qp.each_step:
                    host.inputs.append(qp)
                qp.each_step += 1
        host.lanes.append(lane)

    def connect(self, source: int, target: int, channel: int) -> _QP:
        if (source, target, channel) not in self.routes:
            near = _QP(len(self.qps), self.hosts[source], self.data)
            far = _QP(len(self.qps) + 1, self.hosts[target], (CTS,) if self.job.nccl else self.data)
            near.peer, far.peer = far, near
            self.qps += near, far
            self.routes[source, target, channel] = near
            if self.job.shares_qps:
                self.routes[target, source, channel] = far
        return self.routes[source, target, channel]

    def play(self) -> np.ndarray:
        """A row for each packet at the mirror: time, QP, kind, PSN from the first, IP id and message."""
        job = self.job
        for host in self.hosts[: job.ranks]:
            self.compute(host)
        self.drain()
        packets, each_step = len(self.rows) // 6, len(self.rows) / 6 / self.steps
        self.now = self.rows[-6]
        other = self.connect(job.ranks, job.ranks + 1, 0)
        for second in range(1, job.tail + 1):
            self.after(second * SECOND, self.chat, other)
        self.drain()
        rows = np.frombuffer(self.rows, np.int64).reshape(-1, 6)
        return rows[int(job.cut_start * each_step) : packets - int(job.cut_end * each_step) if job.cut_end else None]

    def after(self, delay: float, action: Callable, subject: object) -> None:
        heappush(self.events, (self.now + delay, next(self.order), action, subject))

    def drain(self) -> None:
        while self.events:
            self.now, _, action, subject = heappop(self.events)
            action(subject)

    def chat(self, qp: _QP) -> None:
        if self.job.chatter == "rdma":
            self.post(qp, qp.posted // len(qp.kinds) + 1)
        else:
            qp.ip_id += 1
            self.rows.extend((int(self.now), qp.index, NTP, 0, qp.ip_id, 0))

    # The application.

    def compute(self, host: _Host) -> None:
        job = self.job
        host.step += 1
        if host.step == job.steps:
            return
        noise = host.bias + job.jitter * (self.random.gauss() + self.outlier(0.02))
        time = job.compute * self.paces[host.step] * (1 + noise) + self.react()
        if host.rank == job.culprit and host.step >= job.onset:
            match job.fault:
                case "late compute":
                    time += job.amount * self.random.uniform(0.9, 1.1)
                case "late sends":
                    host.send_delay = job.amount
                case "slow link":
                    host.byte_ns = 8 / job.gbps / job.amount
                case "loss":
                    host.loss = job.amount
                case "never enters":
                    return
                case "stops" | "dead NIC":
                    host.sends_left = int(job.amount * sum(len(outputs) for lane in host.lanes for _, outputs in lane))
        self.after(time, self.enter, host)

    def outlier(self, chance: float) -> float:
        return 3 * self.random.paretovariate(2) if self.job.heavy_tails and self.random.random() < chance else 0

    def react(self) -> float:
        return self.job.reaction * (0.7 + 0.3 * self.random.expovariate(1) + self.outlier(0.005))

    def enter(self, host: _Host) -> None:
        host.unfinished, self.steps = len(host.lanes), max(self.steps, host.step + 1)
        for qp in host.inputs:
            qp.wanted += qp.each_step
            self.grant(qp)
        for lane in host.lanes:
            self.resume(self.work(host, lane))

    def work(self, host: _Host, lane: list[tuple[list[_QP], list[_QP]]]) -> Iterator[float | list]:
        """Yields a time to wait, or a queue to wait in."""
        packets = len(self.data)
        for inputs, outputs in lane:
            for qp in inputs:
                while qp.taken // packets == qp.used:
                    yield qp.readers
            for qp in outputs:
                while qp.written - qp.acked // packets == SLOTS:
                    yield qp.writers
            yield self.react()
            for qp in inputs:
                qp.used += 1
                self.grant(qp)
            for qp in outputs:
                if host.send_delay:
                    yield host.send_delay
                if not host.sends_left:
                    host.is_stopped, host.loss = True, float(self.job.fault == "dead NIC")
                    return
                host.sends_left -= 1
                qp.written += 1
                self.release(qp)
        # NCCL's kernel leaves its last sends to the proxy thread. Other libraries wait for them to complete.
        if not self.job.nccl:
            for qp in (qp for _, outputs in lane for qp in outputs):
                while qp.acked < qp.posted:
                    yield qp.writers
        host.unfinished -= 1
        if not host.unfinished:
            self.compute(host)

    def resume(self, worker: Iterator[float | list]) -> None:
        wait = next(worker, None)
        if isinstance(wait, list):
            wait.append(worker)
        elif wait is not None:
            self.after(wait, self.resume, worker)

    def grant(self, qp: _QP) -> None:
        if self.job.nccl:
            self.post(qp.peer, min(qp.used + self.job.credits, qp.wanted))

    def release(self, qp: _QP) -> None:
        self.post(qp, min(qp.written, qp.peer.taken) if self.job.nccl else qp.written)

    # The NIC, which sends its answers first, and then a packet of each QP in turn.

    def post(self, qp: _QP, messages: int) -> None:
        if not qp.host.is_stopped:
            qp.posted = messages * len(qp.kinds)
            self.wake(qp)

    def wake(self, qp: _QP) -> None:
        if not qp.is_ready and qp.sent < qp.posted and qp.retries <= RETRIES:
            qp.is_ready = True
            qp.host.ready.append(qp)
            if not qp.host.is_sending:
                self.send(qp.host)

    def send(self, host: _Host) -> None:
        host.is_sending = bool(host.answers or host.ready)
        if host.answers:
            packet = host.answers.popleft()
        elif host.ready:
            qp = host.ready.popleft()
            message, place = divmod(qp.sent, len(qp.kinds))
            packet = qp, qp.kinds[place], qp.sent, message
            qp.sent += 1
            qp.is_ready = qp.sent < qp.posted
            if qp.is_ready:
                host.ready.append(qp)
            if self.has_timers and qp.sent == qp.acked + 1:
                self.restart_timer(qp)
        else:
            return
        self.after(self.wire_bytes[packet[1]] * host.byte_ns, self.switch, packet)

    def switch(self, packet: tuple[_QP, int, int, int]) -> None:
        """The mirror misses what is lost on the sender's link, and has what is lost on the receiver's."""
        qp, kind, psn, message = packet
        source, target = qp.host, qp.peer.host
        qp.ip_id += 1
        if not (source.loss and self.drops(source)):
            self.rows.extend((int(self.now), qp.index, kind, psn, qp.ip_id, message))
            target.downlink_free = max(target.downlink_free, self.now) + self.wire_bytes[kind] * target.byte_ns
            if not (target.loss and self.drops(target)):
                self.after(target.downlink_free + target.latency - self.now, self.receive, packet)
        self.send(source)

    def drops(self, host: _Host) -> bool:
        is_lost = self.random.random() < host.loss
        self.lost += is_lost
        return is_lost

    def receive(self, packet: tuple[_QP, int, int, int]) -> None:
        qp, kind, psn, _ = packet
        if kind >= ACK:
            self.complete(qp.peer, psn + (kind == ACK), kind)
        elif psn > qp.taken:
            if not qp.is_naked:
                qp.is_naked = True
                self.answer(qp, NAK, qp.taken)
        else:
            if psn == qp.taken:
                qp.taken, qp.is_naked = psn + 1, False
            if kind >= LAST:
                self.answer(qp, ACK, qp.taken - 1)
                if qp.readers:
                    self.resume(qp.readers.pop())
                if kind == CTS and qp.peer.written > psn:
                    self.after(self.react() / 2, self.release, qp.peer)

    def answer(self, qp: _QP, kind: int, psn: int) -> None:
        host = qp.peer.host
        host.answers.append((qp.peer, kind, psn, qp.taken // len(qp.kinds)))
        if not host.is_sending:
            self.send(host)

    def complete(self, qp: _QP, acked: int, kind: int) -> None:
        if self.has_timers:
            self.restart_timer(qp)
        qp.acked, qp.sent, qp.retries = acked, max(qp.sent, acked), 0
        if qp.is_ready and qp.sent == qp.posted:
            qp.is_ready = False
            qp.host.ready.remove(qp)
        if kind == NAK:
            self.go_back(qp)
        if qp.writers:
            self.resume(qp.writers.pop())

    def restart_timer(self, qp: _QP) -> None:
        timeout = 4096 << self.job.timeout
        if qp.deadline is None:
            self.after(timeout, self.expire, qp)
        qp.deadline = self.now + timeout

    def expire(self, qp: _QP) -> None:
        if qp.deadline > self.now + 1:
            self.after(qp.deadline - self.now, self.expire, qp)
            return
        qp.deadline = None
        if qp.acked < qp.sent:
            qp.retries += 1
            if qp.retries <= RETRIES:
                self.go_back(qp)

    def go_back(self, qp: _QP) -> None:
        qp.sent = qp.acked
        self.wake(qp)


def _frame_sizes(job: Job) -> list[int]:
    """Of each kind of packet."""
    rest, cts = (job.size - 1) % MTU + 1, LAYOUTS[job.nccl].size if job.nccl else 0
    return [*(_HEADERS + size + _ICRC for size in (16 + MTU, MTU, 4 + rest, 20 + rest, 16 + cts, 4, 4)), 90]


def _put(rows: np.ndarray, at: int, dtype: str, values: np.ndarray | list[int] | int) -> None:
    rows[:, at : at + np.dtype(dtype).itemsize].view(dtype)[:, 0] = np.asarray(values).astype(dtype)


def _pcap(job: Job, qps: list[_QP], rows: np.ndarray) -> bytes:
    random, ends = np.random.default_rng(job.seed), len(qps)
    table = {
        "address": np.array([qp.host.address for qp in qps]),
        "rank": np.array([qp.host.rank for qp in qps]),
        "number": np.array([qp.number for qp in qps]),
        "psn": random.integers(1 if job.nccl else 1 << 24, size=ends),
        "ip_id": random.integers(1 << 16, size=ends),
        "buffer": 0x7F0000000000 + (random.integers(1 << 16, size=ends) << 22),
        "r_key": random.integers(1 << 8, 1 << 24, size=ends),
    }
    sizes, parts = np.array(_frame_sizes(job)), [struct.pack("<IHH4I", 0xA1B23C4D, 2, 4, 0, 0, job.snap, 1)]
    for block in np.array_split(rows, len(rows) // 20_000 + 1):
        times, kinds = _START + block[:, 0], block[:, 2]
        records, kept = np.empty((len(block), 16 + job.snap), np.uint8), np.minimum(sizes, job.snap)[kinds]
        for place, values in enumerate((times // SECOND, times % SECOND, kept, sizes[kinds])):
            _put(records, 4 * place, "<u4", values)
        for kind in np.unique(kinds):
            chosen = kinds == kind
            records[chosen, 16:] = _frames(job, table, kind, block[chosen])[:, : job.snap]
        parts.append(records[np.arange(16 + job.snap, dtype="i2") < (16 + kept[:, None]).astype("i2")].tobytes())
    return b"".join(parts)


def _frames(job: Job, table: dict[str, np.ndarray], kind: int, rows: np.ndarray) -> np.ndarray:
    """The first bytes of packets of one kind. The two QPs of a pair are neighbours in the table."""
    _, near, _, psn, ip_id, message = rows.T
    far, size = near ^ 1, _frame_sizes(job)[kind]
    frames = np.zeros((len(rows), job.snap + 80), np.uint8)
    frames[:, :24] = list(bytes.fromhex("020000000000 020000000000 0800 456a 0000 0000 4000 4011"))
    for at, end in ((2, far), (8, near), (26, near), (30, far)):
        _put(frames, at, ">u4", table["address"][end])
    _put(frames, 16, ">u2", size - 14)
    _put(frames, 18, ">u2", table["ip_id"][near] + ip_id)
    total = frames[:, 14:34].view(">u2").sum(axis=1, dtype=np.int64)
    _put(frames, 24, ">u2", -total % 0xFFFF)
    _put(frames, 38, ">u2", size - 34)
    if kind == NTP:
        frames[:, [35, 37, 42]] = 123, 123, 0x23
        return frames

    # Linux's rdma_calc_flow_label and rdma_flow_label_to_udp_sport.
    label = table["number"][near] * table["number"][far]
    label ^= label >> 20
    label = (label ^ label >> 40) & 0xFFFFF
    _put(frames, 34, ">u2", 0xC000 | label & 0x3FFF ^ label >> 14)
    _put(frames, 36, ">u2", 4791)
    _put(frames, 42, ">u4", _OPCODES[kind] << 24 | 0x40FFFF)
    _put(frames, 46, ">u4", table["number"][far])
    first = table["psn"][far if kind >= ACK else near]
    _put(frames, 50, ">u4", (kind in (LAST, ONLY, CTS)) << 31 | (first + psn) & 0xFFFFFF)

    slot = message % SLOTS * SLOT_BYTES
    if kind >= ACK:
        _put(frames, 54, ">u4", (0x1F if kind == ACK else 0x60) << 24 | message)
    if kind in (FIRST, ONLY, CTS):
        layout = LAYOUTS[job.nccl] if kind == CTS else None
        _put(frames, 54, ">u8", table["buffer"][far] + (message % layout.slots * layout.stride if layout else slot))
        _put(frames, 62, ">u4", table["r_key"][far])
        _put(frames, 66, ">u4", layout.size if layout else job.size)
    if kind in (LAST, ONLY):
        _put(frames, 54 if kind == LAST else 70, ">u4" if job.nccl == "2.30" else "<u4", job.size)
    if kind == CTS:
        body = frames[:, 70:]
        _put(body, 0, "<u8", table["buffer"][near] + slot)
        _put(body, 8, "<u4", SLOT_BYTES)
        _put(body, layout.r_key, "<u4", table["r_key"][near])
        _put(body, layout.one, "<u4", 1)
        _put(body, layout.idx, "<u4", message + (layout.tag is not None))
        if layout.tag:
            _put(body, layout.tag, "<u4", table["rank"][far])
    if size - _ICRC < job.snap:
        covered = frames[:, 6 : size - _ICRC].copy()
        covered[:, [*range(8), 9, 16, 18, 19, 34, 35, 40]] = 0xFF
        crcs = list(map(crc32, covered.view(f"V{covered.shape[1]}").ravel().tolist()))
        _put(frames, size - _ICRC, "<u4", crcs)
    return frames
