"""The page of `analyze --html`: its jobs and charts, and its tables of connections, taps, links and gateways."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import get_args

from ibwire.analysis.connections.rates import LONE_BYTES, WINDOW_NS
from ibwire.analysis.coverage import describe_skipped
from ibwire.analysis.gateways import Gateways, Load
from ibwire.analysis.links import Links, Pauses
from ibwire.analysis.report import AnalysisReport, Connection, End, PsnTrace, find_connection, format_address
from ibwire.analysis.series import PEAK, Series
from ibwire.capture.file_sets import CaptureFile
from ibwire.cli.render.analysis import count_connections, format_paused_range, orient_ends
from ibwire.cli.render.columns import UNIT_FORMATS
from ibwire.cli.render.findings import describe_no_faults, format_frame_numbers
from ibwire.cli.render.html.commands import list_commands
from ibwire.cli.render.html.filters import Filters, join_any, select_lane, select_way
from ibwire.cli.render.html.jobs import make_job_section
from ibwire.cli.render.html.ladders import classify_step, make_connection_ladder, make_finding_ladder
from ibwire.cli.render.html.page import (
    Cell,
    Chart,
    Figure,
    Line,
    Shape,
    Table,
    Unit,
    make_cell,
    make_figure,
    make_table,
    render_page,
)
from ibwire.findings import Diagnosis, Severity
from ibwire.headers.operations import format_opcode
from ibwire.style import escape_unprintable
from ibwire.transport.columns import Host
from ibwire.units import format_bytes, format_duration

# These keep the page small for any capture. The page says where one of them left something out.
_LIMITS = {"findings": 100, "jobs": 3, "connections": 2000, "ladders": 4}
_SEVERITIES = get_args(Severity)


def render_analysis_page(report: AnalysisReport, name: str, window: str = "", udp_ports: Iterable[int] = ()) -> str:
    """Return the HTML page of a report on the capture called `name`, or on its frames that match `window`."""
    filters = Filters(report, window)
    listed = [report.connections[place] for place in report.ranking[: _LIMITS["connections"]]]
    show_files = len(report.files) > 1
    return render_page(
        "analysis.html",
        name=name,
        report=report,
        no_faults=describe_no_faults(report.findings, report.coverage, "No fault found"),
        skipped=describe_skipped(report.coverage),
        connection_count=count_connections(report),
        limits=_LIMITS,
        format_end=_format_end,
        make_ends_table=_make_ends_table,
        make_connection_ladder=make_connection_ladder,
        make_finding_ladder=partial(make_finding_ladder, report=report),
        classify_step=classify_step,
        commands=list_commands(report, udp_ports),
        chart_scope=filters.scope if filters.has_one_clock else None,
        jobs=[make_job_section(job, report.findings, filters, show_files) for job in report.jobs[: _LIMITS["jobs"]]],
        connections=_make_connection_table(listed, report, filters),
        selected=[connection for connection in listed if connection.ladder],
        figures=[each for each in _make_figures(report, filters) if each.charts],
        links=_make_link_tables(report.links, filters, show_files),
        gateways=_make_gateway_tables(report.gateways, filters, show_files),
        taps=_make_tap_tables(report, filters),
        files=[_make_file_table(report.files)] * show_files,
        format_frame_numbers=partial(format_frame_numbers, show_files=show_files),
    )


def _make_figures(report: AnalysisReport, filters: Filters) -> Iterator[Figure]:
    timelines = report.timelines
    yield make_figure(
        "PSN against time",
        "A flat stretch is a stall; a drop is a resend. Long runs are thinned.",
        (_make_psn_chart(trace, find_connection(report, trace.connection), filters) for trace in timelines.psns),
    )
    window = format_duration(WINDOW_NS)
    highest = UNIT_FORMATS["b/s"](max((max(each.values) for each in timelines.throughput), default=0))
    note = (
        f"Payload, of all connections. A peak is an interval's busiest {window}, if that has over "
        f"{format_bytes(LONE_BYTES)}. The highest rate drawn is {highest}."
    )
    yield _make_timeline("Throughput", note, "b/s", timelines.throughput, "steps")
    yield _make_timeline("ECN marks", f"Marked packets in {window}.", "count", timelines.marks, "steps")
    yield _make_timeline("CNPs", f"Requests to slow down, in {window}.", "count", timelines.cnps, "steps")
    # A sender's series begins with its first pause.
    pauses = [Series(name, (0, *times), (0, *shares)) for name, times, shares in report.links.pause_timelines]
    note = "The share of the time for which a sender stopped its peer. A peak is an interval's worst millisecond."
    # The series are of the first queues whose paused time is known.
    queues = [each for each in report.links.pauses if each.frames and each.paused_ns is not None]
    drawn = queues[: sum(not each.name.endswith(PEAK) for each in pauses)]
    yield _make_timeline("Paused", note, "share", pauses, "steps", join_any(map(filters.select_queue, drawn)))
    note = "In blocks of 64 bytes. With too few for its next packet, a port must wait."
    yield _make_timeline("Credit on hand", note, "count", report.links.credit_timelines, "steps")
    note = "From a message's first packet to the answer that completed it."
    yield _make_timeline("Latency", note, "ns", timelines.latency, "dots")


def _make_timeline(
    title: str, note: str, unit: Unit, series: Sequence[Series], shape: Shape, selection: str = ""
) -> Figure:
    lines = [Line(*each, "peaks" if each.name.endswith(PEAK) else shape) for each in series]
    return make_figure(title, note, [Chart("", unit, lines, selection)])


def _make_psn_chart(trace: PsnTrace, connection: Connection, filters: Filters) -> Chart:
    sender = _format_end(connection.ends[trace.sender])
    lines = [
        Line(*trace.requests, "dots"),
        Line(*trace.acknowledgements, "steps", "good"),
        Line(*trace.resends, "dots", "warning"),
        Line(*trace.naks, "marks", "error"),
    ]
    return Chart(f"Connection {trace.connection}, from {sender}", "psn", lines, filters.select_connection(connection))


def _format_end(end: End) -> str:
    """Return the address and, if known, the QP number of one end of a connection."""
    address = escape_unprintable(str(Host(end.address, end.name)))
    return address if end.qpn is None else f"{address} QP {end.qpn:#x}"


def _make_connection_table(connections: Sequence[Connection], report: AnalysisReport, filters: Filters) -> Table:
    total, of_jobs = len(report.connections), [each for each in report.findings if each.code.startswith("job.")]
    note = (
        f"These are the {len(connections):,} that fared worst or carried most, of {total:,}. "
        "Sorting and filtering see only these; --json gives them all."
    )
    listed = make_table(
        "Connections",
        connections,
        {
            "#": lambda each: make_cell(each.number, "id"),
            "Type": lambda each: make_cell(each.service),
            "Ends": lambda each: Cell([_format_end(end) for end in orient_ends(each)], css_class="code"),
            "Findings": partial(_make_findings_cell, of_jobs=of_jobs),
            "Figures": lambda each: make_cell("estimated" if each.is_estimate else "counted"),
            "Messages": lambda each: make_cell(each.messages, "count"),
            "Bytes": lambda each: make_cell(each.payload_bytes, "count"),
            "Goodput": lambda each: make_cell(each.goodput, "b/s"),
            "While active": lambda each: make_cell(each.active_rate, "b/s"),
            "Round trip": lambda each: make_cell(each.ack_rtt_ns.p50 if each.ack_rtt_ns else None, "ns"),
            "MTU": lambda each: make_cell(each.mtu, "id"),
            "Latency p50": lambda each: make_cell(each.latency_ns.p50 if each.latency_ns else None, "ns"),
            "Latency p99": lambda each: make_cell(each.latency_ns.p99 if each.latency_ns else None, "ns"),
            "Resent packets": lambda each: make_cell(each.resent_packets, "count"),
            "Seq. NAKs": lambda each: make_cell(each.sequence_naks, "count"),
            "RNR NAKs": lambda each: make_cell(each.rnr_naks, "count"),
            "Time lost": lambda each: make_cell(_add_times_lost(each), "ns"),
        },
        len(connections),
        select=filters.select_connection,
        scope=filters.scope,
    )
    return listed._replace(note=note) if total > len(connections) else listed


def _add_times_lost(connection: Connection) -> int | None:
    return None if connection.time_stalled_ns is None else connection.time_lost_ns + connection.time_stalled_ns


def _make_findings_cell(connection: Connection, of_jobs: Sequence[Diagnosis]) -> Cell:
    """Return a cell of a connection's finding codes, which sorts by the worst severity."""
    if not (findings := [*(each for each in of_jobs if connection.number in each.connections), *connection.findings]):
        return Cell(["none"], 0, "dim")
    worst = min(_SEVERITIES.index(finding.severity) for finding in findings)
    codes = dict.fromkeys(finding.code for finding in findings)
    return Cell(list(codes), len(_SEVERITIES) - worst, f"code {_SEVERITIES[worst]}")


