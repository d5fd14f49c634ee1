"""`Monitor`: the rules of the transport, for a test bench that has one packet at a time."""

from collections.abc import Iterator
from dataclasses import replace
from ipaddress import ip_address
from operator import attrgetter

from ibwire.analysis.bench import parse_dut
from ibwire.capture.frames import Frame
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Buffer, Packet
from ibwire.craft import End
from ibwire.errors import UnknownNameError
from ibwire.findings import Detection, Diagnosis
from ibwire.findings.catalogue import Formatter, list_entries
from ibwire.headers import Service
from ibwire.headers.icrc_errors import Cause, find_cause
from ibwire.headers.operations import MTUS
from ibwire.headers.rules import validate
from ibwire.transport import engine
from ibwire.transport.cm import RECORD_FIELDS, ConnectionManager, Handshake, find_cm_header, read_cm_message
from ibwire.transport.columns import Addresses
from ibwire.transport.engine import Flow, Limits
from ibwire.transport.events import Violation
from ibwire.transport.gather import Key
from ibwire.transport.opcodes import BAD_ICRC
from ibwire.transport.reassembly import received
from ibwire.transport.records import compute_host_key, read_packet
from ibwire.transport.rules.faults import list_facts, list_faults
from ibwire.transport.tracker import Tracker

# The tracker's rows for messages are thrown away this often.
_ROWS_KEPT = 1 << 10


