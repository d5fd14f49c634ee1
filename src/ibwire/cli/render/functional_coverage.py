"""The report of `coverage`, as text and JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter
from typing import Any

from ibwire.analysis.functional_coverage import FunctionalCoverage, LengthBin, PadBin
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.columns import align_columns
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted

_HOLE = "-"


def functional_coverage_to_json(report: FunctionalCoverage) -> dict[str, Any]:
    return {"schema": SCHEMA_VERSION, "bins": len(report.counts), "holes": report.counts.count(0), **asdict(report)}


def format_functional_coverage(name: str, report: FunctionalCoverage, style: Style) -> Iterator[str]:
    """Yield the lines of the report. A hole shows as a dash."""
    holes, title = report.counts.count(0), f"{escape_unprintable(name)}: {counted(report.frames, 'frame')}"
    if not report.packets:
        yield f"{title}, {style.paint('warning', 'no RDMA was found')}"
        return
    verdict = style.paint("warning", f"{counted(holes, 'hole')} ({_HOLE})") if holes else style.paint("good", "no hole")
    yield f"{title}, {verdict} in {counted(len(report.counts), 'bin')}"
    tables = [[["Opcode", "Packets"], *([each.name, _format_count(each.count)] for each in report.opcodes)]]
    for mtu, group in groupby(report.lengths, attrgetter("mtu")):
        heading = f"Message bytes, MTU {mtu or 'unknown'}"
        tables.append(_make_grid(heading, [(_format_range(each), each) for each in group]))
    if report.pads:
        tables.append(_make_grid("Pad", [(str(each.pad), each) for each in report.pads]))
    if report.syndromes:
        tables.append([["Syndrome", "Packets"], *([each.name, _format_count(each.count)] for each in report.syndromes)])
    for table in tables:
        yield ""
        yield from align_columns(table, style, left=[0])
    if report.lengths and report.unused_mtus:
        yield ""
        yield f"No message was seen with the MTU {', '.join(map(str, report.unused_mtus))}."
    if any(each.mtu is None for each in report.lengths):
        yield "A connection shows its MTU only in a handshake or a message of several packets. --mtu gives it."


def _make_grid(heading: str, bins: Sequence[tuple[str, LengthBin | PadBin]]) -> list[list[str]]:
    """Return a row for each label, and a column for each operation."""
    rows: dict[str, list[str]] = {}
    for label, each in bins:
        may_be_hole = isinstance(each, PadBin) or each.mtu
        rows.setdefault(label, [label]).append(_format_count(each.count) if may_be_hole else f"{each.count:,}")
    return [[heading, *dict.fromkeys(each.operation for _, each in bins)], *rows.values()]


def _format_range(lengths: LengthBin) -> str:
    low, high = lengths.min_length, lengths.max_length
    return f"{low} or more" if high is None else str(low) if low == high else f"{low} to {high}"


def _format_count(count: int) -> str:
    return f"{count:,}" if count else _HOLE
