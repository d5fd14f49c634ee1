"""Queueing and rewriting between taps, and one timeline for many taps."""

import json
from functools import cache
from random import Random

import pytest

import ibwire
from ibwire.capture.record import Record
from ibwire.headers import AETH, BTH, UDP, VLAN, Ethernet, IPv4, Opcode

from support import SHARED, needs_shared
from support.conversations import alarms, finding, says
from support.in_process import ibwire_in_process
from support.rings import as_file

EPOCH, US, MS, SECOND = 1_700_000_000 * 10**9, 1000, 10**6, 10**9


@cache
def template(src, dst, is_ack, dscp=26, ecn=2, priority=3):
    link = Ethernet() if priority is None else Ethernet() / VLAN(id=5, pcp=priority)
    network = link / IPv4(src=f"192.0.2.{src + 1}", dst=f"192.0.2.{dst + 1}", dscp=dscp, ecn=ecn) / UDP()
    if is_ack:
        return bytes(network / BTH(Opcode.RC_ACKNOWLEDGE, dest_qp=8) / AETH(syndrome=31))
    return bytes(network / BTH(Opcode.RC_SEND_ONLY, dest_qp=9, ack_req=1) / bytes(4))


def frame(src, dst, psn, *, is_ack=False, **marks):
    """It is cut before its ICRC. Its message sequence number follows its PSN."""
    octets = template(src, dst, is_ack, **marks)
    return octets[:-11] + psn.to_bytes(3) + b"\x1f" + (psn + 1).to_bytes(3)


def record(events, clock=lambda time: time):
    timed = sorted((round(clock(time)), octets) for time, octets in events)
    return as_file(
        [Record(at, EPOCH + time, each, len(each) + 4, "ethernet") for at, (time, each) in enumerate(timed, 1)]
    )


def travel(count=300, period=MS, taps=4, queue=lambda *_: 0, back=lambda *_: 0, marks=lambda _: {}, hop=2 * US):
    """Each tap's view of requests and their ACKs. `queue` and `back` give the wait of a PSN on its way to a tap."""
    views = [[] for _ in range(taps)]
    for psn in range(count):
        time = psn * period
        for tap in range(taps):
            time += hop + queue(psn, tap)
            views[tap].append((time, frame(0, 1, psn, **marks(tap))))
        for tap in reversed(range(taps)):
            time += hop + back(psn, tap)
            views[tap].append((time, frame(1, 0, psn, is_ack=True)))
    return views


def analyze(views, clocks=None, order="abcd"):
    files = {name: record(view, (clocks or {}).get(name, int)) for name, view in zip("abcd", views, strict=False)}
    return ibwire.analyze(taps={name: files[name] for name in order if name in files})


CLOCKS = {
    "true": {},
    "drifting": {"b": lambda time: time * 1.0001 + 5 * SECOND, "c": lambda time: time * 0.9999 - 3600 * SECOND},
    "stepping": {"c": lambda time: time + 400 * US * (time > 170.5 * MS)},
}


@pytest.mark.parametrize("clocks", CLOCKS.values(), ids=CLOCKS)
@pytest.mark.parametrize(
    ("period", "wait", "late", "order"),
    [
        (MS, 80 * US, range(100, 130), "abcd"),
        (100 * MS, 200 * US, range(20, 280), "dbca"),
        (MS, 3 * MS, range(9, 99), "cadb"),
    ],
)
def test_queueing_is_placed_between_the_nearest_taps(clocks, period, wait, late, order):
    report = analyze(travel(period=period, queue=lambda psn, tap: wait * (tap == 2 and psn in late)), clocks, order)
    (found,) = (each for each in report.findings if each.code == "tap.delay")
    says(found, "from 192.0.2.1 to 192.0.2.2 queued between tap b and tap c")
    ((delay,),) = (each.delays for each in report.passages if (each.from_tap, each.to_tap) == ("b", "c"))
    assert (delay.packets, delay.median_ns) == (pytest.approx(len(late), abs=1), pytest.approx(wait, abs=2 * US))


def test_each_direction_has_its_own_queue():
    def wait(psn, tap):
        return 200 * US * (psn > 50 and tap == 1)

    report = analyze(travel(queue=wait, back=wait))
    assert [each.code for each in report.findings].count("tap.delay") == 2
    nearest = {(each.from_tap, each.to_tap): each.delays for each in report.passages}
    assert [nearest[taps][0].median_ns for taps in (("a", "b"), ("c", "b"))] == [200 * US] * 2


