"""Encodes field values as bytes. A value that is None is computed; any other is written, right or wrong.

Each sequence of headers gets one generated function. For `UDP() / BTH() / payload` it works from the inside out:

    size = len(payload)
    if h1_pad_count is None: h1_pad_count = -size % 4 if pad is None else len(pad) % 4
    if pad is None: pad = bytes(h1_pad_count)
    size += len(pad) + 4 + 12
    if h0_dst_port is None: h0_dst_port = 4791
    if h0_length is None: h0_length = size + 8

It packs checksums as zero. `encode_values` then fills them in and appends the CRCs, using `checksums`.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NoReturn

from ibwire.codec.checksums import CrcPlan
from ibwire.codec.compiler import compile_function, generate_pack_arguments
from ibwire.codec.fields import Checksum, Field, Length, MessageLength, NextHeader, PadCount
from ibwire.codec.forms import LittleEndian, Unsigned
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import Spec, Values, infer_next_header_values
from ibwire.codec.stack import Stack, get_stack
from ibwire.errors import EncodeError

# Takes each header's values, the payload and the pad (None to compute it). Returns their bytes and their stack.
Packer = Callable[[Sequence[Values], bytes, bytes | None], tuple[bytearray, Stack]]


def encode_values(
    specs: Sequence[Spec],
    values: Sequence[Values],
    payload: bytes,
    given: Mapping[str, Any],
    errors: Mapping[int | str, int] | None = None,
) -> bytes:
    """Return the bytes of a packet. `given` has the pad, trailer and CRCs that are not to be computed.

    `errors` says how wrong to make a CRC (by its name, an XOR mask) or a checksum (by header position, a residue).
    """
    data, stack = compile_packer(*specs)(values, payload, given.get("pad"))
    if given:
        _reject_unknown_crcs(given, stack.crcs)
    trailer = given.get("trailer")
    for plan in stack.check_plans:
        if type(plan) is CrcPlan:  # faster than isinstance
            crc = given.get(plan.name)
            if crc is None:
                if plan.start is None:
                    _refuse_crc(plan)
                crc = plan.compute(data, len(data)) ^ (errors.get(plan.name, 0) if errors else 0)
            data += crc if isinstance(crc, bytes) else crc.to_bytes(plan.crc.size, "little")
        elif errors and plan.position in errors:
            plan.write_with_residue(data, trailer or b"", errors[plan.position])
        elif values[plan.position][plan.index] is None:
            plan.fill(data, trailer)
    if trailer is None:
        return bytes(data).ljust(specs[-1].min_frame if specs else 0, b"\0")
    return bytes(data + trailer)


def encode_header(spec: Spec, values: Values) -> bytes:
    """Return the bytes of one header, with no pad, CRC or trailer."""
    omitted = {spec.crc.name: b""} if spec.crc else {}
    return encode_values([spec], [values], b"", {"pad": b"", "trailer": b"", **omitted})


def compute_values(
    specs: Sequence[Spec], values: Sequence[Values], payload: bytes, given: Mapping[str, Any]
) -> list[Values] | None:
    """Return each header's values with every None computed, or None if the packet cannot be encoded."""
    try:
        _, stack = compile_packer(*specs)(values, payload, given.get("pad"))
        uncomputable = {name: 0 for name, plan in stack.crcs.items() if plan.start is None}
        data = encode_values(specs, values, payload, {**uncomputable, **given})
    except EncodeError:
        return None
    return [
        tuple([new if old is None else old for old, new in zip(own, unpack(data, start)._values, strict=True)])
        for own, (unpack, start) in zip(values, stack.unpackers, strict=True)
    ]


def fill_payload(specs: Sequence[Spec], values: Sequence[Values], payload: bytes, given: Mapping[str, Any]) -> bytes:
    """Return the payload with the zeros that a fixed-size packet, such as a MAD, is filled with."""
    try:
        _, stack = compile_packer(*specs)(values, payload, given.get("pad"))
    except EncodeError:
        return payload
    ends = [placed.start + placed.spec.fills for placed in stack.placed if placed.spec.fills and "pad" not in given]
    return payload.ljust(max(ends, default=0) - stack.size, b"\0")


def _refuse_crc(plan: CrcPlan) -> NoReturn:
    *others, last = plan.crc.starts
    raise EncodeError(
        f"the {plan.name} covers the {', '.join(others)} or {last} header too, and this packet has none: "
        f'add one, or give {plan.name}=0, or {plan.name}=b"" to leave it out'
    )


def _reject_unknown_crcs(given: Mapping[str, Any], crcs: Mapping[str, CrcPlan]) -> None:
    for name, value in given.items():
        if name not in ("pad", "trailer", *crcs) and value not in (None, b""):
            raise EncodeError(f"this packet has no header that brings an {name}")


