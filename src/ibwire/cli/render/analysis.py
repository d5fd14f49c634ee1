"""The report of `analyze` as text (verdict, findings, connections, taps, links and gateways) and as JSON."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, fields
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

from ibwire.analysis.gateways import Gateway, Gateways, Load, Move, UnansweredRequest
from ibwire.analysis.links import DCBX, Credit, Links, Pauses
from ibwire.analysis.links.dcbx import format_priorities
from ibwire.analysis.percentiles import Percentiles
from ibwire.analysis.report import (
    AnalysisReport,
    Connection,
    End,
    Passage,
    SenderTime,
    Step,
    format_address,
)
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.columns import UNIT_FORMATS, align_columns
from ibwire.cli.render.findings import (
    format_damaged_files,
    format_filter_line,
    format_finding_title,
    format_frame_numbers,
    format_verdict,
    wrap_text,
)
from ibwire.cli.render.jobs import format_jobs, job_to_json
from ibwire.cli.render.storage import format_storage, queue_to_json
from ibwire.findings import Diagnosis
from ibwire.findings.catalogue import format_percent
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted, format_bytes, format_duration

T = TypeVar("T")

# -V lifts these limits.
_MAX_FINDINGS, _MAX_CONNECTIONS, _MAX_LADDER_STEPS = 4, 5, 40

_MAX_LINK_ROWS = 5
CONNECTION_HEADINGS = "#||From|To|DSCP|Messages|Bytes|While active|Round trip|Resent|NAKs".split("|")  # noqa: SIM905
_FAULT_STEPS = frozenset(("NAK", "RNR NAK", "resend", "gap"))
_ACTIVITIES = ("sending", "waiting for answers", "recovering", "paused", "throttled", "idle")
_PAIRING = {
    "cm": "paired by the CM's handshake",
    "psn": "paired by their PSNs",
    "datagram": "paired by their QP numbers",
    None: "not paired",
}


def count_connections(report: AnalysisReport) -> str:
    datagrams = report.services.get("UD", 0)
    connections = counted(len(report.connections) - datagrams, "connection")
    return connections + f" and {counted(datagrams, 'datagram flow')}" * bool(datagrams)


def format_analysis(
    name: str, report: AnalysisReport, style: Style, *, everything: bool, is_selection: bool
) -> Iterator[str]:
    """Yield the lines of the report. With `is_selection`, the connections are shown in detail, with ladders."""
    connections = count_connections(report) + " selected" * is_selection
    extent = f"{counted(report.frames, 'frame')} in {format_duration(report.duration_ns)}, {connections}"
    result = format_verdict(report.findings, report.coverage, style, "nothing wrong was found")
    yield f"{escape_unprintable(name)}: {result} ({extent})"
    show_files = len(report.files) > 1
    yield from format_damaged_files(report.files, style)
    shown = report.findings if everything else report.findings[:_MAX_FINDINGS]
    for finding in shown:
        yield ""
        yield from format_diagnosis(
            finding, style, show_advice=everything or finding.severity != "info", show_files=show_files
        )
    if rest := report.findings[len(shown) :]:
        yield ""
        yield from wrap_text(
            f"{', '.join(f'{each.code} ({each.severity})' for each in rest)}. -V shows them.", "Also: ", style.width
        )

    if not is_selection:
        yield from format_jobs(report.jobs, style, everything=everything)
    yield from format_storage(report.storage, style, everything=everything)
    chosen = [report.connections[at] for at in (report.ranking if everything else report.ranking[:_MAX_CONNECTIONS])]
    if is_selection:
        for connection in filter(lambda each: each.ladder or len(chosen) == 1, chosen):
            yield ""
            yield from format_connection(connection, style, everything=everything, show_files=show_files)
    if chosen and not (is_selection and len(chosen) == 1):
        yield ""
        yield from _format_connection_table(chosen, style)
        if more := len(report.connections) - len(chosen):
            yield style.paint("dim", f"and {more:,} more: -V lists them, and --connection shows one in detail")
    yield from _format_tap_table(report.passages, style, limit=None if everything else _MAX_CONNECTIONS)
    yield from format_link_tables(report.links, report.gateways, style, show_files=show_files)


def _format_tap_table(passages: Sequence[Passage], style: Style, limit: int | None) -> Iterator[str]:
    """Yield a table of the packets that passed or were lost between taps."""
    if not passages:
        return
    rows = [["Between taps", "From", "To", "Passed", "Lost", "Missed by a tap", "Not judged"]]
    for each in passages[:limit]:
        taps = escape_unprintable(f"{each.from_tap} {'→' if each.is_direction_known else 'and'} {each.to_tap}")
        counts = each.passed, each.lost, each.missed_at_from + each.missed_at_to, each.unjudged
        rows.append([taps, *map(format_address, (each.source, each.destination)), *(f"{count:,}" for count in counts)])
    yield ""
    yield from align_columns(rows, style, left=(0, 1, 2))
    if more := len(passages) - len(passages[:limit]):
        yield style.paint("dim", f"and {more:,} more: -V lists them")


def format_diagnosis(finding: Diagnosis, style: Style, *, show_advice: bool, show_files: bool) -> Iterator[str]:
    """Yield a finding's heading, its message, and its advice."""
    heading = format_finding_title(finding, style)
    if finding.connections:
        heading += f", connection {finding.connections[0]}"
        heading += f" and {len(finding.connections) - 1:,} more" * bool(finding.connections[1:])
    if finding.frames:
        frames = format_frame_numbers(finding.frames, finding.files, show_files=show_files)
        heading += f", frame{'s' * bool(finding.frames[1:])} {frames}"
    yield heading
    yield from wrap_text(escape_unprintable(finding.message), "  ", style.width)
    if finding.advice and show_advice:
        yield from wrap_text(escape_unprintable(finding.advice), "  Next: ", style.width)
    if finding.frames and finding.filter and show_advice:
        yield format_filter_line(finding, style)