class Monitor:
    """Checks each packet that it is fed against the rules for one packet and those of the transport.

    The findings are those of `analyze`, but one for each packet, and packets are numbered from 1 as they are fed.
    `lossless` says that it is fed every packet once. `dut` is the address of the device under test: what the other
    end does wrong is then only `info`. Without `check_icrc`, a packet with a bad ICRC counts as a good one.
    """

    def __init__(self, *, lossless: bool = True, dut: str | int | None = None, check_icrc: bool = True) -> None:
        if dut is not None and not lossless:
            raise ValueError("dut needs lossless=True")
        self._dut_name, self._dut, self._check_icrc = dut, None if dut is None else parse_dut(dut), check_icrc
        # It never waits for later packets, so that each finding comes with its own.
        self._tracker = Tracker(self._keep_ends, Limits(lookahead=0), is_lossless=lossless)
        self._cm, self._addresses, self._formatter = ConnectionManager(), Addresses(), Formatter(unrepeatable=("",))
        # By id, the flows that the latest events may be of.
        self._flows: dict[int, tuple[Flow, Flow | None]] = {}
        self._findings: list[Diagnosis] = []
        self._count = self._time_ns = 0
        self._has_seen_dut = False

    @property
    def findings(self) -> tuple[Diagnosis, ...]:
        """All that has been found so far."""
        return tuple(self._findings)

    @property
    def ok(self) -> bool:
        """Whether no finding so far is an error."""
        return all(each.severity != "error" for each in self._findings)

    def connect(self, one: End, other: End, *, mtu: int = 1024, service: str | Service = "RC") -> None:
        """Say that two QPs have been connected, or reset and connected again, as a CM handshake would.

        That pairs them, and fixes their MTU, their first PSNs and their first MSNs.
        """
        if mtu not in MTUS:
            raise ValueError(f"mtu must be one of {', '.join(map(str, MTUS))}, not {mtu!r}")
        if (name := service.name if isinstance(service, Service) else service.upper()) not in ("RC", "UC", "XRC"):
            raise ValueError(f"service must be RC, UC or XRC, not {service!r}")
        addresses = parse_dut(one.lid or one.address), parse_dut(other.lid or other.address)
        qpns, psns = (one.qpn, other.qpn), (one.psn, other.psn)
        self._tracker.connect(Handshake(addresses, qpns, psns, (0, 0), (-1, -1), self._time_ns, mtu, Service[name]))
        self._findings += self._take_violations()

    def feed(self, packet: Packet | Frame | Buffer, time_ns: int | None = None) -> list[Diagnosis]:
        """Take the next packet of either direction, and return what it shows to be wrong.

        Bytes are an Ethernet frame's. A `Frame` has its own time. Without times, the rules about waiting are skipped.
        """
        if isinstance(packet, Buffer):
            packet = decode(bytes(packet))
        decoded, frame = received(packet), packet if isinstance(packet, Frame) else None
        time_ns = frame.time_ns if time_ns is None and frame else time_ns
        self._count, self._time_ns = self._count + 1, self._time_ns if time_ns is None else int(time_ns)
        record = read_packet(decoded, self._count, self._time_ns, frame.interface if frame else 0)
        if record:
            self._track(record, decoded)
        found = [*self._check_alone(decoded, record), *self._take_violations()]
        self._findings += found
        return found

    def finish(self) -> list[Diagnosis]:
        """End every connection, and return what only that shows, such as a READ that was never answered."""
        self._tracker.finish(self._time_ns)
        found = self._take_violations()
        self._findings += found
        if self._dut is not None and not self._has_seen_dut:
            raise UnknownNameError(f"no RDMA packet is from or to the device under test, {self._dut_name}")
        return found

    def _track(self, record: engine.Packet, packet: DecodedPacket) -> None:
        record.flags &= ~(0 if self._check_icrc else BAD_ICRC)
        self._has_seen_dut |= self._dut in (record.src, record.dst)
        if not record.src & record.dst & (Key.LID | Key.IPV4) and (network := packet.ipv6 or packet.grh):
            for address in (str(getattr(network, name)) for name in network._spec.ends or ()):
                self._addresses.gids[compute_host_key(ip_address(address).packed)] = address
        if header := find_cm_header(packet._stack, packet._truncated_header):
            message = read_cm_message(header, bytes(packet), *attrgetter(*RECORD_FIELDS)(record))
            if handshake := message and self._cm.feed(message):
                self._tracker.connect(handshake)
        self._tracker.engine.add(record)
        if flow := self._tracker.find_flow(record):
            self._keep_ends(flow)
        if not self._count % _ROWS_KEPT:
            self._tracker.engine.messages.take()

    def _keep_ends(self, flow: Flow) -> None:
        self._flows[flow.id] = flow, flow.partner
        if flow.partner:
            self._flows[flow.partner.id] = flow.partner, flow

    def _check_alone(self, packet: DecodedPacket, record: engine.Packet | None) -> Iterator[Diagnosis]:
        problems = list(validate(packet))
        if self._check_icrc and packet.icrc and packet.icrc.status == "bad":
            problems.append((find_cause(packet) or Cause("unexplained")).make_problem(packet))
        for problem in problems:
            detection = replace(problem.detection, frames=(self._count,))
            yield self._diagnose(detection, (record.src, record.dst) if record else None)

    def _take_violations(self) -> list[Diagnosis]:
        found = [self._describe(each) for each in self._tracker.take_events() if isinstance(each, Violation)]
        self._flows.clear()
        return found

    def _describe(self, event: Violation) -> Diagnosis:
        (flow, partner), code, facts = self._flows[event.flow], list_faults()[event.fault][0], list_facts(event)
        for role, host, qp in (
            ("requester", flow.src, partner.qp if partner else -1),
            ("responder", flow.dst, flow.qp),
        ):
            address = self._addresses.format(host)
            facts |= {role: address if qp < 0 else f"{address} QP {qp:#x}", f"{role}_address": address}
        frames = tuple(sorted({event.frame, event.other_frame} - {-1}))
        ends = {"requester": (flow.src, flow.dst), "responder": (flow.dst, flow.src)}
        return self._diagnose(
            Detection(code, facts, 1, frames, facts["variant"]), ends.get(list_entries()[code].blames)
        )

    def _diagnose(self, detection: Detection, ends: tuple[int, int] | None) -> Diagnosis:
        """`ends` are the host at fault and its peer."""
        if ends:
            severity = "info" if ends[0] != self._dut == ends[1] else detection.severity
            detection = replace(detection, hosts=(self._addresses.get_address(ends[0]),), severity=severity)
        return self._formatter.make_diagnosis(detection)
