"""What `--ignore` names, and the masks that leave it out of a packet's headers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ibwire.codec import registry
from ibwire.codec.fields import Checksum, Field, View
from ibwire.codec.forms import Unsigned
from ibwire.codec.spec import PlacedHeader, Spec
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


def make_field_mask(placed: PlacedHeader, members: Iterable[Field]) -> bytes:
    """Return a mask of these fields over the bytes of their header."""
    mask = sum(bits.mask << bits.shift + 8 * (placed.stop - bits.stop) for bits in map(placed.bits, members))
    return mask.to_bytes(placed.stop - placed.start)


def _is_compared(member: Field, names: frozenset[str]) -> bool:
    return member.name not in names and not isinstance(member.role, Checksum)


@lru_cache(maxsize=4096)
def mask_compared_bits(headers: tuple[PlacedHeader, ...], names: frozenset[str]) -> bytes:
    """Return a mask over a packet's headers that clears their checksums and the fields with these names."""
    return b"".join(
        make_field_mask(placed, (member for member in placed.spec.fields.values() if _is_compared(member, names)))
        for placed in headers
    )


def mask_fixed_part(spec: Spec, names: frozenset[str]) -> bytes:
    """Return such a mask over the fixed part of one header."""
    return make_field_mask(PlacedHeader(spec, 0), (member for member in spec.fixed if _is_compared(member, names)))


@lru_cache(maxsize=256)
def mask_all_but_view(view: View, placed: PlacedHeader) -> bytes:
    """Return a mask over a header that clears the bits that a derived field depends on. Each is tried in turn."""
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
    return bytes(byte ^ 0xFF for byte in mask.to_bytes(placed.stop - placed.start))
