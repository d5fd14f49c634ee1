"""The rows of the side views, as `analyze`, `messages` and `io` print them, each with the filter for its packets."""

from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from ibwire.analysis.browsing.results import Results
from ibwire.analysis.jobs.report import Job
from ibwire.cli.render import analysis, jobs, storage
from ibwire.cli.render.findings import describe_no_faults, wrap_text
from ibwire.cli.render.html.filters import Filters, join_all
from ibwire.cli.view.replies import TABLE_TITLES, Page, Row
from ibwire.style import Style, escape_unprintable


def _list_findings(results: Results, by: str, span: slice, style: Style) -> Page:
    report = results.report
    rows = [
        Row(
            [style.paint(each.severity, each.severity), each.code, escape_unprintable(each.message)],
            each.filter if each.frames else "",
            list(analysis.format_diagnosis(each, style, show_advice=True, show_files=False)),
        )
        for each in report.findings[span]
    ]
    verdict = describe_no_faults(report.findings, report.coverage, "nothing wrong was found")
    return Page(rows, len(report.findings), ["Severity", "Code", "Message"], (0, 1, 2), verdict)


def _list_connections(results: Results, by: str, span: slice, style: Style) -> Page:
    report, filters = results.report, Filters(results.report)
    order = range(len(report.connections)) if by else report.ranking
    rows = [
        Row(
            analysis.format_connection_row(each, with_scope=True),
            # One that the CM set up may have carried no packet.
            filters.select_frames([each.first_frame, each.last_frame], [])
            if each.start_ns is None
            else filters.select_connection(each),
            list(analysis.format_connection(each, style, everything=False, show_files=False)),
        )
        for each in map(report.connections.__getitem__, order[span])
    ]
    return Page(rows, len(order), analysis.CONNECTION_HEADINGS, (1, 2, 3, 4), "no connection was found")


def _list_messages(results: Results, by: str, span: slice, style: Style) -> Page:
    from ibwire.cli.render.messages import HEADINGS, format_message_row  # late, since Polars takes memory

    rows = [
        Row(format_message_row(each, show_files=False), f"rdma.message == {each['message']}", _describe(each, style))
        for each in results.list_messages(span.start, span.stop, by)
    ]
    return Page(rows, results.count_messages(), HEADINGS, (3, 4, 5, 10), "no message was found")


def _list_ios(results: Results, by: str, span: slice, style: Style) -> Page:
    columns, rows = storage.IO_COLUMNS, []
    for io in results.list_ios(span.start, span.stop, by):
        cells = [escape_unprintable(storage.format_cell(get(io), unit)) for get, unit in columns.values()]
        cells = [str(io.first_frame), f"{io.start_ns / 1e9:.6f}", *cells]
        rows.append(Row(cells, Filters(results.report).select_io(io), _describe(vars(io), style)))
    left = tuple(at for at, (_, unit) in enumerate(columns.values(), 2) if unit == "text")
    note = "no NVMe-oF, NFS, iSER or SRP command was found"
    return Page(rows, results.count_ios(), ["Frame", "Time", *columns], left, note)


def _describe(values: Mapping[str, Any], style: Style) -> list[str]:
    """Return the columns of an export's row, wrapped."""
    known = ((name, value) for name, value in values.items() if value is not None and not name.endswith("_file"))
    words = (f"{name}={hex(value) if name in _HEX_COLUMNS else value}" for name, value in known)
    return wrap_text(escape_unprintable("  ".join(words)), "", style.width)


def _list_jobs(results: Results, by: str, span: slice, style: Style) -> Page:
    """A row for each job, and after it a row for each of its steps."""
    found, filters = results.report.jobs, Filters(results.report)

    def make_row(number: int, job: Job, step: int) -> Row:
        details = [*wrap_text(jobs.describe_job(job), f"Job {number}: ", style.width), *jobs.list_limits(job)]
        if not step:
            return Row([str(number), "all", *[""] * len(jobs.STEP_HEADINGS[1:])], filters.select_job(job), details)
        (cells,) = jobs.format_step_rows(job, [(step, own := job.steps[step - 1])])
        return Row([str(number), *cells], join_all(filters.select_job(job), filters.select_step(own)), details)

    places: Iterable[tuple[int, Job, int]] = (
        (number, job, step) for number, job in enumerate(found, 1) for step in range(len(job.steps) + 1)
    )
    rows = [make_row(*each) for each in islice(places, span.start, span.stop)]
    total = sum(len(job.steps) + 1 for job in found)
    return Page(rows, total, ["Job", *jobs.STEP_HEADINGS], (5,), "no job was found")


class _Table(NamedTuple):
    # The note of its page is for when there are no rows.
    read: Callable[[Results, str, slice, Style], Page]
    # What `read` can sort by, and how that is said.
    orders: dict[str, str]
    # The headings of the columns that go to the end on a narrow screen, to leave room for what went wrong.
    minor: tuple[str, ...] = ()


_WIDE = 120
_HEX_COLUMNS = ("src_qp", "dest_qp", "va", "r_key", "immediate")
_TIME_FIRST = {"": "in order of time", "latency": "the slowest first", "length": "the largest first"}
_TABLES = (
    _Table(_list_findings, {"": "the worst first"}),
    _Table(
        _list_connections,
        {"": "the worst first", "number": "in order of time"},
        ("DSCP", "Messages", "While active", "Round trip"),
    ),
    _Table(_list_messages, _TIME_FIRST, ("From", "To")),
    _Table(_list_ios, _TIME_FIRST, ("Depth", "Target", "Transfer", "Held")),
    _Table(_list_jobs, {"": "in order of time"}),
)


def read_page(title: str, results: Results, order: int, span: slice, style: Style) -> Page:
    """Return some rows of a side view. `order` counts round the orders that it has."""
    read, orders, minor = _TABLES[TABLE_TITLES.index(title)]
    page = read(results, by := list(orders)[order % len(orders)], span, style)
    page = _move_to_end(page, minor) if style.width < _WIDE else page
    return page._replace(note=orders[by]) if page.total else page


def _move_to_end(page: Page, headings: tuple[str, ...]) -> Page:
    places = sorted(range(len(page.headings)), key=lambda at: page.headings[at] in headings)
    return page._replace(
        rows=[row._replace(cells=[row.cells[at] for at in places]) for row in page.rows],
        headings=[page.headings[at] for at in places],
        left=tuple(map(places.index, page.left)),
    )
