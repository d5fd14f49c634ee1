"""Computes a packet's ICRC in the wrong ways that new implementations do, to find one that gives the value found."""

import zlib
from array import array
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.headers.crcs import ICRC

_ALL_ONES = 0xFFFFFFFF
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_BUS_WIDTHS = (2, 4, 8, 16, 32, 64, 128)  # bytes
_WORD = 4

Errors = tuple[str, ...]


class Mistake(NamedTuple):
    """A wrong way to compute the ICRC. `errors` are names in the catalogue's entry for icrc.bad."""

    errors: Errors = ()
    # The variant fields that were not masked.
    unmasked: tuple[str, ...] = ()
    # The bus widths, in bits, at which this mistake gives this value.
    widths: tuple[int, ...] = ()


def locate_icrc(packet: DecodedPacket) -> int:
    offset: int = packet._measure_extents().parts[ICRC.name].start
    return offset


def swap_bytes(value: int, size: int) -> int:
    return int.from_bytes(value.to_bytes(size, "little"))


class IcrcInput:
    """The bytes that a packet's ICRC covers: `prefix` in place of an LRH, the headers through the BTH, and the rest."""

    def __init__(self, packet: DecodedPacket) -> None:
        data, self.plan = bytes(packet), packet._stack.crcs[ICRC.name]
        start = self.plan.start or 0
        self.first = next(each for each in packet._stack.placed if each.start == start)
        self.prefix, self.link_header = ICRC.starts[self.first.spec.name], data[:start]
        self.headers, self.rest = data[start : self.plan.stop], data[self.plan.stop : locate_icrc(packet)]

    def __bytes__(self) -> bytes:
        return self.prefix + self.mask(self.plan.mask)

    def mask(self, ones: int = 0, zeros: int = 0) -> bytes:
        """Return the bytes after the prefix, with these bits of the headers set and cleared."""
        return (int.from_bytes(self.headers) & ~zeros | ones).to_bytes(len(self.headers)) + self.rest


def find_mistake(packet: DecodedPacket) -> Mistake | None:
    """Return the simplest mistake that reproduces a packet's bad ICRC, or None."""
    results = _undo_output_errors(packet.icrc.value)
    for value, mistake in _compute_wrong_icrcs(packet):
        if value in results:
            return mistake._replace(errors=mistake.errors + results[value])
    return None


def _undo_output_errors(found: int) -> dict[int, Errors]:
    """Return what the CRC would have been before each error in sending it."""
    sent = found.to_bytes(ICRC.size)
    orders: dict[Errors, bytes] = {
        (): sent,
        ("swapped",): sent[::-1],
        ("swapped_halves",): sent[2:] + sent[:2],
        ("reversed_bits",): sent[::-1].translate(_REVERSED_BITS),
        ("reversed_bits_in_bytes",): sent.translate(_REVERSED_BITS),
    }
    results: dict[int, Errors] = {}
    for errors, data in orders.items():
        results.setdefault(int.from_bytes(data), errors)
        results.setdefault(int.from_bytes(data) ^ _ALL_ONES, ("not_inverted", *errors))
    return results


def _compute_wrong_icrcs(packet: DecodedPacket) -> Iterator[tuple[int, Mistake]]:
    """Yield the CRC that each mistake gives, the simplest first."""
    right = IcrcInput(packet)
    inputs = _merge_widths(_list_wrong_inputs(right, len(packet.pad)))
    yield from ((zlib.crc32(data), mistake) for data, mistake in inputs)
    yield from _leave_fields_unmasked(right)
    # zlib inverts the value that it continues from, so ones start its register at zero.
    for data, mistake in inputs:
        mirrored = data.translate(_REVERSED_BITS)
        for value, errors in (
            (zlib.crc32(data, _ALL_ONES), ("zero_initial_value",)),
            (zlib.crc32(mirrored), ("msb_first",)),
            (zlib.crc32(mirrored, _ALL_ONES), ("zero_initial_value", "msb_first")),
        ):
            yield value, Mistake(mistake.errors + errors, (), mistake.widths)


