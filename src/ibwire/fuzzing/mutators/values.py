"""Mutators of the values of fields and CRCs, and of the frame around the packet."""

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header, Packet
from ibwire.codec.patcher import resealed, with_fcs
from ibwire.codec.places import Placed
from ibwire.codec.registry import SPECS
from ibwire.codec.roles import MessageLength
from ibwire.craft.assignments import repair
from ibwire.fuzzing.choices import Choices, boundaries
from ibwire.fuzzing.generators import defined_values, is_free
from ibwire.fuzzing.mutators.tools import WORD, Change, fields_of, mutator, other_value, written
from ibwire.headers import AETH, BTH, VLAN, Ethernet, EtherType, IPv4, IPv6, IPv6Extension
from ibwire.headers.operations import label


def _is_plain(member: Field) -> bool:
    steers = any(member.attribute in edge.when for edge in SPECS[member.group].edges)
    return (is_free(member) or isinstance(member.role, MessageLength)) and not steers and member.form.bits != 1


@mutator(lambda packet: fields_of(packet, _is_plain))
def _boundary(packet: DecodedPacket, choices: Choices) -> Change:
    """A field has its least or greatest value, one next to those, or one at its sign bit"""
    placed, member = choices.pick("boundary.field", _mostly_transport(packet, fields_of(packet, _is_plain)))
    value = choices.pick("boundary.value", boundaries(0, placed.bits(member).mask))
    return Change(written(packet, (placed, member, value)), f"{member.name} is {value:#x}")


def _mostly_transport(packet: DecodedPacket, fields: list[tuple[Placed, Field]]) -> list[tuple[Placed, Field]]:
    start = packet._stack.carriers[-1].start if packet.bth else 0
    return fields[::-1] + [each for each in fields if each[0].start >= start] * 4


def _is_reserved(member: Field) -> bool:
    return member.attribute.startswith("reserved")


@mutator(lambda packet: fields_of(packet, _is_reserved))
def _reserved_bits(packet: DecodedPacket, choices: Choices) -> Change:
    """Reserved bits are set, which a receiver must ignore"""
    placed, member = choices.pick("reserved.field", fields_of(packet, _is_reserved))
    value = choices.number("reserved.value", 1, placed.bits(member).mask)
    return Change(written(packet, (placed, member, value)), f"{member.name} is {value:#x}")


def _has_gaps(member: Field) -> bool:
    return member.attribute != "opcode" and is_free(member) and bool(defined_values(member))


@mutator(lambda packet: fields_of(packet, _has_gaps))
def _reserved_value(packet: DecodedPacket, choices: Choices) -> Change:
    """A field has a value with no meaning, such as a reserved syndrome"""
    placed, member = choices.pick("reserved.field", fields_of(packet, _has_gaps))
    defined = defined_values(member) or []
    value = choices.pick(
        "reserved.value", [each for each in range(placed.bits(member).mask + 1) if each not in defined]
    )
    is_judged = placed.spec.closed or (placed.spec.cls is AETH and not packet.dceth)
    return Change(
        written(packet, (placed, member, value)),
        f"{member.name} is {value:#x}",
        f"{member.group}.reserved" if is_judged else None,
    )


@mutator(lambda packet: packet.bth)
def _version(packet: DecodedPacket, choices: Choices) -> Change:
    """A version field is wrong"""
    versions = [
        (placed, placed.spec.fields["version"]) for placed in packet._stack.carriers if "version" in placed.spec.fields
    ]
    # A frame of raw IP is told by its version, and would not be decoded at all.
    placed, member = choices.pick(
        "lie.field", [each for each in versions[::-1] if each[0].start or packet.link != "ip"]
    )
    value = other_value(choices, "lie.value", member, member.default)
    return Change(written(packet, (placed, member, value)), f"{member.name} is {value}", "version.bad")


@mutator(lambda packet: packet.bth)
def _unknown_opcode(packet: DecodedPacket, choices: Choices) -> Change:
    """The opcode is undefined, or a vendor's"""
    bound = {edge.when.get("opcode") for edge in BTH._spec.edges}
    opcode = choices.pick("unknown", [each for each in range(256) if each not in bound])
    return Change(packet.replace({"bth.opcode": opcode}), f"its opcode is {label(opcode)}", "opcode.unknown")


@mutator(lambda packet: packet.bth)
def _bit_flip(packet: DecodedPacket, choices: Choices) -> Change:
    """One bit from the BTH on is flipped, under good CRCs"""
    start, data = packet._stack.carriers[-1].start, bytearray(bytes(packet))
    at, bit = divmod(
        choices.number("flip", 8 * start, 8 * min(packet._stack.size + 8, packet._measured().payload_end) - 1), 8
    )
    data[at] ^= 0x80 >> bit
    return Change(packet._with_bytes(resealed(packet, data)), f"bit {bit} of byte {at} is flipped")


