"""Computation of a layer's unset lengths, pad, checksums and CRC when scapy builds it."""

from collections.abc import Callable
from itertools import takewhile

from scapy.config import conf
from scapy.packet import Packet, Raw

from ibwire.codec.checksums import ChecksumPlan, CrcPlan, Status, Verdict
from ibwire.codec.fields import Checksum, Field, Length, MessageLength, NextHeader, PadCount, TailSize
from ibwire.codec.forms import IpAddress
from ibwire.codec.spec import Crc, PlacedHeader, Spec, infer_next_header_values
from ibwire.errors import EncodeError
from ibwire.scapy.builtin_layers import get_layer_spec
from ibwire.scapy.fields import PAD, compute_size_field, get_field_name


def fix_values(layer: Packet) -> Packet:
    """Return the layer with a single value in each field that holds a range, a list or a random value."""
    return layer if layer.explicit else next(iter(layer))


def finish_layer(layer: Packet, spec: Spec, header: bytes, payload: bytes) -> bytes:
    """Return a layer's final bytes: its header with unset fields computed, its payload, its pad and its CRC."""
    data = _build_without_crc(layer, spec, header, payload)
    if not spec.crc:
        return data
    given = _get_given_crc(layer, spec.crc)
    if given is None:
        given = (_compute_crc(layer, spec.crc, data) or 0).to_bytes(spec.crc.size, "little")
    return data + given


def check_crc(layer: Packet, spec: Spec, crc: Crc) -> Status:
    """Return the status of the CRC that the layer would have if it were built now."""
    layer = fix_values(layer)
    given = _get_given_crc(layer, crc)
    if given is not None and len(given) != crc.size:
        return "unchecked"
    expected = _compute_crc(layer, crc, _build_without_crc(layer, spec, layer.self_build(), layer.do_build_payload()))
    return Verdict(expected if given is None else int.from_bytes(given, "little"), expected).status


def _get_given_crc(layer: Packet, crc: Crc) -> bytes | None:
    given = layer.getfieldval(crc.name)
    if given is None:
        return None
    return given.to_bytes(crc.size) if isinstance(given, int) else bytes(given)


def _build_without_crc(layer: Packet, spec: Spec, header: bytes, payload: bytes) -> bytes:
    unset = [field for field in spec.fields.values() if field.role and layer.getfieldval(get_field_name(field)) is None]
    if spec.fills and not layer.haslayer(conf.padding_layer):
        payload = payload.ljust(spec.fills - len(header), b"\0")
    pad = _build_pad(layer, spec, payload)
    data = bytearray(header + payload + pad)
    size = len(data)
    if spec.crc and spec.crc.invariant:
        given = _get_given_crc(layer, spec.crc)
        size += spec.crc.size if given is None else len(given)

    for field in unset:
        match field.role:
            case TailSize():
                value = compute_size_field(field, spec, layer)
            case NextHeader(otherwise):
                implied = _get_implied_values(layer).get(field.attribute, otherwise)
                value = layer.overloaded_fields.get(get_field_name(field), implied)
            case PadCount(multiple):
                value = len(pad) % multiple
            case MessageLength():
                value = max(0, len(payload) - _measure_headers(layer.payload) - _count_pad_in_payload(layer, len(data)))
            case Length(counts_header, unit):
                value = _convert_to_units(field, size if counts_header else size - len(header), unit)
            case _:
                continue
        _locate_header(spec, data, 0).bits(field).write(data, value)
    for field in unset:
        if isinstance(field.role, Checksum):
            _fill_checksum(layer, spec, field, field.role, data)
    return bytes(data)


def _get_implied_values(layer: Packet) -> dict[str, int]:
    """Return the values of this layer's fields that the layers stacked on it imply."""
    return infer_next_header_values(list(takewhile(bool, map(get_layer_spec, layer.iterpayloads()))))[0]  # type: ignore[arg-type]


