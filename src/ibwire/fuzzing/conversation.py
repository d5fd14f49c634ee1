"""Generation of whole conversations, and the mutators that each make one wrong in one way.

A mutator's docstring is its line in `ibwire fuzz --list`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ibwire.codec.packet import Packet
from ibwire.craft.connection import Connection, End, Link
from ibwire.fuzzing.cases import UNMUTATED, Case, Choices
from ibwire.fuzzing.generators import ENCAPSULATIONS, draw_payload, list_defined_values
from ibwire.headers import AETH, BTH, GRH, LRH, RETH, VLAN, AckKind, IPv4, Opcode, Service
from ibwire.headers.operations import MTUS, OPERATIONS, OpcodeInfo
from ibwire.transport.psn_and_opcodes import PSN_MODULUS

_MAX_MESSAGES = 6
_MAX_PACKETS_PER_MESSAGE = 4


def draw_conversation(choices: Choices, link: str, service: Service, *, is_one_way: bool = False) -> list[Packet]:
    """Draw messages in both directions of one connection, each followed by its response; or one end's requests."""
    mtu = choices.mtu or choices.pick("mtu", MTUS)
    forwards = _draw_connection(choices, link, service, mtu)
    packets: list[Packet] = []
    for number in range(choices.number("messages", 1, _MAX_MESSAGES)):
        connection = forwards if is_one_way else choices.pick(f"{number}.direction", (forwards, forwards.reverse))
        packets += _draw_exchange(choices, str(number), connection, service, mtu)
    return [packet for packet in packets if not (is_one_way and packet.bth.opcode.is_response)]


def _draw_connection(choices: Choices, link: str, service: Service, mtu: int) -> Connection:
    classes = ENCAPSULATIONS[link]
    ends = []
    for number in (1, 2):
        ip = f"192.0.2.{number}" if IPv4 in classes else f"2001:db8::{number}"
        # Avoid the QP numbers that are for management and for multicast.
        qpn = choices.number(f"qpn{number}", 2, BTH._spec.fields["dest_qp"].largest - 1)
        psn = choices.number(f"psn{number}", 0, PSN_MODULUS - 1)
        ends.append(End(number, qpn, psn=psn) if classes == (LRH,) else End(ip, qpn, psn=psn))
    link_type: Link = "infiniband" if LRH in classes else "roce-v1" if GRH in classes else "roce-v2"
    return Connection(*ends, service=service, link=link_type, mtu=mtu, vlan=1 if VLAN in classes else None)


def _draw_exchange(
    choices: Choices, label: str, connection: Connection, service: Service, mtu: int
) -> Iterator[Packet]:
    is_reliable = service in (Service.RC, Service.XRC)
    verbs = ["send", *["write"] * (service is not Service.UD), *["read", "fetch_add", "compare_swap"] * is_reliable]
    verb = choices.pick(f"{label}.verb", verbs)
    full_packets = 0 if service is Service.UD else choices.number(f"{label}.packets", 0, _MAX_PACKETS_PER_MESSAGE - 1)
    data = draw_payload(choices, full_packets * mtu + choices.number(f"{label}.size", 0, mtu), label)
    va = 8 * choices.number(f"{label}.va", 0, 2**60)
    r_key = choices.number(f"{label}.r_key", 0, RETH._spec.fields["r_key"].largest)
    if verb in ("send", "write"):
        immediate = choices.pick(f"{label}.immediate", (None, r_key))
        if verb == "send":
            request = connection.send(data, immediate=immediate)
        else:
            request = connection.write(data, va=va, r_key=r_key, immediate=immediate)
        yield from [*request, request.ack()] if is_reliable else request
    elif verb == "read":
        request = connection.read(len(data), va=va, r_key=r_key)
        yield from [*request, *request.response(data)]
    else:
        if verb == "fetch_add":
            request = connection.fetch_add(1, va=va, r_key=r_key)
        else:
            request = connection.compare_swap(0, 1, va=va, r_key=r_key)
        yield from [*request, *request.response(0)]


# Changes the list in place at an index, and returns a description of the change.
_MutatorFunction = Callable[[list[Packet], int, Choices], str]
_PositionFinder = Callable[[Sequence[Packet]], Sequence[int]]


class ConversationMutator(NamedTuple):
    """A function that mutates a conversation, one that lists the indexes where it applies, and its line of help."""

    function: _MutatorFunction
    find_positions: _PositionFinder
    doc: str


CONVERSATION_MUTATORS: dict[str, ConversationMutator] = {}


def mutate_conversation(packets: Sequence[Packet], names: Sequence[str], choices: Choices) -> Case | None:
    """Apply one of the named mutators to a conversation. Return None if none of them applies."""
    possible = [name for name in names if name == UNMUTATED or CONVERSATION_MUTATORS[name].find_positions(packets)]
    if not possible:
        return None
    if (name := choices.pick("mutator", possible)) == UNMUTATED:
        return Case(tuple(packets))
    mutator, changed = CONVERSATION_MUTATORS[name], list(packets)
    description = mutator.function(changed, choices.pick("position", mutator.find_positions(packets)), choices)
    return Case(tuple(changed), name, description)