@mutator(lambda packet: packet._stack.crcs and all(seal.start is not None for seal in packet._stack.crcs.values()))
def _bad_crc(packet: DecodedPacket, choices: Choices) -> Change:
    """The ICRC, VCRC or LPCRC is wrong"""
    crc = choices.pick("crc", [seal.crc for seal in packet._stack.crcs.values()])
    right = packet[f"{crc.name}.value"]
    swapped = packet[f"{crc.name}.wire"]
    wrong = [right ^ 1 << choices.number("crc.bit", 0, 8 * crc.size - 1), *({0, swapped} - {right})]
    value = choices.pick("crc.how", wrong)
    return Change(packet.replace({crc.name: value}), f"its {crc.name} is {value:#x}, not {right:#x}", f"{crc.name}.bad")


def _over_ipv4(packet: DecodedPacket) -> bool:
    return any(placed.spec.cls is IPv4 for placed in packet._stack.carriers)


@mutator(_over_ipv4)
def _bad_checksum(packet: DecodedPacket, choices: Choices) -> Change:
    """The IPv4 header checksum is wrong"""
    value = packet.ipv4.checksum ^ 1 << choices.number("checksum.bit", 0, 15)
    return Change(packet.replace({"ipv4.checksum": value}), f"ipv4.checksum is {value:#06x}", "checksum.bad")


def _over_ip(packet: DecodedPacket) -> bool:
    return any(placed.spec.cls in (IPv4, IPv6) for placed in packet._stack.carriers)


def _inserted(packet: DecodedPacket, after: type[Header], *more: Header) -> Packet:
    headers = packet.headers
    at = 1 + max(position for position, header in enumerate(headers) if isinstance(header, after))
    return (Packet([*headers[:at], *more, *headers[at:]]) / packet.payload).replace(trailer=packet.trailer)


@mutator(_over_ip)
def _ip_options(packet: DecodedPacket, choices: Choices) -> Change:
    """IPv4 has options, or IPv6 an extension header, so the BTH is not at its usual place"""
    count = choices.number("options", 1, 10)
    if _over_ipv4(packet):
        new = packet.replace({"ipv4.options": b"\1" * WORD * count})
    else:
        new = _inserted(packet, IPv6, IPv6Extension(data=bytes(8 * count - 2)))
    return Change(new, f"it has {len(bytes(new)) - packet.captured_length} bytes of IP options", "ip.options")


@mutator(_over_ipv4)
def _ip_header_length(packet: DecodedPacket, choices: Choices) -> Change:
    """The IPv4 header lies about its own size"""
    ((placed, member),) = fields_of(packet, lambda member: member is IPv4._spec.fields["ihl"])
    value = other_value(choices, "lie.value", member, packet.ipv4.ihl)
    finding = "length.short" if WORD * value < IPv4._spec.size else None
    return Change(repair(written(packet, (placed, member, value))), f"{member.name} is {value}", finding)


@mutator(_over_ipv4)
def _fragment(packet: DecodedPacket, choices: Choices) -> Change:
    """The IPv4 header says that the packet is a fragment"""
    offset = choices.number("fragment", 0, 2 ** (IPv4._spec.fields["fragment_offset"].form.bits or 0) - 1)
    new = packet.replace({"ipv4.fragment_offset": offset, "ipv4.more_fragments": not offset})
    return Change(new, f"it is marked as the fragment at byte {8 * offset}", "capture.fragments")


@mutator(lambda packet: packet.bth and packet.ethernet)
def _vlan_tags(packet: DecodedPacket, choices: Choices) -> Change:
    """It has several VLAN tags, which is legal"""
    count, outer = choices.number("tags", 2, 8), choices.pick("tags.type", (EtherType.VLAN, EtherType.QINQ))
    new = _inserted(packet, Ethernet, *[VLAN()] * count).replace({"ethernet.ethertype": outer})
    return Change(new, f"it has {count} more VLAN tags")


@mutator(lambda packet: True)
def _cut(packet: DecodedPacket, choices: Choices) -> Change:
    """The frame is cut, as by a snap length, and nothing is repaired"""
    data, end = bytes(packet), packet.declared_length
    size = choices.number("cut", 0, choices.pick("cut.within", (packet._stack.size, end)) - 1)
    return Change(packet._with_bytes(data[:size]), f"it is cut to {size} of {len(data)} bytes", "capture.cut")


@mutator(lambda packet: packet.link == "ethernet" and not packet.trailer)
def _trailer(packet: DecodedPacket, choices: Choices) -> Change:
    """An FCS or a trailer follows the packet, which is legal"""
    size = choices.pick("trailer", (4, 1, 2, 18))
    data = with_fcs(bytes(packet) + bytes(size)) if size >= WORD else bytes(packet) + b"\xa5" * size
    return Change(decode(data), "an FCS follows it" if size == WORD else f"a trailer of {size} bytes follows it")
