"""What Linux's Soft-RoCE sent in the lab, replayed through the suite, the scoreboard and the endpoint."""

import json
import sys
from collections import Counter, deque
from functools import cache
from unittest import mock

import pytest

import ibwire
from ibwire.conformance import RULES
from ibwire.craft import ConformanceError, Endpoint, Scoreboard, Status
from ibwire.headers import AckKind

from support import PCAPS, ROOT

with mock.patch.object(sys, "path", [str(ROOT), *sys.path]):
    from lab.conformance.deviations import FLUSH_RULES, UNRECORDED, WITH_LINUX_ICRC, list_deviations, use_linux_icrc
    from lab.conformance.setup import Setup
    from lab.conformance.traffic import RECEIVE_BYTES, make_model

FOLDER = PCAPS / "rxe-conformance"
SETUPS = {name: Setup(**values) for name, values in json.loads((FOLDER / "setups.json").read_text()).items()}
RUNS = {rule.name: rule for rule in RULES if not rule.name.startswith(UNRECORDED)}
RUNS |= {name + WITH_LINUX_ICRC: RUNS[name] for name in FLUSH_RULES}


@cache
def read_recording():
    return [frame.packet for frame in ibwire.read(FOLDER / "recording.pcap.gz")]


def list_packets(name):
    """Return one run's packets, each with whether the guest sent it. `drop.qp` sets the QPN's top bit."""
    setup = SETUPS[name]
    packets = (each for each in read_recording() if each.bth.dest_qp & 0xFFFF in (setup.qpn, setup.host_qpn))
    return [(each.bth.dest_qp == setup.host_qpn, each) for each in packets]


@pytest.mark.parametrize("name", RUNS)
def test_linux_passes_each_rule_but_for_its_known_deviations(name):
    setup, remaining = SETUPS[name], deque(list_packets(name))

    def exchange(packets):
        for packet in map(use_linux_icrc, packets) if name.endswith(WITH_LINUX_ICRC) else packets:
            assert bytes(packet) == bytes(remaining.popleft()[1]), "record again: python -m lab.conformance"
        while remaining and remaining[0][0]:
            yield remaining.popleft()[1]

    result = RUNS[name].run(lambda psn: setup.describe(exchange, post_recv=lambda length: None))
    assert result.status == ("failed" if name in list_deviations(setup.kernel) else "passed"), result
    assert not remaining


def replay(packets):
    scoreboard = Scoreboard(make_model(SETUPS["responder"].describe(None)))
    for is_response, packet in packets:
        (scoreboard.response if is_response else scoreboard.request)(packet)
        if packet["aeth.kind"] == AckKind.RNR_NAK:
            scoreboard.model.post_recv(RECEIVE_BYTES)
    scoreboard.finish()


def test_the_scoreboard_accepts_all_that_linux_answered_under_loss():
    packets = list_packets("responder")
    replay(packets)
    kinds = Counter(packet["aeth.kind"] for _, packet in packets)
    assert min(kinds[kind] for kind in (AckKind.ACK, AckKind.RNR_NAK, AckKind.NAK)) > 10


def test_the_scoreboard_refuses_those_answers_with_one_byte_changed():
    packets = list_packets("responder")
    at, packet = next(
        (at, packet) for at, (is_response, packet) in enumerate(packets) if is_response and packet.payload
    )
    packets[at] = True, packet.replace(payload=b"\xff" + packet.payload[1:])
    with pytest.raises(ConformanceError, match="byte 0 of its payload is 0xff, but memory holds 0x01"):
        replay(packets)


def test_the_endpoint_executes_each_of_linuxs_requests_once():
    device = SETUPS["requester"].describe(None)
    endpoint = Endpoint(device.tester, device.end, mtu=device.mtu)
    region, *_ = map(endpoint.reg_mr, device.regions)
    for _ in range(30):
        endpoint.post_recv(RECEIVE_BYTES)
    for is_request, packet in list_packets("requester"):
        if is_request:
            endpoint.receive(packet)
    completions = Counter((each.opcode, each.status) for each in endpoint.poll())
    assert completions == {("RECV", Status.SUCCESS): 13, ("RECV_RDMA_WITH_IMM", Status.SUCCESS): 6}
    # The first compare-and-swap matches, and five more additions follow it.
    assert int.from_bytes(region.data[-8:], "little") == (1 << 40) + 50
