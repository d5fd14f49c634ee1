"""The line that `dissect` prints for a frame."""

from functools import cache

from ibwire.capture.frames import Frame
from ibwire.capture.summary import format_packet_ends, plan_summary, summarize_packet
from ibwire.cli.render.times import RELATIVE, TimeColumn
from ibwire.style import Style

ARROW = "→"
_PLAIN = Style()


def format_summary_line(frame: Frame, style: Style = _PLAIN, times: TimeColumn = RELATIVE) -> str:
    """Return a frame's line: number, time, addresses, protocol, length and summary."""
    packet = frame.packet
    ends, summary = format_packet_ends(packet), summarize_packet(packet, style)
    source, destination = ends or ("", "")
    start = make_line_start(style).format(
        number=frame.number,
        time=times.format(frame.time_ns, frame._first_ns, frame._previous_ns),
        source=source,
        arrow=ARROW if ends else "",
        destination=destination,
        protocol=plan_summary(packet._stack).protocol,
        length=frame.wire_length,
    )
    return f"{start} {summary}" if summary else start


@cache
def make_line_start(style: Style) -> str:
    """Return the format string for the columns of a line that come before its summary."""
    when = style.paint("dim", "{number:5} {time:>12}")
    return when + " {source:>15} {arrow:1} {destination:<15} {protocol:<6} {length:4}"
