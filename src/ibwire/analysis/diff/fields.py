"""Comparison of two packets field by field, without what `--ignore` names."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ibwire.codec import registry
from ibwire.codec.checksums import Verdict
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Checksum, Field, NextHeader, View
from ibwire.codec.forms import Unsigned
from ibwire.codec.patcher import has_good_fcs
from ibwire.codec.spec import PlacedHeader, Spec
from ibwire.codec.stack import Stack
from ibwire.errors import UnknownNameError

ORDER = "order"
_RUN = "run"
_PARTS = ("payload", "pad", "trailer")


class Ignored(NamedTuple):
    """What `--ignore` leaves out of a comparison."""

    # Fields, headers, parts and CRCs whose values need not be equal.
    names: frozenset[str] = frozenset()
    # Those of `names` that only `run` put there. They must still correspond between the captures.
    per_run: frozenset[str] = frozenset()
    # Derived fields, each of which stands for some bits of other fields.
    views: tuple[View, ...] = ()


def parse_ignored(words: Iterable[str]) -> Ignored:
    """Return what the arguments of `--ignore` name. An unknown word raises `UnknownNameError`."""
    words = list(words)
    named = [each for word in words if word != _RUN for each in _resolve(word)]
    names = frozenset(each for each in named if isinstance(each, str))
    per_run = set()
    if _RUN in words:
        per_run = {
            "aeth.msn",
            *(each.name for each in registry.iter_named_values() if isinstance(each, Field) and each.per_run),
        }
    return Ignored(names | per_run, frozenset(per_run - names), tuple(each for each in named if isinstance(each, View)))


def _resolve(word: str) -> Iterator[str | View]:
    if word in _PARTS:
        yield f"{word}.data"
        return
    if word == ORDER or word in registry.CRCS:
        yield word
        return
    try:
        entries = registry.lookup(word)
    except UnknownNameError as error:
        hint = registry.format_unknown_name("field", word, [_RUN, ORDER, *_PARTS, *registry.CRCS])
        raise UnknownNameError(hint if hint.endswith("?") and "." not in word else str(error)) from None
    for entry in entries:
        if isinstance(entry, Spec):
            yield from (entry.name, *(member.name for member in entry.fields.values()))
        elif isinstance(entry, View):
            yield entry
        else:
            yield entry.group if entry.group in registry.CRCS else entry.name.removesuffix("_status")


def mask_headers(packet: DecodedPacket, ignored: Ignored) -> bytes:
    """Return the bytes of the packet's headers, with checksums and ignored bits set to zero."""
    stack = packet._stack
    bits = int.from_bytes(bytes(packet)[: stack.size]) & _mask_compared_bits(stack, ignored.names)
    for view in ignored.views:
        for placed, header in zip(stack.placed, packet.headers, strict=True):
            if placed.spec.name == view.group and getattr(header, view.attribute) is not None:
                bits &= ~(_mask_view_bits(view, placed) << 8 * (stack.size - placed.stop))
    return bits.to_bytes(stack.size)


def mask_cut_header(spec: Spec, data: bytes, ignored: Ignored) -> bytes:
    """Return the captured start of a header, with checksums and ignored bits set to zero."""
    compared = make_field_mask(
        PlacedHeader(spec, 0), (member for member in spec.fixed if _is_compared(member, ignored.names))
    )
    return (
        bytes(byte & mask for byte, mask in zip(data, compared.to_bytes(spec.size), strict=False)) + data[spec.size :]
    )


def make_field_mask(placed: PlacedHeader, members: Iterable[Field]) -> int:
    """Return a mask of these fields over the bytes of their header."""
    return sum(bits.mask << bits.shift + 8 * (placed.stop - bits.stop) for bits in map(placed.bits, members))


def _is_compared(member: Field, names: frozenset[str]) -> bool:
    return member.name not in names and not isinstance(member.role, Checksum)


