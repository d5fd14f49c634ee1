"""Packet mutators, each of which makes a well-formed packet wrong, or unusual, in one way.

CRCs stay good, unless the mutator is about CRCs. A mutator's docstring is its line in `ibwire fuzz --list`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ibwire.codec.checksums import update_fcs
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.fields import Field, Length, MessageLength
from ibwire.codec.packet import Header, Packet
from ibwire.codec.patcher import update_checksums
from ibwire.codec.registry import SPECS
from ibwire.codec.spec import PlacedHeader
from ibwire.craft.editing import repair_checksums
from ibwire.fuzzing.cases import UNMUTATED, Case, Choices, list_boundary_values
from ibwire.fuzzing.generators import draw_payload, draw_valid_header, is_unconstrained, list_defined_values
from ibwire.headers import AETH, BTH, RETH, VLAN, Ethernet, EtherType, IPv4, IPv6, IPv6Extension
from ibwire.headers.extensions import SINGLE_PACKET_WRITES
from ibwire.headers.operations import MTUS, OPERATIONS, Payload, format_opcode
from ibwire.headers.transport import list_opcode_edges
from ibwire.transport.reassembly import received

_WORD = 4  # bytes
_WRONG_PAYLOAD_SIZES = (0, 4, 1, 7, 9, 16, 8000)
_NEAR_MTU = (-_WORD, -1, 0, 1, _WORD)


class _Mutation(NamedTuple):
    """A mutated packet, a description of the change, and the finding code that `check` must report, if any."""

    packet: Packet
    description: str
    finding: str | None = None


_MutatorFunction = Callable[[DecodedPacket, Choices], _Mutation]


class Mutator(NamedTuple):
    """A function that mutates a packet, a test of whether it applies to a packet, and its line of help."""

    function: _MutatorFunction
    applies: Callable[[DecodedPacket], object]
    doc: str


MUTATORS: dict[str, Mutator] = {}


def mutate_packet(packet: Packet, names: Sequence[str], choices: Choices) -> Case | None:
    """Apply one of the named mutators to a packet. Return None if none of them applies."""
    decoded = received(packet)
    # Picking among all, and moving on to the next that applies, keeps the choice's meaning as the packet shrinks.
    first = choices.pick("mutator", range(len(names)))
    for name in [*names[first:], *names[:first]]:
        if name == UNMUTATED:
            return Case((decoded,))
        if MUTATORS[name].applies(decoded):
            new, description, finding = MUTATORS[name].function(decoded, choices)
            new = new if isinstance(new, DecodedPacket) else decode(bytes(new), decoded.link)
            return Case((new,), name, description, finding)
    return None


def _register(name: str, applies: Callable[[DecodedPacket], object]) -> Callable[[_MutatorFunction], Mutator]:
    return lambda function: MUTATORS.setdefault(name, Mutator(function, applies, function.__doc__ or ""))


def _find_fields(packet: DecodedPacket, wanted: Callable[[Field], object]) -> list[tuple[PlacedHeader, Field]]:
    """Return the wanted fields of the first header that a CRC covers and those after it, or of a pause header."""
    stack = packet._stack
    headers = (
        stack.placed[stack.placed.index(stack.transport_headers[0]) :] if stack.transport_headers else stack.placed[-1:]
    )
    return [(header, field) for header in headers for field in header.spec.fixed if wanted(field)]


def _overwrite_fields(packet: DecodedPacket, *writes: tuple[PlacedHeader, Field, int]) -> DecodedPacket:
    """Return the packet with these field values written in place, and its CRCs updated at their old offsets."""
    data = bytearray(bytes(packet))
    for header, field, value in writes:
        header.bits(field).write(data, value)
    return packet._with_bytes(update_checksums(packet, data))


def _replace_after_bth(packet: DecodedPacket, extensions: Sequence[Header], payload: bytes) -> Packet:
    """Return the packet with new headers and payload after the BTH, and with lengths, pad and CRCs to match."""
    through_bth = packet.headers[: len(packet.headers) - len(_get_extension_headers(packet))]
    return Packet([*through_bth, *extensions]) / payload


def _get_extension_headers(packet: DecodedPacket) -> Sequence[Header]:
    """Return the headers after the BTH, or none if there is no BTH."""
    carriers = packet._stack.transport_headers
    return packet.headers[packet._stack.placed.index(carriers[-1]) + 1 :] if carriers else ()


def _draw_other_value(choices: Choices, label: str, field: Field, value: int, low: int = 0) -> int:
    """Draw any value of a field, from `low` up, except `value`."""
    number = choices.number(label, low, 2 ** (field.form.bits or 0) - 2)
    return number + (number >= value)


def _has_fixed_layout(packet: DecodedPacket) -> bool:
    """Return whether the opcode alone determines the headers, so that a new length cannot change the decoding."""
    opcode = packet["bth.opcode"]
    if packet._stack.upper_headers:
        return False
    return opcode in OPERATIONS and not any(
        edge.heuristics and opcode in edge.when.values() for edge in list_opcode_edges()
    )


def _get_payload_rule(packet: DecodedPacket) -> Payload:
    return OPERATIONS[packet.bth.opcode].payload


def _find_length_fields(packet: DecodedPacket) -> Iterator[tuple[PlacedHeader, Field, Length]]:
    return ((header, *pair) for header in packet._stack.transport_headers for pair in header.spec.with_role(Length))


def _overwrite_lengths(packet: DecodedPacket, *writes: tuple[PlacedHeader, Field, int]) -> DecodedPacket:
    """Write false lengths, with a good CRC where they say the packet ends and, if possible, at its real end."""
    moved = repair_checksums(_overwrite_fields(packet, *writes))
    return repair_checksums(packet._with_bytes(update_checksums(packet, bytearray(bytes(moved)))))


def _compute_length_value(header: PlacedHeader, role: Length, end: int) -> int:
    """Return the smallest value of a length field that covers the bytes up to the offset `end`."""
    return -(-(end - (header.start if role.counts_header else header.stop)) // role.unit)


@_register("length-mismatch", lambda packet: len(list(_find_length_fields(packet))) > 1)
def _falsify_one_length(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """One length field disagrees with another"""
    header, field, role = choices.pick("wrong.field", list(_find_length_fields(packet)))
    correct, least = packet[field.name], _compute_length_value(header, role, packet._stack.transport_headers[-1].stop)
    nearby = choices.pick("wrong.by", (1, -1, _WORD, -_WORD, None))
    value = max(least, correct + nearby) if nearby else _draw_other_value(choices, "wrong.value", field, correct, least)
    new = _overwrite_lengths(packet, (header, field, value))
    return _Mutation(new, f"{field.name} is {value}, not {correct}", "length.mismatch")


@_register("length-short", lambda packet: packet.bth and packet._stack.length_fields)
def _shorten_length(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A length leaves no room for the BTH"""
    framing = [each for each in _find_length_fields(packet) if each[0].length_field in packet._stack.length_fields]
    header, field, role = choices.pick("wrong.field", framing[::-1])
    # An outer length that is merely less than an inner one would be a mismatch.
    stop = packet._stack.transport_headers[-1].stop if header == framing[-1][0] else framing[-1][0].stop
    value = choices.number("wrong.value", 0, _compute_length_value(header, role, stop) - 1)
    new = _overwrite_lengths(packet, (header, field, value))
    return _Mutation(new, f"{field.name} is only {value}", "length.short")