def _list_prefixes(right: IcrcInput) -> dict[Errors, bytes]:
    wrong: dict[Errors, bytes] = {("no_dummy_lrh",): b"", ("zero_dummy_lrh",): bytes(len(right.prefix))}
    return {(): right.prefix, **(wrong if right.prefix else {})}


def _list_wrong_inputs(right: IcrcInput, pad_size: int) -> Iterator[tuple[bytes, Errors, int | None]]:
    """Yield what each error feeds the CRC, with the bus width in bytes if it has one. The right input is first."""
    prefix, mask = right.prefix, right.plan.mask
    masked = right.mask(mask)
    whole = prefix + masked
    for errors, each in _list_prefixes(right).items():
        yield each + masked, errors, None
    yield prefix + right.mask(), ("no_mask",), None
    yield prefix + right.mask(zeros=mask), ("zero_mask",), None
    yield whole[: len(whole) - pad_size], ("no_pad",), None
    if not prefix:
        size = right.first.spec.size
        yield b"\xff" * size + masked[size:], ("masked_lrh",), None
    if right.link_header:
        yield prefix + right.link_header + masked, ("link_header",), None
        yield right.link_header + masked, ("link_header", "no_dummy_lrh"), None
    yield whole + bytes(ICRC.size), ("zero_placeholder",), None
    yield whole + b"\xff" * ICRC.size, ("ones_placeholder",), None
    for width in _BUS_WIDTHS:
        # The beats may count from the CRC's first byte, from the first header that it covers, or from the frame's.
        for length in (len(whole), len(masked), len(right.link_header + masked)):
            if unused := -length % width:
                yield whole + bytes(unused), ("tkeep_zeros",), width
                yield whole + b"\xff" * unused, ("tkeep_ones",), width
                if len(whole) > width:
                    yield whole + whole[-width:][:unused], ("tkeep_stale",), width
        yield _reverse_in_beats(whole, width, 1), ("reversed_bytes",), width
        if width > _WORD:
            yield _reverse_in_beats(whole, width, _WORD), ("reversed_words",), width


def _merge_widths(inputs: Iterator[tuple[bytes, Errors, int | None]]) -> list[tuple[bytes, Mistake]]:
    """Return each distinct input with the first errors that give it, and all the bus widths that do."""
    merged: dict[bytes, Mistake] = {}
    for data, errors, width in inputs:
        mistake = merged.setdefault(data, Mistake(errors))
        if width and 8 * width not in mistake.widths:
            merged[data] = mistake._replace(widths=(*mistake.widths, 8 * width))
    return list(merged.items())


def _reverse_in_beats(data: bytes, width: int, unit: int) -> bytes:
    """Return the data with the units of each beat in the opposite order, those of a shorter last beat too."""
    size, count = len(data) - len(data) % unit, width // unit
    units = array("B" if unit == 1 else "I", data[:size])
    result, end = units[:], len(units) - len(units) % count
    for lane in range(count):
        result[lane:end:count] = units[count - 1 - lane : end : count]
    result[end:] = units[end:][::-1]
    return result.tobytes() + data[size:]


def _leave_fields_unmasked(right: IcrcInput) -> Iterator[tuple[int, Mistake]]:
    """Yield the CRC with each subset of the variant fields unmasked. By linearity, their effects add up."""
    plan, expected = right.plan, zlib.crc32(bytes(right))
    effects = {
        member.name: effect
        for member, mask in plan.variants.items()
        if (effect := zlib.crc32(right.prefix + right.mask(plan.mask & ~mask)) ^ expected)
    }
    for errors, prefix in _list_prefixes(right).items():
        base = zlib.crc32(prefix + right.mask(plan.mask))
        for count in range(1, len(effects) + 1):
            for names in combinations(effects, count):
                value = base
                for name in names:
                    value ^= effects[name]
                yield value, Mistake((*errors, "unmasked_fields"), names)
