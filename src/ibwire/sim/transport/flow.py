"""A reliable connection on which one end sends WRITEs: both of its ends, and go-back-N between them."""

from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple
from zlib import crc32

from ibwire.craft import Connection, End
from ibwire.craft.request import Request
from ibwire.sim.transport.adapter import Adapter, Outbox
from ibwire.sim.transport.dcqcn import CNP_INTERVAL
from ibwire.sim.transport.parcels import Ack, Cnp, Data, Nak
from ibwire.sim.transport.wires import Wire
from ibwire.transport.segments import MSNS, PSNS

_REQUESTS_KEPT = 16


class Policy(NamedTuple):
    """What all connections of a model have in common."""

    wire: Wire
    # It is served first, and CNPs use it.
    urgent_level: int | None = None
    # None for the level of the data.
    reply_level: int | None = None
    # How long an ACK may take. None where nothing can be lost. There is no limit to the tries.
    timeout: int | None = None


class Flow:
    def __init__(self, policy: Policy, outbox: Outbox, sink: Adapter, on_message: Callable[[int], object]) -> None:
        """`on_message` is given each message's latency, from its posting to its last byte's arrival."""
        self.policy, self.wire, self.simulation = policy, policy.wire, sink.simulation
        self.outbox, self.source, self.sink, self._on_message = outbox, outbox.adapter, sink, on_message
        self.reply_level = outbox.level if policy.reply_level is None else policy.reply_level
        self._qpns = next(self.source.qpns), next(sink.qpns)
        self._births = deque[int]()
        # The source: the PSNs below these are posted, handed to the port, sent at least once, and acknowledged.
        self._posted = self._next = self._sent = self._acked = 0
        self._deadline: int | None = None
        self._has_timer = False
        # The sink.
        self.expected, self._has_naked, self._next_cnp = 0, False, 0
        self.resent = self.timeouts = self.naks = self.marked = self.cnps = self.payload_bytes = 0
        self._requests: dict[int, Request] = {}

    # The source

    def post(self, birth: int) -> None:
        self._births.append(birth)
        self._posted += len(self.wire.sizes)
        self.outbox.offer(self)

    @property
    def has_data(self) -> bool:
        return self._next < self._posted

    def next_parcel(self) -> Data:
        self._next += 1
        return self._data(self._next - 1)

    def _data(self, psn: int) -> Data:
        return Data(self, psn)

    def on_departure(self, parcel: Data) -> None:
        if parcel.psn < self._sent:
            self.resent += 1
        else:
            self._sent = parcel.psn + 1
        if parcel.is_last and self._deadline is None:
            self._restart_timer()

    def on_ack(self, through: int) -> None:
        if through > self._acked:
            self._acked, self._next, self._deadline = through, max(self._next, through), None
            # Only a message's last packet asks for an ACK.
            if self._next - self._acked >= len(self.wire.sizes):
                self._restart_timer()

    def on_nak(self, psn: int) -> None:
        self._acked = max(self._acked, psn)
        self.go_back()

    def go_back(self) -> None:
        self._next, self._deadline = self._acked, None
        self.outbox.offer(self)

    def _restart_timer(self) -> None:
        if timeout := self.policy.timeout:
            self._deadline = self.simulation.now + timeout
            if not self._has_timer:
                self._watch()

    def _watch(self) -> None:
        """One event at a time follows the deadline, however often that moves."""
        self._has_timer = False
        if self._deadline is None or self._acked == self._sent:
            self._deadline = None
        elif (left := self._deadline - self.simulation.now) > 0:
            self._has_timer = True
            self.simulation.after(left, self._watch)
        else:
            self.timeouts += 1
            self.simulation.log("timed out", self.source.name, f"PSN {self.on_the_wire(self._acked)}")
            self.go_back()

    # The sink

    def on_data(self, parcel: Data) -> None:
        if parcel.is_marked:
            self._notify()
        if parcel.psn > self.expected:
            if not self._has_naked:
                self._has_naked = True
                self.naks += 1
                self.sink.port.send(Nak(self, self.expected))
            return
        if parcel.psn == self.expected:
            self.expected, self._has_naked = self.expected + 1, False
            self.payload_bytes += self.wire.payloads[parcel.place]
            if parcel.is_last:
                self._on_message(self.simulation.now - self._births.popleft())
        if parcel.is_last:
            self.sink.port.send(Ack(self, parcel.psn))

    def _notify(self) -> None:
        self.marked += 1
        if self.policy.urgent_level is not None and self.simulation.now >= self._next_cnp:
            self._next_cnp = self.simulation.now + CNP_INTERVAL
            self.cnps += 1
            self.sink.port.send(Cnp(self, self.policy.urgent_level))

    # For a tap

    @cached_property
    def _first_psn(self) -> int:
        """Connections between the same hosts can be paired up only if their PSNs differ."""
        return crc32(f"{self.source.number} {self._qpns}".encode()) % PSNS

    def on_the_wire(self, psn: int) -> int:
        return (self._first_psn + psn) % PSNS

    @cached_property
    def connection(self) -> Connection:
        hosts = self.source.number, self.sink.number
        ends = (
            End(self.wire.address(host), qpn, mac=self.wire.mac(host))
            for host, qpn in zip(hosts, self._qpns, strict=True)
        )
        return self.wire.connection(*ends)

    def request_with(self, psn: int) -> Request:
        message, place = divmod(psn, len(self.wire.sizes))
        if message not in self._requests:
            if len(self._requests) == _REQUESTS_KEPT:
                del self._requests[next(iter(self._requests))]
            self.connection.psn, self.connection.msn = self.on_the_wire(psn - place), message % MSNS
            self._requests[message] = self.wire.write(self.connection, message)
        return self._requests[message]