@lru_cache(maxsize=4096)
def _mask_compared_bits(stack: Stack, names: frozenset[str]) -> int:
    return sum(
        make_field_mask(placed, (member for member in placed.spec.fields.values() if _is_compared(member, names)))
        << 8 * (stack.size - placed.stop)
        for placed in stack.placed
    )


@lru_cache(maxsize=256)
def _mask_view_bits(view: View, placed: PlacedHeader) -> int:
    """Return a mask of the header's bits that a derived field depends on, found by setting each in turn."""
    view = replace(view, when=None)
    members = [placed.spec.fields[attribute] for attribute in view.reads]

    def value(member: Field, number: int) -> Any:
        size = placed.bits(member).mask.bit_length() // 8
        return member.value(number if isinstance(member.form, Unsigned) else number.to_bytes(size))

    zeros = {member.attribute: value(member, 0) for member in members}
    mask, at_zero = 0, view.of(zeros)
    for member in members:
        bits = placed.bits(member)
        for bit in range(bits.mask.bit_length()):
            if view.of(zeros | {member.attribute: value(member, 1 << bit)}) != at_zero:
                mask |= 1 << bit + bits.shift + 8 * (placed.stop - bits.stop)
    return mask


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


def list_header_depths(stack: Stack) -> list[tuple[str, int]]:
    """Return each header's name and depth. Counting from the inside pairs a packet with its copy in a tunnel."""
    names = [placed.spec.name for placed in stack.placed]
    return [(name, names[at + 1 :].count(name)) for at, name in enumerate(names)]


def _find_next_header_fields(stack: Stack, ignored: Ignored) -> set[tuple[str, int]]:
    """Return the fields that only say that an ignored header follows."""
    return {
        (member.name, list_header_depths(stack)[at][1])
        for at, following in enumerate(stack.placed[1:])
        if following.spec.name in ignored.names
        for member, _ in stack.placed[at].spec.with_role(NextHeader)
    }


def _compare_headers(a: DecodedPacket, b: DecodedPacket, ignored: Ignored) -> Iterator[Change]:
    in_a, in_b = ({place: at for at, place in enumerate(list_header_depths(packet._stack))} for packet in (a, b))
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
    blocked = packet._truncated_header
    return bool(blocked and is_cut(packet) and any(p.spec is blocked.spec for p in other._stack.placed[: position + 1]))


def extract_parts(packet: DecodedPacket, ignored: Ignored) -> dict[str, Any]:
    """Return all that is compared besides headers and verdicts, by name."""
    trailer = packet.trailer
    if trailer and is_cut(packet):
        # These bytes are the start of a header, or of a CRC, which cannot be checked.
        trailer = mask_cut_header(packet._truncated_header.spec, trailer, ignored) if packet._truncated_header else b""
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
    cut_headers = [
        packet._truncated_header.spec if packet._truncated_header and is_cut(packet) else None for packet in (a, b)
    ]
    for (name, one), other in zip(extract_parts(a, ignored).items(), extract_parts(b, ignored).values(), strict=True):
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


def verify_checksums(packet: DecodedPacket) -> Iterator[tuple[tuple[str, int], Verdict]]:
    """Yield the verdict on each checksum and CRC, with its name and depth."""
    stack = packet._stack
    for at, checksum in enumerate(stack.checksum_plans, 1):
        depth = [inner.name for inner in stack.checksum_plans[at:]].count(checksum.name)
        name = tuple(stack.placed[checksum.position].spec.fields.values())[checksum.index].name
        yield (name, depth), checksum.verdict(bytes(packet))
    for name in stack.crcs:
        yield (name, 0), getattr(packet, name)


def _compare_verdicts(a: DecodedPacket, b: DecodedPacket, *, by_value: bool) -> Iterator[Change]:
    in_b = dict(verify_checksums(b))
    for place, one in verify_checksums(a):
        # Without a counterpart its header has none either, and that is the change.
        other = in_b.get(place, one)
        if one.status != other.status or (by_value and one.status != "good" and one.value != other.value):
            yield Change(*place, one, other)