def _make_ends_table(connection: Connection) -> Table:
    """Return a table of what each end of one connection sent."""
    return make_table(
        f"Connection {connection.number}: what each end sent",
        connection.ends,
        {
            "End": lambda end: Cell([_format_end(end)], css_class="code"),
            "Packets": lambda end: make_cell(end.packets, "count"),
            "Messages": lambda end: make_cell(end.messages, "count"),
            "Bytes": lambda end: make_cell(end.payload_bytes, "count"),
            "MTU": lambda end: make_cell(end.mtu, "id"),
            "Most PSNs outstanding": lambda end: make_cell(end.outstanding_packets, "count"),
            "Most messages outstanding": lambda end: make_cell(end.outstanding_messages, "count"),
            "DSCP": lambda end: make_cell(end.dscp, "id"),
            "Priority": lambda end: make_cell(end.priority, "id"),
            "ECN marks": lambda end: make_cell(end.ecn_marked, "count"),
            "CNPs received": lambda end: make_cell(end.cnps_received, "count"),
        },
    )


def _make_file_table(files: Sequence[CaptureFile]) -> Table:
    columns: dict[str, Callable[[CaptureFile], Cell]] = {
        "File": lambda each: make_cell(each.name),
        "Tap": lambda each: make_cell(each.tap),
        "Frames": lambda each: make_cell(each.frames, "count"),
        "Damage": lambda each: make_cell(each.error),
    }
    return make_table("In the order in which they were read", files, columns)


