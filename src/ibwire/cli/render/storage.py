"""Storage I/Os and their sums, as text and as JSON."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from ibwire.analysis.report import format_address
from ibwire.analysis.storage.capsules import Protocol
from ibwire.analysis.storage.protocols import TITLES
from ibwire.analysis.storage.report import Io, IoTotals, StorageQueue
from ibwire.cli.render.columns import UNIT_FORMATS, align_columns
from ibwire.cli.render.findings import format_frame_numbers
from ibwire.style import Style

# -V lifts this limit.
_MAX_QUEUES = 5
_SLOWEST = 5

# By heading: how to get a value, and its unit.
Columns = dict[str, tuple[Callable[[Any], Any], str]]
TOTAL_COLUMNS: Columns = {
    "Commands": (attrgetter("commands"), "count"),
    "Failed": (attrgetter("failed"), "count"),
    "Incomplete": (attrgetter("incomplete"), "count"),
    "Unknown": (lambda each: each.unknown or None, "count"),
    "IOPS": (lambda each: each.iops and (round(each.iops) if each.iops >= 10 else float(f"{each.iops:.2g}")), "count"),
    "Mean size": (attrgetter("mean_length"), "bytes"),
    "p50": (lambda each: each.latency_ns and each.latency_ns.p50, "ns"),
    "p99": (lambda each: each.latency_ns and each.latency_ns.p99, "ns"),
    "Longest": (lambda each: each.latency_ns and each.latency_ns.max, "ns"),
    "Depth": (attrgetter("max_depth"), "count"),
}
IO_COLUMNS: Columns = {
    "I/O": (attrgetter("io"), "id"),
    "#": (attrgetter("connection"), "id"),
    "Operation": (lambda io: io.operation or "?", "text"),
    "Bytes": (lambda io: io.length or None, "count"),
    "Depth": (attrgetter("depth"), "count"),
    "Took": (attrgetter("latency_ns"), "ns"),
    "Target": (attrgetter("target_ns"), "ns"),
    "Transfer": (lambda io: io.transfer_ns or None, "ns"),
    "Held": (lambda io: (io.recovery_ns or 0) + (io.paused_ns or 0) or None, "ns"),
    "Status": (lambda io: ", ".join(filter(None, [io.status, _describe_hold(io), io.note])), "text"),
}


def _describe_hold(io: Io) -> str:
    return f"held by {io.held_by}" + f" (frame {io.held_frame})" * bool(io.held_frame) if io.held_by else ""


def describe_queue(queue: StorageQueue) -> str:
    name = {None: "", 0: " admin"}.get(queue.queue, f" queue {queue.queue}")
    ends = " → ".join(map(format_address, (queue.initiator, queue.target)))
    return f"{TITLES[Protocol[queue.protocol.upper()]]}{name}, {ends}"


def rank_queues(queues: Iterable[StorageQueue]) -> list[StorageQueue]:
    """Return the queues with faults first, and then the busiest."""
    return sorted(queues, key=lambda each: (-each.failed - each.incomplete, -each.commands))


def list_slowest(queues: Iterable[StorageQueue]) -> list[Io]:
    return sorted((io for each in queues for io in each.slowest), key=lambda io: -(io.latency_ns or 0))


def format_cell(value: Any, unit: str) -> str:
    return "" if value is None else UNIT_FORMATS[unit](value)


def _align(
    first: Sequence[Sequence[str]], items: Sequence[Any], columns: Columns, style: Style, left: Iterable[int]
) -> Iterator[str]:
    """Yield a table that starts with the cells of `first`, without the columns that are empty."""
    cells, left = list[list[str]](), set(left)
    for heading, (get_value, unit) in columns.items():
        if any(own := [format_cell(each, unit) for each in map(get_value, items)]):
            left |= {len(first[0]) + len(cells)} if unit == "text" else set()
            cells.append([heading, *own])
    return align_columns([[*row, *rest] for row, *rest in zip(first, *cells, strict=True)], style, left)


def format_ios(ios: Sequence[Io], style: Style, *, show_files: bool) -> Iterator[str]:
    """Yield a line for each I/O, under a heading."""
    frames = (format_frame_numbers([io.first_frame], [io.first_file], show_files=show_files) for io in ios)
    first = [[frame, f"{io.start_ns / 1e9:.6f}"] for frame, io in zip(frames, ios, strict=True)]
    return _align([["Frame", "Time"], *first], ios, IO_COLUMNS, style, ())


def _format_totals(queues: Sequence[StorageQueue], style: Style, *, by_operation: bool) -> Iterator[str]:
    first, items = [["#", "Storage"]], list[IoTotals]()
    for queue in queues:
        operations = queue.operations if by_operation else {}
        first += [[str(queue.connection), describe_queue(queue)], *(["", f"  {name}"] for name in operations)]
        items += [queue, *operations.values()]
    return _align(first, items, TOTAL_COLUMNS, style, (1,))


def format_summary(queues: Sequence[StorageQueue], style: Style, *, show_files: bool) -> Iterator[str]:
    """Yield the sums by connection and operation, and the slowest I/Os."""
    yield from _format_totals(queues, style, by_operation=True)
    if slowest := list_slowest(queues)[:_SLOWEST]:
        yield from ("", style.paint("title", "The slowest"), *format_ios(slowest, style, show_files=show_files))


def format_storage(queues: Sequence[StorageQueue], style: Style, *, everything: bool) -> Iterator[str]:
    """Yield the storage part of an `analyze` report, after an empty line; or nothing."""
    if shown := rank_queues(queues)[: None if everything else _MAX_QUEUES]:
        yield from ("", *_format_totals(shown, style, by_operation=everything))
    if more := len(queues) - len(shown):
        yield style.paint("dim", f"and {more:,} more: -V lists them")


def _totals_to_json(totals: IoTotals) -> dict[str, Any]:
    return vars(totals) | {"latency_ns": totals.latency_ns and totals.latency_ns._asdict()}


def queue_to_json(queue: StorageQueue) -> dict[str, Any]:
    operations = {name: _totals_to_json(each) for name, each in queue.operations.items()}
    head = {"protocol": queue.protocol, "connection": queue.connection}
    return head | _totals_to_json(queue) | {"operations": operations, "slowest": list(map(vars, queue.slowest))}
