import json
import pickle
from dataclasses import asdict
from functools import cache
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibwire.analysis.gateways import GatewayAnalyzer
from ibwire.analysis.gateways.events import extract_gateway_events
from ibwire.analysis.limits import DEFAULT_LIMITS, Limits
from ibwire.analysis.links import LinkAnalyzer
from ibwire.analysis.links.events import extract_link_events
from ibwire.analysis.queries import extract_mads
from ibwire.analysis.series import PEAK
from ibwire.capture.batch import Batch
from ibwire.capture.files import open_frame_reader
from ibwire.capture.record import Record
from ibwire.cli.render.analysis import format_link_tables
from ibwire.codec.packet import Packet
from ibwire.flow_control import blocks, credit_limit, pause_frame, pfc_frame
from ibwire.headers import (
    BTH,
    LLDP,
    LRH,
    ApplicationPriority,
    Ethernet,
    FlowControl,
    LLDPChassis,
    LLDPEnd,
    LLDPPort,
    LLDPTimeToLive,
    Opcode,
    PFCConfiguration,
)
from ibwire.style import Style
from ibwire.table.pipeline import read_tables
from ibwire.table.table import Table

from support import SHARED, needs_shared
from support.conversations import add_findings, verdicts
from support.packets import flipped, roce

EPOCH, US, MS, G = 1_700_000_000 * 10**9, 1000, 10**6, 10**9
NIC, SWITCH = "02:00:00:00:00:01", "02:00:00:00:00:02"


def wire(packet):
    return bytes(packet), packet.link


@cache
def link(fctbs=0, fccl=0, vl=0, op=0):
    return wire(Packet([FlowControl(op=op, fctbs=fctbs, vl=vl, fccl=fccl)]))


@cache
def data(cost, vl=0):
    frame = wire(LRH(vl=vl) / BTH(opcode=Opcode.UC_SEND_ONLY) / bytes(64 * cost - 32))
    assert blocks(len(frame[0])) == cost
    return frame


@cache
def pfc(priority, quanta, sender=NIC):
    return wire(pause_frame(quanta, sender) if priority is None else pfc_frame({priority: quanta}, sender))


def analyze_links(events, rate=None, batch=10**6, limits=DEFAULT_LIMITS):
    """Of events that are a time, a port and a frame."""
    records = [
        Record(number, EPOCH + time, octets, len(octets), kind, port)
        for number, (time, port, (octets, kind)) in enumerate(events, 1)
    ]
    analyzer = LinkAnalyzer(rate, limits)
    for at in range(0, len(records), batch):
        analyzer.feed(pickle.loads(pickle.dumps(extract_link_events(Table(Batch.of(records[at : at + batch]))))))
    links = add_findings(*analyzer.finish(records[0].time_ns, records[-1].time_ns))
    json.dumps(asdict(links) | {"pause_curves": None}, allow_nan=False)
    return links


def in_turn(*steps):
    return [(at * US, *step) for at, step in enumerate(steps)]


def lane(links, port=0, vl=0):
    return next(each for each in links.credits if (each.port, each.vl) == (port, vl))


def text(links):
    return "\n".join(format_link_tables(links, add_findings(*GatewayAnalyzer().finish(0)), Style()))


def test_a_table_with_nothing_about_flow_control_has_no_events():
    octets, kind = wire(roce())
    table = Table(Batch.of([Record(1, 0, octets, len(octets), kind)]))
    assert (extract_link_events(table)[:3], extract_gateway_events(table)) == ((None, None, []), None)
    assert extract_mads(table) is None
    links = analyze_links([(0, 0, (octets, kind))])
    assert (links.findings, links.lossless, text(links)) == ((), None, "")


@needs_shared
def test_no_reference_capture_has_trouble_with_flow_control_or_gateways():
    lossless = {}
    for path in SHARED.glob("*/*.pcap"):
        links, gateways = LinkAnalyzer(G), GatewayAnalyzer()
        with open_frame_reader(path) as reading:
            for table in read_tables(reading):
                links.feed(extract_link_events(table))
                gateways.feed(extract_gateway_events(table))
            first, last = reading.first_ns or 0, reading.previous_ns or 0
        report = add_findings(*links.finish(first, last))
        assert set(verdicts(report).values()) <= {"info"}, path
        assert add_findings(*gateways.finish(first, last)).findings == (), path
        lossless[path.name] = report.lossless
    assert lossless["lldp-dcbx-pfc.pcap"] == (2, 4, 5)


