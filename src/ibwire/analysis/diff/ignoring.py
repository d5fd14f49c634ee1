"""What `--ignore` leaves out of a comparison."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field, View
from ibwire.codec.forms import Unsigned
from ibwire.codec.places import Placed
from ibwire.codec.roles import Checksum
from ibwire.codec.spec import Spec
from ibwire.codec.stack import Stack
from ibwire.errors import UnknownNameError

ORDER = "order"
_RUN = "run"
_PARTS = ("payload", "pad", "trailer")


class Ignored(NamedTuple):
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
        per_run = {"aeth.msn", *(each.name for each in registry.entries() if isinstance(each, Field) and each.per_run)}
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
        hint = registry.no_such("field", word, [_RUN, ORDER, *_PARTS, *registry.CRCS])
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
    bits = int.from_bytes(bytes(packet)[: stack.size]) & _compared_bits(stack, ignored.names)
    for view in ignored.views:
        for placed, header in zip(stack.placed, packet.headers, strict=True):
            if placed.spec.name == view.group and getattr(header, view.attribute) is not None:
                bits &= ~(_view_bits(view, placed) << 8 * (stack.size - placed.stop))
    return bits.to_bytes(stack.size)


def mask_cut_header(spec: Spec, data: bytes, ignored: Ignored) -> bytes:
    """Return the captured start of a header, with checksums and ignored bits set to zero."""
    compared = field_mask(Placed(spec, 0), (member for member in spec.fixed if _is_compared(member, ignored.names)))
    return (
        bytes(byte & mask for byte, mask in zip(data, compared.to_bytes(spec.size), strict=False)) + data[spec.size :]
    )


def field_mask(placed: Placed, members: Iterable[Field]) -> int:
    """Return a mask of these fields over the bytes of their header."""
    return sum(bits.mask << bits.shift + 8 * (placed.stop - bits.stop) for bits in map(placed.bits, members))


def _is_compared(member: Field, names: frozenset[str]) -> bool:
    return member.name not in names and not isinstance(member.role, Checksum)


@lru_cache(maxsize=4096)
def _compared_bits(stack: Stack, names: frozenset[str]) -> int:
    return sum(
        field_mask(placed, (member for member in placed.spec.fields.values() if _is_compared(member, names)))
        << 8 * (stack.size - placed.stop)
        for placed in stack.placed
    )


@lru_cache(maxsize=256)
def _view_bits(view: View, placed: Placed) -> int:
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
