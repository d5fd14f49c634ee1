"""A packet in one line."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ibwire.capture.frames import Frame
from ibwire.cli.render.style import Style, printable
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.codec.stack import Stack
from ibwire.flow_control import pause_ns
from ibwire.headers import BTH, GRH, LRH, MAD, PFC, UDP, IPoIB, Pause
from ibwire.headers.rules import problems
from ibwire.units import format_duration, format_rate

_PLAIN = Style()


class Outline(NamedTuple):
    """What a line takes from which header, by position in the stack."""

    protocol: str
    # The innermost header with addresses, and the first that the line is about.
    addressed: int | None
    subject: int
    # The header that speaks for all from it on, or else the number of headers.
    speaker: int


@lru_cache(maxsize=4096)
def outline(stack: Stack) -> Outline:
    classes = [placed.spec.cls for placed in stack.placed]
    addressed = max((at for at, cls in enumerate(classes) if cls._spec.ends), default=None)
    speaker = next((at for at, cls in enumerate(classes) if cls._speaks_for_others()), len(classes))
    if BTH not in classes:
        subject = max(0, min(speaker, len(classes) - 1))
        protocol = "?" if not classes else "IB" if classes[subject] in (LRH, GRH) else classes[subject].__name__
        return Outline(protocol, addressed, subject, speaker)
    subject = classes.index(BTH)
    carrier = classes[subject - 1] if subject else BTH
    protocol = "RoCEv2" if carrier is UDP else "IB" if LRH in classes else "RoCEv1" if carrier is GRH else "BTH"
    return Outline(
        "IPoIB" if IPoIB in classes else protocol, addressed, speaker if MAD in classes else subject, speaker
    )


def summary_line(frame: Frame, style: Style = _PLAIN) -> str:
    packet, seconds = frame.packet, frame["frame.time_relative"]
    protocol, addressed, *_ = outline(packet._stack)
    ends = route(None if addressed is None else packet.headers[addressed], protocol)
    time = "" if seconds is None else f"{seconds:.9f}"
    return f"{opening(style) % (frame.number, time, ends, frame.wire_length)} {describe(packet, style)}"


def opening(style: Style) -> str:
    """A %-format for a line's number, time, route and size."""
    return style.paint("dim", "%5d %12s") + " %s %4d"


def route(header: Header | None, protocol: str) -> str:
    ends = [getattr(header, name) for name in header._spec.ends or ()] if header else ["", ""]
    source, destination = (f"LID {end}" if isinstance(end, int) else end for end in ends)
    return f"{source:>15} {'→' if header else ' '} {destination:<15} {protocol:<6}"


def describe(packet: DecodedPacket, style: Style = _PLAIN) -> str:
    """What the packet says, the verdicts on its CRCs, what is wrong with it, and what it came in."""
    headers, (*_, subject, speaker) = packet.headers, outline(packet._stack)
    words = [*(said(header, style) for header in headers[subject:speaker]), spoken(headers[speaker:])]
    return " ".join(filter(None, [*words, verdicts(packet, style), *map(remarked, headers[:subject])]))


def said(header: Header, style: Style) -> str:
    if style.link_rate and isinstance(header, Pause | PFC):
        return f"{header.summary()} ({pause_times(header, style.link_rate)})"
    return printable(header.summary())


def spoken(headers: Sequence[Header]) -> str:
    return printable(headers[0]._summary_with(headers[1:])) if headers else ""


def remarked(header: Header) -> str:
    return f"[{remark}]" if (remark := header._remark()) else ""


def verdicts(packet: DecodedPacket, style: Style) -> str:
    words = [] if packet._stack.placed else ["not decoded"]
    # What is left of a MAD is not worth a word.
    if packet.payload_length and MAD._spec not in packet._stack.innermost:
        words.append(f"payload={packet.payload_length}")
    for name in packet._stack.crcs:
        status = getattr(packet, name).status
        words.append(style.status(status, f"{name}={status}"))
    faults = [style.paint(each.severity, f"[{each.code}]") for each in problems(packet) if each.severity != "info"]
    if packet.stop and not faults:
        faults = [style.paint("dim", f"[cut in {packet.stop.layer}]")]
    return " ".join(words + faults)


def pause_times(header: Pause | PFC, link_rate: int) -> str:
    each = [header.quanta] if isinstance(header, Pause) else header.pauses.values()
    times = ", ".join(format_duration(pause_ns(quanta, link_rate)) for quanta in each)
    return f"{times or 'no pause'} at {format_rate(link_rate)}"
