"""What a mutator is, and the ways in which it may change a packet."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header, Packet
from ibwire.codec.patcher import resealed
from ibwire.codec.places import Placed
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.choices import Choices

WORD = 4


class Change(NamedTuple):
    packet: Packet
    description: str
    finding: str | None = None


class Mutator(NamedTuple):
    change: Callable[[DecodedPacket, Choices], Change]
    applies: Callable[[DecodedPacket], object]
    doc: str


MUTATORS: dict[str, Mutator] = {}


def mutated(packet: DecodedPacket, name: str, choices: Choices) -> Case:
    new, description, finding = MUTATORS[name].change(packet, choices)
    return Case(
        (new if isinstance(new, DecodedPacket) else decode(bytes(new), packet.link),), name, description, finding
    )


Changer = Callable[[DecodedPacket, Choices], Change]


def mutator(applies: Callable[[DecodedPacket], object]) -> Callable[[Changer], Changer]:
    def enter(change: Changer) -> Changer:
        MUTATORS[change.__name__.strip("_").replace("_", "-")] = Mutator(change, applies, change.__doc__ or "")
        return change

    return enter


def _subject(packet: DecodedPacket) -> Sequence[Placed]:
    """The headers from the first that a CRC covers on; of a pause frame, its own."""
    stack = packet._stack
    return stack.placed[stack.placed.index(stack.carriers[0]) :] if stack.carriers else stack.placed[-1:]


def fields_of(packet: DecodedPacket, wanted: Callable[[Field], object]) -> list[tuple[Placed, Field]]:
    return [(placed, member) for placed in _subject(packet) for member in placed.spec.fixed if wanted(member)]


def written(packet: DecodedPacket, *writes: tuple[Placed, Field, int]) -> DecodedPacket:
    """With other bits in place, and the CRCs made good where they were."""
    data = bytearray(bytes(packet))
    for placed, member, value in writes:
        placed.bits(member).write(data, value)
    return packet._with_bytes(resealed(packet, data))


def restacked(packet: DecodedPacket, extensions: Sequence[Header], payload: bytes, **parts: bytes) -> Packet:
    """With something else after the BTH, and all lengths, the pad and the CRCs to match."""
    through_bth = packet.headers[: len(packet.headers) - len(extensions_of(packet))]
    return (Packet([*through_bth, *extensions]) / payload).replace(**parts)


def extensions_of(packet: DecodedPacket) -> Sequence[Header]:
    """Empty if there is no BTH."""
    carriers = packet._stack.carriers
    return packet.headers[packet._stack.placed.index(carriers[-1]) + 1 :] if carriers else ()


def other_value(choices: Choices, label: str, member: Field, value: int, low: int = 0) -> int:
    """Any value from `low` up but this one."""
    number = choices.number(label, low, 2 ** (member.form.bits or 0) - 2)
    return number + (number >= value)
