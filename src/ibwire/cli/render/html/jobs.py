"""A job's section of the page: a summary, a chart of its ranks against time, and tables of its steps and edges."""

from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple

from ibwire.analysis.jobs.report import Job, JobStep, Rank, Span
from ibwire.analysis.report import format_address
from ibwire.cli.render.findings import format_frame_numbers
from ibwire.cli.render.html.filters import Filters, join_all
from ibwire.cli.render.html.page import Cell, Table, make_cell, make_table
from ibwire.cli.render.jobs import describe_job, list_limits
from ibwire.findings import Diagnosis
from ibwire.style import escape_unprintable
from ibwire.units import format_bytes

# The rows of the chart, the steps that it marks, and the rows of the table.
_MAX_RANKS, _MAX_MARKS, _MAX_STEPS = 256, 5000, 300
# In the order of static/ranks.js.
_STATES = ("sending", "late", "hung")


class JobSection(NamedTuple):
    summary: str
    # The data that static/ranks.js draws, or None if no rank has a span; and what it leaves out.
    chart: dict[str, object] | None
    note: str
    tables: list[Table]


def make_job_section(job: Job, findings: Sequence[Diagnosis], filters: Filters, show_files: bool) -> JobSection:
    # Findings come worst first, and a rank is marked with its worst.
    faults = {host: each.code for each in reversed(findings) if each.severity != "info" for host in each.hosts}
    rows = list(zip(job.ranks, job.timeline, strict=False))
    kept = nlargest(_MAX_RANKS, range(len(rows)), lambda at: (rows[at][0].address in faults, rows[at][0].late_ns))
    stride = max(-(-len(job.steps) // _MAX_MARKS), 1)
    chart: dict[str, object] = {
        "ranks": [_rank_to_json(job, *rows[at], faults.get(rows[at][0].address)) for at in sorted(kept)],
        "starts": [step.start_ns for step in job.steps[::stride]],
        "stride": stride,
        "filter": filters.select_job(job),
    }
    notes = {
        f"These are the {len(kept):,} ranks that were at fault or latest.": len(kept) < len(rows),
        f"One step in {stride:,} is marked.": stride > 1,
    }
    note = " ".join([*(text for text, applies in notes.items() if applies), *list_limits(job)])
    tables = [
        each for each in (_make_step_table(job, filters, show_files), _make_edge_table(job, filters)) if each.rows
    ]
    return JobSection(describe_job(job), chart if any(job.timeline) else None, note, tables)


def _format_rank(job: Job, rank: int | None, name: str | None, address: str | int) -> str:
    number = f"rank {rank}" if job.has_own_ranks and rank is not None else None
    return " · ".join(filter(None, [number, name, format_address(address)]))


def _rank_to_json(job: Job, rank: Rank, spans: Sequence[Span], fault: str | None) -> dict[str, object]:
    ends = [0, *(span.end_ns for span in spans)]
    return {
        "name": escape_unprintable(_format_rank(job, rank.rank, rank.name, rank.address)),
        "fault": fault,
        "isObserved": rank.is_observed,
        # The gap before each, its length and its state. Differences keep the page small.
        "spans": [
            (span.start_ns - last, span.end_ns - span.start_ns, _STATES.index(span.state))
            for last, span in zip(ends, spans, strict=False)
        ],
    }


def _make_step_table(job: Job, filters: Filters, show_files: bool) -> Table:
    names = {rank.address: rank.name for rank in job.ranks}

    def name_late_rank(step: JobStep) -> str | None:
        address = step.late_address
        return None if address is None else _format_rank(job, step.late_rank, names.get(address), address)

    slowest = nlargest(_MAX_STEPS, enumerate(job.steps, 1), lambda pair: pair[1].duration_ns)
    table = make_table(
        "Steps, slowest first",
        slowest,
        {
            "Step": lambda pair: make_cell(pair[0], "id"),
            "Start, s": lambda pair: Cell([f"{pair[1].start_ns / 1e9:.6f}"], pair[1].start_ns, "number"),
            "Time": lambda pair: make_cell(pair[1].duration_ns, "ns"),
            "Bus bandwidth": lambda pair: _make_bandwidth_cell(pair[1].bus_bandwidth),
            "Late by": lambda pair: make_cell(pair[1].late_ns or None, "ns"),
            "Late rank": lambda pair: make_cell(name_late_rank(pair[1])),
            "First frame": lambda pair: Cell(
                [format_frame_numbers([pair[1].first_frame], [pair[1].first_file], show_files=show_files)],
                pair[1].first_frame,
                "number",
            ),
        },
        _MAX_STEPS,
        select=lambda pair: filters.select_step(pair[1]),
        scope=join_all(filters.scope, filters.select_job(job)),
    )
    note = f"These are the {len(slowest):,} slowest of {len(job.steps):,}; --json gives them all."
    return table._replace(note=note) if len(slowest) < len(job.steps) else table


def _make_edge_table(job: Job, filters: Filters) -> Table:
    names = {rank.address: rank.name for rank in job.ranks}
    return make_table(
        "Edges",
        job.edges,
        {
            "From": lambda edge: make_cell(_format_rank(job, edge.from_rank, names.get(edge.src), edge.src)),
            "To": lambda edge: make_cell(_format_rank(job, edge.to_rank, names.get(edge.dst), edge.dst)),
            "Connections": lambda edge: make_cell(len(edge.connections), "count"),
            "Transfers": lambda edge: make_cell(edge.transfers, "count"),
            "Bytes": lambda edge: make_cell(edge.bytes, "count"),
        },
        select=filters.select_edge,
        scope=filters.scope,
    )


def _make_bandwidth_cell(rate: int | None) -> Cell:
    return Cell([]) if rate is None else Cell([f"{format_bytes(rate)}/s"], rate, "number")