def _build_pad(layer: Packet, spec: Spec, payload: bytes) -> bytes:
    for field, role in spec.with_role(PadCount):
        if (pad := layer.getfieldval(PAD)) is not None:
            return bytes(pad)
        count, missing = layer.getfieldval(get_field_name(field)), -len(payload) % role.multiple
        # As in scapy.contrib.roce, a payload of whole words is taken to contain its pad already.
        return bytes(missing if count is None or not missing else count)
    return b""


def _count_pad_in_payload(layer: Packet, size: int) -> int:
    """Return how many of the last bytes of a layer of this size are pad, by a count that was given."""
    while layer.underlayer is not None:
        layer = layer.underlayer
        for field, role in spec.with_role(PadCount) if (spec := get_layer_spec(layer)) else ():
            count, pad = layer.getfieldval(get_field_name(field)), layer.getfieldval(PAD)
            return count if isinstance(count, int) and not pad and size % role.multiple == 0 else 0
    return 0


def _measure_headers(layer: Packet) -> int:
    """Return the size in bytes of the generated layers from this one on. Any other layer counts as payload."""
    if not hasattr(type(layer), "_spec"):
        return 0
    return len(fix_values(layer).self_build()) + _measure_headers(layer.payload)


def _convert_to_units(field: Field, size: int, unit: int) -> int:
    count, remainder = divmod(size, unit)
    if remainder or count >> (field.form.bits or 0):
        why = f"not a multiple of {unit}" if remainder else "too many"
        raise EncodeError(f"{field.name} cannot describe {size} bytes, which is {why}")
    return count


def _fill_checksum(layer: Packet, spec: Spec, field: Field, role: Checksum, data: bytearray) -> None:
    own = _locate_header(spec, data, 0)
    if own.bits(field).mask:
        enclosed = _prepend_underlayers(layer, bytes(data), _has_ip_addresses) if role.protocol is not None else None
        whole, placed = enclosed or (bytes(data), [own])
        own.bits(field).write(data, ChecksumPlan(field, role, placed).compute_checksum(whole))


def _has_ip_addresses(spec: Spec) -> bool:
    return spec.ends is not None and isinstance(spec.fields[spec.ends[0]].form, IpAddress)


def _compute_crc(layer: Packet, crc: Crc, data: bytes) -> int | None:
    """Return the layer's correct CRC, or None if no layer under it is a header at which the CRC can start."""
    enclosed = _prepend_underlayers(layer, data + bytes(crc.size), lambda spec: spec.name in crc.starts)
    if not enclosed:
        return None
    whole, placed = enclosed
    return CrcPlan(crc, placed).compute(whole, len(whole) - crc.size)


def _prepend_underlayers(
    layer: Packet, data: bytes, is_first: Callable[[Spec], bool]
) -> tuple[bytes, list[PlacedHeader]] | None:
    """Return `data` with the layers under it in front, down to the one that `is_first`, and each header's position.

    scapy builds from the inside out, so those layers have no lengths yet: each is built early here.
    """
    sizes: list[tuple[Spec, int]] = []
    while True:
        if spec := get_layer_spec(layer):
            sizes.append((spec, len(data)))
            if is_first(spec):
                return data, [_locate_header(each, data, len(data) - size) for each, size in reversed(sizes)]
        if layer.underlayer is None:
            return None
        layer = layer.underlayer
        data = _build_with_payload(layer, data)


def _build_with_payload(layer: Packet, payload: bytes) -> bytes:
    """Build a layer around a raw payload, leaving out its CRC so that the payload comes last."""
    spec = get_layer_spec(layer)
    omitted = {spec.crc.name: b""} if spec and spec.crc else {}
    trial = layer.clone_with(payload=Raw(payload), **layer.fields | omitted)
    trial.explicit = layer.explicit
    return bytes(trial.do_build())


def _locate_header(spec: Spec, data: bytes | bytearray, start: int) -> PlacedHeader:
    fixed = PlacedHeader(spec, start)
    sizes = spec.tail_sizes(lambda sizer: fixed.bits(sizer).read(data))
    return PlacedHeader(spec, start, tuple(max(0, size) for size in sizes))
