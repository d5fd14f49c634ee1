from collections import Counter
from functools import partial
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibwire.sim.flow_control import CreditFlowControl
from ibwire.sim.network import INFINIBAND_FRAMING, Cable
from ibwire.sim.scenarios import credits
from ibwire.sim.simulation import US

from support.simulations import Link, capture_scenario, get_rows, run_scenario

CABLE = Cable(100 * 10**9, 100, INFINIBAND_FRAMING)
# 65,536 symbols of 8 bits, on each of four lanes of 25 Gb/s.
REFRESH_NS = 65_536 * 8 / 25


def link(buffer=4096, lanes=1, cable=CABLE, control=CreditFlowControl):
    return Link(cable, partial(control, lanes=range(lanes), buffer=buffer, max_packet_size=1024))


def test_a_buffer_of_64_kb_is_offered_for_each_of_15_vls():
    first = capture_scenario(credits, vls=15, duration_ns=2000).read_frames("flow_control && frame.interface == 1")
    assert [(each.packet.flow_control.vl, each.packet.flow_control.fccl) for each in first[:15]] == [
        (vl, 1024) for vl in range(15)
    ]


@pytest.mark.parametrize(("mapped", "expected"), [(None, {0: 0, 1: 1, 2: 2, 3: 0}), ((2, 0), {0: 2, 1: 0, 2: 2, 3: 0})])
def test_the_sl_chooses_the_vl(mapped, expected):
    frames = capture_scenario(credits, senders=4, vls=3, sl_to_vl=mapped, duration_ns=20_000).read_frames("lrh")
    assert {(each.packet.lrh.sl, each.packet.lrh.vl) for each in frames} == set(expected.items())


def test_link_packets_count_the_blocks_on_the_wire_and_come_in_time():
    """VL 2 is idle, and the trunk is full."""
    frames = capture_scenario(credits, vls=3, load=1, drain=1, duration_ns=150_000).read_frames()
    blocks, times = Counter(), {}
    for frame in frames:
        if lrh := frame.packet.lrh:
            blocks[frame.interface, lrh.vl] += -(-(4 * lrh.packet_length + 2) // 64)
        else:
            key = frame.interface, frame.packet.flow_control.vl
            assert frame.packet.flow_control.fctbs == blocks[key] % 4096
            times.setdefault(key, []).append(frame.time_ns)
    assert (len(times), blocks[0, 0] > 2 * 4096) == (6, True)
    gaps = [later - earlier for each in times.values() for earlier, later in pairwise([0, *each, 150_000])]
    assert 0.9 * REFRESH_NS < max(gaps) <= REFRESH_NS


scripts = st.lists(
    st.one_of(
        st.tuples(st.just("send"), st.integers(1, 60), st.integers(26, 1024), st.integers(0, 1)),
        st.tuples(st.just("release_packets"), st.integers(1, 80)),
        st.tuples(st.just("wait"), st.integers(1, 30 * US)),
    ),
    min_size=5,
    max_size=30,
)


def play(rig, buffer, script, rng):
    def fault(packet):
        if rng.random() < 0.2:
            return "lost" if packet.is_link_control else "corrupted"
        return None

    rig.out.fault = rig.back.fault = fault
    for step, *arguments in [*script, ("wait", 30 * US)]:
        getattr(rig.far if step == "release_packets" else rig, step)(*arguments)
        for lane in (0, 1):
            assert sum(-(-each.size // 64) * 64 for each in rig.far.held if each.lane == lane) <= buffer
        assert rig.back.drops == 0


@given(
    st.sampled_from([1024, 1100, 8192, 200_000]),
    st.sampled_from([0, 100, 3000]),
    scripts,
    st.randoms(use_true_random=True),
)
def test_credits_never_overrun_a_buffer_and_never_leak(buffer, metres, script, rng):
    rig = link(buffer, 2, Cable(CABLE.rate, metres, CABLE.framing))
    play(rig, buffer, script, rng)
    rig.out.fault = rig.back.fault = None
    sent = sum(step[1] for step in script if step[0] == "send")
    for _ in range(sent + 1):
        rig.far.release_packets()
        rig.wait(80 * US)
        if not rig.far.held and not any(rig.out.queues.values()):
            break
    assert len(rig.far.arrivals) == sent - rig.simulation.counts["corrupted"]
    assert [lane.credit for lane in rig.out.flow_control.lanes.values()] == [min(buffer // 64, 2048)] * 2


def test_a_sender_that_ignores_its_credit_does_overrun():
    class Reckless(CreditFlowControl):
        def can_send(self, packet):
            return True

    rig = link(control=Reckless)
    rig.send(5, 1024)
    rig.wait(5 * US)
    assert (len(rig.far.held), rig.back.drops) == (4, 1)


def test_a_lost_link_packet_is_corrected_by_the_next():
    rig = link()
    rig.send(8, 1024)
    rig.wait(5 * US)
    rig.back.fault = lambda packet: "lost"
    rig.far.release_packets()
    rig.wait(5 * US)
    assert (len(rig.far.arrivals), rig.simulation.counts["lost"] > 0) == (4, True)
    rig.back.fault = None
    rig.wait(15 * US)
    assert len(rig.far.arrivals) == 8
    assert rig.far.arrivals[4] / 1000 == pytest.approx(REFRESH_NS, abs=1500)


def test_fctbs_gives_back_the_credit_of_a_corrupted_packet():
    rig = link()
    # As long as the sender's link packets are lost, its peer never learns of the 16 blocks.
    rig.out.fault = lambda packet: "lost" if packet.is_link_control else "corrupted"
    rig.send(1, 1024)
    rig.wait(50 * US)
    assert rig.out.flow_control.lanes[0].credit == 64 - 16
    rig.out.fault = None
    rig.wait(25 * US)
    assert rig.out.flow_control.lanes[0].credit == 64


@pytest.mark.parametrize(("vls", "is_blocked"), [(2, False), (1, True)])
def test_a_stalled_vl_blocks_only_what_shares_it(vls, is_blocked):
    model = run_scenario(credits, vls=vls, drain=1, stall_at_ns=0, stall_ns=10**6, duration_ns=300_000)
    stalled, other = get_rows(model, "senders")
    assert stalled.messages == 0
    assert other.goodput < 10 * 10**9 if is_blocked else other.goodput > 40 * 10**9
    assert model.simulation.counts["dropped"] == 0


def test_corruption_shows_in_the_capture_and_go_back_n_recovers():
    run = capture_scenario(credits, corrupt=0.02, lose_link_packets=0.2, drain=1, load=0.2, duration_ns=300_000)
    counts, sent = run.model.simulation.counts, get_rows(run.model, "senders")
    assert len(run.read_frames("icrc.status == bad && vcrc.status == bad")) == counts["corrupted"] > 2
    assert (counts["lost"] > 2, counts["dropped"]) == (True, 0)
    assert sum(each.sequence_naks for each in run.analyze().connections) == sum(row.naks for row in sent) > 0
    (loss,) = (each for each in run.analyze().findings if each.code == "loss.nak")
    assert "have a bad ICRC here" in loss.message
    assert all(row.resent_packets and row.goodput > 15 * 10**9 for row in sent)
