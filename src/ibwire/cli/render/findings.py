"""Findings and verdicts as text, for all reports; and the report of `check`, as text and JSON."""

import shlex
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from typing import Any

from ibwire.analysis.check.report import CRCS, CheckReport, Counts
from ibwire.analysis.coverage import Coverage, describe_skipped
from ibwire.capture.file_sets import CaptureFile
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.findings import Finding
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted

_MAX_FILES_NAMED, _MAX_FILTER = 3, 400


def _count_faults(findings: Sequence[Finding], style: Style) -> str:
    """Return the numbers of errors and warnings as text, such as "no errors, 2 warnings"."""
    errors = sum(finding.severity == "error" for finding in findings)
    warnings = sum(finding.severity == "warning" for finding in findings)
    text = style.paint("error", counted(errors, "error")) if errors else style.paint("good", "no errors")
    return f"{text}, {style.paint('warning', counted(warnings, 'warning'))}" if warnings else text


def describe_no_faults(findings: Sequence[Finding], coverage: Coverage, all_clear: str) -> str:
    """Return the verdict of a report with no error or warning: `all_clear` only if every frame was examined."""
    if any(each.code == "capture.no_rdma" for each in findings):
        return "no RDMA was found"
    if not coverage.examined:
        return "nothing was examined"
    return f"no fault in the {counted(coverage.examined, 'frame')} examined" if coverage.skipped else all_clear


def format_verdict(findings: Sequence[Finding], coverage: Coverage, style: Style, all_clear: str) -> str:
    """Return the verdict for a report's first line, followed by anything that was skipped."""
    if any(each.severity != "info" for each in findings):
        text = _count_faults(findings, style)
    else:
        text = describe_no_faults(findings, coverage, all_clear)
        text = style.paint("good" if text == all_clear else "warning", text)
    return f"{text}; {style.paint('warning', 'skipped')} {describe_skipped(coverage)}" if coverage.skipped else text


def format_check_report(name: str, report: CheckReport, style: Style) -> Iterator[str]:
    """Yield the lines of the report of `check`."""
    result = format_verdict(report.findings, report.coverage, style, "no errors")
    yield f"{escape_unprintable(name)}: {counted(report.frames, 'frame')}, {result}"
    yield from format_damaged_files(report.files, style)
    for crc in CRCS:
        counts: Counts = getattr(report, crc.name)
        if counts != Counts():
            yield f"  {crc.name.upper():<5} {counts.good:,} good, {counts.bad:,} bad, {counts.unchecked:,} unchecked"
    for finding in report.findings:
        yield ""
        yield from _format_finding(finding, style, show_files=len(report.files) > 1)


def format_damaged_files(files: Sequence[CaptureFile], style: Style) -> Iterator[str]:
    """Yield a line that names the damaged files, if any, so that a saved report shows it is incomplete."""
    if files[1:] and (damaged := [each.name for each in files if each.error]):
        named = escape_unprintable(", ".join(damaged[:_MAX_FILES_NAMED])) + ", …" * (len(damaged) > _MAX_FILES_NAMED)
        yield style.paint("warning", f"  {len(damaged):,} of the {len(files):,} files could not be read whole: {named}")


def format_frame_numbers(frames: Sequence[int], files: Sequence[str | None], *, show_files: bool) -> str:
    """Return frame numbers as "7, 9" or, with `show_files`, as "7, 9 of one.pcap; 2 of other.pcap"."""
    if not show_files:
        return ", ".join(map(str, frames))
    by_file = groupby(zip(files, frames, strict=True), itemgetter(0))
    return escape_unprintable(
        "; ".join(f"{', '.join(str(frame) for _, frame in places)} of {file}" for file, places in by_file)
    )


def format_finding_title(finding: Finding, style: Style) -> str:
    """Return a finding's severity and code, such as "error icrc.bad"."""
    return f"{style.paint(finding.severity, finding.severity)} {style.paint('title', finding.code)}"


def _format_finding(finding: Finding, style: Style, *, show_files: bool = False) -> Iterator[str]:
    heading = format_finding_title(finding, style)
    frames = format_frame_numbers(finding.frames, finding.files, show_files=show_files)
    frames += ", …" * (finding.count > len(finding.frames))
    if finding.count > 1:
        heading += f" in {finding.count:,} frames: {frames}"
    elif finding.frames:
        heading += f" in frame {frames}"
    yield heading
    yield from wrap_text(escape_unprintable(finding.message), "  ", style.width)
    if finding.count > len(finding.frames) > 0 and finding.filter:
        yield format_filter_line(finding, style)


def format_filter_line(finding: Finding, style: Style) -> str:
    """Return the option that selects all of a finding's frames, ready for a shell. It is not wrapped."""
    option = f"-Y {shlex.quote(finding.filter)}" if len(finding.filter) <= _MAX_FILTER else "--json has their filter"
    return style.paint("dim", f"  Packets: {escape_unprintable(option)}")


def wrap_text(text: str, prefix: str, width: int) -> list[str]:
    """Return the text wrapped into lines, with `prefix` before the first and the others indented to match."""
    indent = " " * len(prefix)
    return textwrap.wrap(
        text,
        width,
        initial_indent=prefix,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def check_report_to_json(report: CheckReport) -> dict[str, Any]:
    return {"schema": SCHEMA_VERSION, **asdict(report)}
