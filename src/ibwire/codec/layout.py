"""Generates, for one sequence of headers, the function that fills in what was not given and packs them.

For `UDP() / BTH() / payload` the heart of it reads, from the inside out:

    size = len(payload)
    if h1_pad_count is None: h1_pad_count = -size % 4 if pad is None else len(pad) % 4
    if pad is None: pad = bytes(h1_pad_count)
    size += len(pad) + 4 + 12
    if h0_dst_port is None: h0_dst_port = 4791
    if h0_length is None: h0_length = size + 8

Checksums are packed as zero, for the encoder to seal.
"""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NoReturn

from ibwire.codec.compiler import define, packing
from ibwire.codec.fields import Field
from ibwire.codec.forms import Unsigned
from ibwire.codec.packet import Header
from ibwire.codec.registry import derived
from ibwire.codec.roles import Checksum, Length, MessageLength, NextHeader, PadCount
from ibwire.codec.spec import Spec, announcements
from ibwire.codec.stack import Stack, stack_of
from ibwire.errors import EncodeError

# From headers, payload and pad (None to compute it) to their bytes and their stack.
LayOut = Callable[[Sequence[Header], bytes, bytes | None], tuple[bytearray, Stack]]


@derived
@lru_cache(maxsize=1024)
def layout_for(*classes: type[Header]) -> LayOut:
    specs = [cls._spec for cls in classes]
    namespace: dict[str, Any] = {"refuse": _refuse, "pack_tail": _pack_tail, "stacks": _Stacks(specs)}
    body, implied = ["size = len(payload)"], announcements(specs)
    for position in reversed(range(len(specs))):
        spec, prefix = specs[position], f"h{position}_"
        namespace[f"spec{position}"] = spec
        body.append(f"[{', '.join(prefix + name for name in spec.fields)}] = headers[{position}]._values")
        body += _fill(spec, position, implied[position])

    pieces, tails = [], []
    # Headers are packed in runs: each ends with one whose size varies.
    runs = groupby(range(len(specs)), lambda position: sum(bool(spec.tail) for spec in specs[:position]))
    for run, positions in runs:
        codes, arguments = ">", list[str]()
        for position in positions:
            more_codes, more_arguments = packing(specs[position], f"h{position}_")
            codes, arguments = codes + more_codes, arguments + more_arguments
        namespace[f"pack{run}"] = struct.Struct(codes).pack
        pieces.append(f"pack{run}({', '.join(arguments)})")
        if specs[position].tail:
            pieces.append(f"tail{position}")
            tails.append(f"sizes{position}, ")
    pieces += ["payload", 'pad or b""']
    body.append(f"return bytearray().join([{', '.join(pieces)}]), stacks[{''.join(tails) or '()'}]")
    lines = ["def lay_out(headers, payload, pad):", *(f"    {line}" for line in body)]
    lay_out: LayOut = define(f"encode {'/'.join(spec.name for spec in specs)}", lines, **namespace)
    return lay_out


def _fill(spec: Spec, position: int, implied: Mapping[str, int]) -> Iterator[str]:
    """The lines for one header. `size` counts what follows it, and afterwards the header too."""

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
        sizers = [spec.fields[name] for name in spec.sizers]
        for member in sizers:
            if implied.get(member.attribute):
                yield default(member, implied[member.attribute])
        given = "".join(f"{variable(member)}, " for member in (*sizers, *spec.tail))
        counts = "".join(f"{variable(member)}, " for member in sizers)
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


class _Stacks(dict[tuple[tuple[int, ...], ...], Stack]):
    """The stack of these headers, by the sizes of their tails."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self.specs = specs

    def __missing__(self, tails: tuple[tuple[int, ...], ...]) -> Stack:
        stack, sizes = stack_of(()), iter(tails)
        for spec in self.specs:
            stack = stack.then(spec, next(sizes) if spec.tail else ())
        if len(self) < 256:
            self[tails] = stack
        return stack


@lru_cache(maxsize=1024)
def _pack_tail(spec: Spec, *values: Any) -> tuple[tuple[int, ...], bytes, tuple[int, ...]]:
    """From the sizers and the tail fields of a header to the sizers filled in, the tail, and its sizes."""
    counts = dict(zip(spec.sizers, values, strict=False))
    tail = list(zip(spec.tail, values[len(counts) :], strict=True))
    for member, raw in tail:
        if (extent := member.extent) and counts[extent.sizer] is None and raw is not None:
            size, sizer = len(_octets(member, raw)), spec.fields[extent.sizer]
            count, odd = divmod(size - extent.base, extent.unit)
            if odd or not 0 <= count <= sizer.largest:
                raise EncodeError(f"{sizer.name} cannot describe {size} bytes of {member.name}")
            counts[extent.sizer] = count
    chunks = [
        bytes(member.extent.size(counts[member.extent.sizer] or 0))
        if raw is None and member.extent
        else _octets(member, raw or 0 if isinstance(member.form, Unsigned) else raw)
        for member, raw in tail
    ]
    return tuple(count or 0 for count in counts.values()), b"".join(chunks), tuple(map(len, chunks))


def _octets(member: Field, raw: Any) -> bytes:
    return raw.to_bytes(member.form.bits // 8) if isinstance(member.form, Unsigned) else raw  # type: ignore[no-any-return]


def _refuse(member: Field, size: int, unit: int) -> NoReturn:
    most = unit * member.largest
    why = f"more than {most}" if size > most else f"not a multiple of {unit}"
    raise EncodeError(f"{member.name} cannot describe {size} bytes, which is {why}")
