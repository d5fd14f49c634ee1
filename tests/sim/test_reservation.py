from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibwire.sim.crp import ReservationTable
from ibwire.sim.headers import RetryReason
from ibwire.sim.runner import run
from ibwire.sim.scenarios import reservation
from ibwire.sim.simulation import NS

from support import ROOT, ibwire_command
from support.simulations import capture_scenario, get_events, get_rows, run_scenario

# Eight hosts, of which four overfill the one channel.
SMALL = {"nodes": 4, "channels": 1, "load": 0.8, "congested_bytes": 1024, "duration_ns": 150_000}
CELL_NS = 128 * 51.2


def format_vector(vector):
    return " ".join("FT"[vector >> bit & 1] for bit in range(5))


def test_a_request_gets_the_earliest_cell_that_channel_and_destination_both_have():
    channel, destination = ReservationTable([512, 10, 100, 0, 10], 512), ReservationTable([30, 40, 100, 512, 100], 512)
    vector = channel.filter_vector(0, 0b11111, 80)
    assert format_vector(vector) == "T T T F F"
    assert format_vector(destination.filter_vector(0, vector, 80)) == "F T T F F"
    assert destination.reserve_earliest(0, vector, 80) == 1
    assert list(destination.cells) == [30, 0, 60, 512, 100]
    assert channel.reserve(1, 80)
    assert list(channel.cells) == [512, 0, 30, 0, 10]


def test_a_refused_reservation_takes_no_cycles():
    table = ReservationTable([512, 0, 30, 0, 10], 512)
    assert (table.reserve(1, 80), table.reserve_earliest(0, 0b11110, 80), table.reserve(5, 1)) == (False, None, False)
    assert list(table.cells) == [512, 0, 30, 0, 10]


def test_cells_pass_and_unreserved_time_is_owed():
    table = ReservationTable([100] * 3, 100)
    table.advance(130)
    assert (table.first_cell, list(table.cells), table.reserve(0, 1)) == (1, [70, 100, 100], False)
    table.charge(400)
    table.advance(300)
    assert list(table.cells) == [0, 0, 70]


sizes = st.integers(1, 150)


@given(
    st.lists(
        st.one_of(
            st.tuples(st.just("ask"), sizes),
            st.tuples(st.just("answer"), st.integers(0, 5)),
            st.tuples(st.just("charge"), sizes),
            st.tuples(st.just("wait"), sizes),
        ),
        min_size=30,
        max_size=100,
    )
)
def test_no_cell_is_overbooked(script):
    """Grants race to the channel. Whatever was booked from cell i to cell j must fit in those and the next."""
    tables = channel, destination = ReservationTable([100] * 5, 100), ReservationTable([100] * 5, 100)
    reservations, racing, now = (Counter(), Counter()), [], 0
    for step, value in script:
        if step == "ask":
            cell = destination.reserve_earliest(
                channel.first_cell, channel.filter_vector(channel.first_cell, 0b11111, value), value
            )
            if cell is not None:
                reservations[1][cell] += value
                racing.append((cell, value))
        elif step == "answer" and racing:
            cell, size = racing.pop(value % len(racing))
            reservations[0][cell] += size * channel.reserve(cell, size)
        elif step == "charge":
            channel.charge(value)
        elif step == "wait":
            now += value
            for table in tables:
                table.advance(now)
        for table in tables:
            assert all(0 <= free <= 100 for free in table.cells)
    for reserved in reservations:
        assert_fits(reserved, 100)


def assert_fits(reserved, capacity):
    for first in reserved:
        for last in reserved:
            assert sum(reserved[cell] for cell in range(first, last + 1)) <= max(last - first + 2, 0) * capacity


@pytest.fixture(scope="module")
def at_the_channel():
    return capture_scenario(reservation, **SMALL, cells=3)


@pytest.fixture(scope="module")
def at_a_source():
    return capture_scenario(reservation, **SMALL, tap_at="source")


def test_in_a_network_only_what_fits_is_granted():
    model = reservation.Model(reservation.Settings(**SMALL))
    table, reserved = model.tapped_port.node.channels[model.tapped_port].table, Counter()
    book = table.reserve

    def record_reservation(cell, size):
        reserved[cell] += size * (is_booked := book(cell, size))
        return is_booked

    table.reserve = record_reservation
    run(model)
    assert reserved.total() > 0.7 * 128 * len(reserved) > 1000
    assert_fits(reserved, 128)


def test_channels_and_destinations_keep_tables():
    topology = reservation.Model(reservation.Settings(nodes=16, clusters=3)).network.topology
    switches = {switch for switch, _ in topology.channels.values()} | {port.node for port in topology.host_downlinks}
    tables = [each.table for switch in switches for each in switch.channels.values()]
    assert len(tables) == 3 * 4 * 2
    assert {tuple(table.cells) for table in [*tables, *(host.ingress.table for host in topology.hosts)]} == {
        (128,) * 32
    }


def test_without_congestion_nothing_is_reserved():
    run = capture_scenario(reservation, nodes=4, load=0.05)
    (counts,) = get_rows(run.model, "reservations")
    assert (counts.messages > 10, counts.dropped, counts.granted) == (True, 0, 0)
    assert {frame.packet.lrh.vl for frame in run.read_frames("reth")} == {2}


