"""The line that `dissect` prints for a frame."""

from functools import cache
from typing import Any

from ibwire.capture.frames import Frame
from ibwire.capture.summary import format_packet_ends, plan_summary, summarize_packet
from ibwire.cli.render.times import RELATIVE, TimeColumn
from ibwire.style import Style

ARROW = "→"
_PLAIN = Style()


def format_summary_line(frame: Frame, style: Style = _PLAIN, times: TimeColumn = RELATIVE) -> str:
    """Return a frame's line: number, time, addresses, protocol, length and summary."""
    start, summary = make_line_start(style).format_map(list_cells(frame, times)), summarize_packet(frame.packet, style)
    return f"{start} {summary}" if summary else start


def list_cells(frame: Frame, times: TimeColumn = RELATIVE) -> dict[str, Any]:
    """Return the columns of a frame's line that come before its summary."""
    ends = format_packet_ends(frame.packet)
    source, destination = ends or ("", "")
    return {
        "number": frame.number,
        "time": times.format(frame.time_ns, frame._first_ns, frame._previous_ns),
        "source": source,
        "arrow": ARROW if ends else "",
        "destination": destination,
        "protocol": plan_summary(frame.packet._stack).protocol,
        "length": frame.wire_length,
    }


@cache
def make_line_start(style: Style) -> str:
    """Return the format string for the columns of a line that come before its summary."""
    when = style.paint("dim", "{number:5} {time:>12}")
    return when + " {source:>15} {arrow:1} {destination:<15} {protocol:<6} {length:4}"
