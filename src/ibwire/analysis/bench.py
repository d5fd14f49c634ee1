"""What a user says of a test bench: that its tap is lossless, and which end is the device under test."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.hosts import parse_host_key
from ibwire.errors import UnknownNameError
from ibwire.findings import Detection
from ibwire.findings.catalogue import get_severity, list_entries
from ibwire.findings.evidence import FrameSet, collect_frames, to_frame_set
from ibwire.table.columns import Bools, Ints, Records

T = TypeVar("T")

_REFUSALS = ("nak.invalid_request", "nak.remote_access", "nak.remote_operational", "mtu.mismatch")


def parse_dut(dut: str | int) -> int:
    """Return the host key of an address. A bare number is a LID."""
    return parse_host_key(f"lid={dut}" if str(dut).strip().isdigit() else str(dut))


class Bench:
    """Tells the faults of the device from those that a negative test makes on purpose, which are only `info`."""

    def __init__(self, is_lossless: bool = False, dut: str | int | None = None) -> None:
        if dut is not None and not is_lossless:
            raise ValueError("dut needs lossless=True")
        self.is_lossless, self._name, self._dut = is_lossless, dut, None if dut is None else parse_dut(dut)
        # The frames that others sent to the device, and whether it has any at all.
        self._stimuli, self._is_seen = FrameSet(), False

    def watch(self, sink: Callable[[Records, T], object]) -> Callable[[Records, T], object]:
        """Return a function that passes the tracker's records on, and notes which go to the device."""

        def feed(records: Records, handshakes: T) -> None:
            is_from, is_to = records["src"] == self._dut, records["dst"] == self._dut
            self._stimuli |= to_frame_set(records["frame"][is_to & ~is_from])
            self._is_seen |= bool((is_from | is_to).any())
            sink(records, handshakes)

        return sink if self._dut is None else feed

    def excuse(self, detections: Iterable[Detection]) -> Iterator[Detection]:
        """Yield the findings about single packets, as `info` if all of those packets were sent to the device."""
        if self._dut is not None and not self._is_seen:
            raise UnknownNameError(f"no RDMA packet is from or to the device under test, {self._name}")
        for each in detections:
            is_stimulus = self._stimuli and each.frames and collect_frames(each) <= self._stimuli
            yield replace(each, severity="info") if is_stimulus and get_severity(each) != "info" else each

    def find_excused(self, code: str, directions: Ints, found: Connections) -> Bools:
        """Return the directions in which a finding is the other end's fault, or is the right answer to that."""
        if self._dut is None:
            return np.zeros(len(directions), bool)
        is_dut = found.ends.rows["address"] == self._dut
        if code in _REFUSALS and (refused := found.cases.get("rule.refused")):
            # A request that is dropped has no other frame than its own.
            by_nak = refused.example_direction[refused.examples["other_frame"] != NONE]
            is_right: Bools = np.isin(directions, by_nak) & ~is_dut[directions]
            return is_right
        role = list_entries()[code].blames
        at_fault = directions ^ (role == "responder")
        result: Bools = ~is_dut[at_fault] & is_dut[at_fault ^ 1] & (role in ("requester", "responder"))
        return result
