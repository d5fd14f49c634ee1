"""The line that `dissect` prints for a frame."""

from collections.abc import Sequence

from ibwire.capture.frames import Frame
from ibwire.capture.summary import format_packet_ends, plan_summary, summarize_packet
from ibwire.cli.render.times import RELATIVE, TimeColumn
from ibwire.style import Style

_PLAIN = Style()


def format_summary_line(frame: Frame, style: Style = _PLAIN, times: TimeColumn = RELATIVE) -> str:
    """Return a frame's line: number, time, addresses, protocol, length and summary."""
    packet, time = frame.packet, times.format(frame.time_ns, frame._first_ns, frame._previous_ns)
    ends = format_addresses(format_packet_ends(packet), plan_summary(packet._stack).protocol)
    prefix = make_prefix_template(style) % (frame.number, time, ends, frame.wire_length)
    return f"{prefix} {summarize_packet(packet, style)}"


def make_prefix_template(style: Style) -> str:
    """Return the %-format for the start of a line: frame number, seconds, addresses and length."""
    return style.paint("dim", "%5d %12s") + " %s %4d"


def format_addresses(ends: Sequence[str], protocol: str) -> str:
    """Return a source and a destination, if there are any, and the protocol, as fixed-width columns."""
    source, destination = ends or ("", "")
    return f"{source:>15} {'→' if ends else ' '} {destination:<15} {protocol:<6}"
