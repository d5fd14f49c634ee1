"""Every field of a packet with its meaning, as a tree of text (`dissect -V`) or as JSON."""

from collections.abc import Container, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from ibwire.capture.frames import Frame
from ibwire.capture.record import CRC_ERROR
from ibwire.capture.summary import format_pause_times, summarize_packet
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.annotations import list_analysis_values
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Checksum, Field
from ibwire.codec.packet import Header
from ibwire.codec.spec import BitRange, Crc, PlacedHeader
from ibwire.headers import DCETH, PFC, RDETH, Pause
from ibwire.headers.crcs import ICRC
from ibwire.headers.icrc_errors import diagnose
from ibwire.headers.management.summary import explain_status, format_attribute
from ibwire.headers.rules import validate
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted

_MAX_BYTES = 32
_MAX_ITEMS = 8
_NAME_WIDTH = 24
_EXAMPLE_RATE = 100 * 10**9


class TreeLine(NamedTuple):
    """A line of the tree, with what it shows. It is indented if it belongs to the line with a title above it."""

    text: str
    # As a filter names it; and its value, unless it is a header or a part of the packet.
    name: str = ""
    value: Any = None
    # Its place in the frame.
    place: BitRange | slice | None = None


def format_frame_tree(
    frame: Frame, style: Style, only: Container[str] | None = None, *, with_analysis: bool = False
) -> Iterator[str]:
    return (line.text for line in list_frame_tree(frame, style, only, with_analysis=with_analysis))


def format_packet_tree(packet: DecodedPacket, style: Style) -> Iterator[str]:
    return (line.text for line in _list_packet_tree(packet, style, None))


def list_frame_tree(
    frame: Frame, style: Style, only: Container[str] | None = None, *, with_analysis: bool = False
) -> Iterator[TreeLine]:
    """Yield a frame's metadata, then the tree of its packet. Given `only`, other headers have just their titles."""
    size = counted(frame.wire_length, "byte")
    if len(frame.data) < frame.wire_length:
        size += f", {len(frame.data):,} captured"
    title = style.paint("title", f"Frame {frame.number}")
    text = f"{title}: {size}, {frame.link}, interface {frame.interface}{_format_time(frame.time_ns)}"
    yield TreeLine(text, "frame.number", frame.number)
    if frame.comment:
        yield TreeLine(f"    Comment: {escape_unprintable(frame.comment)}", "frame.comment", frame.comment)
    if drops := frame._record.drops:
        yield TreeLine(f"    The sniffer dropped {counted(drops, 'packet')} before this one", "frame.drop_count", drops)
    if frame._record.flags & CRC_ERROR:
        yield TreeLine(f"    {style.paint('error', 'Flagged by the sniffer: a CRC or receive error')}")
    yield from _list_packet_tree(frame.packet, style, only)
    if with_analysis and (values := list_analysis_values(frame, style)):
        yield TreeLine(style.paint("title", "Analysis"))
        yield from (TreeLine(f"    {name:<{_NAME_WIDTH}} {text}", name, value) for name, value, text in values)


def _format_time(time_ns: int | None) -> str:
    if time_ns is None:
        return ""
    seconds, ns = divmod(time_ns, 10**9)
    try:
        return f", {datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}.{ns:09} UTC"
    except (OverflowError, ValueError, OSError):
        return f", {seconds}.{ns:09} s after 1970"


def _list_packet_tree(packet: DecodedPacket, style: Style, only: Container[str] | None) -> Iterator[TreeLine]:
    """Yield the lines of a packet's tree: headers and their fields, payload, CRCs and problems."""
    yield TreeLine(f"    {summarize_packet(packet, style)}")
    is_ambiguous = False
    for placed, header in zip(packet._stack.placed, packet.headers, strict=True):
        is_ambiguous = is_ambiguous or isinstance(header, RDETH | DCETH)
        caveat = f" (if this is {'Mellanox DC' if DCETH in packet else 'RD, and not Mellanox DC'})" * is_ambiguous
        text = f"{style.paint('title', header._spec.title)}{caveat}{_format_span(placed.start, placed.stop, style)}"
        yield TreeLine(text, header._spec.name, None, slice(placed.start, placed.stop))
        if only is None or header._spec.name in only:
            yield from _format_fields(packet, placed, header, style)
    extents = packet._measure_extents()
    for name in ("payload", "pad"):
        # Leave out the zeros that fill a MAD.
        if (data := packet._part(name)) and (any(data) or not packet.mad):
            yield _format_data(name, data, extents.parts[name].start, style)
    for plan in packet._stack.crcs.values():
        yield from _format_crc(packet, plan.crc, style)
    if packet.trailer:
        yield _format_data("trailer", packet.trailer, extents.rest, style)
    if packet.stop:
        yield TreeLine(f"{style.paint('warning', 'Stopped')}: {packet.stop}", "stop.layer", packet.stop.layer)
    for problem in validate(packet):
        severity = style.paint(problem.severity, problem.severity.capitalize())
        yield TreeLine(f"{severity} {problem.code}: {problem.message}")


def _format_span(start: int, stop: int, style: Style) -> str:
    """Return a range of byte offsets in the frame, such as "[14:34]"."""
    return style.paint("dim", f"  [{start}:{stop}]")