@clear_on_change
@lru_cache(maxsize=1024)
def compile_packer(*specs: Spec) -> Packer:
    """Return the function that computes the lengths and next-header fields of these headers, and packs them."""
    namespace: dict[str, Any] = {"refuse": _refuse_length, "pack_tail": _pack_tail, "stacks": _StackCache(specs)}
    body, implied = ["size = len(payload)"], infer_next_header_values(specs)
    for position in reversed(range(len(specs))):
        spec, prefix = specs[position], f"h{position}_"
        namespace[f"spec{position}"] = spec
        body.append(f"[{', '.join(prefix + name for name in spec.fields)}] = values[{position}]")
        body += _generate_defaults(spec, position, implied[position])

    pieces, tails = [], []
    # Headers are packed in runs: each ends with one whose size varies.
    runs = groupby(range(len(specs)), lambda position: sum(bool(spec.tail) for spec in specs[:position]))
    for run, positions in runs:
        codes, arguments = ">", list[str]()
        for position in positions:
            more_codes, more_arguments = generate_pack_arguments(specs[position], f"h{position}_")
            codes, arguments = codes + more_codes, arguments + more_arguments
        namespace[f"pack{run}"] = struct.Struct(codes).pack
        pieces.append(f"pack{run}({', '.join(arguments)})")
        if specs[position].tail:
            pieces.append(f"tail{position}")
            tails.append(f"sizes{position}, ")
    pieces += ["payload", 'pad or b""']
    body.append(f"return bytearray().join([{', '.join(pieces)}]), stacks[{''.join(tails) or '()'}]")
    lines = ["def pack(values, payload, pad):", *(f"    {line}" for line in body)]
    pack: Packer = compile_function(f"encode {'/'.join(spec.name for spec in specs)}", lines, **namespace)
    return pack


def _generate_defaults(spec: Spec, position: int, implied: Mapping[str, int]) -> Iterator[str]:
    """Yield the code that computes one header's fields. It adds the header to `size`, the bytes after it."""

    def variable(member: Field) -> str:
        return f"h{position}_{member.attribute}"

    def default(member: Field, expression: object) -> str:
        return f"if {variable(member)} is None: {variable(member)} = {expression}"

    for member, selector in spec.with_role(NextHeader):
        yield default(member, int(implied.get(member.attribute, selector.otherwise)))
    for member, _ in spec.with_role(MessageLength):
        yield default(member, "len(payload)")
    for member, pad in spec.with_role(PadCount):
        yield default(member, f"-size % {pad.multiple} if pad is None else len(pad) % {pad.multiple}")
        yield f"if pad is None: pad = bytes({variable(member)})"
        yield "size += len(pad)"
    if spec.crc and spec.crc.invariant:
        yield f"size += {spec.crc.size}"

    own = str(spec.size)
    if spec.tail:
        size_fields = [spec.fields[name] for name in spec.size_fields]
        for member in size_fields:
            if implied.get(member.attribute):
                yield default(member, implied[member.attribute])
        given = "".join(f"{variable(member)}, " for member in (*size_fields, *spec.tail))
        counts = "".join(f"{variable(member)}, " for member in size_fields)
        yield f"({counts}), tail{position}, sizes{position} = pack_tail(spec{position}, {given})"
        own += f" + len(tail{position})"
    for member, _ in spec.with_role(Checksum):
        yield default(member, 0)
    for member, length in spec.with_role(Length):
        counted = f"size + {own}" if length.counts_header else "size"
        yield f"if {variable(member)} is None:"
        if length.unit == 1:
            yield f"    {variable(member)} = {counted}"
        else:
            yield f"    {variable(member)}, odd = divmod({counted}, {length.unit})"
        yield f"    if {variable(member)} > {member.largest}{' or odd' * (length.unit > 1)}:"
        yield f"        refuse(spec{position}.fields[{member.attribute!r}], {counted}, {length.unit})"
    yield f"size += {own}"
    if spec.fills:
        yield f"if pad is None and size < {spec.fills}:"
        yield f"    payload, size = payload + bytes({spec.fills} - size), {spec.fills}"


class _StackCache(dict[tuple[tuple[int, ...], ...], Stack]):
    """The stacks of one sequence of headers, by the sizes of their variable fields."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = specs

    def __missing__(self, tails: tuple[tuple[int, ...], ...]) -> Stack:
        stack, sizes = get_stack(()), iter(tails)
        for spec in self.specs:
            stack = stack.add_header(spec, next(sizes) if spec.tail else ())
        if len(self) < 256:
            self[tails] = stack
        return stack


@lru_cache(maxsize=1024)
def _pack_tail(spec: Spec, *values: Any) -> tuple[tuple[int, ...], bytes, tuple[int, ...]]:
    """Return a header's size fields filled in, the bytes of its variable part, and the size of each field there."""
    counts = dict(zip(spec.size_fields, values, strict=False))
    tail = list(zip(spec.tail, values[len(counts) :], strict=True))
    for member, raw in tail:
        if (extent := member.extent) and counts[extent.sizer] is None and raw is not None:
            size, sizer = len(_to_bytes(member, raw)), spec.fields[extent.sizer]
            count, odd = divmod(size - extent.base, extent.unit)
            if odd or not 0 <= count <= sizer.largest:
                raise EncodeError(f"{sizer.name} cannot describe {size} bytes of {member.name}")
            counts[extent.sizer] = count
    chunks = [
        bytes(member.extent.size(counts[member.extent.sizer] or 0))
        if raw is None and member.extent
        else _to_bytes(member, raw or 0 if isinstance(member.form, Unsigned) else raw)
        for member, raw in tail
    ]
    return tuple(count or 0 for count in counts.values()), b"".join(chunks), tuple(map(len, chunks))


def _to_bytes(member: Field, raw: Any) -> bytes:
    order = "little" if isinstance(member.form, LittleEndian) else "big"
    return raw.to_bytes(member.form.bits // 8, order) if isinstance(member.form, Unsigned) else raw  # type: ignore[no-any-return]


def _refuse_length(member: Field, size: int, unit: int) -> NoReturn:
    most = unit * member.largest
    why = f"more than {most}" if size > most else f"not a multiple of {unit}"
    raise EncodeError(f"{member.name} cannot describe {size} bytes, which is {why}")