def test_a_message_is_2_kb_in_eight_packets(at_a_source):
    first = at_a_source.read_frames("frame.interface == 0 && lrh.vl == 2")[:8]
    assert [len(frame.packet.payload) for frame in first] == [256] * 8
    assert (first[0].packet.reth.dma_length, first[-1].packet.bth.ack_req) == (2048, 1)


def test_a_dropped_message_becomes_a_request_of_one_flit(at_the_channel):
    dropped = [
        event for event in get_events(at_the_channel.model, "dropped") if event.place == "spine 1.1 to spine 2.1"
    ]
    psns = [int(event.detail.split()[4]) for event in dropped if event.time_ns < 140_000]
    requests = at_the_channel.read_frames("crp_request && frame.interface == 0")
    assert set() < set(psns) <= {frame.packet.bth.psn for frame in requests}
    assert all(len(frame.data) <= 64 for frame in requests)
    speculative = {frame.packet.bth.psn for frame in at_the_channel.read_frames("lrh.vl == 2 && frame.interface == 0")}
    assert not speculative & {psn + place for psn in psns for place in range(8)}


def test_a_vector_starts_all_true_and_the_channel_clears_cells(at_a_source, at_the_channel):
    assert {frame.packet.crp_request.vector for frame in at_a_source.read_frames("crp_request && lrh.slid == 2")} == {
        2**32 - 1
    }
    assert {0, 0b100} <= {frame.packet.crp_request.vector for frame in at_the_channel.read_frames("crp_request")}


def test_the_earliest_cell_is_granted_and_no_common_cell_is_a_retry(at_the_channel):
    asked, answers = {}, Counter()
    for frame in at_the_channel.read_frames("bth.opcode >= 0xf0"):
        packet = frame.packet
        if packet.crp_request and frame.interface == 0:
            asked[packet.bth.psn] = packet.crp_request
        elif frame.interface == 1 and (request := asked.pop(packet.bth.psn, None)):
            cells = [request.first_cell + bit for bit in range(3) if request.vector >> bit & 1]
            answers[
                packet.crp_grant.cell == cells[0] if packet.crp_grant else (packet.crp_retry.reason, len(cells))
            ] += 1
    # The destination's own table may lack the earliest, but it is seldom full.
    assert answers[True] > 20 > answers[False]
    assert answers[RetryReason.NO_COMMON_CELL, 0] > 5


def test_with_no_common_cell_the_source_tries_again(at_the_channel):
    refused = {
        frame.packet.bth.psn: frame
        for frame in at_the_channel.read_frames("crp_retry.reason == 1 && frame.time_epoch < 0.0001")
    }
    sent = {frame.packet.bth.psn: frame for frame in at_the_channel.read_frames("reth && lrh.vl == 0")}
    assert len(refused) > 3
    assert all(sent[psn].time_ns > retry.time_ns for psn, retry in refused.items())


def test_a_source_sends_at_the_granted_time_and_waits_after_a_retry(at_a_source):
    due, refused, lateness, waits, reasons = {}, {}, [], [], set()
    for frame in at_a_source.read_frames("bth.opcode >= 0xf0 || (reth && lrh.vl == 0 && frame.interface == 0)"):
        packet, psn = frame.packet, frame.packet.bth.psn
        if packet.crp_grant:
            due[psn] = packet.crp_grant.cell * CELL_NS
        elif packet.crp_retry:
            refused[psn] = frame.time_ns
            reasons.add(packet.crp_retry.reason)
        elif packet.reth:
            lateness.append(frame.time_ns - due.pop(psn))
        elif frame.interface == 0:
            waits.append(frame.time_ns - refused.pop(psn))
    assert -1 < min(lateness) < 1 < max(lateness) < 2 * CELL_NS
    assert len(lateness) > 10
    assert 2 * CELL_NS < max(waits) < 8 * CELL_NS + 500
    assert reasons == {RetryReason.ROOM_GONE}


def test_analyze_counts_the_resends_of_dropped_messages(at_a_source):
    flows = [flow for source in at_a_source.model.network.senders for flow in source.flows if flow.source.number == 1]
    found = sum(each.resent_packets for each in at_a_source.analyze().connections if each.ends[0].lid == 2)
    assert found == sum(flow.resent for flow in flows) > 80


def test_reserved_traffic_never_waits_for_credit_where_plain_traffic_does():
    def starved(protocol):
        model = run_scenario(reservation, **SMALL | {"duration_ns": 300_000}, protocol=protocol)
        lanes = (host.port.flow_control.lanes[0] for host in model.network.topology.hosts)
        return sum(lane.starved.total for lane in lanes) // NS

    assert (starved("reservation"), starved("lossless") > 100_000) == (0, True)


def test_the_headers_are_a_plugin_and_say_that_they_are_ours(at_the_channel, tmp_path):
    (tmp_path / "out.pcapng").write_bytes(at_the_channel.data)
    plain = ibwire_command("check", tmp_path / "out.pcapng")
    assert (plain.returncode, "does not know vendor opcode 0xf0" in plain.stdout) == (0, True)
    tree = ibwire_command(
        "dissect", "--plugin", "ibwire.sim.headers", tmp_path / "out.pcapng", "-VY", "bth.opcode >= 0xf0"
    )
    assert all(f"Reservation {each} (ibwire's own format)" in tree.stdout for each in ("request", "grant", "retry"))
    source = (ROOT / "src/ibwire/sim/headers.py").read_text()
    imported = {line.split()[1] for line in source.splitlines() if line.startswith("from ibwire")}
    assert imported == {"ibwire.declare", "ibwire.headers"}
