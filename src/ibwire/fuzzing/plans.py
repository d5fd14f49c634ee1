"""Which cases a run draws."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Packet
from ibwire.codec.registry import no_such
from ibwire.craft.assignments import repair
from ibwire.errors import EncodeError, UnknownNameError
from ibwire.fuzzing import generators
from ibwire.fuzzing.cases import UNMUTATED, Case
from ibwire.fuzzing.choices import Choices
from ibwire.fuzzing.generators import OneOrMore, several
from ibwire.fuzzing.management import management_packet, topics_of
from ibwire.fuzzing.mutators import MUTATORS, mutated
from ibwire.fuzzing.sequences import SEQUENCE_MUTATORS, conversation, mutated_sequence
from ibwire.headers import Opcode, Service
from ibwire.headers.operations import service_of
from ibwire.headers.rules import problems
from ibwire.transport.segments import SERVICES

# None if no mutator that was asked for applies to what was drawn.
Plan = Callable[[Choices], Case | None]

# Every parser reads RC over plain RoCE v2, and many read little else, so those are drawn more often.
_COMMON_LINK = "roce-v2"
_MORE_OFTEN = 4
_MAD = "mad"

_SEEDS_OF_A_KIND = 16
_MOST_READ = 200_000


def mutators_of(names: OneOrMore[str], known: Iterable[str]) -> list[str]:
    """By default all of them, and enough of `none` that a share of the cases stay well formed."""
    known = list(known)
    if unknown := [name for name in several(names) if name not in (UNMUTATED, *known)]:
        raise UnknownNameError(no_such("mutator of this kind", unknown[0], [UNMUTATED, *known]))
    return sorted(several(names), key=UNMUTATED.__ne__) or [UNMUTATED] * (1 + len(known) // 4) + known


def mutate(packet: Packet, names: Sequence[str], choices: Choices) -> Case | None:
    decoded = packet if isinstance(packet, DecodedPacket) else decode(bytes(packet), packet.link)
    # Picking among all, and moving on to the next that applies, keeps the choice's meaning as the packet shrinks.
    first = choices.pick("mutator", range(len(names)))
    for name in [*names[first:], *names[:first]]:
        if name == UNMUTATED:
            return Case((decoded,))
        if MUTATORS[name].applies(decoded):
            return mutated(decoded, name, choices)
    return None


def mutate_sequence(packets: Sequence[Packet], names: Sequence[str], choices: Choices) -> Case | None:
    possible = [name for name in names if name == UNMUTATED or SEQUENCE_MUTATORS[name].positions(packets)]
    if not possible:
        return None
    name = choices.pick("mutator", possible)
    return Case(tuple(packets)) if name == UNMUTATED else mutated_sequence(packets, name, choices)


def packet_plan(
    link: OneOrMore[str], service: OneOrMore[str | int], opcode: OneOrMore[str | int], mutator: OneOrMore[str]
) -> Plan:
    names = mutators_of(mutator, MUTATORS)
    if "flow-control" in several(link):
        if len(several(link)) > 1 or several(opcode) or several(service):
            raise EncodeError("link packets have no opcode or service, and are fuzzed apart from other links")
        return lambda choices: mutate(generators.flow_control_packet(choices, "link"), names, choices)
    links, opcodes = generators.links_of(link), generators.opcodes_of(opcode, service)
    links += [name for name in links if name == _COMMON_LINK] * _MORE_OFTEN
    kinds: list[int | str] = [*opcodes, *[each for each in opcodes if service_of(each) == Service.RC] * _MORE_OFTEN]
    if several(link) == ["ethernet"] and not several(opcode) and not several(service):
        kinds += ["pause", "pfc"]
    kinds += [_MAD] * _MORE_OFTEN * (Opcode.UD_SEND_ONLY in opcodes)

    def draw(choices: Choices) -> Case | None:
        kind = choices.pick("opcode", kinds)
        if kind == _MAD:
            name = choices.pick("link", links)
            return mutate(management_packet(choices, name, topics_of(name)), names, choices)
        if isinstance(kind, str):
            return mutate(generators.flow_control_packet(choices, kind), names, choices)
        return mutate(generators.rdma_packet(choices, choices.pick("link", links), kind), names, choices)

    return draw


def conversation_services(service: OneOrMore[str | int]) -> list[Service]:
    services = generators.services_of(service) or list(SERVICES)
    if not set(services) <= set(SERVICES):
        raise EncodeError(f"a conversation is on {', '.join(each.name for each in SERVICES)}")
    return services


def conversation_plan(link: OneOrMore[str], service: OneOrMore[str | int], mutator: OneOrMore[str]) -> Plan:
    links, services, names = (
        generators.links_of(link),
        conversation_services(service),
        mutators_of(mutator, SEQUENCE_MUTATORS),
    )

    def draw(choices: Choices) -> Case | None:
        packets = conversation(choices, choices.pick("link", links), choices.pick("service", services))
        return mutate_sequence(packets, names, choices)

    return draw


def worth_mutating(packets: Iterable[DecodedPacket]) -> Iterator[DecodedPacket]:
    """A few of each kind of the whole, well-formed RDMA and flow control packets, from the first of many."""
    kinds = Counter[object]()
    for packet in islice(packets, _MOST_READ):
        kind = (packet._stack, packet["bth.opcode"])
        is_ours = packet.bth or packet.flow_control or packet.pause or packet.pfc
        if (
            is_ours
            and kinds[kind] < _SEEDS_OF_A_KIND
            and not packet.stop
            and all(each.severity == "info" for each in problems(packet))
        ):
            kinds[kind] += 1
            # A mirror may have spoilt the CRCs, and a target would then look no further.
            yield repair(packet)


def seeded_plan(seeds: Iterable[DecodedPacket], mutator: OneOrMore[str]) -> Plan:
    names, shortest_first = mutators_of(mutator, MUTATORS), sorted(seeds, key=lambda each: each.captured_length)
    if not shortest_first:
        raise EncodeError("the capture has no whole, well-formed RDMA packet to start from")
    return lambda choices: mutate(choices.pick("seed", shortest_first), names, choices)
