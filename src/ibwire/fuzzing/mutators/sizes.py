"""Mutators of lengths, of which headers there are, of the payload's size and of the pad."""

from collections.abc import Iterator

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field
from ibwire.codec.patcher import resealed
from ibwire.codec.places import Placed
from ibwire.codec.roles import Length
from ibwire.craft.assignments import repair
from ibwire.fuzzing.choices import Choices
from ibwire.fuzzing.generators import payload_of, valid_header
from ibwire.fuzzing.mutators.tools import WORD, Change, extensions_of, mutator, other_value, restacked, written
from ibwire.headers import BTH, RETH
from ibwire.headers.extensions import WHOLE_WRITES
from ibwire.headers.operations import MTUS, OPERATIONS, Payload
from ibwire.headers.transport import announced_edges

_WRONG_SIZES = (0, 4, 1, 7, 9, 16, 252, 255, 257, 260, 1020, MTUS[-1] + 1, MTUS[-1] + 4, 8000)


def _is_certain(packet: DecodedPacket) -> bool:
    """Its opcode alone says which headers it has. Of the rest, another length may give another reading."""
    opcode = packet["bth.opcode"]
    if packet._stack.cargo:
        return False
    return opcode in OPERATIONS and not any(edge.clues and opcode in edge.when.values() for edge in announced_edges())


def _allowed(packet: DecodedPacket) -> Payload:
    return OPERATIONS[packet.bth.opcode].payload


def _lengths(packet: DecodedPacket) -> Iterator[tuple[Placed, Field, Length]]:
    return ((placed, *pair) for placed in packet._stack.carriers for pair in placed.spec.with_role(Length))


def _lying(packet: DecodedPacket, *writes: tuple[Placed, Field, int]) -> DecodedPacket:
    """With a good CRC where the false length puts it, and where it can also be, one at the packet's real end."""
    moved = repair(written(packet, *writes))
    return repair(packet._with_bytes(resealed(packet, bytearray(bytes(moved)))))


