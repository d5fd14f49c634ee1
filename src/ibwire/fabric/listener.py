"""One capture's management traffic: replies are paired with queries, and only what was answered is believed."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from ibwire.capture.frames import Frame
from ibwire.fabric import attributes
from ibwire.fabric.attributes import Learner
from ibwire.fabric.chart import Chart, Moment
from ibwire.fabric.evidence import some_of
from ibwire.fabric.icrcs import IcrcCounts
from ibwire.fabric.locator import Locator
from ibwire.fabric.messages import Address, Message, Messages
from ibwire.fabric.model import Node, Place
from ibwire.fabric.routes import follow
from ibwire.headers import ManagementClass
from ibwire.units import counted, format_duration

# A repeat is recognised among this many replies.
_REMEMBERED = 4096
_SILENCE_BETWEEN_SWEEPS_NS = 5 * 10**9
# OpenSM and infiniband-diags wait at least this long for a reply.
_PATIENCE_NS = 100 * 10**6


@dataclass(slots=True)
class _Query:
    message: Message
    now: Moment
    places: list[Place | None]


class Listener:
    def __init__(self, chart: Chart, learner: Learner, name: str) -> None:
        self._chart, self._notes, self.name = chart, chart.notes, name
        self.icrcs = IcrcCounts()
        self._messages, self._locator = Messages(chart.notes, name, self.icrcs), Locator(chart, learner)
        self._open: dict[Hashable, _Query] = {}
        self._answered: OrderedDict[Hashable, tuple[Message, Place | None]] = OrderedDict()
        self._refused: dict[tuple[str, str, str], list[tuple[Address, Place | None]]] = defaultdict(list)
        self._sweep, self._first_steps, self._time_ns, self._order = object(), set[Address](), 0, 0
        # The far end of the captured link, as each path has it; and the LIDs that are in every LID-routed MAD.
        self._crossings: set[Address] = set()
        self._constant_lids: set[int] | None = None
        self.has_replies = False

    @property
    def has_management(self) -> bool:
        return self._messages.has_read_any

    def see(self, frame: Frame, order: int) -> None:
        place = Place(self.name, frame.number)
        if not (message := self._messages.read(frame)):
            return
        if message.kind == "trap" or message.time_ns - self._time_ns > _SILENCE_BETWEEN_SWEEPS_NS:
            self._sweep = object()
        self._time_ns = message.time_ns
        if message.lids:
            self._constant_lids = set(message.lids).intersection(
                message.lids if self._constant_lids is None else self._constant_lids
            )
        now, self._order = Moment(order, self._sweep, place), order
        if message.kind == "trap":
            self._believe(message, now)
        elif message.kind == "reply":
            self._reply(message, now)
        elif query := self._open.get(message.transaction):
            query.places.append(place)
        else:
            self._answered.pop(message.transaction, None)
            self._open[message.transaction] = _Query(message, now, [place])

    def _reply(self, reply: Message, now: Moment) -> None:
        self.has_replies = True
        if reply.transaction in self._answered and not reply.is_segment:
            first, place = self._answered[reply.transaction]
            if (first.statements, first.refusal) == (reply.statements, reply.refusal):
                self._notes.add("reply.repeated", [now.place], "Replies came twice. Only the first of each was used.")
                return
            if not first.refusal:
                wording = "One query for {} at {} has two different replies. The first is kept."
                self._notes.add("reply.contradictory", [place, now.place], wording, reply.subject, reply.address)
                return
        self._answered[reply.transaction] = reply, now.place
        if len(self._answered) > _REMEMBERED:
            self._answered.popitem(last=False)
        query = self._open.pop(reply.transaction, None)
        if query and len(query.places) > 1:
            self._notes.add("query.retried", query.places[1:], "Queries were sent again before they were answered.")
        if reply.crossing:
            self._crossings.add(reply.crossing)
        if reply.mad.status and reply.mad.management_class == ManagementClass.ADMINISTRATION:
            return  # That the SA has no such record says nothing about the fabric.
        if reply.refusal:
            code = "set.refused" if query and query.message.kind == "set" and reply.is_smp else "query.refused"
            self._refused[code, reply.subject, reply.refusal].append((reply.address, now.place))
        else:
            self._believe(reply, now._replace(is_echo=True) if query and query.message.kind == "set" else now)

    def _believe(self, message: Message, now: Moment) -> None:
        for statement in message.statements:
            address = statement.address
            # A sweep starts with the sender itself, or on a link with its neighbour.
            if not isinstance(address.start, int) and len(address.path) < 2 and attributes.is_identity(statement):
                if address in self._first_steps:
                    self._sweep, self._first_steps = object(), set()
                    now = now._replace(sweep=self._sweep)
                self._first_steps.add(address)
            self._locator.learn(statement, now)

    def recognise(self) -> None:
        for statement, place in self._messages.leftovers():
            self._locator.learn(statement, Moment(self._order, self._sweep, place))
        if not self.has_replies:
            for query in self._open.values():
                for statement in filter(attributes.holds_without_reply, query.message.statements):
                    self._locator.learn(statement, query.now)
        self._locator.recognise(self._constant_lids or set())

    def add_the_rest(self) -> None:
        self._locator.add_the_rest(self._constant_lids or set())
        if self.has_replies:
            for query in self._open.values():
                for statement in query.message.statements:
                    self._locator.doubt(statement, query.now)

    def local_nodes(self) -> set[Node]:
        """The host on the captured link, or both ends if it joins two switches."""
        local = set()
        for crossing in self._crossings:
            addresses = [crossing.before, crossing] if crossing.path else [crossing]
            ends = [port.node for address in addresses if (port := self._locator.find(address))]
            hosts = [node for node in ends if node.type == "adapter"] or [
                node for node in ends if node.type != "switch"
            ]
            local.update(hosts[:1] or ends)
        if not local and len(self._constant_lids or ()) == 1:
            local = {port.node for lid in self._constant_lids or () if (port := self._chart.by_lid.get(lid))}
        return local

    def report(self) -> None:
        for (code, subject, refusal), refusals in self._refused.items():
            whom = some_of(dict.fromkeys(self._called(address) for address, _ in refusals))
            self._notes.add(
                code, (place for _, place in refusals), "{} was refused ({}) by {}.", subject, refusal, whom
            )
        if self._open and not self.has_replies and len({query.message.address for query in self._open.values()}) > 1:
            wording = "{} has {} and no reply, as if only one direction was captured. What they set is unconfirmed."
            places = (query.now.place for query in self._open.values())
            self._notes.add("capture.one_way", places, wording, self.name, counted(len(self._open), "query", "queries"))
            return
        unanswered = defaultdict(list)
        for query in self._open.values():
            unanswered[query.message.address].append(query)
        for address, queries in unanswered.items():
            asked = some_of(dict.fromkeys(f"{each.message.kind.title()} {each.message.subject}" for each in queries))
            left = self._time_ns - queries[0].message.time_ns
            is_late = 0 <= left < _PATIENCE_NS and len(queries[0].places) == 1 and self._is_last(queries[0])
            ending = f" The capture's last MAD is only {format_duration(left)} later." * is_late
            places = (place for query in queries for place in query.places)
            rest = f" {self._whereabouts(queries[0].message)}".rstrip() + ending
            self._notes.add("query.unanswered", places, "No reply from {} to {}.{}", address, asked, rest)

    def _is_last(self, query: _Query) -> bool:
        """Nothing was answered after it."""
        place = next(reversed(self._answered.values()))[1] if self._answered else None
        return not (place and query.now.place) or place < query.now.place

    def _called(self, address: Address) -> str:
        return str(port.node if (port := self._locator.find(address)) else address)

    def _whereabouts(self, query: Message) -> str:
        address = query.address
        if port := self._locator.find(address):
            return f"That is {port.node}." * bool(port.node.name or port.node.guid is not None)
        if not address.path:
            source = query.lids and self._chart.by_lid.get(query.lids[0])
            if not (source and isinstance(address.start, int)):
                return "No node is known to be there."
            hops, _, reason = follow(source, address.start, None)
            last = hops[-1].in_port.node if hops else source.node
            return f"No port is known to have that LID. The last node known on the way is {last}: {reason}."
        while address.path:
            number, address = address.path[-1], address.before
            if port := self._locator.find(address):
                out = port.node.ports.get(number)
                state = f", which is {out.state}" if out and out.state else ""
                return (
                    f"The last node known on the way is {port.node}, and the path leaves by its port {number}{state}."
                )
        return "No node on the way is known."
