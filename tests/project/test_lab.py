"""The builders still make the bytes that Linux accepted in the lab, and the lab's recordings are complete."""

import json
import runpy

import pytest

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


@pytest.mark.parametrize("path", sorted(PCAPS.glob("*.truth.json")), ids=lambda path: path.name)
def test_a_storage_recording_has_whole_frames_and_a_status_for_each_command(path):
    name, truth = path.name.removesuffix(".truth.json"), json.loads(path.read_text())
    assert {frame.packet.icrc.status for frame in ibwire.read(PCAPS / f"{name}.pcap.gz")} == {"good"}
    unanswered = truth["commands"].get("async_event", 0) + (5 if name == "rxe-nvme-target-gone" else 0)
    assert sum(truth["commands"].values()) == sum(truth["statuses"].values()) + unanswered
