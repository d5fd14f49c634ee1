"""How two packets differ, field by field, and what is left out of that."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.stack import Stack
from ibwire.errors import UnknownNameError
from ibwire.registry import catalogue
from ibwire.registry.crcs import Verdict
from ibwire.registry.fields import Entry, Field, View
from ibwire.registry.header import Header
from ibwire.registry.roles import Checksum, NextHeader
from ibwire.registry.spec import Spec

ORDER = "order"
_RUN = "run"
_OPAQUE = ("payload", "pad", "trailer")


class Change(NamedTuple):
    """A field, part, CRC or whole header that differs. A value is None on the side that lacks it."""

    name: str
    # How many headers of the same kind lie inside this one: 0, except in a tunnel.
    depth: int
    a: Any
    b: Any


def ignored_names(words: Iterable[str]) -> frozenset[str]:
    """The names of the changes that these words leave out."""
    return frozenset(name for word in words for name in _meant_by(word))


def _meant_by(word: str) -> Iterator[str]:
    if word == _RUN:
        yield from (entry.name for entry in catalogue.entries() if isinstance(entry, Field) and entry.per_run)
    elif word in _OPAQUE:
        yield f"{word}.data"
    elif word == ORDER or word in catalogue.CRCS:
        yield word
    else:
        try:
            things = catalogue.lookup(word)
        except UnknownNameError as error:
            words = [_RUN, ORDER, *_OPAQUE, *catalogue.CRCS]
            hint = catalogue.no_such("field", word, words)
            raise UnknownNameError(hint if hint.endswith("?") and "." not in word else str(error)) from None
        for thing in things:
            yield from _names_of(thing)


def _names_of(thing: Entry | Spec) -> list[str]:
    if isinstance(thing, Spec):
        return [thing.name, *(member.name for member in thing.fields.values())]
    if isinstance(thing, View):
        return [f"{thing.group}.{attribute}" for attribute in thing.reads]
    return [thing.group if thing.group in catalogue.CRCS else thing.name.removesuffix("_status")]


def changes(a: DecodedPacket, b: DecodedPacket, ignored: frozenset[str]) -> list[Change]:
    found = [*_header_changes(a, b), *_part_changes(a, b)]
    found += _verdict_changes(a, b, alone=not found)
    unsaid = _announcing(a._stack, ignored) | _announcing(b._stack, ignored)
    return [change for change in found if change.name not in ignored and change[:2] not in unsaid]


def _places(stack: Stack) -> list[tuple[str, int]]:
    """Each header's name and depth. Counting from the inside pairs a packet with its copy in a tunnel."""
    names = [placed.spec.name for placed in stack.placed]
    return [(name, names[at + 1 :].count(name)) for at, name in enumerate(names)]


def _announcing(stack: Stack, ignored: frozenset[str]) -> set[tuple[str, int]]:
    """The fields that only say that an ignored header follows."""
    return {
        (member.name, _places(stack)[at][1])
        for at, following in enumerate(stack.placed[1:])
        if following.spec.name in ignored
        for member, _ in stack.placed[at].spec.with_role(NextHeader)
    }


def _header_changes(a: DecodedPacket, b: DecodedPacket) -> Iterator[Change]:
    in_a, in_b = (dict(zip(_places(packet._stack), packet.headers, strict=True)) for packet in (a, b))
    for place in in_a | in_b:
        one, other = in_a.get(place), in_b.get(place)
        if one is None or other is None:
            yield Change(*place, one, other)
        elif one != other:
            yield from _field_changes(one, other, place[1])


def _field_changes(a: Header, b: Header, depth: int) -> Iterator[Change]:
    for member, one, other in zip(a._spec.fields.values(), a._values, b._values, strict=True):
        if one != other and not isinstance(member.role, Checksum):
            yield Change(member.name, depth, member.value(one), member.value(other))


def parts(packet: DecodedPacket) -> dict[str, Any]:
    """All that is compared besides headers and verdicts."""
    return {
        "payload.length": packet.payload_length,
        "payload.data": packet.payload,
        "pad.data": packet.pad,
        "trailer.data": packet.trailer,
        "frame.link": packet.link,
        "frame.wire_length": packet.wire_length,
        "frame.captured_length": len(bytes(packet)),
    }


def _part_changes(a: DecodedPacket, b: DecodedPacket) -> Iterator[Change]:
    is_cut = any(len(bytes(packet)) < packet.wire_length for packet in (a, b))
    for (name, one), other in zip(parts(a).items(), parts(b).values(), strict=True):
        if one == other:
            continue
        match name:
            # Sizes and links are news only where the headers and bytes cannot show them.
            case "frame.wire_length" | "frame.captured_length" if not is_cut:
                continue
            case "frame.link" if a.headers or b.headers:
                continue
            case "payload.data" if one.startswith(other) or other.startswith(one):
                continue
        yield Change(name, 0, one, other)


def verdicts(packet: DecodedPacket) -> Iterator[tuple[tuple[str, int], Verdict]]:
    """Each checksum and CRC, by name and depth."""
    stack = packet._stack
    for at, seal in enumerate(stack.sums, 1):
        depth = [inner.name for inner in stack.sums[at:]].count(seal.name)
        name = tuple(stack.placed[seal.position].spec.fields.values())[seal.index].name
        yield (name, depth), seal.verdict(bytes(packet))
    for name in stack.crcs:
        yield (name, 0), getattr(packet, name)


def _verdict_changes(a: DecodedPacket, b: DecodedPacket, *, alone: bool) -> Iterator[Change]:
    """A value follows from what it covers, so it matters only if it is not good and nothing else differs."""
    in_b = dict(verdicts(b))
    for place, one in verdicts(a):
        # Without a counterpart its header has none either, and that is the change.
        other = in_b.get(place, one)
        if one.status != other.status or (alone and one.status != "good" and one.value != other.value):
            yield Change(*place, one, other)
