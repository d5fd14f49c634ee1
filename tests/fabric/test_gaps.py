"""Captures that lack frames: what is missing is unknown and announced, and is no fault of the fabric."""

import random

import pytest

from ibwire.cli.render.topology import format_fabric
from ibwire.craft.management import request, response
from ibwire.headers import SwitchInfo
from ibwire.style import Style

from support import needs_shared
from support.fabrics import IRREGULAR, SMALL, fabric_of, list_fault_codes, list_messages, packets_in


def without(path, first, last):
    """As editcap leaves frames out. Tables that say nothing of links or routes go too, for speed."""
    kept = packets_in(path)[: first - 1] + packets_in(path)[last:]
    return fabric_of(packet for packet in kept if not (packet.sl_to_vl or packet.vl_arbitration))


def errors(fabric):
    return [finding.message for finding in fabric.findings if finding.severity == "error"]


def headline(fabric):
    return next(format_fabric(fabric, Style(), names_files=False, everything=False))


@needs_shared
@pytest.mark.parametrize(
    ("first", "last", "outcome"), [(346, 346, "arrives"), (345, 346, "arrives"), (316, 362, "unknown")]
)
def test_an_lft_top_that_was_raised_unseen_drops_nothing(first, last, outcome):
    fabric = without(SMALL.sweep, first, last)
    assert (errors(fabric), fabric.route(1, 7).outcome) == ([], outcome)


@needs_shared
def test_lost_frames_give_no_error():
    chance = random.Random(6)
    for size in [1] * 6 + [2, 10, 50, 150]:
        first = chance.randint(1, 400)
        assert not errors(without(SMALL.sweep, first, first + size - 1)), (first, size)


@needs_shared
def test_an_lft_top_that_is_lowered_afterwards_is_an_error():
    asked = request(SwitchInfo(), path=[1], transaction_id=1)
    packets = [*packets_in(SMALL.sweep), asked, response(asked, SwitchInfo(linear_top=11), return_path=[1])]
    (finding,) = [each for each in fabric_of(packets).findings if each.severity == "error"]
    assert finding.message.endswith("leaf1 has no route: 12 (host07).")
    assert finding.frames == (len(packets),)


def test_a_table_whose_change_was_not_confirmed_is_unknown():
    later = [
        packet
        for packet in packets_in(IRREGULAR.capture("link-down"))
        if not (packet.linear_forwarding and packet.mad.returning)
    ]
    fabric = fabric_of(packets_in(IRREGULAR.sweep) + later)
    assert (errors(fabric), fabric.route(22, 20).outcome) == ([], "unknown")


@needs_shared
def test_a_sweep_without_its_end_is_announced():
    fabric = fabric_of(packets_in(SMALL.capture("ibnetdiscover"))[:98])
    assert headline(fabric) == "At least 4 switches, 3 adapters, 7 links: 2 warnings"
    assert list_messages(fabric, "graph.partial")[0].endswith("far end is not known: spine1[4], spine2[1], spine2[3].")


@needs_shared
def test_a_sweep_without_its_start_is_announced():
    fabric = without(SMALL.sweep, 1, 138)
    assert "15 links (some may be counted twice, and others missing)" in headline(fabric)
    (slow,) = list_messages(fabric, "link.slow")
    assert slow.endswith("leaf3[4], which may be the same link.")


def after_a_trap_from(lid, *, routed_by=0):
    """A sweep whose tables have no route to the LID, but for the first few, which send it out of port 1."""
    packets = packets_in(IRREGULAR.capture("link-down"))
    yield next(packet for packet in packets if packet.notice).replace({"notice.issuer_lid": lid})
    for packet in packets:
        if packet.linear_forwarding and packet.mad.returning and routed_by:
            ports, routed_by = packet.linear_forwarding.ports, routed_by - 1
            packet = packet.replace({"linear_forwarding.ports": (*ports[:lid], 1, *ports[lid + 1 :])})
        yield packet


def test_a_switch_that_sent_a_trap_and_then_lost_its_routes_is_lost():
    fabric = fabric_of(after_a_trap_from(1))
    (lost,) = list_messages(fabric, "node.lost")
    assert ("(LID 1)" in lost, errors(fabric), len(fabric.subvertices)) == (True, [], 14)


def test_a_switch_that_sent_a_trap_and_still_has_a_route_is_not_lost():
    fabric = fabric_of(after_a_trap_from(1, routed_by=1))
    assert "node.lost" not in list_fault_codes(fabric)
    assert {message.rpartition(": ")[2] for message in errors(fabric)} == {"1."}
