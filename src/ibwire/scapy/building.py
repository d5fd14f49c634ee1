"""Fills in what a layer was not given, once its fields are packed and its payload is built."""

from collections.abc import Callable
from itertools import takewhile

from scapy.config import conf
from scapy.packet import Packet, Raw

from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.codec.crcs import Crc, Status, Verdict
from ibwire.codec.fields import Field
from ibwire.codec.forms import IpAddress
from ibwire.codec.places import Placed
from ibwire.codec.roles import Checksum, Length, MessageLength, NextHeader, PadCount, Sizer
from ibwire.codec.spec import Spec, announcements
from ibwire.errors import EncodeError
from ibwire.scapy.carriers import spec_of
from ibwire.scapy.fields import PAD, count_of, name_of


def settled(layer: Packet) -> Packet:
    """The layer with one value in each field, where it has a range, a list or a random one."""
    return layer if layer.explicit else next(iter(layer))


def finish(layer: Packet, spec: Spec, header: bytes, payload: bytes) -> bytes:
    data = _up_to_crc(layer, spec, header, payload)
    if not spec.crc:
        return data
    given = _given_crc(layer, spec.crc)
    if given is None:
        given = (_expected_crc(layer, spec.crc, data) or 0).to_bytes(spec.crc.size, "little")
    return data + given


def crc_status(layer: Packet, spec: Spec, crc: Crc) -> Status:
    """The verdict on the CRC that the layer would be built with now."""
    layer = settled(layer)
    given = _given_crc(layer, crc)
    if given is not None and len(given) != crc.size:
        return "unchecked"
    expected = _expected_crc(layer, crc, _up_to_crc(layer, spec, layer.self_build(), layer.do_build_payload()))
    return Verdict(expected if given is None else int.from_bytes(given, "little"), expected).status


def _given_crc(layer: Packet, crc: Crc) -> bytes | None:
    given = layer.getfieldval(crc.name)
    if given is None:
        return None
    return given.to_bytes(crc.size) if isinstance(given, int) else bytes(given)


def _up_to_crc(layer: Packet, spec: Spec, header: bytes, payload: bytes) -> bytes:
    wanted = [member for member in spec.fields.values() if member.role and layer.getfieldval(name_of(member)) is None]
    if spec.fills and not layer.haslayer(conf.padding_layer):
        payload = payload.ljust(spec.fills - len(header), b"\0")
    pad = _pad(layer, spec, payload)
    data = bytearray(header + payload + pad)
    size = len(data)
    if spec.crc and spec.crc.invariant:
        given = _given_crc(layer, spec.crc)
        size += spec.crc.size if given is None else len(given)

    for member in wanted:
        match member.role:
            case Sizer():
                value = count_of(member, spec, layer)
            case NextHeader(otherwise):
                value = layer.overloaded_fields.get(name_of(member), _announced(layer).get(member.attribute, otherwise))
            case PadCount(multiple):
                value = len(pad) % multiple
            case MessageLength():
                value = max(0, len(payload) - _size_of_headers(layer.payload) - _pad_in_payload(layer, len(data)))
            case Length(counts_header, unit):
                value = _in_units(member, size if counts_header else size - len(header), unit)
            case _:
                continue
        _placed(spec, data, 0).bits(member).write(data, value)
    for member in wanted:
        if isinstance(member.role, Checksum):
            _fill_checksum(layer, spec, member, member.role, data)
    return bytes(data)


def _announced(layer: Packet) -> dict[str, int]:
    """What the generated layers after this one imply of its fields."""
    return announcements(list(takewhile(bool, map(spec_of, layer.iterpayloads()))))[0]  # type: ignore[arg-type]


def _pad(layer: Packet, spec: Spec, payload: bytes) -> bytes:
    for member, role in spec.with_role(PadCount):
        if (pad := layer.getfieldval(PAD)) is not None:
            return bytes(pad)
        count, missing = layer.getfieldval(name_of(member)), -len(payload) % role.multiple
        # A payload of whole words holds the pad that is counted, as in scapy.contrib.roce.
        return bytes(missing if count is None or not missing else count)
    return b""


def _pad_in_payload(layer: Packet, size: int) -> int:
    """Return how many of the last bytes of a layer of this size are pad, by a count that was given."""
    while layer.underlayer is not None:
        layer = layer.underlayer
        for member, role in spec.with_role(PadCount) if (spec := spec_of(layer)) else ():
            count, pad = layer.getfieldval(name_of(member)), layer.getfieldval(PAD)
            return count if isinstance(count, int) and not pad and size % role.multiple == 0 else 0
    return 0


def _size_of_headers(layer: Packet) -> int:
    """Of the generated layers from this one on. Any other layer is payload."""
    if not hasattr(type(layer), "_spec"):
        return 0
    return len(settled(layer).self_build()) + _size_of_headers(layer.payload)


def _in_units(member: Field, size: int, unit: int) -> int:
    count, odd = divmod(size, unit)
    if odd or count >> (member.form.bits or 0):
        why = f"not a multiple of {unit}" if odd else "too many"
        raise EncodeError(f"{member.name} cannot describe {size} bytes, which is {why}")
    return count


def _fill_checksum(layer: Packet, spec: Spec, member: Field, role: Checksum, data: bytearray) -> None:
    own = _placed(spec, data, 0)
    if own.bits(member).mask:
        around = _enclosed(layer, bytes(data), _has_ip_addresses) if role.protocol is not None else None
        whole, placed = around or (bytes(data), [own])
        own.bits(member).write(data, ChecksumSeal(member, role, placed).corrected(whole))


def _has_ip_addresses(spec: Spec) -> bool:
    return spec.ends is not None and isinstance(spec.fields[spec.ends[0]].form, IpAddress)


def _expected_crc(layer: Packet, crc: Crc, data: bytes) -> int | None:
    """None if the layer is stacked on no header that the CRC can start at."""
    around = _enclosed(layer, data + bytes(crc.size), lambda spec: spec.name in crc.starts)
    if not around:
        return None
    whole, placed = around
    return CrcSeal(crc, placed).compute(whole, len(whole) - crc.size)


def _enclosed(layer: Packet, data: bytes, is_first: Callable[[Spec], bool]) -> tuple[bytes, list[Placed]] | None:
    """A layer's bytes behind those of the layers under it, back to the first, and where each header lies.

    scapy builds from the inside out, so those layers have no lengths yet: each is built here ahead of its turn.
    """
    sizes: list[tuple[Spec, int]] = []
    while True:
        if spec := spec_of(layer):
            sizes.append((spec, len(data)))
            if is_first(spec):
                return data, [_placed(each, data, len(data) - size) for each, size in reversed(sizes)]
        if layer.underlayer is None:
            return None
        layer = layer.underlayer
        data = _built_around(layer, data)


def _built_around(layer: Packet, payload: bytes) -> bytes:
    """With no CRC of its own, so that the payload is at the end."""
    spec = spec_of(layer)
    omitted = {spec.crc.name: b""} if spec and spec.crc else {}
    trial = layer.clone_with(payload=Raw(payload), **layer.fields | omitted)
    trial.explicit = layer.explicit
    return bytes(trial.do_build())


def _placed(spec: Spec, data: bytes | bytearray, start: int) -> Placed:
    fixed = Placed(spec, start)
    sizes = spec.tail_sizes(lambda sizer: fixed.bits(sizer).read(data))
    return Placed(spec, start, tuple(max(0, size) for size in sizes))