def _format_end(end: End) -> str:
    """Return the name or address, and the QP number of one end of a connection."""
    host = escape_unprintable(end.name) if end.name else format_address(end.address)
    return f"{host} QP {'?' if end.qpn is None else hex(end.qpn)}"


def _format_traffic_class(end: End) -> str:
    """Return an end's DSCP and priority or, on InfiniBand, its service level."""
    if end.dscp is None:
        return "?" if end.priority is None else f"SL{end.priority}"
    return str(end.dscp) + f" p{end.priority}" * (end.priority is not None)


def orient_ends(connection: Connection) -> tuple[End, End]:
    """Return the end that sent most payload, and then the other. A READ's payload is sent by its responder."""
    one, other = connection.ends
    return (other, one) if other.sent_bytes > one.sent_bytes else (one, other)


def _format_connection_table(connections: Sequence[Connection], style: Style) -> Iterator[str]:
    has_tenants = len({(each.vlan, each.vni) for each in connections}) > 1
    rows = [CONNECTION_HEADINGS, *(format_connection_row(each, with_scope=has_tenants) for each in connections)]
    yield from align_columns(rows, style, left=(1, 2, 3, 4))
    if any(each.is_estimate for each in connections):
        yield style.paint("dim", "~ is an estimate from PSNs and MSNs, since the capture lacks packets")


def format_connection_row(connection: Connection, *, with_scope: bool) -> list[str]:
    ends, about = orient_ends(connection), "~" * connection.is_estimate
    return [
        str(connection.number),
        connection.service + _format_scope(connection) * with_scope,
        *map(_format_end, ends),
        "/".join(map(_format_traffic_class, ends)),
        f"{about}{connection.messages:,}",
        about + format_bytes(connection.payload_bytes),
        about + UNIT_FORMATS["b/s"](connection.active_rate) if connection.active_rate else "-",
        format_duration(connection.ack_rtt_ns.p50) if connection.ack_rtt_ns else "-",
        f"{connection.resent_packets:,}",
        f"{connection.sequence_naks + connection.rnr_naks:,}",
    ]