def _make_tap_tables(report: AnalysisReport, filters: Filters) -> list[Table]:
    passages = make_table(
        "Between the taps",
        report.passages,
        {
            "Taps": lambda each: make_cell(
                f"{each.from_tap} {'→' if each.is_direction_known else 'and'} {each.to_tap}"
            ),
            "From": lambda each: make_cell(format_address(each.source)),
            "To": lambda each: make_cell(format_address(each.destination)),
            "Passed": lambda each: make_cell(each.passed, "count"),
            "Lost": lambda each: make_cell(each.lost, "count"),
            "Missed by the first tap": lambda each: make_cell(each.missed_at_from, "count"),
            "By the second": lambda each: make_cell(each.missed_at_to, "count"),
            "Not judged": lambda each: make_cell(each.unjudged, "count"),
        },
        select=lambda each: select_way(each.source, each.destination),
        scope=filters.scope,
    )
    lost = make_table(
        "Lost packets",
        [(passage, packet) for passage in report.passages for packet in passage.lost_packets],
        {
            "File": lambda pair: make_cell(pair[1].file),
            "Frame": lambda pair: make_cell(pair[1].frame, "id"),
            "Never reached tap": lambda pair: make_cell(pair[0].to_tap),
            "From": lambda pair: make_cell(format_address(pair[0].source)),
            "To": lambda pair: make_cell(f"{format_address(pair[0].destination)} QP {pair[1].dest_qp:#x}"),
            "Packet": lambda pair: make_cell(format_opcode(pair[1].opcode)),
            "PSN": lambda pair: make_cell(pair[1].psn, "id"),
        },
        select=lambda pair: filters.select_frames([pair[1].frame], [pair[1].file]),
    )
    return [each for each in (passages, lost) if each.rows]


def _make_link_tables(links: Links, filters: Filters, show_files: bool) -> list[Table]:
    credits = make_table(
        "Credit, in blocks of 64 bytes",
        links.credits,
        {
            "Port": lambda each: make_cell(each.port),
            "VL": lambda each: make_cell(each.vl),
            "Packets": lambda each: make_cell(each.packets, "count"),
            "Link packets": lambda each: make_cell(each.link_packets, "count"),
            "Least on hand": lambda each: make_cell(each.least, "count"),
            "Typical": lambda each: make_cell(each.typical, "count"),
            "Starved": lambda each: make_cell(each.starved_ns, "ns"),
            "Share": lambda each: make_cell(each.starved_share, "share"),
            "Longest": lambda each: make_cell(each.longest_starved_ns, "ns"),
            "Past the limit": lambda each: make_cell(each.blocks_over, "count"),
        },
        select=select_lane,
        scope=filters.scope,
    )
    pauses = make_table(
        "Pauses",
        links.pauses,
        {
            "Sender": lambda each: make_cell(each.sender),
            "Priority": lambda each: make_cell("all" if each.priority is None else each.priority),
            "Pauses": lambda each: make_cell(each.frames, "count"),
            "Resumes": lambda each: make_cell(each.resumes, "count"),
            "Quanta": lambda each: make_cell(each.quanta, "count"),
            "Paused": _make_paused_cell,
            "Share": lambda each: make_cell(each.share, "share"),
            "Longest": lambda each: make_cell(each.longest_ns, "ns"),
        },
        select=filters.select_queue,
        scope=filters.scope,
    )
    if any(each.paused_ns is None for each in links.pauses):
        pauses = pauses._replace(note=f"Give --link-rate for exact times and a timeline. {pauses.note}")
    dcbx = make_table(
        "DCBX",
        links.dcbx,
        {
            "Sender": lambda each: make_cell(each.sender),
            "PFC on priorities": lambda each: _make_list_cell(each.pfc),
            "Willing": lambda each: make_cell({True: "yes", False: "no", None: None}[each.willing]),
            "ETS shares": lambda each: _make_list_cell(each.ets.bandwidth if each.ets else None),
            "RoCE priority": lambda each: make_cell(each.roce_priority),
            "Frame": lambda each: make_cell(each.frame, "id"),
            "File": lambda each: make_cell(each.file if show_files else None),
        },
        select=lambda each: filters.select_frames([each.frame], [each.file]),
    )
    return [each for each in (credits, pauses, dcbx) if each.rows]


