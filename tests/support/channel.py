"""A model of an RC connection over a faulty network and past a faulty tap, which records what really happened."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from random import Random

from ibwire.craft import Connection, End

MTU = 256
TIMEOUT_NS = 20_000_000
SPACING_NS = 2_000


@dataclass(frozen=True)
class Conditions:
    """Each fault's chance, per packet. The tap is `place` of the way from the requester to the responder."""

    drop: float = 0
    duplicate: float = 0
    reorder: float = 0
    tap_drop: float = 0
    tap_copy: float = 0
    place: float = 0.5
    delay_ns: int = 10_000
    # The responder takes requests in any order, as with adaptive routing.
    is_tolerant: bool = False
    window: int = 12


@dataclass
class Played:
    # What the tap saw, as (time, packet).
    capture: list = field(default_factory=list)
    # Of what happened in the network; those that passed the tap have "seen" in front.
    events: Counter = field(default_factory=Counter)
    lost_psns: set = field(default_factory=set)


class Conversation:
    """Go-back-N, as the specification has it. `work` is pairs of an operation and a size."""

    def __init__(self, work, conditions, seed, *, psn=0, qpns=(17, 33), link="roce-v2"):
        self.conditions, self.random, self.played = conditions, Random(seed), Played()
        addresses = (1, 2) if link == "infiniband" else ("192.0.2.1", "192.0.2.2")
        connection = Connection(End(addresses[0], qpn=qpns[0], psn=psn), End(addresses[1], qpn=qpns[1]), mtu=MTU)
        # For each PSN: its message, its place in that, and a READ's responses.
        self.slots = []
        for operation, size in work:
            where = {"va": 0x1000, "r_key": 7}
            if operation == "READ":
                request = connection.read(size, **where)
                responses = request.response(bytes(size))
            else:
                request, responses = (
                    connection.write(bytes(size), **where) if operation == "WRITE" else connection.send(bytes(size)),
                    None,
                )
            self.slots += [(request, at, responses) for at in range(len(responses or request))]
        self.now, self.queue, self.order, self.ids = 0, [], count(), (count(1), count(1))
        self.next = self.acknowledged = self.highest = self.covered = self.timer = self.free_at = 0
        self.read = set()
        self.expected, self.has_naked, self.held, self.answers_at = 0, False, set(), 0

    def play(self):
        self.send_next()
        while self.queue:
            self.now, _, action, arguments = heapq.heappop(self.queue)
            action(*arguments)
        self.played.capture.sort(key=lambda each: each[0])
        return self.played

    def schedule(self, time, action, *arguments):
        heapq.heappush(self.queue, (time, next(self.order), action, arguments))

    def happens(self, chance):
        return self.random.random() < chance

    def transmit(self, time, packet, kind, arrive, *arguments):
        """Send a packet across the network. Each fault may strike before the tap or after it."""
        given, events, is_request = self.conditions, self.played.events, kind in ("request", "resend")
        if packet.ipv4:
            packet = packet.replace({"ipv4.id": next(self.ids[is_request])})
        share = given.place if is_request else 1 - given.place
        to_tap, late = int(given.delay_ns * share), 0
        events[kind] += 1
        if is_dropped := self.happens(given.drop):
            events["drop"] += 1
            self.played.lost_psns.add(packet.bth.psn)
            if self.happens(share):
                return
        elif self.happens(given.reorder):
            events["reorder"] += 1
            late = self.random.randrange(1, 4) * SPACING_NS + SPACING_NS // 2
            to_tap += late * self.happens(share)
        sightings = [time + to_tap]
        if not is_dropped:
            self.schedule(time + given.delay_ns + late, arrive, *arguments)
            if self.happens(given.duplicate):
                events["duplicate"] += 1
                self.schedule(time + given.delay_ns + late + 300, arrive, *arguments)
                sightings += [sightings[0] + 300] * self.happens(share)
        if self.happens(given.tap_drop):
            events["tap drop"] += 1
            return
        events[f"seen {kind}"] += 1
        sightings += [sightings[0] + 100] * self.happens(given.tap_copy)
        events["seen twice"] += len(sightings) - 1
        self.played.capture += [(each, packet) for each in sightings]

    # The requester

    def send_next(self):
        if self.free_at > self.now:
            return
        if self.next < min(len(self.slots), self.acknowledged + self.conditions.window):
            at, (request, place, responses) = self.next, self.slots[self.next]
            self.next += len(responses) - place if responses else 1
            packet = request.resend(at=place)[0]
            self.transmit(
                self.now, packet, "resend" if at < self.highest else "request", self.receive_request, at, self.next
            )
            self.highest, self.free_at = max(self.highest, self.next), self.now + SPACING_NS
            self.schedule(self.free_at, self.send_next)
            self.restart_timer()

    def restart_timer(self):
        self.timer += 1
        self.schedule(self.now + TIMEOUT_NS, self.expire, self.timer)

    def expire(self, timer):
        if timer == self.timer and self.acknowledged < len(self.slots):
            self.played.events["timeout"] += 1
            self.next = self.acknowledged
            self.send_next()

    def receive_response(self, kind, at):
        """Process a response at the requester. A later ACK does not complete a READ whose own response is missing."""
        self.covered = max(self.covered, at + (kind != "NAK"))
        self.advance()
        if kind == "data" and (at == self.acknowledged or self.conditions.is_tolerant):
            self.read.add(at)
            self.advance()
        self.next = (
            self.acknowledged if kind == "NAK" and at >= self.acknowledged else max(self.next, self.acknowledged)
        )
        self.send_next()

    def advance(self):
        while self.acknowledged < self.covered and (
            not self.slots[self.acknowledged][2] or self.acknowledged in self.read
        ):
            self.acknowledged += 1

    # The responder

    def receive_request(self, at, stop):
        if at > self.expected and self.conditions.is_tolerant:
            self.held.add((at, stop))
        elif at > self.expected and not self.has_naked:
            self.has_naked, (request, place, _) = True, self.slots[self.expected]
            self.answer(request.nak(at=place), "NAK", self.expected)
        elif at <= self.expected:
            is_new = at == self.expected
            self.expected, self.has_naked = max(self.expected, stop), self.has_naked and not is_new
            request, place, responses = self.slots[at]
            if responses:
                for offset, packet in enumerate(responses[place:]):
                    self.answer(packet, "data", at + offset)
            elif place == len(request) - 1:
                self.answer(request.ack(), "ACK", at)
            for waiting in [each for each in self.held if each[0] == self.expected]:
                self.held.discard(waiting)
                self.receive_request(*waiting)

    def answer(self, packet, kind, at):
        self.answers_at = max(self.now, self.answers_at + SPACING_NS // 2)
        self.transmit(self.answers_at, packet, kind, self.receive_response, kind, at)
