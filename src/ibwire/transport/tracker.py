"""The one tracker of connections, resends and messages, on which findings, `messages` and `reassemble` are built."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ibwire.transport import engine
from ibwire.transport.cm import Handshake
from ibwire.transport.engine import Engine, Flow, Limits, Packet, Rows, Subscriber
from ibwire.transport.events import Event
from ibwire.transport.gather import FIELDS
from ibwire.transport.identity import FlowTable
from ibwire.transport.opcodes import IS_HANDSHAKE
from ibwire.transport.rows import ANNOTATION, BURST, MESSAGE, RESEND, Detail

if TYPE_CHECKING:
    from ibwire.table.columns import Records

IS_COMPILED = not engine.__file__.endswith(".py")


class Output(NamedTuple):
    """What has become final. A packet's row may come long after the packet, and so out of order."""

    # With the fields of `ANNOTATION`, `RESEND`, `MESSAGE` and `BURST`.
    annotations: Records
    resends: Records
    messages: Records
    bursts: Records
    events: list[Event]


class Tracker:
    """Follows the packets of a capture in order, with bounded state and no I/O.

    The result does not depend on how the packets are cut into batches. `on_close` is given one flow of each connection
    as that ends. `is_lossless` says that the tap neither drops nor copies packets. Unless it `writes_messages`,
    its output has neither messages nor bursts.
    """

    def __init__(
        self,
        on_close: Callable[[Flow], object] = lambda flow: None,
        limits: Limits | None = None,
        *,
        detail: int = Detail.NONE,
        subscriber: Subscriber | None = None,
        is_lossless: bool = False,
        writes_messages: bool = True,
    ) -> None:
        limits = limits or Limits()
        self.engine = Engine(limits, detail, subscriber, is_lossless, writes_messages)
        self._flows = FlowTable(self.engine, limits, on_close)
        self.engine.attach(self._flows, self._flows.causes, self._flows.rules)

    @property
    def evictions(self) -> tuple[int, int]:
        """How many connections, and how many unacknowledged packets, were given up for lack of room."""
        return self._flows.evicted, self.engine.evicted

    def feed(self, records: Records, handshakes: Iterable[tuple[int, Handshake]] = ()) -> None:
        """Take an array of `columns.RECORD`. Each handshake comes with the row before which it was completed."""
        start, rows = 0, records.view("i8").reshape(-1, len(FIELDS))
        for stop, handshake in handshakes:
            self.engine.feed(rows[start:stop].data)
            self.connect(handshake)
            start = stop
        self.engine.feed(rows[start:].data)
        self._flows.lookahead.forget_placed()

    def connect(self, handshake: Handshake) -> None:
        self.engine.add(Packet(flags=IS_HANDSHAKE, data=handshake))

    def find_flow(self, packet: Packet) -> Flow | None:
        """Return the open flow that a packet is of."""
        return self._flows.look_up(packet.key, packet.scope)

    def stop_waiting(self) -> None:
        """Place every packet that is waiting for more evidence, on what there is."""
        self._flows.lookahead.has_ended = True
        self.engine.drain()
        self._flows.lookahead.has_ended = False

    def advance(self, time_ns: int, idle_ns: int) -> None:
        """Say that a live capture has reached a time, and close the connections that have been idle so long."""
        self.stop_waiting()
        self._flows.close_idle(time_ns - idle_ns, time_ns)

    def finish(self, time_ns: int) -> None:
        """Close every connection, at the time of the capture's last frame."""
        self.stop_waiting()
        self._flows.close_all(time_ns)

    def take_events(self) -> list[Event]:
        events, self._flows.causes.events = self._flows.causes.events, []
        return events

    def take(self) -> Output:
        """Return what has become final since the last call."""
        import numpy as np

        def read(rows: Rows, names: Iterable[str]) -> Records:
            return np.frombuffer(rows.take(), [(name, np.int64) for name in names])

        return Output(
            read(self.engine.annotations, ANNOTATION),
            read(self.engine.resends, RESEND),
            read(self.engine.messages, MESSAGE),
            read(self.engine.bursts, BURST),
            self.take_events(),
        )
