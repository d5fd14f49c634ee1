"""The builders still make the bytes that Linux accepted in the lab, and the replies that it gave."""

import runpy

import ibwire

from support import PCAPS, ROOT


def test_the_scenario_matches_its_recording():
    scenario = runpy.run_path(str(ROOT / "lab/scenario.py"))
    recorded = [frame.packet for frame in ibwire.read(PCAPS / "rxe-crafted.pcap")]
    first, transport = recorded[0], scenario["transport"]
    remaining = iter(recorded)
    for step in scenario["steps"](first.bth.dest_qp, first.reth.va, first.reth.r_key):
        for request in step.requests:
            assert bytes(request) == bytes(next(remaining)), step.title
        for reply in step.replies:
            assert transport(reply) == transport(next(remaining)), step.title
    assert list(remaining) == []
