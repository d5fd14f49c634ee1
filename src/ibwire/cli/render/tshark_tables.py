"""The tables of `dissect -z`, laid out as tshark's are."""

from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

from ibwire.analysis.stats.tshark import Conversation, IoCounts
from ibwire.errors import Error
from ibwire.filters import Filter
from ibwire.findings import Finding, Severity
from ibwire.style import escape_unprintable
from ibwire.table.selection import apply_filter
from ibwire.table.table import Table

_RULE = "=" * 80
_MAX_INTERVALS = 10**6
_TITLES = {"error": "Errors", "warning": "Warns", "info": "Notes"}


def format_conversations(title: str, filter_text: str, conversations: Sequence[Conversation]) -> Iterator[str]:
    """Yield the table of `-z conv`. Bytes are exact, where tshark rounds them."""
    width = max([20, *(len(end) for each in conversations for end in each[:2])])
    yield from (_RULE, f"{title} Conversations", f"Filter:{escape_unprintable(filter_text) or '<No Filter>'}")
    margin = " " * (2 * width + 7)
    yield f"{margin}|       <-      | |       ->      | |     Total     |    Relative    |   Duration   |"
    yield f"{margin}| Frames  Bytes | | Frames  Bytes | | Frames  Bytes |      Start     |              |"
    for each in conversations:
        ways = each[2:4], each[4:6], (each.frames_to_a + each.frames_to_b, each.bytes_to_a + each.bytes_to_b)
        counts = " ".join(f"{frames:>6} {f'{size} bytes':<10}" for frames, size in ways)
        times = f"{each.start_ns / 1e9:>15.9f} {(each.end_ns - each.start_ns) / 1e9:>14.4f}"
        yield f"{each.a:<{width}} <-> {each.b:<{width}}   {counts}{times}"
    yield _RULE


def format_io_counts(found: IoCounts, interval_ns: int, filters: Sequence[str]) -> Iterator[str]:
    """Yield the table of `-z io,stat`, with a row for every interval."""
    step = interval_ns or found.duration_ns or 1
    if (count := found.duration_ns // step + 1 if interval_ns else 1) > _MAX_INTERVALS:
        raise Error(f"-z io,stat would have {count:,} rows, and the limit is {_MAX_INTERVALS:,}; use `ibwire stats`")
    digits = len(f"{step % 10**9:09}".rstrip("0"))
    rows = [["Interval", *["Frames", "Bytes"] * len(filters)]]
    for at in range(count):
        counts = found.counts.get(at, [0, 0] * len(filters))
        rows.append([f"{at * step / 1e9:.{digits}f} <> {(at + 1) * step / 1e9:.{digits}f}", *map(str, counts)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *lines = (" | ".join(map(str.rjust, row, widths)) for row in rows)
    about = [
        "IO Statistics",
        "",
        f"Duration: {found.duration_ns / 1e9:.9f} secs",
        f"Interval: {step / 1e9:.{digits}f} secs",
        "",
    ]
    about += [f"Col {at}: {escape_unprintable(text) or 'Frames and bytes'}" for at, text in enumerate(filters, 1)]
    width = max(map(len, [heading, *about]))
    yield from ("", "=" * (width + 4))
    for part in (about, [heading]):
        yield from (f"| {line:<{width}} |" for line in part)
        yield f"|{'-' * (width + 2)}|"
    yield from (f"| {line:<{width}} |" for line in lines)
    yield "=" * (width + 4)


def format_expert(
    findings: Sequence[Finding], least: str, tables: Iterable[Table], display_filter: Filter | None, *, is_whole: bool
) -> Iterator[str]:
    """Yield the table of `-z expert`. A frequency counts frames. Unless `is_whole`, only the findings in those show."""
    counts, filters = [0] * len(findings), [Filter(each.filter) for each in findings]
    for table in (apply_filter(each, display_filter) for each in tables):
        counts = [count + len(apply_filter(table, each)) for count, each in zip(counts, filters, strict=True)]
    severities = get_args(Severity)
    for severity in severities[: severities.index(least) + 1]:
        rows = [(count, each) for count, each in zip(counts, findings, strict=True) if each.severity == severity]
        if rows := [(count, each) for count, each in rows if count or is_whole]:
            yield from ("", f"{_TITLES[severity]} ({sum(count or 1 for count, _ in rows)})", "=============")
            yield f"{'Frequency':>12} {'Code':>22}  Summary"
            yield from (f"{count:>12} {each.code:>22}  {escape_unprintable(each.message)}" for count, each in rows)