def _format_fields(packet: DecodedPacket, placed: PlacedHeader, header: Header, style: Style) -> Iterator[TreeLine]:
    """Yield a line for each field of a header. Reserved and minor fields are left out when zero."""
    width = max([_NAME_WIDTH, *(len(field.name) for field in header._spec.fields.values())])
    for attribute, field, bits in _place_fields(placed):
        value = getattr(header, attribute)
        is_quiet = field.quiet or attribute.startswith("reserved")
        if value in (None, b"") or (is_quiet and not bits.read(bytes(packet))):
            continue
        notes = [field.explain(value)]
        # Programs log QP numbers and the like in decimal as often as in hex.
        if field.hex and isinstance(value, int) and not (notes[0] or field.role) and 9 < value < 2**24:
            notes = [str(value)]
        if isinstance(field.role, Checksum):
            notes.append(_format_checksum(packet, placed, field, style))
        if attribute == "quanta" and isinstance(header, Pause | PFC):
            notes.append(format_pause_times(header, style.link_rate or _EXAMPLE_RATE))
            notes.append("" if style.link_rate else "--link-rate gives another")
        if field.name == "mad.status":
            notes = [explain_status(packet.mad)]
        if field.name == "mad.attribute_id":
            notes = [format_attribute(packet.mad)]
        note = ", ".join(filter(None, notes))
        text = f"    {field.name:<{width}} {_format_value(field, value)}" + (f" ({note})" if note else "")
        yield TreeLine(text, field.name, value, bits)


@lru_cache(maxsize=1024)
def _place_fields(placed: PlacedHeader) -> list[tuple[str, Field, BitRange]]:
    return [(attribute, field, placed.bits(field)) for attribute, field in placed.spec.fields.items()]


def _format_value(field: Field, value: Any) -> str:
    """Return a field's value as text. Equal numbers at the end of a long array are shown once, with a count."""
    if not isinstance(value, tuple) or len(value) <= _MAX_ITEMS:
        return escape_unprintable(field.text(value))
    run = len(list(takewhile(value[-1].__eq__, reversed(value))))
    return field.text(value) if run < 4 else f"{field.text(value[: len(value) - run + 1])} ({run} times)"


def _format_checksum(packet: DecodedPacket, placed: PlacedHeader, field: Field, style: Style) -> str:
    """Return the status of a header's checksum field, with the right value if it is bad."""
    plan = next(
        plan for plan in packet._stack.checksum_plans if plan.start == placed.start and plan.name == placed.spec.name
    )
    verdict = plan.verdict(bytes(packet))
    if plan.role.optional and not verdict.value:
        return "none"
    expected = f", should be {field.text(verdict.expected)}" if verdict.status == "bad" else ""
    return style.paint_status(verdict.status, verdict.status) + expected


def _format_data(name: str, data: bytes, start: int, style: Style) -> TreeLine:
    """Return a line with the offsets, length and first bytes of a payload, pad or trailer."""
    shown = data[:_MAX_BYTES].hex() + "…" * (len(data) > _MAX_BYTES)
    span = _format_span(start, start + len(data), style)
    text = f"{style.paint('title', name.capitalize())}{span}: {counted(len(data), 'byte')}, {shown}"
    return TreeLine(text, name, None, slice(start, start + len(data)))


def _format_crc(packet: DecodedPacket, crc: Crc, style: Style) -> Iterator[TreeLine]:
    """Yield a CRC's status and value and, for a bad ICRC, the likely cause."""
    verdict, place = getattr(packet, crc.name), packet._measure_extents().parts.get(crc.name)
    title, status = style.paint("title", crc.title), style.paint_status(verdict.status, verdict.status)
    if not place:
        yield TreeLine(f"{title}: {status}, not in the frame", f"{crc.name}.status", verdict.status)
        return
    number = f"#0{2 + 2 * crc.size}x"
    found = f"{verdict.value:{number}} (on the wire {bytes(packet)[place].hex(' ')})"
    expected = f", should be {verdict.expected:{number}}" if verdict.status == "bad" else ""
    text = f"{title}{_format_span(place.start, place.stop, style)}: {status}, {found}{expected}"
    yield TreeLine(text, f"{crc.name}.status", verdict.status, place)
    if crc is ICRC and verdict.status == "bad" and (cause := diagnose(packet)):
        yield TreeLine(f"    {cause}")


def frame_to_json(frame: Frame) -> dict[str, Any]:
    """Return a frame's metadata and packet as a JSON value."""
    metadata = {
        name: frame[f"frame.{name}"]
        for name in ("number", "time_ns", "wire_length", "captured_length", "link", "interface", "comment")
    }
    return {"schema": SCHEMA_VERSION, "frame": metadata} | packet_to_json(frame.packet)


def packet_to_json(packet: DecodedPacket) -> dict[str, Any]:
    """Return a packet as a JSON value in which a field's name is its path: `bth.psn` is at `.bth.psn`."""
    result: dict[str, Any] = {
        "summary": summarize_packet(packet),
        "headers": [header._spec.name for header in packet.headers],
    }
    outer, meanings = [], dict[str, str]()
    for header in packet.headers:
        spec, fields = header._spec, header.as_dict()
        values = {name: value.hex() if isinstance(value, bytes) else value for name, value in fields.items()}
        if spec.repeats:
            result.setdefault(spec.name, []).append(values)
            continue
        if spec.name in result:
            outer.append({spec.name: result.pop(spec.name)})
        result[spec.name] = values
        for name, member in spec.fields.items():
            meanings[member.name] = "" if fields[name] is None else member.explain(fields[name])
    result["payload"] = {"length": packet.payload_length, "data": packet.payload.hex()}
    result |= {name: {"data": data.hex()} for name, data in (("pad", packet.pad), ("trailer", packet.trailer)) if data}
    for name in packet._stack.crcs:
        verdict = getattr(packet, name)
        result[name] = {"status": verdict.status, **verdict._asdict()}
    return result | {
        "outer": outer,
        "meanings": {name: meaning for name, meaning in meanings.items() if meaning},
        "stop": packet.stop and asdict(packet.stop),
        "problems": [
            {"code": each.code, "severity": each.severity, "message": each.message} for each in validate(packet)
        ],
    }
