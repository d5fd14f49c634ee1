"""Fuzzing plans: functions that draw the cases of a run, built from the command's options."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Packet
from ibwire.codec.registry import format_unknown_name
from ibwire.craft.editing import repair_checksums
from ibwire.errors import EncodeError, UnknownNameError
from ibwire.fuzzing import generators
from ibwire.fuzzing.cases import UNMUTATED, Case, Choices
from ibwire.fuzzing.conversation import CONVERSATION_MUTATORS, draw_conversation, mutate_conversation
from ibwire.fuzzing.device import Device, is_whole_request
from ibwire.fuzzing.generators import OneOrMore, draw_management_packet, list_mad_types, to_list
from ibwire.fuzzing.mutators import MUTATORS, mutate_packet
from ibwire.headers import IETH, Opcode, Service
from ibwire.headers.operations import OPERATIONS, find_service
from ibwire.headers.rules import validate
from ibwire.transport.psn_and_opcodes import SUPPORTED_SERVICES

# Draws one case. Returns None if none of the chosen mutators applies to what it drew.
Plan = Callable[[Choices], Case | None]

# Every parser reads RC over plain RoCE v2, and many read little else, so those are drawn more often.
_COMMON_LINK = "roce-v2"
_EXTRA_WEIGHT = 4
_MAD = "mad"

_MAX_SEEDS_PER_TYPE = 16
_MAX_PACKETS_SCANNED = 200_000


def parse_mutators(names: OneOrMore[str], known: Iterable[str]) -> list[str]:
    """Check mutator names. The default is all, plus enough of `none` to leave about a fifth of cases well formed."""
    known = list(known)
    if unknown := [name for name in to_list(names) if name not in (UNMUTATED, *known)]:
        raise UnknownNameError(format_unknown_name("mutator of this kind", unknown[0], [UNMUTATED, *known]))
    return sorted(to_list(names), key=UNMUTATED.__ne__) or [UNMUTATED] * (1 + len(known) // 4) + known


def _select_links(link: OneOrMore[str], device: Device) -> list[str]:
    """Return the links that have the device's fixed fields. By default they are Ethernet's, and a device has one."""
    names = generators.parse_links(link or "ethernet")
    if links := [name for name in names if device.takes(generators.ENCAPSULATIONS[name])]:
        return links[:1] if device.is_specific and not link else links
    raise EncodeError(f"no packet of these links has {' and '.join(device.fields)}")


def _aim_and_mutate(packet: Packet, names: list[str], choices: Choices, device: Device) -> Case | None:
    case = mutate_packet(device.aim(packet, choices), names, choices)
    return case if case and device.keeps_aim(case) else None


def _is_usual_request(opcode: int) -> bool:
    """Return whether a packet is a whole request that needs no optional operation, and revokes no key."""
    info = OPERATIONS[opcode]
    return is_whole_request(opcode) and info.operation not in ("FLUSH", "ATOMIC_WRITE") and IETH not in info.headers


def plan_packets(
    link: OneOrMore[str],
    service: OneOrMore[str | int],
    opcode: OneOrMore[str | int],
    mutator: OneOrMore[str],
    device: Device,
) -> Plan:
    names = parse_mutators(mutator, MUTATORS)
    if "flow-control" in to_list(link):
        if len(to_list(link)) > 1 or to_list(opcode) or to_list(service) or device.is_specific:
            raise EncodeError("link packets have no opcode, service or address, and are fuzzed apart from other links")
        return lambda choices: mutate_packet(generators.draw_flow_control_packet(choices, "link"), names, choices)
    links, opcodes = _select_links(link, device), generators.parse_opcodes(opcode, service)
    if device.psn is not None and not to_list(opcode):
        # PSNs run on one QP, which has one service.
        opcodes = generators.parse_opcodes(
            [each for each in OPERATIONS if _is_usual_request(each)], service or Service.RC
        )
    links += [name for name in links if name == _COMMON_LINK] * _EXTRA_WEIGHT
    rc_opcodes = [each for each in opcodes if find_service(each) == Service.RC]
    packet_types: list[int | str] = [*opcodes, *rc_opcodes * _EXTRA_WEIGHT]
    if to_list(link) in ([], ["ethernet"]) and not to_list(opcode) and not to_list(service) and not device.is_specific:
        packet_types += ["pause", "pfc"]
    packet_types += [_MAD] * _EXTRA_WEIGHT * (Opcode.UD_SEND_ONLY in opcodes and not device.is_specific)

    def draw(choices: Choices) -> Case | None:
        choices.mtu = device.mtu
        packet_type = choices.pick("opcode", packet_types)
        if packet_type == _MAD:
            name = choices.pick("link", links)
            packet = draw_management_packet(choices, name, list_mad_types(name))
        elif isinstance(packet_type, str):
            packet = generators.draw_flow_control_packet(choices, packet_type)
        else:
            packet = device.make_deliverable(
                generators.draw_rdma_packet(choices, choices.pick("link", links), packet_type)
            )
        return _aim_and_mutate(packet, names, choices, device)

    return draw


def parse_conversation_services(service: OneOrMore[str | int]) -> list[Service]:
    services = generators.parse_services(service) or list(SUPPORTED_SERVICES)
    if not set(services) <= set(SUPPORTED_SERVICES):
        raise EncodeError(f"a conversation is on {', '.join(each.name for each in SUPPORTED_SERVICES)}")
    return services


def plan_conversations(
    link: OneOrMore[str], service: OneOrMore[str | int], mutator: OneOrMore[str], device: Device
) -> Plan:
    links, services = _select_links(link, device), parse_conversation_services(service)
    # psn-wrap would move the first PSN.
    names = parse_mutators(
        mutator, [name for name in CONVERSATION_MUTATORS if name != "psn-wrap" or device.psn is None]
    )

    def draw(choices: Choices) -> Case | None:
        choices.mtu = device.mtu
        link, service = choices.pick("link", links), choices.pick("service", services)
        packets = draw_conversation(choices, link, service, is_one_way=device.is_specific)
        aimed = [device.aim(packet, choices, packet.bth.psn - packets[0].bth.psn) for packet in packets]
        return None if any(map(device.denies_access, aimed)) else mutate_conversation(aimed, names, choices)

    return draw


def is_well_formed(packet: DecodedPacket) -> bool:
    """Return whether a packet decodes completely, with no warning or error."""
    return not packet.stop and all(each.severity == "info" for each in validate(packet))


def select_seed_packets(packets: Iterable[DecodedPacket]) -> Iterator[DecodedPacket]:
    """Yield a few well-formed RDMA and flow control packets of each type, from the start of a capture."""
    counts = Counter[object]()
    for packet in islice(packets, _MAX_PACKETS_SCANNED):
        packet_type = (packet._stack, packet["bth.opcode"])
        can_mutate = packet.bth or packet.flow_control or packet.pause or packet.pfc
        if can_mutate and counts[packet_type] < _MAX_SEEDS_PER_TYPE and is_well_formed(packet):
            counts[packet_type] += 1
            # A mirror may have corrupted the CRCs, and a target would then look no further.
            yield repair_checksums(packet)


def plan_from_seeds(seeds: Iterable[DecodedPacket], mutator: OneOrMore[str], device: Device) -> Plan:
    """Return a plan that mutates packets taken from a capture."""
    if device.is_specific:
        seeds = [each for each in seeds if each.bth and not each.mad and device.takes(set(map(type, each.headers)))]
    if device.psn is not None:
        seeds = [each for each in seeds if is_whole_request(each.bth.opcode)]
    names, shortest_first = parse_mutators(mutator, MUTATORS), sorted(seeds, key=lambda each: each.captured_length)
    if not shortest_first:
        suitable = " that suits --set and --psn" * device.is_specific
        raise EncodeError(f"the capture has no whole, well-formed RDMA packet{suitable} to start from")

    def draw(choices: Choices) -> Case | None:
        choices.mtu = device.mtu
        return _aim_and_mutate(choices.pick("seed", shortest_first), names, choices, device)

    return draw
