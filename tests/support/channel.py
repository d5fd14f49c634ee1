"""A model of an RC connection over a faulty network and past a faulty tap, which records what really happened."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from random import Random
from typing import NamedTuple

import ibwire
from ibwire.craft import Connection, End
from ibwire.craft.go_back_n import ReceiveWindow, SendWindow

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
    # Selective repeat, by "NAK" or by "timer", in place of go-back-N. It is for WRITEs and SENDs.
    selective: str = ""
    has_ip_ids: bool = True


class Truth(NamedTuple):
    """What one frame of a capture really is."""

    # "request", "resend", "ACK", "NAK" or "data"; and whether it is only another sighting of an earlier frame.
    kind: str
    is_copy: bool
    # Its place among the conversation's PSNs, and the index of the message that has that PSN.
    place: int
    message: int


@dataclass
class Played:
    # What the tap saw, as (time, packet).
    capture: list = field(default_factory=list)
    labels: list = field(default_factory=list)
    # Of what happened in the network; those that passed the tap have "seen" in front.
    events: Counter = field(default_factory=Counter)
    lost_psns: set = field(default_factory=set)


@lru_cache(maxsize=512)
def build_slots(work, addresses, qpns, psn, vlan):
    """Return for each PSN: its request, its place in that, a READ's responses, and the message's index."""
    connection = Connection(End(addresses[0], qpns[0], psn=psn), End(addresses[1], qpns[1]), mtu=MTU, vlan=vlan)
    slots, where = [], {"va": 0x1000, "r_key": 7}
    for index, (operation, size) in enumerate(work):
        if operation == "READ":
            request = connection.read(size, **where)
            responses = request.response(bytes(size))
        else:
            request = connection.write(bytes(size), **where) if operation == "WRITE" else connection.send(bytes(size))
            responses = None
        slots += [Slot(request, at, responses, index) for at in range(len(responses or request))]
    return slots


class Slot:
    """One PSN, with the packets that can have it. Each is encoded once, however often it is sent."""

    def __init__(self, request, place, responses, message):
        self.place, self.message, self.is_last = place, message, place == len(request) - 1
        self.is_read, self.psns_left = bool(responses), len(responses) - place if responses else 1
        self._builders = {
            "request": lambda: request.resend(at=place)[0],
            "ACK": request.ack,
            "NAK": lambda: request.nak(at=place),
            "data": lambda: responses[place],
        }
        self._packets = {}

    def __getitem__(self, kind):
        if kind not in self._packets:
            built = self._builders[kind]()
            self._packets[kind] = ibwire.decode(bytes(built), built.link)
        return self._packets[kind]


class Conversation:
    """A requester and a responder. `work` is pairs of an operation and a size."""

    def __init__(self, work, conditions, seed, *, psn=0, qpns=(17, 33), link="roce-v2", host=0, vlan=None):
        self.conditions, self.random, self.played = conditions, Random(seed), Played()
        addresses = (
            (2 * host + 1, 2 * host + 2) if link == "infiniband" else (f"192.0.{2 + host}.1", f"192.0.{2 + host}.2")
        )
        self.slots = build_slots(tuple(work), addresses, qpns, psn, vlan)
        self.now, self.queue, self.order, self.ids = 0, [], count(), (count(1), count(1))
        self.requester, self.responder = SendWindow(), ReceiveWindow()
        self.covered = self.timer = self.free_at = self.answers_at = 0
        self.read, self.held = set(), set()

    def play(self):
        self.send_next()
        while self.queue:
            self.now, _, action, arguments = heapq.heappop(self.queue)
            action(*arguments)
        seen = sorted(zip(self.played.capture, self.played.labels, strict=True), key=lambda each: each[0][0])
        self.played.capture, self.played.labels = [each[0] for each in seen], [each[1] for each in seen]
        return self.played

    def schedule(self, time, action, *arguments):
        heapq.heappush(self.queue, (time, next(self.order), action, arguments))

    def happens(self, chance):
        return self.random.random() < chance

    def transmit(self, time, at, kind, arrive, *arguments):
        """Send a packet across the network. Each fault may strike before the tap or after it."""
        given, events, is_request = self.conditions, self.played.events, kind in ("request", "resend")
        packet = self.slots[at]["request" if is_request else kind]
        if given.has_ip_ids and packet.ipv4:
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
        self.played.labels += [Truth(kind, each > 0, at, self.slots[at].message) for each in range(len(sightings))]

    # The requester

    def send_next(self):
        if self.free_at > self.now:
            return
        window = self.requester
        if window.next < min(len(self.slots), window.acked + self.conditions.window):
            kind = "resend" if window.next < window.sent else "request"
            at = window.take(self.slots[window.next].psns_left)
            self.transmit(self.now, at, kind, self.receive_request, at, window.next)
            self.free_at = self.now + SPACING_NS
            self.schedule(self.free_at, self.send_next)
            self.restart_timer()

    def restart_timer(self):
        self.timer += 1
        self.schedule(self.now + TIMEOUT_NS, self.expire, self.timer)

    def expire(self, timer):
        if timer == self.timer and self.requester.acked < len(self.slots):
            self.played.events["timeout"] += 1
            if not self.conditions.selective:
                self.requester.go_back()
                self.send_next()
            elif self.responder.expected < self.requester.sent:
                # It knows what is missing, as by a selective ACK.
                self.resend_alone(self.responder.expected)
            else:
                self.resend_alone(max(at for at in range(self.requester.sent) if self.slots[at].is_last))

    def resend_alone(self, at):
        self.transmit(self.now, at, "resend", self.receive_request, at, at + 1)
        self.restart_timer()

    def receive_response(self, kind, at):
        """Process a response at the requester. A later ACK does not complete a READ whose own response is missing."""
        if kind == "NAK" and self.conditions.selective:
            self.resend_alone(at)
            return
        self.covered = max(self.covered, at + (kind != "NAK"))
        self.advance()
        if kind == "data" and (at == self.requester.acked or self.conditions.is_tolerant):
            self.read.add(at)
            self.advance()
        if kind == "NAK" and at >= self.requester.acked:
            self.requester.go_back()
        self.send_next()

    def advance(self):
        while (at := self.requester.acked) < self.covered and (not self.slots[at].is_read or at in self.read):
            self.requester.acknowledge(at + 1)

    # The responder

    def receive_request(self, at, stop):
        given, window = self.conditions, self.responder
        arrival = window.classify(at)
        if arrival in ("gap", "discarded"):
            if given.is_tolerant or given.selective:
                self.held.add((at, stop))
            # A NAK acknowledges all before it, so even selective repeat can name only the first hole.
            if arrival == "gap" and (given.selective == "NAK" or not (given.is_tolerant or given.selective)):
                self.answer("NAK", window.expected)
        else:
            slot = self.slots[at]
            if arrival == "expected":
                window.accept(stop - at)
            if slot.is_read:
                for offset in range(slot.psns_left):
                    self.answer("data", at + offset)
            elif slot.is_last:
                self.answer("ACK", at)
            for waiting in [each for each in self.held if each[0] == self.responder.expected]:
                self.held.discard(waiting)
                self.receive_request(*waiting)

    def answer(self, kind, at):
        self.answers_at = max(self.now, self.answers_at + SPACING_NS // 2)
        self.transmit(self.answers_at, at, kind, self.receive_response, kind, at)