@pytest.mark.parametrize("hop", [2 * US, 5 * MS])
@pytest.mark.parametrize(
    "clock",
    [
        lambda time: time * 1.0001 - SECOND,
        lambda time: time + time * time / (300_000 * SECOND),
        lambda time: time + 2 * MS * (time > 9 * SECOND),
        lambda time: time - 2 * MS * (time > 9 * SECOND),
        lambda time: time * 1.00001 // MS * MS,
        lambda time: time + Random(time).expovariate(1 / (100 * US)),
    ],
    ids=["drift", "wander", "step on", "step back", "coarse", "noise"],
)
def test_no_clock_fakes_a_queue(clock, hop):
    assert "tap.delay" not in alarms(analyze(travel(period=100 * MS + 7 * US, taps=2, hop=hop), {"b": clock}))


def test_a_sniffer_that_stalls_once_is_no_queue():
    views = travel(period=20 * US, taps=2)
    assert alarms(analyze(views, {"b": lambda time: 3 * MS + time / 1000 if 2 * MS < time < 3 * MS else time})) == {}


@needs_shared
@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("name", ["rxe-loss-1", "rxe-loss-read", "rxe-timeout"])
def test_the_noise_of_real_software_taps_is_no_queue(name, order):
    report = ibwire.analyze(taps={tap: SHARED / f"lab/{name}-at-{tap}.pcap" for tap in order})
    assert {(each.delays, each.remarks) for each in report.passages} == {((), ())}


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({}, {"dscp": 10}, "DSCP 26 to 10 in 30 of 30."),
        ({}, {"priority": 0, "ecn": 0}, "priority 3 to 0 in 30 of 30; ECN from ECT to Not-ECT"),
        ({"ecn": 3}, {"ecn": 1}, "ECN from CE to ECT"),
        ({}, {"ecn": 3}, None),
        ({}, {"priority": None}, None),
    ],
)
@pytest.mark.parametrize("order", ["abcd", "dcab"])
def test_rewriting_is_placed_between_the_nearest_taps(before, after, words, order):
    report = analyze(travel(30, marks=lambda tap: after if tap >= 2 else before), order=order)
    assert [each.code for each in report.findings].count("tap.remarked") == bool(words)
    if words:
        says(finding(report, "tap.remarked"), "Between tap b and tap c", words)


def test_the_json_has_both(tmp_path):
    views = travel(taps=2, queue=lambda psn, tap: MS * (tap and psn > 200), marks=lambda tap: {"dscp": 26 * tap})
    for name, view in zip("ab", views, strict=True):
        (tmp_path / name).write_bytes(record(view).read())
    done = ibwire_in_process("analyze", "--json", *(f"--tap={name}={tmp_path / name}" for name in "ab"))
    passage = json.loads(done.stdout)["passages"][0]
    assert (passage["delays"][0]["median_ns"], passage["remarks"][0]["after"]) == (MS, 26)
    assert passage["remarks"][0]["files"][0] == str(tmp_path / "a")


@pytest.mark.parametrize(("size", "steps"), [(3, 200), (8, 100), (64, 60)])
def test_a_ring_of_taps_is_put_on_one_clock(size, steps):
    """Data is slower than ACKs, a third of it queues, and one link is queued for half of the time."""
    random, views, sent = Random(size), [[] for _ in range(size)], {}
    for step in range(steps):
        for host in range(size):
            peer, time = (host + 1) % size, step * 30 * SECOND // steps + random.randrange(MS)
            wait = random.randrange(200 * US) * (random.random() < 0.3) + 300 * US * (host == 1 and 2 * step > steps)
            arrival = time + 3 * US + random.randrange(US) + wait
            request, ack = frame(host, peer, step), frame(peer, host, step, is_ack=True)
            views[host] += [(time, request), (arrival + 3 * US + random.randrange(US), ack)]
            views[peer] += [(arrival, request), (arrival + US, ack)]
            # The first tap that has a packet gives its time.
            sent[f"192.0.2.{host + 1}", step] = time if peer else arrival
    clocks = [(random.randrange(-(10**14), 10**14), 1 + random.uniform(-1e-4, 1e-4)) for _ in views]
    taps = {
        f"host{at}": record(view, lambda time, offset=offset, rate=rate: offset + round(time * rate))
        for at, (view, (offset, rate)) in enumerate(zip(views, clocks, strict=True))
    }
    rows = ibwire.messages(taps=taps).select("src", "first_psn", "start_ns").collect().rows()
    errors = [start - sent[src, psn] * clocks[0][1] for src, psn, start in rows]
    assert len(errors) == len(sent)
    assert max(errors) - min(errors) < 3 * US