def _reaching(placed: Placed, role: Length, end: int) -> int:
    """The least value with which a length reaches `end`."""
    return -(-(end - (placed.start if role.counts_header else placed.stop)) // role.unit)


@mutator(lambda packet: len(list(_lengths(packet))) > 1)
def _length_mismatch(packet: DecodedPacket, choices: Choices) -> Change:
    """One of two lengths lies"""
    placed, member, role = choices.pick("lie.field", list(_lengths(packet)))
    right, least = packet[member.name], _reaching(placed, role, packet._stack.carriers[-1].stop)
    nearby = choices.pick("lie.by", (1, -1, WORD, -WORD, None))
    value = max(least, right + nearby) if nearby else other_value(choices, "lie.value", member, right, least)
    return Change(_lying(packet, (placed, member, value)), f"{member.name} is {value}, not {right}", "length.mismatch")


@mutator(lambda packet: packet.bth and packet._stack.bounds)
def _length_short(packet: DecodedPacket, choices: Choices) -> Change:
    """A length leaves no room for the BTH"""
    framing = [each for each in _lengths(packet) if each[0].bound in packet._stack.bounds]
    placed, member, role = choices.pick("lie.field", framing[::-1])
    # An outer length that is merely less than an inner one would be a mismatch.
    stop = packet._stack.carriers[-1].stop if placed == framing[-1][0] else framing[-1][0].stop
    value = choices.number("lie.value", 0, _reaching(placed, role, stop) - 1)
    return Change(_lying(packet, (placed, member, value)), f"{member.name} is only {value}", "length.short")


@mutator(lambda packet: packet.bth and packet._stack.bounds)
def _length_long(packet: DecodedPacket, choices: Choices) -> Change:
    """All the lengths agree, on more than there is"""
    lengths = list(_lengths(packet))
    room = min((2 ** (member.form.bits or 0) - 1 - packet[member.name]) * role.unit for _, member, role in lengths)
    # Past any FCS or trailer, which would else be read as part of the packet.
    least = len(packet.trailer) // WORD + 1
    more = WORD * choices.number("lie.value", least, max(least, room // WORD))
    writes = [(placed, member, packet[member.name] + more // role.unit) for placed, member, role in lengths]
    description = f"its lengths declare {more} bytes too many"
    return Change(_lying(packet, *writes), description, "length.long" if packet.lrh else "capture.cut")


def _lacks(packet: DecodedPacket) -> bool:
    return _is_certain(packet) and any(header._spec.size for header in extensions_of(packet))


@mutator(_lacks)
def _missing_header(packet: DecodedPacket, choices: Choices) -> Change:
    """A header that the opcode calls for is left out, with the payload that could pass for it"""
    extensions = extensions_of(packet)
    gone = choices.pick("missing", [header for header in extensions if header._spec.size])
    kept = [header for header in extensions if header is not gone]
    return Change(restacked(packet, kept, b""), f"it has no {type(gone).__name__}", "header.missing")


@mutator(_lacks)
def _partial_header(packet: DecodedPacket, choices: Choices) -> Change:
    """The packet ends inside the headers after its BTH, with lengths and CRCs to match"""
    data = bytes(packet)[packet._stack.carriers[-1].stop : packet._stack.size]
    size = WORD * choices.number("partial", 0, (len(data) - 1) // WORD)
    description = f"only {size} of the {len(data)} bytes of its extension headers are there"
    return Change(restacked(packet, [], data[:size]), description, "header.missing")


@mutator(_is_certain)
def _extra_header(packet: DecodedPacket, choices: Choices) -> Change:
    """A header that the opcode does not call for comes before the payload"""
    specs = list(dict.fromkeys(spec for edge in announced_edges() for spec in edge.chain if spec.size))
    extra = valid_header(choices, choices.pick("extra", specs).cls, {})
    payload = bytes(extra) + packet.payload
    new = packet.replace({"reth.dma_length": packet.reth.dma_length} if packet.reth else {}, payload=payload)
    is_whole = packet.bth.opcode in WHOLE_WRITES
    finding = "payload.size" if len(payload) not in _allowed(packet).sizes else "reth.length" if is_whole else None
    return Change(new, f"it has a stray {type(extra).__name__}", finding)


@mutator(_is_certain)
def _payload_size(packet: DecodedPacket, choices: Choices) -> Change:
    """The payload has a size that the opcode does not allow"""
    size = choices.pick("wrong.size", [size for size in _WRONG_SIZES if size not in _allowed(packet).sizes])
    description = f"it has {size} bytes of payload, but takes {_allowed(packet).words}"
    return Change(packet.replace(payload=payload_of(choices, size, "wrong")), description, "payload.size")


@mutator(lambda packet: _is_certain(packet) and packet.reth and _allowed(packet) is not Payload.NONE)
def _dma_length(packet: DecodedPacket, choices: Choices) -> Change:
    """A WRITE's RETH lies about its size"""
    size, member = len(packet.payload), RETH._spec.fields["dma_length"]
    is_whole = packet.bth.opcode in WHOLE_WRITES
    value = other_value(choices, "lie.value", member, size) if is_whole else choices.number("lie.value", 0, size)
    return Change(
        packet.replace({member.name: value}), f"{member.name} is {value}, with {size} bytes of payload", "reth.length"
    )


@mutator(_is_certain)
def _pad_count(packet: DecodedPacket, choices: Choices) -> Change:
    """The pad count is not the pad's size"""
    count = other_value(choices, "lie.value", BTH._spec.fields["pad_count"], len(packet.pad))
    finding = "pad.bad" if count > len(packet.payload + packet.pad) else None
    return Change(packet.replace({"bth.pad_count": count}), f"bth.pad_count is {count}, not {len(packet.pad)}", finding)


@mutator(lambda packet: _is_certain(packet) and not packet.lrh)
def _pad_length(packet: DecodedPacket, choices: Choices) -> Change:
    """The pad does not round the payload up to a word"""
    size = other_value(choices, "lie.value", BTH._spec.fields["pad_count"], len(packet.pad))
    return Change(packet.replace(pad=bytes(size)), f"it has {size} bytes of pad, not {len(packet.pad)}", "pad.bad")


@mutator(lambda packet: packet.pad)
def _pad_bytes(packet: DecodedPacket, choices: Choices) -> Change:
    """The pad is not zeros, which is legal"""
    return Change(packet.replace(pad=bytes([choices.number("pad", 1, 255)]) * len(packet.pad)), "its pad is not zeros")