def _register(name: str, find: _PositionFinder) -> Callable[[_MutatorFunction], ConversationMutator]:
    def add(function: _MutatorFunction) -> ConversationMutator:
        return CONVERSATION_MUTATORS.setdefault(name, ConversationMutator(function, find, function.__doc__ or ""))

    return add


@_register("drop", lambda packets: range(len(packets)) if len(packets) > 1 else ())
def _drop_packet(packets: list[Packet], at: int, choices: Choices) -> str:
    """A packet is lost"""
    return f"packet {at + 1} was dropped: {packets.pop(at).bth.summary()}"


@_register("duplicate", lambda packets: range(len(packets)))
def _duplicate_packet(packets: list[Packet], at: int, choices: Choices) -> str:
    """A packet is duplicated"""
    packets.insert(again := choices.number("again", at + 1, len(packets)), packets[at])
    return f"packet {again + 1} repeats packet {at + 1}"


@_register("reorder", lambda packets: range(len(packets) - 1))
def _delay_packet(packets: list[Packet], at: int, choices: Choices) -> str:
    """A packet arrives late"""
    packets.insert(late := choices.number("late", at + 1, len(packets) - 1), packets.pop(at))
    return f"packet {late + 1} should have been packet {at + 1}"


def _identify_psn_space(packet: Packet) -> tuple[object, ...]:
    """Return a key for a packet's PSN sequence, which the requests of one direction share with their responses."""
    addressed = next(header for header in reversed(packet.headers) if header._spec.ends)
    ends = [getattr(addressed, name) for name in addressed._spec.ends or ()]
    return tuple(ends[::-1] if OPERATIONS[packet.bth.opcode].response else ends)


def _find_later_requests(packets: Sequence[Packet]) -> list[int]:
    """Return the indexes of the requests that are not the first of their PSN sequence."""
    spaces = [_identify_psn_space(packet) for packet in packets]
    return [
        at
        for at, packet in enumerate(packets)
        if spaces[at] in spaces[:at] and not OPERATIONS[packet.bth.opcode].response
    ]


def _shift_psns(packets: list[Packet], reference: Packet, start: int, by: int) -> None:
    for at, packet in enumerate(packets[start:], start):
        if _identify_psn_space(packet) == _identify_psn_space(reference):
            packets[at] = packet.replace({"bth.psn": (packet.bth.psn + by) % PSN_MODULUS})


@_register("psn-jump", _find_later_requests)
def _jump_psns(packets: list[Packet], at: int, choices: Choices) -> str:
    """The PSNs jump, forwards or backwards"""
    _shift_psns(packets, packets[at], at, by := choices.number("jump", 1, PSN_MODULUS - 1))
    return f"the PSNs jump by {by} at packet {at + 1}"


@_register("psn-wrap", _find_later_requests)
def _wrap_psns(packets: list[Packet], at: int, choices: Choices) -> str:
    """The PSNs wrap round to 0, which is legal"""
    _shift_psns(packets, packets[at], 0, -packets[at].bth.psn)
    return f"the PSNs wrap at packet {at + 1}"


def _find_opcodes(packets: Sequence[Packet], is_wanted: Callable[[OpcodeInfo], bool]) -> list[int]:
    return [at for at, packet in enumerate(packets) if is_wanted(OPERATIONS[packet.bth.opcode])]


@_register("middle-without-first", lambda packets: _find_opcodes(packets, lambda info: info.starts and not info.ends))
def _turn_first_into_middle(packets: list[Packet], at: int, choices: Choices) -> str:
    """A message starts with a Middle packet, and no PSN is missing"""
    first = packets[at]
    middle = Opcode[first.bth.opcode.name.replace("FIRST", "MIDDLE")]
    # The service's own headers stay, and those of the First go.
    kept = [header for header in first.headers if type(header) not in OPERATIONS[first.bth.opcode].headers]
    packets[at] = Packet(kept, first.payload).replace({"bth.opcode": middle})
    return f"packet {at + 1} is a Middle with no First"


@_register("nak", lambda packets: _find_opcodes(packets, lambda info: info.operation == "ACKNOWLEDGE"))
def _insert_nak(packets: list[Packet], at: int, choices: Choices) -> str:
    """A request gets a NAK or an RNR NAK, and is sent again"""
    start = max((before + 1 for before in range(at) if OPERATIONS[packets[before].bth.opcode].response), default=0)
    ack, syndromes = packets[at], list_defined_values(AETH._spec.fields["syndrome"]) or ()
    kind = choices.pick("nak.kind", (AckKind.NAK, AckKind.RNR_NAK))
    aeth = AETH(choices.pick("nak", [each for each in syndromes if AETH(each).kind == kind]), max(0, ack.aeth.msn - 1))
    packets[at:at] = [ack.replace({"bth.psn": packets[start].bth.psn}, aeth=aeth), *packets[start:at]]
    return f"packet {at + 1} refuses packet {start + 1}: {aeth.summary()}"
