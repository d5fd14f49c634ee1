from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibwire.sim.flow_control import PFCThresholds, PriorityFlowControl, compute_safe_headroom
from ibwire.sim.network import ETHERNET_FRAMING, Cable
from ibwire.sim.scenarios import credits, pfc
from ibwire.sim.simulation import US

from support.simulations import BlankPacket, Link, capture_scenario, get_events, get_rows, run_scenario

cables = st.builds(Cable, st.sampled_from([10**10, 10**11, 4 * 10**11]), st.floats(0, 300), st.just(ETHERNET_FRAMING))
sizes, xoffs = st.integers(60, 4200), st.integers(0, 20_000)


def link(cable, xoff, headroom, quanta=0xFFFF):
    return Link(
        cable, partial(PriorityFlowControl, thresholds=PFCThresholds(xoff, xoff // 2, headroom), quanta=quanta, mac="")
    )


def drops_when_blocked(cable, size, xoff, headroom, phase=None):
    """With a `phase`, the way back is busy from then on, on another priority."""
    rig = link(cable, xoff, headroom)
    count = (xoff + cable.bytes_in_flight) // size + 6
    rig.send(count, size)
    if phase is not None:
        rig.wait(round(phase * cable.compute_send_time(size)))
        rig.near.receive = lambda packet, port: packet.release()
        for _ in range(count):
            rig.back.send(BlankPacket(size, lane=1))
    rig.wait(count * cable.compute_send_time(size) + 2 * cable.delay)
    return rig.back.drops


def test_safe_headroom_is_the_bytes_in_flight_three_packets_and_a_pause_frame():
    cable = Cable(400 * 10**9, 100, ETHERNET_FRAMING)
    assert cable.bytes_in_flight == 50_000
    assert compute_safe_headroom(cable, 4170) == 50_000 + 3 * (4170 + 24) + 84


@given(cables, sizes, xoffs, st.floats(0, 1))
def test_pfc_never_drops_with_the_safe_headroom(cable, size, xoff, phase):
    assert drops_when_blocked(cable, size, xoff, compute_safe_headroom(cable, size), phase) == 0


def test_headroom_for_only_two_packets_can_drop():
    cable, size = Cable(10**11, 34, ETHERNET_FRAMING), 4170
    two_packets = compute_safe_headroom(cable, size) - size
    assert any(drops_when_blocked(cable, size, 4194, two_packets, phase / 20) for phase in range(20))


@given(cables.filter(lambda cable: cable.bytes_in_flight), sizes, xoffs)
def test_with_its_egress_blocked_it_drops_with_less_than_the_bytes_in_flight(cable, size, xoff):
    assert drops_when_blocked(cable, size, xoff, cable.bytes_in_flight - 1) > 0


@pytest.mark.parametrize(("is_lost", "expected"), [(False, 10 * US), (True, 10_000 * 512 * 10)])
def test_a_lost_resume_stalls_until_the_timer_ends(is_lost, expected):
    rig = link(Cable(10**11, 2, ETHERNET_FRAMING), xoff=2000, headroom=10_000, quanta=10_000)
    rig.send(8, 1000)
    rig.wait(10 * US)
    before = len(rig.far.arrivals)
    rig.back.fault = lambda packet: "lost" if is_lost else None
    rig.far.release_packets()
    rig.wait(60 * US)
    assert rig.far.arrivals[before] == pytest.approx(expected, abs=US / 2)


def test_lose_resumes_loses_resumes_and_no_pauses():
    run = capture_scenario(pfc, lose_resumes=1, quanta=10_000, duration_ns=300_000)
    quanta = [frame.packet.pfc.pauses[3] for frame in run.read_frames("pfc")]
    (paused, _) = get_rows(run.model, "priorities")
    assert quanta == [10_000] * paused.pauses
    assert len(get_events(run.model, "lost")) == paused.resumes > 1
    assert paused.longest_paused_ns == 51_200


def test_the_traffic_is_that_of_credits():
    counts = [
        [row.messages for row in get_rows(run_scenario(each, drain=1, load=0.1, duration_ns=300_000), "senders")]
        for each in (credits, pfc)
    ]
    assert counts[0] == pytest.approx(counts[1], abs=1)
    assert min(counts[0]) > 10


def test_go_back_n_resends_what_was_dropped_and_analyze_finds_it():
    """The NAKs pass the tap long before the packets that wait in the paused queue."""
    run = capture_scenario(pfc, senders=1, headroom_bytes=8192, stall_ns=200_000, duration_ns=600_000)
    (sent,), report = get_rows(run.model, "senders"), run.analyze()
    (connection,) = report.connections
    dropped = [int(event.detail.split()[1]) for event in get_events(run.model, "dropped")]
    assert connection.lost_psns[0] == dropped[0]
    assert set(connection.lost_psns) <= set(dropped)
    psns = [frame.packet.bth.psn for frame in run.read_frames("bth && !aeth")]
    assert connection.resent_packets == len(psns) - len(set(psns)) > len(dropped) > 3
    assert connection.sequence_naks == sent.naks
    assert {each.code for each in report.findings} == {"loss.nak", "pause.time", "ecn.unused"}
    # Each NAK is followed by the packet that it names, and those after it.
    lost = connection.lost_psns[0]
    again = psns.index(lost, psns.index(lost) + 1)
    assert psns[again : again + 3] == [lost, lost + 1, lost + 2]
    assert run.model.flows[0].expected_psn > lost - psns[0]


def test_a_lost_last_packet_is_resent_after_the_timeout():
    run = capture_scenario(
        pfc, senders=1, load=0.002, message_bytes=1024, corrupt=0.3, timeout_ns=60_000, duration_ns=600_000
    )
    assert get_rows(run.model, "senders")[0].timeouts == len(get_events(run.model, "timed out")) > 0
    assert "loss.timeout" in {each.code for each in run.analyze().findings}


def test_the_timer_runs_on_for_a_message_behind_one_that_was_acknowledged():
    model = pfc.Model(pfc.Settings(senders=1, load=0.001, message_bytes=4096, timeout_ns=10_000))
    (flow,), faults = model.flows, iter([None, "corrupted"])
    model.trunk.fault = lambda packet: None if packet.is_link_control else next(faults, None)
    flow.post(0)
    flow.post(0)
    model.simulation.run(25 * US)
    assert (flow.timeouts, flow.naks, flow.expected_psn) == (1, 0, 2)


def test_both_ends_announce_their_priorities():
    assert [frame.interface for frame in capture_scenario(pfc, duration_ns=2000).read_frames("lldp")] == [0, 1]


def test_a_hung_receiver_makes_a_storm():
    run = capture_scenario(pfc, senders=1, stall_at_ns=0, stall_ns=10**7, timeout_ns=10**7, duration_ns=2 * 10**6)
    assert "pause.storm" in {each.code for each in run.analyze(link_rate=10**11).findings}
    assert run.model.simulation.counts["dropped"] == 0