def _format_scope(connection: Connection) -> str:
    scopes = {"VNI": connection.vni, "VLAN": connection.vlan}
    return "".join(f" {name} {value}" for name, value in scopes.items() if value is not None)


def format_connection(connection: Connection, style: Style, *, everything: bool, show_files: bool) -> Iterator[str]:
    """Yield the details of one connection: its ends, messages, sizes, latency and ladder."""
    title = style.paint("title", f"Connection {connection.number}")
    first = format_frame_numbers([connection.first_frame], [connection.first_file], show_files=show_files)
    last = format_frame_numbers([connection.last_frame], [connection.last_file], show_files=show_files)
    service = connection.service + _format_scope(connection)
    yield f"{title}: {service}, frames {first} to {last}, ends {_PAIRING[connection.paired_by]}"
    for letter, end in zip("AB", connection.ends, strict=True):
        yield from wrap_text(f"{_format_end(end)}: {_describe_end(end)}", f"  {letter}  ", style.width)
    operations = (
        f"{amount.messages:,} {name} ({format_bytes(amount.bytes)})" for name, amount in connection.operations.items()
    )
    about = "about " * connection.is_estimate
    rates = {"overall": connection.goodput, "while active": connection.active_rate}
    lines = {
        "Messages": ", ".join(operations)
        + f" in the capture, of about {connection.messages:,}" * connection.is_estimate,
        "Goodput": ", ".join(f"{about}{UNIT_FORMATS['b/s'](rate)} {when}" for when, rate in rates.items() if rate),
        "Sizes": ", ".join(
            f"{count:,} up to {limit:,} B" if limit else f"{count:,} empty" for limit, count in connection.sizes.items()
        ),
        "Latency": _format_percentiles(connection.latency_ns),
        "Round trip": _format_percentiles(connection.ack_rtt_ns),
    }
    lines |= {f"Time of {letter}": _format_time(end.time) for letter, end in zip("AB", connection.ends, strict=True)}
    for name, text in lines.items():
        yield from wrap_text(text, f"  {name + ':':<12}", style.width)
    if connection.ladder:
        yield ""
        yield from _format_ladder(connection.ladder, style, everything=everything, show_files=show_files)


def _format_percentiles(times: Percentiles | None) -> str:
    return ", ".join(f"{name} {format_duration(ns)}" for name, ns in times._asdict().items()) if times else ""


def _format_time(time: SenderTime | None) -> str:
    """Return where a sender's time went, the largest part first."""
    parts = sorted(zip(time or (), _ACTIVITIES, strict=False), reverse=True)
    return ", ".join(f"{format_duration(ns)} {activity}" for ns, activity in parts if ns)


def _describe_end(end: End) -> str:
    """Return what one end of a connection sent, with its MTU, traffic class and ECN counts."""
    facts = [f"sent {counted(end.packets, 'packet')}", f"MTU {end.mtu}" * bool(end.mtu)]
    facts += [
        f"DSCP {end.dscp}" * (end.dscp is not None),
        f"{'priority' if end.lid is None else 'SL'} {end.priority}" * (end.priority is not None),
    ]
    if end.outstanding_messages:
        facts.append(
            f"at most {counted(end.outstanding_messages, 'message')} and "
            f"{counted(end.outstanding_packets or 0, 'PSN')} outstanding"
        )
    if end.ecn_capable or end.ecn_marked or end.cnps_received:
        facts.append(
            f"{end.ecn_capable:,} ECN-capable, {end.ecn_marked:,} marked, {counted(end.cnps_received, 'CNP')} received"
        )
    return ", ".join(filter(None, facts))