def test_credit_is_the_peers_limit_less_what_was_sent_across_the_wrap():
    links = analyze_links(
        in_turn(
            (0, link(fctbs=4090, fccl=700)),
            (1, link(fctbs=200, fccl=94)),
            (0, data(30)),
            (0, data(30)),
            (0, data(5, vl=15)),
            (0, link(fctbs=54, fccl=700)),
        )
    )
    assert (lane(links, 0).least, lane(links, 0).packets, lane(links, 0).gaps, lane(links, 1).least) == (40, 2, 0, 500)
    assert links.credit_timelines[0].values == (100, 70, 40, 40)
    assert links.findings == ()


def test_a_stalled_vl_is_starved_and_its_neighbours_are_not():
    steps = [(port, link(0, limit, vl)) for vl, limit in enumerate((40, 500, 0)) for port in (0, 1)]
    steps += [(0, data(33))] + [(1, link(0, 40)), (1, link(0, 500, 1)), (1, link(0, 0, 2))] * 10
    links = analyze_links(in_turn(*steps, (1, link(0, 100)), (0, data(33))))
    assert [(each.port, each.vl, each.starved_ns) for each in links.credits if each.starved_ns] == [(0, 0, 31 * US)]
    assert [(each.code, each.severity, each.frames) for each in links.findings] == [("credit.starved", "warning", (7,))]
    assert "port 0 VL 0 7 7 31 µs" in " ".join(text(links).split())


def test_sending_past_a_limit_that_stands():
    links = analyze_links(in_turn((0, link()), (1, link(0, 50)), *[(0, data(20))] * 4, (1, link(0, 50))))
    assert (lane(links).packets_over, lane(links).blocks_over, lane(links).least) == (2, 30, -30)
    assert (links.findings[0].code, links.findings[0].frames) == ("credit.exceeded", (5, 6))


def test_link_packets_alone_show_it_too():
    links = analyze_links(in_turn((0, link(10, 9)), (1, link(0, 50)), (0, link(80, 9)), (1, link(0, 50))))
    assert (lane(links).packets_over, lane(links).blocks_over, verdicts(links)["credit.exceeded"]) == (0, 30, "warning")


def test_a_link_packet_that_the_sniffer_missed_is_no_overrun():
    links = analyze_links(in_turn((0, link()), (1, link(0, 50)), *[(0, data(20))] * 4, (1, link(0, 130))))
    assert (lane(links).blocks_over, verdicts(links)) == (0, {"credit.unconfirmed": "info"})


def test_the_last_limit_is_believed_only_of_a_sniffer_that_missed_nothing():
    start, end = [(0, link(0, 9)), (1, link(0, 50))], [(0, data(20))] * 3
    assert "no later limit" in analyze_links(in_turn(*start, *end)).findings[0].message
    assert "credit.exceeded" not in verdicts(analyze_links(in_turn(*start, (0, link(5, 9)), *end)))


def test_a_damaged_or_reserved_link_packet_is_passed_over():
    octets, kind = link(0, 64)
    bad = [(1, (flipped(octets, 25), kind)), (1, link(0, 0, op=2))]
    links = analyze_links(in_turn((0, link(0, 9)), (1, link(0, 64)), *bad, (0, data(20)), (0, link(20, 9))))
    assert (lane(links).least, links.findings) == (44, ())


def test_a_link_that_comes_up_again_counts_afresh():
    before = [(0, link(900, 9)), (1, link(0, 1000))]
    again = [(1, link(0, 100, op=1)), (0, link(0, 9, op=1)), (0, link(0, 9)), (1, link(0, 100))]
    links = analyze_links(in_turn(*before, *again, (0, data(10)), (0, link(10, 9))))
    assert (lane(links).least, lane(links).gaps, links.findings) == (90, 0, ())


