from itertools import pairwise
from random import Random

import pytest

from ibwire.sim.dcqcn import DCQCN
from ibwire.sim.network import ECNMarker
from ibwire.sim.scenarios import ecn
from ibwire.sim.simulation import US, Simulation

from support.simulations import BlankPacket, capture_scenario, get_rows, run_scenario

G = 10**9


@pytest.mark.parametrize(("queued", "share"), [(1000, 0), (2000, 0.1), (3000, 0.2), (3001, 1)])
def test_the_marking_probability_rises_from_kmin_to_kmax(queued, share):
    marker, packets = ECNMarker(1000, 3000, 0.2, Random(1)), [BlankPacket(100) for _ in range(2000)]
    for packet in packets:
        marker.maybe_mark(packet, queued)
    assert sum(packet.is_marked for packet in packets) == marker.marks == pytest.approx(2000 * share, rel=0.15)


def test_a_cut_then_fast_recovery_then_additive_increase():
    simulation = Simulation(1)
    sender = DCQCN(simulation, 40 * G)
    sender.on_cnp()
    simulation.run(55 * US)
    assert sender.rate == 30 * G
    sender.on_cnp()
    alpha = 255 / 256
    rates = [sender.rate]
    for step in range(2, 9):
        simulation.run(step * 55 * US)
        rates.append(sender.rate)
    # Halfway to the rate before the cut five times, and then to a target that grows by 40 Mb/s.
    expected = [30 * G * (1 - alpha / 2)]
    for target in [30] * 5 + [30.04, 30.08]:
        expected.append((expected[-1] + target * G) / 2)
    assert rates == pytest.approx(expected)


def test_a_sender_without_recent_cnps_is_cut_less():
    simulation = Simulation(1)
    sender = DCQCN(simulation, 40 * G)
    sender.on_cnp()
    simulation.run(256 * 55 * US)
    sender.on_sent(4096)
    assert (sender.rate, sender.compute_delay()) == (40 * G, 0)
    sender.on_cnp()
    assert sender.rate == pytest.approx(40 * G * (1 - (255 / 256) ** 256 / 2))
    assert sender.compute_delay() == pytest.approx(4096 * 8e12 / sender.rate, abs=1)


def test_a_sender_at_its_slowest_wakes_when_the_rate_steps_up():
    simulation = Simulation(1)
    sender = DCQCN(simulation, 40 * G)
    for _ in range(12):
        sender.on_cnp()
    sender.on_sent(4096)
    assert (sender.rate, sender.compute_delay()) == (G // 25, 55 * US)
    simulation.run(55 * US)
    assert sender.compute_delay() == 0


def test_a_packet_is_marked_once_however_many_queues_it_meets():
    model = run_scenario(ecn, drain=0.25, kmin_bytes=0, kmax_bytes=0, duration_ns=100_000)
    assert 0.5 * model.trunk.packets_sent < model.marker.marks <= model.trunk.packets_sent


def test_hyper_increase_needs_both_time_and_data():
    def recovered(data):
        simulation = Simulation(1)
        sender = DCQCN(simulation, 40 * G)
        for step in range(1, 13):
            sender.on_cnp()
            simulation.run(step * 55 * US)
        for step in range(13, 25):
            simulation.run(step * 55 * US)
            sender.on_sent(data)
        return sender.rate

    assert recovered(10**7) > recovered(1000) + 10 * G


def test_only_a_congested_queue_marks():
    assert run_scenario(ecn, senders=1, duration_ns=500_000).marker.marks == 0
    past_the_tap = capture_scenario(ecn, senders=1, drain=0.25, duration_ns=200_000)
    assert past_the_tap.model.marker.marks > 0
    assert "ecn.no_marks" in {each.code for each in past_the_tap.analyze().findings}


def test_senders_slow_down_and_recover_so_that_pfc_has_nothing_to_do():
    model = run_scenario(ecn, duration_ns=2 * 10**6)
    unmarked = run_scenario(ecn, duration_ns=500_000, kmin_bytes=2**30, kmax_bytes=2**30)
    assert [get_rows(each, "senders")[0].held_back_ns > 0 for each in (model, unmarked)] == [False, True]
    for row in get_rows(model, "rates"):
        assert row.least_rate < 15 * G < row.last_rate
    assert sum(row.goodput for row in get_rows(model, "senders")) > 35 * G


def test_cnps_answer_marks_at_most_every_50_us():
    run = capture_scenario(ecn, kmax_bytes=20_000, duration_ns=400_000)
    marks, cnps = (
        run.read_frames(f"ip.addr == 192.0.2.1 && {each}") for each in ("ipv4.ecn == 3", "bth.opcode == 0x81")
    )
    assert len(marks) > len(cnps) > 1
    assert 0 < cnps[0].time_ns - marks[0].time_ns < 5000
    assert min(later.time_ns - earlier.time_ns for earlier, later in pairwise(cnps)) > 49_900
    assert {(each.packet.ipv4.dscp, each.packet.ipv4.ecn, each.packet.bth.becn) for each in cnps} == {(48, 0, 1)}