def _format_ladder(steps: Sequence[Step], style: Style, *, everything: bool, show_files: bool) -> Iterator[str]:
    """Yield a connection's ladder diagram. A long one keeps its start, its end and the steps around faults."""
    kept = set(range(len(steps)))
    if not everything and len(steps) > _MAX_LADDER_STEPS:
        near_faults = (
            near for at, step in enumerate(steps) if step.kind in _FAULT_STEPS for near in (at - 1, at, at + 1)
        )
        wanted = dict.fromkeys([0, 1, 2, len(steps) - 1, *near_faults, *range(_MAX_LADDER_STEPS)])
        kept = set([at for at in wanted if 0 <= at < len(steps)][:_MAX_LADDER_STEPS])
    rows = [["Frame", "Time", "A" + " " * 24 + "B", "PSN", "Packets", "Took", ""]]
    for at in sorted(kept):
        if at and at - 1 not in kept:
            rows.append(["…", *[""] * 6])
        step = steps[at]
        text = f" {step.kind}{f' {format_bytes(step.bytes)}' * (step.kind not in _FAULT_STEPS or bool(step.bytes))} "
        arrow = f"◀{text:─^25}" if step.sender else f"{text:─^25}▶"
        latency = "" if step.latency_ns is None else format_duration(step.latency_ns)
        frame = format_frame_numbers([step.frame], [step.file], show_files=show_files)
        rows.append([frame, f"{step.time_ns / 1e9:.6f}", arrow, str(step.psn), str(step.packets), latency, step.note])
    yield from align_columns(rows, style, left=(2, 6))
    if len(kept) < len(steps):
        yield style.paint("dim", f"{len(steps) - len(kept):,} more steps: -V shows them")


def format_link_tables(links: Links, gateways: Gateways, style: Style, *, show_files: bool = False) -> Iterator[str]:
    """Yield the tables of credits, pauses, DCBX and gateways, each after an empty line."""
    yield from _format_table(
        style, "Credit (blocks)|Least|Typical|Starved|Share|Past the limit", links.credits, _format_credit_row
    )
    yield from _format_table(
        style, "Pauses from|Priority|Pauses|Resumes|Quanta|Paused|Share", links.pauses, _format_pause_row
    )
    yield from _format_table(style, "DCBX from|PFC on|Willing|RoCE priority|ETS shares", links.dcbx, _format_dcbx_row)
    ports = [(gateway, load) for gateway in gateways.gateways for load in gateway.ports or gateway.gids]
    yield from _format_table(style, "Gateway|Port|GIDs|Hosts|Packets|Bytes", ports, _format_load_row)
    yield from _format_table(style, "Moved|From|To|At|Frames", gateways.moves, partial(_format_move_row, show_files))
    unanswered = partial(_format_unanswered_row, show_files)
    yield from _format_table(style, "No answer to|About|Kind|Tries|First frame", gateways.unanswered, unanswered)


