"""Sets pause frames beside the traffic around them, to learn each link's ends and its rate."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from ibwire.analysis.links.events import WHOLE_LINK, AddressSample, PauseRequests
from ibwire.analysis.links.rates import RateBounds, RateEvidence, bound_rate, measure_throughput
from ibwire.analysis.links.wiring import Sender, Wiring
from ibwire.table.columns import Ints, Records

Columns = TypeVar("Columns", PauseRequests, AddressSample)

# Frames are looked at in steps of so many, whatever the size of a batch. A step without pauses costs next to nothing.
STEP = 1 << 15
_MAX_SENDERS = 64
# What is used of the tracker's records.
_FIELDS = {"i8": "frame time key src", "i4": "psn size interface", "i1": "dscp priority"}
_PACKET = np.dtype([(name, kind) for kind, names in _FIELDS.items() for name in names.split()])


class TrafficSurvey:
    """Is fed each batch's pause requests, sample of addresses and tracker's records, in frame order."""

    def __init__(self, *, infers_rates: bool) -> None:
        self.wiring, self.infers_rates = Wiring(), infers_rates
        self._evidence = defaultdict[Sender, RateEvidence](RateEvidence)
        self._step, self._origin_ns = 0, 0
        self._requests: list[PauseRequests] = []
        self._samples: list[AddressSample] = []
        self._records: list[Records] = []

    def feed(
        self, requests: PauseRequests | None, sample: AddressSample | None, records: Records | None, origin_ns: int
    ) -> Iterator[PauseRequests]:
        """Yield the requests of each step that ends, once they are surveyed. Records are timed from `origin_ns`."""
        self._origin_ns = origin_ns
        frames = [each.frames for each in (requests, sample) if each] + ([] if records is None else [records["frame"]])
        while steps := [int(each[0]) // STEP for each in frames if len(each)]:
            if (step := min(steps)) != self._step:
                yield from self.end_step()
                self._step = step
            if requests:
                self._requests.append(PauseRequests(*(each[_find_step(requests.frames, step)] for each in requests)))
            if sample:
                self._samples.append(AddressSample(*(each[_find_step(sample.frames, step)] for each in sample)))
            if records is not None and self.infers_rates:
                self._records.append(records[_find_step(records["frame"], step)])
            frames = [each[_find_step(each, step).stop :] for each in frames]

    def release_batches(self) -> None:
        """Copy what is needed of the open step, which would otherwise keep whole batches in memory."""
        self._records = list(map(_narrow, self._records))

    def end_step(self) -> Iterator[PauseRequests]:
        requests, sample, records = _join(self._requests), _join(self._samples), self._records
        self._requests, self._samples, self._records = [], [], []
        if sample:
            self.wiring.add(sample)
        if requests and len(requests.frames):
            if records:
                self._survey(requests, sample, np.concatenate(list(map(_narrow, records))))
            yield requests

    def _survey(self, requests: PauseRequests, sample: AddressSample | None, packets: Records) -> None:
        packets, ports = packets[packets["size"] > 0], self.wiring.find_facing_ports(np.unique(requests.ports).tolist())
        on_port: dict[int, tuple[Records, float]] = {}
        for (port, mac, priority), rows in requests.split_by_queue():
            if (port, mac) not in self._evidence and len(self._evidence) == _MAX_SENDERS:
                continue
            if (facing := ports[port]) not in on_port:
                own = packets[packets["interface"] == facing]
                on_port[facing] = own, measure_throughput(own)
            (own, throughput), evidence = on_port[facing], self._evidence[port, mac]
            evidence.throughput = max(evidence.throughput, throughput)
            # A pause does not stop the hosts behind its sender.
            behind = own["src"][np.isin(own["frame"], sample.frames[sample.sources == mac] if sample else [])]
            is_facing = ~np.isin(own["src"], behind)
            # By the usual mapping of DSCPs. If that finds nothing, any packet may be of this priority.
            is_named = is_facing & ((own["priority"] == priority) | (own["dscp"] >> 3 == priority))
            times = own["time"][is_named if priority != WHOLE_LINK and is_named.any() else is_facing]
            evidence.add_pauses(requests.times[rows] - self._origin_ns, requests.quanta[rows], np.sort(times))

    def bound_rates(self) -> dict[Sender, RateBounds]:
        """Return what is known so far of the rate of each sender's link."""
        peers = self.wiring.find_peers(self._evidence)
        return {
            each: bound_rate(self._evidence[end] for end in {each, peers.get(each, each)}) for each in self._evidence
        }


def _find_step(frames: Ints, step: int) -> slice:
    # `searchsorted` would first copy a column of records.
    return slice(bisect_left(frames, step * STEP), bisect_left(frames, (step + 1) * STEP))


def _narrow(records: Records) -> Records:
    return records[list(_PACKET.names or ())].astype(_PACKET, copy=False)


def _join(parts: list[Columns]) -> Columns | None:
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True))) if parts else None
