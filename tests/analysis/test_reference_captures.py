"""Captures whose truth is known give the counts and the findings that they should."""

import json
import re
from functools import cache

import pytest

import ibwire

from support import SHARED, needs_shared, shared_table
from support.conversations import (
    A,
    alarms,
    codes,
    ends,
    only,
)

ROWS = shared_table("expected.tsv") if SHARED.is_dir() else []
TRUTHS = {path: json.loads(path.read_text()) for path in sorted(SHARED.glob("lab/rxe-*.truth.json"))}
TAPS = {name: truth for truth in TRUTHS.values() for name in truth["captured_at"].values()}
COUNTS = ("messages", "payload_bytes", "resent_packets", "sequence_naks", "rnr_naks")


@cache
def report_of(name):
    return ibwire.analyze(SHARED / name)


def printed_ends(truth):
    """The QPNs that each host's own program printed."""
    lines = [(each["on"], line) for each in truth["commands"] for line in each["output"]]
    found = [(host, re.search(r"(?:^qpn=|local address:.*QPN )(0x\w+)", line)) for host, line in lines]
    return {(truth["hosts"][host], int(match[1], 16)) for host, match in found if match}


@needs_shared
@pytest.mark.parametrize("row", ROWS, ids=[row["file"] for row in ROWS])
def test_a_reference_capture_gives_its_expected_counts_and_findings(row):
    report = report_of(row["file"])
    connections = [each for each in report.connections if each.service in ("RC", "UC")]
    found = {"connections": len(connections)} | {name: sum(getattr(c, name) for c in connections) for name in COUNTS}
    expected = {name: int(row[name]) for name in found if row[name]}
    assert {name: found[name] for name in expected} == expected
    assert set(row["must_raise"].split()) <= codes(report)
    if row["verdict"] == "healthy":
        assert alarms(report) == {}
    elif row["verdict"] == "fault":
        assert set(row["must_raise"].split()) <= set(alarms(report))


@needs_shared
@pytest.mark.parametrize("name", [name for name, truth in TAPS.items() if len(dict(printed_ends(truth))) == 2])
def test_the_qpns_are_those_that_the_programs_printed(name):
    found = {end for each in report_of(f"lab/{name}").connections for end in ends(each)}
    expected = printed_ends(TAPS[name])
    if name == "rxe-retry-exceeded.pcap":
        expected = {(address, None if address == A else qpn) for address, qpn in expected}
    if name == "rxe-uc-pingpong.pcap":
        found = {end for end in found if end[1] is not None}
    assert found == expected


@needs_shared
@pytest.mark.parametrize(
    ("name", "knowable"),
    [
        # A NAK names only the first PSN of a run, and the sender's tap shows no more.
        ("rxe-loss-1-at-a.pcap", [0, 1]),
        ("rxe-loss-1-at-b.pcap", [0, 1, 2]),
        ("rxe-loss-read-at-a.pcap", [0, 1]),
        ("rxe-loss-read-at-b.pcap", [0, 1]),
        # The resend of a last packet looks like its first sending.
        ("rxe-timeout-at-b.pcap", []),
    ],
)
def test_the_lost_psns_are_those_that_the_wire_dropped(name, knowable):
    dropped, lost = [each["psn"] for each in TAPS[name]["dropped"]], set(only(report_of(f"lab/{name}")).lost_psns)
    assert {dropped[at] for at in knowable} <= lost <= set(dropped)


@needs_shared
@pytest.mark.parametrize(
    "name", [name for name, truth in TAPS.items() if not (truth["dropped"] or "injected" in truth)]
)
def test_nothing_is_called_lost_where_the_wire_dropped_nothing(name):
    report = report_of(f"lab/{name}")
    assert [each.message for each in report.findings if each.code.startswith("loss.")] == []
    assert [psn for each in report.connections for psn in each.lost_psns] == []