def _format_table(
    style: Style, headings: str, items: Sequence[T], format_row: Callable[[T], list[str]]
) -> Iterator[str]:
    """Yield a table of the first few items, or nothing if there are none. `headings` are separated by bars."""
    if not items:
        return
    rows = [headings.split("|"), *(list(map(escape_unprintable, format_row(each))) for each in items[:_MAX_LINK_ROWS])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    yield from ("", style.paint("title", heading), *lines)
    if len(items) > _MAX_LINK_ROWS:
        yield style.paint("dim", f"and {len(items) - _MAX_LINK_ROWS:,} more")


def _format_optional(value: T | None, format_value: Callable[[T], str] = "{:,}".format) -> str:
    return "-" if value is None else format_value(value)


def _format_credit_row(credit: Credit) -> list[str]:
    return [
        f"port {credit.port} VL {credit.vl}",
        _format_optional(credit.least),
        _format_optional(credit.typical),
        _format_optional(credit.starved_ns, format_duration),
        _format_optional(credit.starved_share, format_percent),
        _format_optional(credit.blocks_over),
    ]


def format_paused_range(pauses: Pauses) -> str:
    """Return the least and the most time that a sender may have paused its peer, such as "2 µs to 80 µs"."""
    return " to ".join(dict.fromkeys(map(format_duration, (pauses.least_paused_ns, pauses.most_paused_ns))))


def _format_pause_row(pauses: Pauses) -> list[str]:
    return [
        pauses.sender,
        "all" if pauses.priority is None else str(pauses.priority),
        *map(_format_optional, (pauses.frames, pauses.resumes, pauses.quanta)),
        format_paused_range(pauses),
        "needs --link-rate" if pauses.share is None else format_percent(pauses.share),
    ]


def _format_dcbx_row(dcbx: DCBX) -> list[str]:
    return [
        dcbx.sender,
        _format_optional(dcbx.pfc, format_priorities),
        _format_optional(dcbx.willing, lambda is_willing: "yes" if is_willing else "no"),
        _format_optional(dcbx.roce_priority),
        format_priorities(dcbx.ets.bandwidth) if dcbx.ets else "-",
    ]


def _format_load_row(pair: tuple[Gateway, Load]) -> list[str]:
    gateway, load = pair
    return [gateway.address, load.name, *map(_format_optional, (load.gids, load.hosts, load.packets, load.bytes))]


def _format_move_row(show_files: bool, move: Move) -> list[str]:
    frames = format_frame_numbers(move.frames, move.files, show_files=show_files)
    return [move.gid, move.before, move.after, format_duration(move.time_ns), frames]


def _format_unanswered_row(show_files: bool, request: UnansweredRequest) -> list[str]:
    frame = format_frame_numbers(request.frames[:1], request.files[:1], show_files=show_files)
    return [request.asker, request.target, request.protocol, _format_optional(request.requests), frame]


_FIELD_NAMES = {cls: [each.name for each in fields(cls)] for cls in (Connection, End, Step)}
_FIELD_GETTERS = {cls: attrgetter(*names) for cls, names in _FIELD_NAMES.items()}


def format_analysis_json(report: AnalysisReport) -> Iterator[str]:
    """Yield the report as pieces of one JSON object, a connection at a time since there may be very many."""
    omitted = "findings", "timelines", "curves"
    links = {name: value for name, value in _to_dict(report.links).items() if not name.endswith(omitted)}
    gateways = {name: value for name, value in _to_dict(report.gateways).items() if name != "findings"}
    head: dict[str, Any] = {"schema": SCHEMA_VERSION, "frames": report.frames, "duration_ns": report.duration_ns}
    head["coverage"] = asdict(report.coverage)
    head |= {name: list(map(_to_dict, getattr(report, name))) for name in ("files", "taps", "passages")}
    head |= {"findings": list(map(vars, report.findings)), "links": links, "gateways": gateways}
    head["storage"] = list(map(queue_to_json, report.storage))
    head |= {"jobs": list(map(job_to_json, report.jobs)), "connections": []}
    yield json.dumps(head).removesuffix("]}")
    for at, connection in enumerate(report.connections):
        yield ", " * bool(at) + json.dumps(_connection_to_json(connection))
    yield "]}\n"


def _to_dict(value: Any) -> dict[str, Any]:
    return asdict(value, dict_factory=lambda items: {name: each for name, each in items if name[0] != "_"})


def _to_shallow_dict(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields as a dict, several times faster than `asdict`."""
    return dict(zip(_FIELD_NAMES[type(value)], _FIELD_GETTERS[type(value)](value), strict=True))


def _connection_to_json(connection: Connection) -> dict[str, Any]:
    return _to_shallow_dict(connection) | {
        "ends": [_to_shallow_dict(end) | {"time": end.time and end.time._asdict()} for end in connection.ends],
        "operations": {name: amount._asdict() for name, amount in connection.operations.items()},
        "latency_ns": connection.latency_ns and connection.latency_ns._asdict(),
        "ack_rtt_ns": connection.ack_rtt_ns and connection.ack_rtt_ns._asdict(),
        "findings": list(map(vars, connection.findings)),
        "ladder": list(map(_to_shallow_dict, connection.ladder)),
    }