def played(seed, buffer, steps=250):
    """A sender that keeps to its credit, and a receiver that drains at random. Gives the frames and the truth."""
    random = Random(seed)
    sent = random.randrange(1, 4096)
    limit, held, waiting = sent + min(buffer, 2048), 0, random.choice((1, 9, 33))
    events, credits = [(0, 0, link(sent, 64)), (0, 1, link(0, limit % 4096))], [(0, limit - sent, waiting)]
    time, last = 0, None
    for step in range(steps + 3):
        time += random.randrange(1, 900)
        # The end lets the waiting packet go, so that the capture shows its size.
        action = random.choice("dddlo") if step < steps else "ldo"[step - steps]
        if action == "d" and limit - sent >= waiting:
            events.append((time, 0, data(waiting)))
            sent, held, last = sent + waiting, held + waiting, waiting
            waiting = random.choice((1, 9, 33)) if step < steps else last
        elif action == "l":
            held = random.choice((held, held, held // 2, 0)) if step < steps else 0
            events.append((time, 1, link(0, credit_limit(sent, buffer - held))))
            limit = sent + min(buffer - held, 2048)
        else:
            events.append((time, 0, link(sent % 4096, 64)))
        credits.append((time, limit - sent, waiting))
    spans = [(later[0] - time, credit, cost) for (time, credit, cost), later in pairwise(credits)]
    return events, min(each[1] for each in credits), sum(span for span, credit, cost in spans if credit < cost)


seeds, buffers = st.integers(0, 2**32), st.sampled_from((40, 100, 1024, 3000))


@settings(max_examples=8)
@given(seeds, buffers, st.integers(10, 200), st.integers(7, 300))
def test_credit_matches_a_model_for_any_batch_size(seed, buffer, batch, step):
    events, least, starved_ns = played(seed, buffer)
    whole = analyze_links(events)
    assert (lane(whole).least, lane(whole).starved_ns, lane(whole).blocks_over) == (least, starved_ns, 0)
    assert analyze_links(events, batch=batch, limits=Limits(credit_step=step)) == whole
    short_sighted = Limits(credit_step=step, credit_lookahead=40)
    assert analyze_links(events, batch=batch, limits=short_sighted) == analyze_links(events, limits=short_sighted)


@settings(max_examples=40)
@given(seeds, buffers, st.sampled_from((0, 0.02, 0.3, 0.9)), st.sampled_from((0, 0.1)))
def test_a_sniffer_that_drops_or_copies_frames_causes_no_false_claim(seed, buffer, drops, copies):
    events, least, _ = played(seed, buffer)
    random = Random(seed)
    seen = [each for each in events[:-3] if random.random() >= drops for _ in range(1 + (random.random() < copies))]
    links = analyze_links(seen + events[-3:])
    assert "credit.exceeded" not in verdicts(links)
    assert least < 33 or verdicts(links).get("credit.starved") != "warning"


@pytest.mark.parametrize(
    "change",
    [
        lambda events: [each for each in events if each[1] == 0],
        lambda events: [(time, 0, frame) for time, _, frame in events],
        lambda events: [(time, tap, frame) for time, _, frame in events for tap in (0, 1)],
    ],
    ids=["one direction", "no direction", "two taps with no direction"],
)
def test_without_both_directions_credit_is_unknown(change):
    links = analyze_links(change(played(1, 40)[0]))
    assert (lane(links).least, links.credit_timelines, verdicts(links)) == (None, (), {"credit.unknown": "info"})


def test_pauses_cost_a_fifth_of_a_400g_link():
    events = [each for at in range(0, MS, 100 * US) for each in ((at, 0, pfc(3, 65535)), (at + 20 * US, 0, pfc(3, 0)))]
    events += [(950 * US, 0, pfc(5, 1000, SWITCH)), (MS, 0, wire(roce()))]
    links = analyze_links(events, 400 * G)
    rows = [(each.sender, each.priority, each.frames, each.resumes, each.paused_ns) for each in links.pauses]
    assert rows == [(NIC, 3, 10, 10, 200 * US), (SWITCH, 5, 1, 0, 1280)]
    assert (verdicts(links), links.lossless) == ({"pause.time": "warning"}, (3, 5))
    assert "200 µs: 20% of the capture" in links.findings[0].message
    assert links.findings[0].frames == tuple(range(1, 20, 2))
    assert f"{NIC} 3 10 10 655,350 200 µs 20%" in " ".join(text(links).split())
    # Each pause was resumed before it would have run out at any rate.
    blind = analyze_links(events)
    assert (blind.pauses[0].paused_ns, blind.pauses[0].least_paused_ns) == (None, 200 * US)
    assert verdicts(blind) == {"pause.time": "warning"}


def test_without_the_rate_paused_time_is_a_range():
    links = analyze_links([(at * 50 * MS, 0, pfc(None, 1000)) for at in range(4)])
    assert (links.pauses[0].least_paused_ns, links.pauses[0].most_paused_ns) == (3 * 320, 3 * 512 * US)
    assert (verdicts(links), links.lossless, links.pause_timelines) == ({"pause.time": "info"}, None, ())
    assert "--link-rate" in links.findings[0].message


@pytest.mark.parametrize("rate", [100 * G, None])
def test_a_pause_that_is_renewed_for_ever_is_a_storm(rate):
    links = analyze_links([(at * 160 * US, 0, pfc(3, 65535)) for at in range(201)], rate)
    assert verdicts(links) == {"pause.storm": "warning"}
    assert "32 ms, by 201 frames from frame 1" in links.findings[0].message


def test_two_pause_frames_are_no_storm():
    assert verdicts(analyze_links([(0, 0, pfc(None, 65535)), (30 * MS, 0, pfc(None, 65535))], G)) == {
        "pause.time": "info"
    }


orders = st.tuples(st.integers(0, 40), st.sampled_from((None, 0, 7)), st.sampled_from((0, 1, 10, 50)))


@settings(max_examples=20)
@given(st.lists(orders, min_size=1, max_size=40), st.integers(1, 9))
def test_paused_time_matches_a_timer_for_any_batch_size(steps, batch):
    # At this rate a quantum is 10 ns, which is one tick of the model.
    events, timers, paused = [], {}, {}
    for ticks, priority, quanta in steps:
        for each in timers:
            paused[each] += 10 * sum(timers[each] > tick for tick in range(ticks))
            timers[each] -= ticks
        timers[priority], paused[priority] = quanta, paused.get(priority, 0)
        events.append(((events[-1][0] if events else 0) + 10 * ticks, 0, pfc(priority, quanta)))
    links = analyze_links(events, 51_200_000_000)
    assert {each.priority: each.paused_ns for each in links.pauses} == paused
    assert analyze_links(events, 51_200_000_000, batch) == links
    for series, pauses in zip(
        [each for each in links.pause_timelines if PEAK not in each.name], links.pauses, strict=False
    ):
        ends = [*series.times_ns[1:], events[-1][0] - events[0][0]]
        area = sum(share * (end - time) for time, end, share in zip(series.times_ns, ends, series.values, strict=False))
        assert area == pytest.approx(pauses.paused_ns)


def lldp(sender, *priorities, willing=0, table=()):
    packet = Ethernet(src=sender) / LLDP() / LLDPChassis() / LLDPPort() / LLDPTimeToLive()
    packet /= PFCConfiguration(willing=willing, enable=sum(1 << each for each in priorities))
    if table:
        entries = (bytes([priority << 5 | selector]) + protocol.to_bytes(2) for selector, protocol, priority in table)
        packet /= ApplicationPriority(table=b"".join(entries))
    return wire(packet / LLDPEnd())


@pytest.mark.parametrize(
    ("host", "verdict"),
    [
        ([lldp(NIC, 3)], None),
        ([lldp(NIC, 4)], "warning"),
        ([lldp(NIC, 4, willing=1)], "info"),
        ([lldp(NIC, 4, willing=1)] * 3, "warning"),
        ([lldp(NIC, 4, willing=1)] * 3 + [lldp(NIC, 3, willing=1)], None),
        ([lldp(NIC, 3, table=[(5, 26, 4)])], "warning"),
    ],
)
@pytest.mark.parametrize("port", [0, 1])
def test_dcbx_peers_are_judged_by_their_last_word(host, verdict, port):
    links = analyze_links(in_turn((0, lldp(SWITCH, 3, table=[(5, 26, 3)])), *((port, each) for each in host)), batch=2)
    assert verdicts(links).get("dcbx.mismatch") == verdict


def test_dcbx_on_different_links_may_differ():
    assert analyze_links(in_turn((0, lldp(SWITCH, 3)), (2, lldp(NIC, 4)))).findings == ()


def test_the_application_table_says_where_roce_belongs():
    links = analyze_links(in_turn((0, lldp(SWITCH, 3, table=[(2, 3260, 4), (3, 4791, 3), (5, 26, 3), (5, 48, 6)]))))
    assert (links.lossless, links.roce_priority, links.dscp_priorities) == ((3,), 3, {26: 3, 48: 6})


def test_senders_past_the_limit_are_said_to_be_left_out():
    links = analyze_links(in_turn(*((0, pfc(priority, 1)) for priority in range(8))), limits=Limits(pause_queues=6))
    assert (len(links.pauses), verdicts(links)["link.too_many"]) == (6, "info")
    assert text(links).endswith("and 1 more")
