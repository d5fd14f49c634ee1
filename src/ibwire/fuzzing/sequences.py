"""Whole conversations, and the mutators that make one wrong in one way."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft import Connection, End
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.choices import Choices
from ibwire.fuzzing.generators import CARRIERS, defined_values, payload_of
from ibwire.headers import AETH, GRH, LRH, RETH, VLAN, AckKind, IPv4, Opcode, Service
from ibwire.headers.operations import MTUS, OPERATIONS
from ibwire.transport.segments import PSNS

_MOST_MESSAGES = 6
_MOST_PACKETS = 4


def conversation(choices: Choices, link: str, service: Service) -> list[Packet]:
    """Messages in both directions, each followed by its answer."""
    mtu = choices.pick("mtu", MTUS)
    forwards = _connection(choices, link, service, mtu)
    packets: list[Packet] = []
    for number in range(choices.number("messages", 1, _MOST_MESSAGES)):
        connection = choices.pick(f"{number}.direction", (forwards, forwards.reverse))
        packets += _exchange(choices, str(number), connection, service, mtu)
    return packets


def _connection(choices: Choices, link: str, service: Service, mtu: int) -> Connection:
    carriers = CARRIERS[link]
    ends = []
    for number in (1, 2):
        ip = f"192.0.2.{number}" if IPv4 in carriers else f"2001:db8::{number}"
        # Away from the QP numbers that are for management and for multicast.
        qpn, psn = choices.number(f"qpn{number}", 2, PSNS - 2), choices.number(f"psn{number}", 0, PSNS - 1)
        ends.append(End(number, qpn, psn=psn) if carriers == (LRH,) else End(ip, qpn, psn=psn))
    kind = "infiniband" if LRH in carriers else "roce-v1" if GRH in carriers else "roce-v2"
    return Connection(*ends, service=service, link=kind, mtu=mtu, vlan=1 if VLAN in carriers else None)  # type: ignore[arg-type]


def _exchange(choices: Choices, label: str, connection: Connection, service: Service, mtu: int) -> Iterator[Packet]:
    is_reliable = service in (Service.RC, Service.XRC)
    verbs = ["send", *["write"] * (service is not Service.UD), *["read", "fetch_add", "compare_swap"] * is_reliable]
    verb = choices.pick(f"{label}.verb", verbs)
    whole = 0 if service is Service.UD else choices.number(f"{label}.packets", 0, _MOST_PACKETS - 1)
    data = payload_of(choices, whole * mtu + choices.number(f"{label}.size", 0, mtu), label)
    va, r_key = (
        8 * choices.number(f"{label}.va", 0, 2**60),
        choices.number(f"{label}.r_key", 0, RETH._spec.fields["r_key"].largest),
    )
    if verb in ("send", "write"):
        immediate = choices.pick(f"{label}.immediate", (None, r_key))
        request = (
            connection.send(data, immediate=immediate)
            if verb == "send"
            else connection.write(data, va=va, r_key=r_key, immediate=immediate)
        )
        yield from [*request, request.ack()] if is_reliable else request
    elif verb == "read":
        request = connection.read(len(data), va=va, r_key=r_key)
        yield from [*request, *request.response(data)]
    else:
        request = (
            connection.fetch_add(1, va=va, r_key=r_key)
            if verb == "fetch_add"
            else connection.compare_swap(0, 1, va=va, r_key=r_key)
        )
        yield from [*request, *request.response(0)]


Change = Callable[[list[Packet], int, Choices], str]


class SequenceMutator(NamedTuple):
    # Changes the list at a position, and says how.
    change: Change
    positions: Callable[[Sequence[Packet]], Sequence[int]]
    doc: str


SEQUENCE_MUTATORS: dict[str, SequenceMutator] = {}


def mutated_sequence(packets: Sequence[Packet], name: str, choices: Choices) -> Case:
    change, positions, _ = SEQUENCE_MUTATORS[name]
    changed = list(packets)
    description = change(changed, choices.pick("position", positions(packets)), choices)
    return Case(tuple(changed), name, description)


def _mutator(positions: Callable[[Sequence[Packet]], Sequence[int]]) -> Callable[[Change], Change]:
    def enter(change: Change) -> Change:
        SEQUENCE_MUTATORS[change.__name__.strip("_").replace("_", "-")] = SequenceMutator(
            change, positions, change.__doc__ or ""
        )
        return change

    return enter


@_mutator(lambda packets: range(len(packets)) if len(packets) > 1 else ())
def _drop(packets: list[Packet], at: int, choices: Choices) -> str:
    """A packet is lost"""
    return f"packet {at + 1} was dropped: {packets.pop(at).bth.summary()}"


@_mutator(lambda packets: range(len(packets)))
def _duplicate(packets: list[Packet], at: int, choices: Choices) -> str:
    """A packet comes again"""
    packets.insert(again := choices.number("again", at + 1, len(packets)), packets[at])
    return f"packet {again + 1} repeats packet {at + 1}"


@_mutator(lambda packets: range(len(packets) - 1))
def _reorder(packets: list[Packet], at: int, choices: Choices) -> str:
    """A packet comes late"""
    packets.insert(late := choices.number("late", at + 1, len(packets) - 1), packets.pop(at))
    return f"packet {late + 1} should have been packet {at + 1}"


def _space(packet: Packet) -> tuple[object, ...]:
    """Equal for packets that share one sequence of PSNs: requests of one direction, and their answers."""
    addressed = next(header for header in reversed(packet.headers) if header._spec.ends)
    ends = [getattr(addressed, name) for name in addressed._spec.ends or ()]
    return tuple(ends[::-1] if OPERATIONS[packet.bth.opcode].response else ends)


def _later_requests(packets: Sequence[Packet]) -> list[int]:
    spaces = [_space(packet) for packet in packets]
    return [
        at
        for at, packet in enumerate(packets)
        if spaces[at] in spaces[:at] and not OPERATIONS[packet.bth.opcode].response
    ]


def _shift(packets: list[Packet], like: Packet, start: int, by: int) -> None:
    for at, packet in enumerate(packets[start:], start):
        if _space(packet) == _space(like):
            packets[at] = packet.replace({"bth.psn": (packet.bth.psn + by) % PSNS})


@_mutator(_later_requests)
def _psn_jump(packets: list[Packet], at: int, choices: Choices) -> str:
    """The PSNs jump, forwards or backwards"""
    _shift(packets, packets[at], at, by := choices.number("jump", 1, PSNS - 1))
    return f"the PSNs jump by {by} at packet {at + 1}"


@_mutator(_later_requests)
def _psn_wrap(packets: list[Packet], at: int, choices: Choices) -> str:
    """The PSNs wrap round to 0, which is legal"""
    _shift(packets, packets[at], 0, -packets[at].bth.psn)
    return f"the PSNs wrap at packet {at + 1}"


@_mutator(lambda packets: [at for at, packet in enumerate(packets) if packet.bth.opcode.name.endswith("FIRST")])
def _middle_without_first(packets: list[Packet], at: int, choices: Choices) -> str:
    """A message starts with a Middle packet, and no PSN is missing"""
    first = packets[at]
    middle = Opcode[first.bth.opcode.name.replace("FIRST", "MIDDLE")]
    # The service's own headers stay, and those of the First go.
    kept = [header for header in first.headers if type(header) not in OPERATIONS[first.bth.opcode].headers]
    packets[at] = Packet(kept, first.payload).replace({"bth.opcode": middle})
    return f"packet {at + 1} is a Middle with no First"


@_mutator(
    lambda packets: [
        at
        for at, packet in enumerate(packets)
        if packet.bth.opcode.name.endswith("C_ACKNOWLEDGE") and not packet.atomicacketh
    ]
)
def _nak(packets: list[Packet], at: int, choices: Choices) -> str:
    """A request gets a NAK or an RNR NAK, and is sent again"""
    start = max((before + 1 for before in range(at) if OPERATIONS[packets[before].bth.opcode].response), default=0)
    ack, refusals = (
        packets[at],
        [each for each in defined_values(AETH._spec.fields["syndrome"]) or () if AETH(each).kind],
    )
    kind = choices.pick("nak.kind", (AckKind.NAK, AckKind.RNR_NAK))
    aeth = AETH(choices.pick("nak", [each for each in refusals if AETH(each).kind == kind]), max(0, ack.aeth.msn - 1))
    packets[at:at] = [ack.replace({"bth.psn": packets[start].bth.psn}, aeth=aeth), *packets[start:at]]
    return f"packet {at + 1} refuses packet {start + 1}: {aeth.summary()}"
