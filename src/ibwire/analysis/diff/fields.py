"""Comparing two packets field by field."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ibwire.analysis.diff.ignoring import Ignored, mask_cut_header, mask_headers
from ibwire.codec.crcs import Verdict
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.patcher import has_good_fcs
from ibwire.codec.roles import NextHeader
from ibwire.codec.stack import Stack


class Change(NamedTuple):
    """A field, part, CRC or whole header that differs. A value is None on the side that lacks it."""

    name: str
    # How many headers of the same kind lie inside this one: 0, except in a tunnel.
    depth: int
    a: Any
    b: Any
    # A per-run value need not be equal, but this one does not correspond as it does in the other packets.
    per_run: bool = False
    # The value in B that would correspond. None if no other packet shows it.
    expected: Any = None


def compare_packets(a: DecodedPacket, b: DecodedPacket, ignored: Ignored) -> list[Change]:
    """Return the changes from `a` to `b` that are not ignored."""
    found = [*_compare_headers(a, b, ignored), *_compare_parts(a, b, ignored)]
    # A checksum follows from what it covers, ignored or not, so its value matters only if all else is equal.
    may_be_ignored = bool(ignored.names) and is_cut(a)
    by_value = not found and not may_be_ignored and mask_headers(a, Ignored()) == mask_headers(b, Ignored())
    found += _compare_verdicts(a, b, by_value=by_value)
    announcing = _find_next_header_fields(a._stack, ignored) | _find_next_header_fields(b._stack, ignored)
    return [change for change in found if change.name not in ignored.names and change[:2] not in announcing]


def is_cut(packet: DecodedPacket) -> bool:
    """Return whether the snap length took part of the packet."""
    return packet.stop is not None and packet.stop.limit == "snaplen"


def header_depths(stack: Stack) -> list[tuple[str, int]]:
    """Return each header's name and depth. Counting from the inside pairs a packet with its copy in a tunnel."""
    names = [placed.spec.name for placed in stack.placed]
    return [(name, names[at + 1 :].count(name)) for at, name in enumerate(names)]


def _find_next_header_fields(stack: Stack, ignored: Ignored) -> set[tuple[str, int]]:
    """Return the fields that only say that an ignored header follows."""
    return {
        (member.name, header_depths(stack)[at][1])
        for at, following in enumerate(stack.placed[1:])
        if following.spec.name in ignored.names
        for member, _ in stack.placed[at].spec.with_role(NextHeader)
    }


def _compare_headers(a: DecodedPacket, b: DecodedPacket, ignored: Ignored) -> Iterator[Change]:
    in_a, in_b = ({place: at for at, place in enumerate(header_depths(packet._stack))} for packet in (a, b))
    masked_a, masked_b = mask_headers(a, ignored), mask_headers(b, ignored)
    for place in in_a | in_b:
        i, j = in_a.get(place), in_b.get(place)
        if i is None:
            if not _is_past_cut(a, b, in_b[place]):
                yield Change(*place, None, b.headers[in_b[place]])
        elif j is None:
            if not _is_past_cut(b, a, i):
                yield Change(*place, a.headers[i], None)
        elif (one := a.headers[i]) != (other := b.headers[j]):
            for member, raw_a, raw_b in zip(one._spec.fields.values(), one._values, other._values, strict=True):
                if raw_a != raw_b:
                    bits_a, bits_b = a._stack.placed[i].bits(member), b._stack.placed[j].bits(member)
                    if bits_a.mask != bits_b.mask or bits_a.read(masked_a) != bits_b.read(masked_b):
                        yield Change(member.name, place[1], member.value(raw_a), member.value(raw_b))


def _is_past_cut(packet: DecodedPacket, other: DecodedPacket, position: int) -> bool:
    """Return whether `packet` lacks the header at this position in `other` only because of the snap length."""
    blocked = packet._blocked
    return bool(blocked and is_cut(packet) and any(p.spec is blocked.spec for p in other._stack.placed[: position + 1]))


def packet_parts(packet: DecodedPacket, ignored: Ignored) -> dict[str, Any]:
    """Return all that is compared besides headers and verdicts, by name."""
    trailer = packet.trailer
    if trailer and is_cut(packet):
        # These bytes are the start of a header, or of a CRC, which cannot be checked.
        trailer = mask_cut_header(packet._blocked.spec, trailer, ignored) if packet._blocked else b""
    elif trailer and has_good_fcs(packet):
        # A good FCS follows from the rest of the frame.
        trailer = trailer[:-4] + bytes(4)
    return {
        "payload.length": packet.payload_length,
        "payload.data": packet.payload,
        "pad.data": packet.pad,
        "trailer.data": trailer,
        "frame.link": packet.link,
        "frame.wire_length": packet.wire_length,
        "frame.captured_length": len(bytes(packet)),
    }


def _compare_parts(a: DecodedPacket, b: DecodedPacket, ignored: Ignored) -> Iterator[Change]:
    either_is_short = any(len(bytes(packet)) < packet.wire_length for packet in (a, b))
    cut_headers = [packet._blocked.spec if packet._blocked and is_cut(packet) else None for packet in (a, b)]
    for (name, one), other in zip(packet_parts(a, ignored).items(), packet_parts(b, ignored).values(), strict=True):
        if one == other:
            continue
        is_prefix = isinstance(one, bytes) and (one.startswith(other) or other.startswith(one))
        match name:
            # Sizes and links are reported only where the headers and bytes cannot show them.
            case "frame.wire_length" | "frame.captured_length" if not either_is_short:
                continue
            case "frame.link" if a.headers or b.headers:
                continue
            case "payload.data" if is_prefix:
                continue
            # What was not captured is not known to differ.
            case "pad.data" | "trailer.data" if is_prefix and either_is_short:
                continue
            case "payload.length" | "trailer.data" if cut_headers[0] is not cut_headers[1]:
                continue
        yield Change(name, 0, *((a.trailer, b.trailer) if name == "trailer.data" else (one, other)))


def packet_verdicts(packet: DecodedPacket) -> Iterator[tuple[tuple[str, int], Verdict]]:
    """Yield the verdict on each checksum and CRC, with its name and depth."""
    stack = packet._stack
    for at, seal in enumerate(stack.sums, 1):
        depth = [inner.name for inner in stack.sums[at:]].count(seal.name)
        name = tuple(stack.placed[seal.position].spec.fields.values())[seal.index].name
        yield (name, depth), seal.verdict(bytes(packet))
    for name in stack.crcs:
        yield (name, 0), getattr(packet, name)


def _compare_verdicts(a: DecodedPacket, b: DecodedPacket, *, by_value: bool) -> Iterator[Change]:
    in_b = dict(packet_verdicts(b))
    for place, one in packet_verdicts(a):
        # Without a counterpart its header has none either, and that is the change.
        other = in_b.get(place, one)
        if one.status != other.status or (by_value and one.status != "good" and one.value != other.value):
            yield Change(*place, one, other)