def _make_gateway_tables(gateways: Gateways, filters: Filters, show_files: bool) -> list[Table]:
    moves = make_table(
        "GIDs that moved",
        gateways.moves,
        {
            "GID": lambda each: make_cell(each.gid),
            "From": lambda each: make_cell(each.before),
            "To": lambda each: make_cell(each.after),
            "At": lambda each: make_cell(each.time_ns, "ns"),
            "Gap": lambda each: make_cell(each.gap_ns, "ns"),
            "Frames": lambda each: make_cell(format_frame_numbers(each.frames, each.files, show_files=show_files)),
        },
        select=lambda each: filters.select_frames(each.frames, each.files),
    )
    unanswered = make_table(
        "Requests left unanswered",
        gateways.unanswered,
        {
            "Asker": lambda each: make_cell(each.asker),
            "About": lambda each: make_cell(each.target),
            "Kind": lambda each: make_cell(each.protocol),
            "Tries": lambda each: make_cell(each.requests, "count"),
            "At": lambda each: make_cell(each.time_ns, "ns"),
            "Answered after": lambda each: make_cell(each.answered_after_ns, "ns"),
            "Frames": lambda each: make_cell(format_frame_numbers(each.frames, each.files, show_files=show_files)),
        },
        select=lambda each: filters.select_frames(each.frames, each.files),
    )
    ports = _make_load_table(
        "port", [(gateway.address, load) for gateway in gateways.gateways for load in gateway.ports]
    )
    gids = _make_load_table("GID", [(gateway.address, load) for gateway in gateways.gateways for load in gateway.gids])
    hosts = make_table(
        "Who served each host",
        [(gateway.address, served) for gateway in gateways.gateways for served in gateway.hosts],
        {
            "Host": lambda pair: make_cell(pair[1].host),
            "Gateway": lambda pair: make_cell(pair[0]),
            "GID": lambda pair: make_cell(pair[1].gid),
            "LID": lambda pair: make_cell(pair[1].lid, "id"),
            "Port": lambda pair: make_cell(pair[1].port),
            "Frame": lambda pair: make_cell(pair[1].frame, "id"),
            "File": lambda pair: make_cell(pair[1].file if show_files else None),
        },
        select=lambda pair: filters.select_frames([pair[1].frame], [pair[1].file]),
    )
    return [each for each in (moves, unanswered, ports, gids, hosts) if each.rows]


def _make_load_table(kind: str, loads: Sequence[tuple[str, Load]]) -> Table:
    """Return a table of the gateways' traffic by "port" or by "GID"."""
    return make_table(
        f"Load by {kind}",
        loads,
        {
            "Gateway": lambda pair: make_cell(pair[0]),
            f"Its {kind}": lambda pair: make_cell(pair[1].name),
            "GIDs": lambda pair: make_cell(pair[1].gids if kind == "port" else None, "count"),
            "Hosts": lambda pair: make_cell(pair[1].hosts, "count"),
            "Packets": lambda pair: make_cell(pair[1].packets, "count"),
            "Bytes": lambda pair: make_cell(pair[1].bytes, "count"),
        },
    )


def _make_paused_cell(pauses: Pauses) -> Cell:
    if pauses.paused_ns is not None:
        return make_cell(pauses.paused_ns, "ns")
    return Cell([format_paused_range(pauses)], pauses.least_paused_ns, "number")


def _make_list_cell(numbers: Sequence[int] | None) -> Cell:
    return Cell([]) if numbers is None else make_cell(", ".join(map(str, numbers)) or "none")
