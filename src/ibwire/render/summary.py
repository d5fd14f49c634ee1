"""A packet in one line."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.judge import problems
from ibwire.codec.stack import Stack
from ibwire.flow_control import pause_ns
from ibwire.frames import Frame
from ibwire.headers import BTH, GRH, LRH, PFC, UDP, Pause
from ibwire.registry.header import Header
from ibwire.render.style import Style
from ibwire.units import format_duration, format_rate

_PLAIN = Style()


class Outline(NamedTuple):
    """What a line takes from which header, by position in the stack."""

    protocol: str
    # The innermost header with addresses, and the first that the line is about.
    addressed: int | None
    subject: int


@lru_cache(maxsize=4096)
def outline(stack: Stack) -> Outline:
    classes = [placed.spec.cls for placed in stack.placed]
    addressed = max((at for at, cls in enumerate(classes) if cls._spec.ends), default=None)
    if BTH not in classes:
        protocol = "IB" if classes[-1:] in ([LRH], [GRH]) else classes[-1].__name__ if classes else "?"
        return Outline(protocol, addressed, max(0, len(classes) - 1))
    subject = classes.index(BTH)
    carrier = classes[subject - 1] if subject else BTH
    protocol = "RoCEv2" if carrier is UDP else "IB" if LRH in classes else "RoCEv1" if carrier is GRH else "BTH"
    return Outline(protocol, addressed, subject)


def summary_line(frame: Frame, style: Style = _PLAIN) -> str:
    packet, time_ns = frame.packet, frame.time_ns
    protocol, addressed, _ = outline(packet._stack)
    seconds = "" if time_ns is None else format(frame["frame.time_relative"], ".9f")
    source, destination = ("", "") if addressed is None else _ends(packet.headers[addressed])
    route = f"{source:>15} {'→' if source else ' '} {destination:<15}"
    start = style.paint("dim", f"{frame.number:5} {seconds:>12}")
    return f"{start} {route} {protocol:<6} {frame.wire_length:4} {describe(packet, style)}"


def _ends(header: Header) -> list[str]:
    ends = (getattr(header, name) for name in header._spec.ends or ())
    return [f"LID {end}" if isinstance(end, int) else end for end in ends]


def describe(packet: DecodedPacket, style: Style = _PLAIN) -> str:
    """What the packet is and says, the verdicts on its CRCs, and what is wrong with it."""
    headers, subject = packet.headers, outline(packet._stack).subject
    words = [header.summary() for header in headers[subject:]] or [f"link {packet.link}, not decoded"]
    if style.link_rate and headers and isinstance(headers[-1], Pause | PFC):
        words.append(f"({pause_times(headers[-1], style.link_rate)})")
    if packet.payload_length:
        words.append(f"payload={packet.payload_length}")
    words += remarks(headers[:subject])
    for name in packet._stack.crcs:
        status = getattr(packet, name).status
        words.append(style.status(status, f"{name}={status}"))
    return " ".join(filter(None, [*words, *troubles(packet, style)]))


def remarks(carriers: Sequence[Header]) -> list[str]:
    return [f"[{remark}]" for header in carriers if (remark := header.remark())]


def troubles(packet: DecodedPacket, style: Style) -> list[str]:
    found = [style.paint(each.severity, f"[{each.code}]") for each in problems(packet) if each.severity != "info"]
    if packet.stop and not found:
        return [style.paint("dim", f"[cut in {packet.stop.layer}]")]
    return found


def pause_times(header: Pause | PFC, link_rate: int) -> str:
    each = [header.quanta] if isinstance(header, Pause) else header.pauses.values()
    times = ", ".join(format_duration(pause_ns(quanta, link_rate)) for quanta in each)
    return f"{times or 'no pause'} at {format_rate(link_rate)}"
