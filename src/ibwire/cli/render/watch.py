"""What `watch` prints while it runs, as text and as JSON: findings, intervals and saved files."""

import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any

from ibwire.analysis.report import format_address
from ibwire.analysis.watch.saving import Saved
from ibwire.analysis.watch.updates import Counts, LiveConnection, LiveEnd, LiveFinding, Update
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.columns import UNIT_FORMATS, align_columns
from ibwire.cli.render.findings import format_finding_title, format_frame_numbers, wrap_text
from ibwire.findings.evidence import format_ranges, list_ranges, to_frame_set
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted, format_bytes, format_duration

# A shorter lag is usual: libpcap holds packets for up to a second.
NOTABLE_LAG_NS = 2 * 10**9
_MIN_END_WIDTH, _MAX_FRAMES = 16, 3
# The titles of those of `Counts` that show trouble.
_TROUBLE = {"resent": "Resent", "naks": "NAKs", "rnr_naks": "RNR NAKs", "cnps": "CNPs", "marked": "Marked"}
_format_rate = UNIT_FORMATS["b/s"]


def _format_time(update: Update, layout: str = "%Y-%m-%d %H:%M:%S") -> str:
    """Return the capture's time of day, or the computer's until there is a frame."""
    return time.strftime(layout, time.localtime(None if update.time_ns is None else update.time_ns // 10**9))


def format_finding(finding: LiveFinding, update: Update, style: Style, *, show_files: bool) -> Iterator[str]:
    """Yield a new finding. Its connections' numbers are left out, since no table has them until the end."""
    heading = f"{_format_time(update)} {format_finding_title(finding, style)}{' again' * finding.is_repeat}"
    if finding.frames and not finding.is_repeat:
        frames = format_frame_numbers(finding.frames[:_MAX_FRAMES], finding.files[:_MAX_FRAMES], show_files=show_files)
        heading += f", frame{'s' * bool(finding.frames[1:])} {frames}{', …' * bool(finding.frames[_MAX_FRAMES:])}"
    yield heading
    yield from wrap_text(escape_unprintable(finding.message), "  ", style.width)
    if finding.advice and finding.severity != "info":
        yield from wrap_text(escape_unprintable(finding.advice), "  Next: ", style.width)


def is_shown(finding: LiveFinding, lines: Sequence[str], style: Style) -> bool:
    """Return whether the lines of a report have a finding's whole message."""
    return set(wrap_text(escape_unprintable(finding.message), "  ", style.width)) <= set(lines)


def format_saved(saved: Saved, style: Style) -> Iterator[str]:
    """Yield the name of a saved file, and for each of its triggers the command that lists its frames."""
    path = escape_unprintable(shlex.quote(saved.path))
    yield f"{style.paint('good', 'saved')} {path} ({counted(saved.frames, 'frame')}, {format_bytes(saved.size)})"
    for each in saved.triggers:
        if each.frames:
            selection = format_ranges("frame.number", list_ranges(to_frame_set(each.frames)))
            yield f"  {each.name}: -Y '{selection}'"


def _list_trouble(counts: Counts) -> list[str]:
    found = ((count, word) for name, word in _TROUBLE.items() if (count := getattr(counts, name)))
    return [counted(count, word[:-1]) if word.endswith("s") else f"{count:,} {word.lower()}" for count, word in found]


def _list_shortfalls(update: Update) -> list[str]:
    """Return how the capture or the analysis has failed to keep up."""
    behind = [f"{format_duration(update.lag_ns)} behind"] * (update.lag_ns >= NOTABLE_LAG_NS)
    return behind + [f"{update.dropped:,} dropped by the capture"] * bool(update.dropped)


def _describe_traffic(update: Update) -> str:
    if not update.counts.packets:
        return "no RDMA packets"
    packets, connections = counted(update.counts.packets, "packet"), counted(update.active, "connection")
    return f"{_format_rate(update.rate)}, {packets}, {connections}"


def _format_end(end: LiveEnd, width: int | None = None) -> str:
    """Return a host and its QP. If that is too wide its start is cut, since addresses differ most at their ends."""
    host = escape_unprintable(end.host.name) if end.host.name else format_address(end.host.address)
    text = host if end.qpn is None else f"{host} QP {end.qpn:#x}"
    return f"…{text[1 - width :]}" if width and len(text) > width else text


def format_interval(update: Update) -> Iterator[str]:
    """Yield an interval as lines for a log: the link, its busiest connection and its worst."""
    stamp = _format_time(update)
    yield f"{stamp} {', '.join([_describe_traffic(update), *_list_trouble(update.counts), *_list_shortfalls(update)])}"
    for title, connections in ("busiest", update.busiest), ("worst", update.worst):
        for each in connections[:1]:
            figures = ", ".join([_format_rate(each.rate), *_list_trouble(each.counts)])
            yield f"{stamp}   {title} {' → '.join(map(_format_end, each.ends))}: {figures}"


def format_table(update: Update, worst: Update | None, style: Style, columns: int, rows: int) -> Iterator[str]:
    """Yield the live table, with up to `rows` connections of each kind. `worst` is the last update with trouble."""
    totals = ", ".join([counted(update.frames, "frame"), *_list_trouble(update.totals)])
    yield style.paint("dim", "─" * columns)
    yield style.paint("title", _fit(f"{_format_time(update, '%H:%M:%S')}  {_describe_traffic(update)}", columns))
    yield _fit(f"In all: {totals}", columns)
    if shortfalls := _list_shortfalls(update):
        yield style.paint("warning", _fit(f"Not keeping up: {', '.join(shortfalls)}", columns))
    sections = {"Busiest": update.busiest[:rows]}
    if worst:
        sections["Worst" if worst is update else f"Worst at {_format_time(worst, '%H:%M:%S')}"] = worst.worst[:rows]
    for title, connections in sections.items():
        if connections:
            yield from _format_connections(title, connections, style, columns)


def _fit(text: str, columns: int) -> str:
    """Return as many of a line's comma-separated parts as fit, so that no number is cut."""
    return text if len(text) <= columns else f"{text[: columns - 1].rpartition(', ')[0]}, …"


def _format_connections(title: str, connections: Sequence[LiveConnection], style: Style, columns: int) -> Iterator[str]:
    """Yield a table of connections, without the counts that are 0 for all of them or do not fit."""
    counts = {title: [getattr(each.counts, name) for each in connections] for name, title in _TROUBLE.items()}
    figures = [["Rate", *(_format_rate(each.rate) for each in connections)]]
    figures += [[name, *map("{:,}".format, values)] for name, values in counts.items() if any(values)]
    # What is left for each end of a connection, after each column of figures.
    widths = [(columns - used - len(" → ")) // 2 for used in accumulate(2 + max(map(len, each)) for each in figures)]
    widths = [each for each in widths if each >= _MIN_END_WIDTH] or [_MIN_END_WIDTH]
    figures, width = figures[: len(widths)], widths[-1]
    ends = [title, *(" → ".join(_format_end(end, width) for end in each.ends) for each in connections)]
    return align_columns(list(zip(ends, *figures, strict=True)), style, left=(0,))


def _tag(kind: str, values: dict[str, Any]) -> dict[str, Any]:
    return {"schema": SCHEMA_VERSION, "type": kind, **values}


def finding_to_json(finding: LiveFinding, update: Update) -> dict[str, Any]:
    values = {name: value for name, value in vars(finding).items() if name != "connections"}
    return _tag("finding", {"time_ns": update.time_ns, **values})


def saved_to_json(saved: Saved) -> dict[str, Any]:
    return _tag("saved", asdict(saved))


def interval_to_json(update: Update, *, counts_drops: bool) -> dict[str, Any]:
    values = {name: getattr(update, name) for name in ("time_ns", "interval_ns", "frames", "lag_ns", "rate", "active")}
    values["dropped"] = update.dropped if counts_drops or update.dropped else None
    values |= {name: getattr(update, name)._asdict() for name in ("counts", "totals")}
    values |= {name: list(map(_connection_to_json, getattr(update, name))) for name in ("busiest", "worst")}
    return _tag("interval", values)


def _connection_to_json(connection: LiveConnection) -> dict[str, Any]:
    ends = [{**end.host._asdict(), "qpn": end.qpn} for end in connection.ends]
    return {"ends": ends, "rate": connection.rate, "counts": connection.counts._asdict()}