@_register("length-long", lambda packet: packet.bth and packet._stack.length_fields)
def _inflate_lengths(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """All length fields agree, and declare more bytes than the packet has"""
    lengths = list(_find_length_fields(packet))
    room = min((2 ** (field.form.bits or 0) - 1 - packet[field.name]) * role.unit for _, field, role in lengths)
    # Past any FCS or trailer, which would otherwise be read as part of the packet.
    least = len(packet.trailer) // _WORD + 1
    more = _WORD * choices.number("wrong.value", least, max(least, room // _WORD))
    writes = [(header, field, packet[field.name] + more // role.unit) for header, field, role in lengths]
    description = f"its lengths declare {more} bytes too many"
    return _Mutation(_overwrite_lengths(packet, *writes), description, "length.long" if packet.lrh else "capture.cut")


def _has_removable_header(packet: DecodedPacket) -> bool:
    return _has_fixed_layout(packet) and any(header._spec.size for header in _get_extension_headers(packet))


@_register("missing-header", _has_removable_header)
def _remove_header(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A header that the opcode requires is removed, and so is the payload, which could pass for it"""
    extensions = _get_extension_headers(packet)
    removed = choices.pick("missing", [header for header in extensions if header._spec.size])
    kept = [header for header in extensions if header is not removed]
    return _Mutation(_replace_after_bth(packet, kept, b""), f"it has no {type(removed).__name__}", "header.missing")


@_register("partial-header", _has_removable_header)
def _truncate_extension_headers(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The packet ends inside the headers after its BTH, with lengths and CRCs to match"""
    data = bytes(packet)[packet._stack.transport_headers[-1].stop : packet._stack.size]
    size = _WORD * choices.number("partial", 0, (len(data) - 1) // _WORD)
    description = f"only {size} of the {len(data)} bytes of its extension headers are there"
    return _Mutation(_replace_after_bth(packet, [], data[:size]), description, "header.missing")


@_register("extra-header", _has_fixed_layout)
def _insert_header(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A header that the opcode does not allow comes before the payload"""
    specs = list(dict.fromkeys(spec for edge in list_opcode_edges() for spec in edge.chain if spec.size))
    extra = draw_valid_header(choices, choices.pick("extra", specs).cls, {})
    payload = bytes(extra) + packet.payload
    new = packet.replace({"reth.dma_length": packet.reth.dma_length} if packet.reth else {}, payload=payload)
    is_whole = packet.bth.opcode in SINGLE_PACKET_WRITES
    is_legal_size = len(payload) in _get_payload_rule(packet).sizes
    finding = "payload.size" if not is_legal_size else "reth.length" if is_whole else None
    return _Mutation(new, f"it has a stray {type(extra).__name__}", finding)


@_register("payload-size", _has_fixed_layout)
def _resize_payload(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The payload has a size that the opcode, or the MTU, does not allow"""
    rule, mtu = _get_payload_rule(packet), choices.mtu
    edges = [each + offset for each in ([*MTUS, *[mtu] * len(MTUS)] if mtu else MTUS) for offset in _NEAR_MTU]
    size = choices.pick("wrong.size", [size for size in (*_WRONG_PAYLOAD_SIZES, *edges) if not rule.allows(size, mtu)])
    new = packet.replace(payload=draw_payload(choices, size, "wrong"))
    if size in rule.sizes:
        return _Mutation(new, f"it has {size} bytes of payload, but the MTU is {mtu}")
    return _Mutation(new, f"it has {size} bytes of payload, but takes {rule.words}", "payload.size")


@_register(
    "dma-length",
    lambda packet: _has_fixed_layout(packet) and packet.reth and _get_payload_rule(packet) is not Payload.NONE,
)
def _falsify_dma_length(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A WRITE's DMA length disagrees with its payload"""
    size, field = len(packet.payload), RETH._spec.fields["dma_length"]
    is_whole = packet.bth.opcode in SINGLE_PACKET_WRITES
    value = (
        _draw_other_value(choices, "wrong.value", field, size) if is_whole else choices.number("wrong.value", 0, size)
    )
    description = f"{field.name} is {value}, with {size} bytes of payload"
    return _Mutation(packet.replace({field.name: value}), description, "reth.length")


@_register("pad-count", _has_fixed_layout)
def _falsify_pad_count(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The pad count is not the pad's size"""
    count = _draw_other_value(choices, "wrong.value", BTH._spec.fields["pad_count"], len(packet.pad))
    finding = "pad.bad" if count > len(packet.payload + packet.pad) else None
    new = packet.replace({"bth.pad_count": count})
    return _Mutation(new, f"bth.pad_count is {count}, not {len(packet.pad)}", finding)


@_register("pad-length", lambda packet: _has_fixed_layout(packet) and not packet.lrh)
def _resize_pad(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The pad does not round the payload up to a word"""
    size = _draw_other_value(choices, "wrong.value", BTH._spec.fields["pad_count"], len(packet.pad))
    return _Mutation(packet.replace(pad=bytes(size)), f"it has {size} bytes of pad, not {len(packet.pad)}", "pad.bad")


@_register("pad-bytes", lambda packet: packet.pad)
def _fill_pad(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The pad is not zeros, which is legal"""
    pad = bytes([choices.number("pad", 1, 255)]) * len(packet.pad)
    return _Mutation(packet.replace(pad=pad), "its pad is not zeros")


def _is_data_field(field: Field) -> bool:
    """Return whether a field has several bits, and any value in it leaves the packet's layout unchanged."""
    selects_next_header = any(field.attribute in edge.when for edge in SPECS[field.group].edges)
    takes_any_value = is_unconstrained(field) or isinstance(field.role, MessageLength)
    return takes_any_value and not selects_next_header and field.form.bits != 1


def _pick_field(
    packet: DecodedPacket, choices: Choices, label: str, wanted: Callable[[Field], object]
) -> tuple[PlacedHeader, Field]:
    """Pick a field. Those of the BTH and the headers after it are picked five times as often."""
    fields, start = _find_fields(packet, wanted), packet._stack.transport_headers[-1].start if packet.bth else 0
    return choices.pick(label, fields[::-1] + [each for each in fields if each[0].start >= start] * 4)


@_register("boundary", lambda packet: _find_fields(packet, _is_data_field))
def _set_boundary_value(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A field has its least or greatest value, one next to those, or one at its sign bit"""
    header, field = _pick_field(packet, choices, "boundary.field", _is_data_field)
    value = choices.pick("boundary.value", list_boundary_values(0, header.bits(field).mask))
    return _Mutation(_overwrite_fields(packet, (header, field, value)), f"{field.name} is {value:#x}")


def _is_reserved(field: Field) -> bool:
    return field.attribute.startswith("reserved")


@_register("reserved-bits", lambda packet: _find_fields(packet, _is_reserved))
def _set_reserved_bits(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """Reserved bits are set, which a receiver must ignore"""
    header, field = _pick_field(packet, choices, "reserved.field", _is_reserved)
    # Often all ones, which shows any one bit that is not ignored.
    mask = header.bits(field).mask
    value = min(mask, choices.number("reserved.value", 1, 2 * mask))
    return _Mutation(_overwrite_fields(packet, (header, field, value)), f"{field.name} is {value:#x}")


def _has_reserved_values(field: Field) -> bool:
    return field.attribute != "opcode" and is_unconstrained(field) and bool(list_defined_values(field))


@_register("reserved-value", lambda packet: _find_fields(packet, _has_reserved_values))
def _set_reserved_value(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A field has a value with no meaning, such as a reserved syndrome"""
    header, field = choices.pick("reserved.field", _find_fields(packet, _has_reserved_values))
    defined = list_defined_values(field) or []
    reserved = [each for each in range(header.bits(field).mask + 1) if each not in defined]
    value = choices.pick("reserved.value", reserved)
    is_checked = header.spec.closed or (header.spec.cls is AETH and not packet.dceth)
    finding = f"{field.group}.reserved" if is_checked else None
    return _Mutation(_overwrite_fields(packet, (header, field, value)), f"{field.name} is {value:#x}", finding)


@_register("version", lambda packet: packet.bth)
def _falsify_version(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """A version field is wrong"""
    headers = [each for each in packet._stack.transport_headers[::-1] if "version" in each.spec.fields]
    # A raw IP frame is recognised by its version, and would not be decoded at all.
    header = choices.pick("wrong.field", [each for each in headers if each.start or packet.link != "ip"])
    field = header.spec.fields["version"]
    value = _draw_other_value(choices, "wrong.value", field, field.default)
    return _Mutation(_overwrite_fields(packet, (header, field, value)), f"{field.name} is {value}", "version.bad")


@_register("unknown-opcode", lambda packet: packet.bth)
def _set_unknown_opcode(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The opcode is undefined, or a vendor's"""
    defined = {edge.when.get("opcode") for edge in BTH._spec.edges}
    opcode = choices.pick("unknown", [each for each in range(256) if each not in defined])
    return _Mutation(packet.replace({"bth.opcode": opcode}), f"its opcode is {format_opcode(opcode)}", "opcode.unknown")


@_register("bit-flip", lambda packet: packet.bth)
def _flip_bit(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """One bit in or after the BTH is flipped, and the CRCs are updated"""
    start, data = packet._stack.transport_headers[-1].start, bytearray(bytes(packet))
    end = min(packet._stack.size + 8, packet._measure_extents().payload_end)
    at, bit = divmod(choices.number("flip", 8 * start, 8 * end - 1), 8)
    data[at] ^= 0x80 >> bit
    return _Mutation(packet._with_bytes(update_checksums(packet, data)), f"bit {bit} of byte {at} is flipped")


@_register(
    "bad-crc", lambda packet: packet._stack.crcs and all(plan.start is not None for plan in packet._stack.crcs.values())
)
def _corrupt_crc(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The ICRC, VCRC or LPCRC is wrong"""
    crc = choices.pick("crc", [plan.crc for plan in packet._stack.crcs.values()])
    correct = packet[f"{crc.name}.value"]
    swapped = packet[f"{crc.name}.wire"]
    wrong = [correct ^ 1 << choices.number("crc.bit", 0, 8 * crc.size - 1), *({0, swapped} - {correct})]
    value = choices.pick("crc.how", wrong)
    description = f"its {crc.name} is {value:#x}, not {correct:#x}"
    return _Mutation(packet.replace({crc.name: value}), description, f"{crc.name}.bad")


def _is_over_ipv4(packet: DecodedPacket) -> bool:
    return any(header.spec.cls is IPv4 for header in packet._stack.transport_headers)


@_register("bad-checksum", _is_over_ipv4)
def _corrupt_ip_checksum(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The IPv4 header checksum is wrong"""
    value = packet.ipv4.checksum ^ 1 << choices.number("checksum.bit", 0, 15)
    return _Mutation(packet.replace({"ipv4.checksum": value}), f"ipv4.checksum is {value:#06x}", "checksum.bad")


def _is_over_ip(packet: DecodedPacket) -> bool:
    return any(header.spec.cls in (IPv4, IPv6) for header in packet._stack.transport_headers)


def _insert_after(packet: DecodedPacket, after: type[Header], *more: Header) -> Packet:
    headers = packet.headers
    at = 1 + max(position for position, header in enumerate(headers) if isinstance(header, after))
    return (Packet([*headers[:at], *more, *headers[at:]]) / packet.payload).replace(trailer=packet.trailer)


@_register("ip-options", _is_over_ip)
def _add_ip_options(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """IPv4 has options, or IPv6 an extension header, so the BTH is not at its usual place"""
    count = choices.number("options", 1, 10)
    if _is_over_ipv4(packet):
        new = packet.replace({"ipv4.options": b"\1" * _WORD * count})
    else:
        new = _insert_after(packet, IPv6, IPv6Extension(data=bytes(8 * count - 2)))
    return _Mutation(new, f"it has {len(bytes(new)) - packet.captured_length} bytes of IP options", "ip.options")


@_register("ip-header-length", _is_over_ipv4)
def _falsify_ip_header_length(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The IPv4 header length is wrong"""
    ((header, field),) = _find_fields(packet, lambda field: field is IPv4._spec.fields["ihl"])
    value = _draw_other_value(choices, "wrong.value", field, packet.ipv4.ihl)
    finding = "length.short" if _WORD * value < IPv4._spec.size else None
    new = repair_checksums(_overwrite_fields(packet, (header, field, value)))
    return _Mutation(new, f"{field.name} is {value}", finding)


@_register("fragment", _is_over_ipv4)
def _mark_as_fragment(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The IPv4 header says that the packet is a fragment"""
    offset = choices.number("fragment", 0, 2 ** (IPv4._spec.fields["fragment_offset"].form.bits or 0) - 1)
    new = packet.replace({"ipv4.fragment_offset": offset, "ipv4.more_fragments": not offset})
    return _Mutation(new, f"it is marked as the fragment at byte {8 * offset}", "capture.fragments")


@_register("vlan-tags", lambda packet: packet.bth and packet.ethernet)
def _add_vlan_tags(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """It has several VLAN tags, which is legal"""
    count, outer = choices.number("tags", 2, 8), choices.pick("tags.type", (EtherType.VLAN, EtherType.QINQ))
    new = _insert_after(packet, Ethernet, *[VLAN()] * count).replace({"ethernet.ethertype": outer})
    return _Mutation(new, f"it has {count} more VLAN tags")


@_register("cut", lambda packet: True)
def _truncate_frame(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """The frame is cut, as by a snap length, and nothing is repaired"""
    data, end = bytes(packet), packet.declared_length
    size = choices.number("cut", 0, choices.pick("cut.within", (packet._stack.size, end)) - 1)
    return _Mutation(packet._with_bytes(data[:size]), f"it is cut to {size} of {len(data)} bytes", "capture.cut")


@_register("trailer", lambda packet: packet.link == "ethernet" and not packet.trailer)
def _add_trailer(packet: DecodedPacket, choices: Choices) -> _Mutation:
    """An FCS or a trailer follows the packet, which is legal"""
    size = choices.pick("trailer", (4, 1, 2, 18))
    data = update_fcs(bytes(packet) + bytes(size)) if size >= _WORD else bytes(packet) + b"\xa5" * size
    return _Mutation(decode(data), "an FCS follows it" if size == _WORD else f"a trailer of {size} bytes follows it")
