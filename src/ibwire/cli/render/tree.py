"""A packet as a tree: every field by the name that filters and exports use, with its meaning."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

from ibwire.capture.frames import Frame
from ibwire.capture.record import CRC_ERROR
from ibwire.cli.render.style import Style, printable
from ibwire.cli.render.summary import describe, pause_times
from ibwire.codec.crcs import Crc
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header
from ibwire.codec.places import Placed
from ibwire.codec.roles import Checksum
from ibwire.headers import DCETH, PFC, RDETH, Pause
from ibwire.headers.crcs import ICRC
from ibwire.headers.icrc_errors import diagnose
from ibwire.headers.management.wording import attribute_name, status_meaning
from ibwire.headers.rules import problems
from ibwire.units import counted

_BYTES_SHOWN = 32
_ITEMS_SHOWN = 8
_NAME_WIDTH = 24
_EXAMPLE_RATE = 100 * 10**9


def frame_tree(frame: Frame, style: Style) -> Iterator[str]:
    size = counted(frame.wire_length, "byte")
    if len(frame.data) < frame.wire_length:
        size += f", {len(frame.data):,} captured"
    title = style.paint("title", f"Frame {frame.number}")
    yield f"{title}: {size}, {frame.link}, interface {frame.interface}{_time(frame.time_ns)}"
    if frame.comment:
        yield f"    Comment: {printable(frame.comment)}"
    if drops := frame._record.drops:
        yield f"    The sniffer dropped {counted(drops, 'packet')} before this one"
    if frame._record.flags & CRC_ERROR:
        yield f"    {style.paint('error', 'Flagged by the sniffer: a CRC or receive error')}"
    yield from packet_tree(frame.packet, style)


def _time(time_ns: int | None) -> str:
    if time_ns is None:
        return ""
    seconds, ns = divmod(time_ns, 10**9)
    try:
        return f", {datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}.{ns:09} UTC"
    except (OverflowError, ValueError, OSError):
        return f", {seconds}.{ns:09} s after 1970"


def packet_tree(packet: DecodedPacket, style: Style) -> Iterator[str]:
    yield f"    {describe(packet, style)}"
    is_doubtful = False
    for placed, header in zip(packet._stack.placed, packet.headers, strict=True):
        is_doubtful = is_doubtful or isinstance(header, RDETH | DCETH)
        reading = f" (if this is {'Mellanox DC' if DCETH in packet else 'RD, and not Mellanox DC'})" * is_doubtful
        yield f"{style.paint('title', header._spec.title)}{reading}{_span(placed.start, placed.stop, style)}"
        yield from _fields(packet, placed, header, style)
    extents = packet._measured()
    for name in ("payload", "pad"):
        # The zeros that fill a MAD say nothing.
        if (data := packet._part(name)) and (any(data) or not packet.mad):
            yield _opaque(name.capitalize(), data, extents.parts[name].start, style)
    for seal in packet._stack.crcs.values():
        yield from _crc(packet, seal.crc, style)
    if packet.trailer:
        yield _opaque("Trailer", packet.trailer, extents.rest, style)
    if packet.stop:
        yield f"{style.paint('warning', 'Stopped')}: {packet.stop}"
    for problem in problems(packet):
        yield f"{style.paint(problem.severity, problem.severity.capitalize())} {problem.code}: {problem.message}"


def _span(start: int, stop: int, style: Style) -> str:
    return style.paint("dim", f"  [{start}:{stop}]")


def _fields(packet: DecodedPacket, placed: Placed, header: Header, style: Style) -> Iterator[str]:
    width = max([_NAME_WIDTH, *(len(member.name) for member in header._spec.fields.values())])
    for attribute, member in header._spec.fields.items():
        value = getattr(header, attribute)
        is_quiet = member.quiet or attribute.startswith("reserved")
        if value in (None, b"") or (is_quiet and not placed.bits(member).read(bytes(packet))):
            continue
        notes = [member.explain(value)]
        # Programs log QP numbers and the like in decimal as often as in hex.
        if member.hex and isinstance(value, int) and not (notes[0] or member.role) and 9 < value < 2**24:
            notes = [str(value)]
        if isinstance(member.role, Checksum):
            notes.append(_checksum(packet, placed, member, style))
        if attribute == "quanta" and isinstance(header, Pause | PFC):
            notes.append(pause_times(header, style.link_rate or _EXAMPLE_RATE))
            notes.append("" if style.link_rate else "--link-rate gives another")
        if member.name == "mad.status":
            notes = [status_meaning(packet.mad)]
        if member.name == "mad.attribute_id":
            notes = [attribute_name(packet.mad)]
        note = ", ".join(filter(None, notes))
        yield f"    {member.name:<{width}} {_shown(member, value)}" + (f" ({note})" if note else "")


def _shown(member: Field, value: Any) -> str:
    """Of a long array, the run of equal numbers at its end is counted."""
    if not isinstance(value, tuple) or len(value) <= _ITEMS_SHOWN:
        return printable(member.text(value))
    run = len(list(takewhile(value[-1].__eq__, reversed(value))))
    return member.text(value) if run < 4 else f"{member.text(value[: len(value) - run + 1])} ({run} times)"


def _checksum(packet: DecodedPacket, placed: Placed, member: Field, style: Style) -> str:
    seal = next(seal for seal in packet._stack.sums if seal.start == placed.start and seal.name == placed.spec.name)
    verdict = seal.verdict(bytes(packet))
    if seal.role.optional and not verdict.value:
        return "none"
    wanted = f", should be {member.text(verdict.expected)}" if verdict.status == "bad" else ""
    return style.status(verdict.status, verdict.status) + wanted


def _opaque(title: str, data: bytes, start: int, style: Style) -> str:
    shown = data[:_BYTES_SHOWN].hex() + "…" * (len(data) > _BYTES_SHOWN)
    span = _span(start, start + len(data), style)
    return f"{style.paint('title', title)}{span}: {counted(len(data), 'byte')}, {shown}"


def _crc(packet: DecodedPacket, crc: Crc, style: Style) -> Iterator[str]:
    verdict, place = getattr(packet, crc.name), packet._measured().parts.get(crc.name)
    title, status = style.paint("title", crc.title), style.status(verdict.status, verdict.status)
    if not place:
        yield f"{title}: {status}, not in the frame"
        return
    number = f"#0{2 + 2 * crc.size}x"
    found = f"{verdict.value:{number}} (on the wire {bytes(packet)[place].hex(' ')})"
    wanted = f", should be {verdict.expected:{number}}" if verdict.status == "bad" else ""
    yield f"{title}{_span(place.start, place.stop, style)}: {status}, {found}{wanted}"
    if crc is ICRC and verdict.status == "bad" and (cause := diagnose(packet)):
        yield f"    {cause}"
