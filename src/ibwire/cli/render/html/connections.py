"""Connections as a table, and what is shown of one that was selected."""

from collections.abc import Sequence
from itertools import islice
from typing import get_args

from ibwire.analysis.report import Connection, End, Step
from ibwire.cli.render.html.tables import Cell, Table, count, duration, rate, serial, table, text
from ibwire.findings import Severity

_SEVERITIES = get_args(Severity)
_MOST_RUNGS = 250


def end_name(end: End) -> str:
    address = f"LID {end.address}" if isinstance(end.address, int) else end.address
    return address if end.qpn is None else f"{address} QP {end.qpn:#x}"


def connection_table(connections: Sequence[Connection], total: int) -> Table:
    note = (
        f"These are the {len(connections):,} that fared worst or carried most, of {total:,}. "
        "Sorting and filtering see only these; --json gives them all."
    )
    listed = table(
        "Connections",
        connections,
        {
            "#": lambda each: serial(each.number),
            "Type": lambda each: text(each.service),
            "Ends": lambda each: Cell([end_name(end) for end in each.ends], look="code"),
            "Findings": _findings,
            "Messages": lambda each: count(each.messages),
            "Bytes": lambda each: count(each.payload_bytes),
            "Goodput": lambda each: rate(each.goodput),
            "MTU": lambda each: serial(each.mtu),
            "Latency p50": lambda each: duration(each.latency_ns.p50 if each.latency_ns else None),
            "Latency p99": lambda each: duration(each.latency_ns.p99 if each.latency_ns else None),
            "Resent packets": lambda each: count(each.resent_packets),
            "Seq. NAKs": lambda each: count(each.sequence_naks),
            "RNR NAKs": lambda each: count(each.rnr_naks),
            "Time lost": lambda each: duration(each.time_lost_ns + each.time_stalled_ns),
        },
        len(connections),
    )
    return listed._replace(note=note) if total > len(connections) else listed


def _findings(connection: Connection) -> Cell:
    if not connection.findings:
        return Cell(["none"], 0, "dim")
    worst = min(_SEVERITIES.index(finding.severity) for finding in connection.findings)
    codes = dict.fromkeys(finding.code for finding in connection.findings)
    return Cell(list(codes), len(_SEVERITIES) - worst, f"code {_SEVERITIES[worst]}")


def ends_table(connection: Connection) -> Table:
    return table(
        f"Connection {connection.number}: what each end sent",
        connection.ends,
        {
            "End": lambda end: Cell([end_name(end)], look="code"),
            "Packets": lambda end: count(end.packets),
            "Messages": lambda end: count(end.messages),
            "Bytes": lambda end: count(end.payload_bytes),
            "MTU": lambda end: serial(end.mtu),
            "Most PSNs outstanding": lambda end: count(end.outstanding_packets),
            "Most messages outstanding": lambda end: count(end.outstanding_messages),
            "DSCP": lambda end: serial(end.dscp),
            "Priority": lambda end: serial(end.priority),
            "ECN marks": lambda end: count(end.ecn_marked),
            "CNPs received": lambda end: count(end.cnps_received),
        },
        len(connection.ends),
    )


def tone_of(step: Step) -> str:
    """Empty for a message, as against something that happened to one."""
    return "error" if "NAK" in step.kind else "warning" if step.kind in ("resend", "gap") else ""


def rungs(ladder: Sequence[Step]) -> list[Step]:
    """The first steps, and after them only the first of those that went wrong."""
    return [*ladder[:_MOST_RUNGS], *islice(filter(tone_of, ladder[_MOST_RUNGS:]), _MOST_RUNGS)]
