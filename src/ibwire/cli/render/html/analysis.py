"""The page of `analyze --html`."""

from collections.abc import Iterator, Sequence
from functools import partial

from ibwire.analysis.coverage import describe_skipped
from ibwire.analysis.report import AnalysisReport, Connection, PsnTrace, Series
from ibwire.cli.render.html.charts import Chart, Figure, Line, Shape, figure
from ibwire.cli.render.html.connections import connection_table, end_name, ends_table, rungs, tone_of
from ibwire.cli.render.html.files import file_table, tap_tables
from ibwire.cli.render.html.links import gateway_tables, link_tables
from ibwire.cli.render.html.page import render_page
from ibwire.cli.render.reports import describe_clear, frames_text

# What keeps the page small, whatever the capture. It says so wherever one of them cuts something.
_MOST = {"findings": 100, "connections": 2000, "ladders": 4}


def analysis_page(report: AnalysisReport, name: str) -> str:
    """`name` is that of the capture."""
    listed = [report.connections[place] for place in report.ranking[: _MOST["connections"]]]
    names_files = len(report.files) > 1
    return render_page(
        "analysis.html",
        name=name,
        report=report,
        clear=describe_clear(report.findings, report.coverage, "No fault found"),
        skipped=describe_skipped(report.coverage),
        most=_MOST,
        end_name=end_name,
        ends_table=ends_table,
        rungs=rungs,
        tone_of=tone_of,
        connections=connection_table(listed, len(report.connections)),
        selected=[connection for connection in listed if connection.ladder],
        figures=[each for each in _figures(report, listed) if each.charts],
        links=link_tables(report.links, names_files),
        gateways=gateway_tables(report.gateways, names_files),
        taps=tap_tables(report),
        files=[file_table(report.files)] * names_files,
        frames_text=partial(frames_text, names_files=names_files),
    )


def _figures(report: AnalysisReport, listed: Sequence[Connection]) -> Iterator[Figure]:
    timelines = report.timelines
    by_number = {connection.number: connection for connection in listed}
    yield figure(
        "PSN against time",
        "A flat stretch is a stall; a drop is a resend. Long runs are thinned.",
        (_psn_chart(trace, by_number.get(trace.connection)) for trace in timelines.psns),
    )
    yield figure(
        "Throughput", "Payload, of all connections.", [Chart("", "b/s", _lines(timelines.throughput, "steps"))]
    )
    yield figure(
        "Latency",
        "From a message's first packet to the answer that completed it.",
        [Chart("", "ns", _lines(timelines.latency, "dots"))],
    )
    yield figure(
        "Paused",
        "The share of the time for which a sender stopped its peer.",
        [Chart("", "share", _lines(report.links.pause_timelines, "steps"))],
    )
    yield figure(
        "Credit on hand",
        "In blocks of 64 bytes. With too few for its next packet, a port must wait.",
        [Chart("", "count", _lines(report.links.credit_timelines, "steps"))],
    )


def _lines(series: Sequence[Series], shape: Shape) -> list[Line]:
    return [Line(*each, shape) for each in series]


def _psn_chart(trace: PsnTrace, connection: Connection | None) -> Chart:
    sender = end_name(connection.ends[trace.sender]) if connection else f"end {trace.sender + 1}"
    lines = [
        Line(*trace.requests, "dots"),
        Line(*trace.acknowledgements, "steps", "good"),
        Line(*trace.resends, "dots", "warning"),
        Line(*trace.naks, "marks", "error"),
    ]
    return Chart(f"Connection {trace.connection}, from {sender}", "psn", lines)
