"""Findings as text: the verdict first, then each finding with its frames."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from ibwire.analysis.check.report import CRCS, CheckReport, Counts
from ibwire.analysis.coverage import Coverage, describe_skipped
from ibwire.capture.file_sets import CaptureFile
from ibwire.cli.render.style import Style, printable
from ibwire.findings import Finding
from ibwire.units import counted

_WIDTH, _FILES_NAMED = 100, 3


def verdict(findings: Sequence[Finding], style: Style) -> str:
    errors = sum(finding.severity == "error" for finding in findings)
    warnings = sum(finding.severity == "warning" for finding in findings)
    text = style.paint("error", counted(errors, "error")) if errors else style.paint("good", "no errors")
    return f"{text}, {style.paint('warning', counted(warnings, 'warning'))}" if warnings else text


def describe_clear(findings: Sequence[Finding], coverage: Coverage, all_clear: str) -> str:
    """Return the verdict of a report with no error or warning. It is `all_clear` only if all was examined."""
    if any(each.code == "capture.no_rdma" for each in findings):
        return "no RDMA was found"
    if not coverage.examined:
        return "nothing was examined"
    return f"no fault in the {counted(coverage.examined, 'frame')} examined" if coverage.skipped else all_clear


def headline(findings: Sequence[Finding], coverage: Coverage, style: Style, all_clear: str) -> str:
    """Return the verdict, and what it does not cover."""
    if any(each.severity != "info" for each in findings):
        text = verdict(findings, style)
    else:
        text = describe_clear(findings, coverage, all_clear)
        text = style.paint("good" if text == all_clear else "warning", text)
    return f"{text}; {style.paint('warning', 'skipped')} {describe_skipped(coverage)}" if coverage.skipped else text


def check_text(name: str, report: CheckReport, style: Style) -> Iterator[str]:
    result = headline(report.findings, report.coverage, style, "no errors")
    yield f"{printable(name)}: {counted(report.frames, 'frame')}, {result}"
    yield from damage_text(report.files, style)
    for crc in CRCS:
        counts: Counts = getattr(report, crc.name)
        if counts != Counts():
            yield f"  {crc.name.upper():<5} {counts.good:,} good, {counts.bad:,} bad, {counts.unchecked:,} unchecked"
    for finding in report.findings:
        yield ""
        yield from finding_text(finding, style, names_files=len(report.files) > 1)


def damage_text(files: Sequence[CaptureFile], style: Style) -> Iterator[str]:
    """A saved report must show that it is not of all the files."""
    if files[1:] and (damaged := [each.name for each in files if each.error]):
        named = printable(", ".join(damaged[:_FILES_NAMED])) + ", …" * (len(damaged) > _FILES_NAMED)
        yield style.paint("warning", f"  {len(damaged):,} of the {len(files):,} files could not be read whole: {named}")


def frames_text(frames: Sequence[int], files: Sequence[str | None], *, names_files: bool) -> str:
    """Such as "7, 9", or "7, 9 of one.pcap; 2 of other.pcap"."""
    if not names_files:
        return ", ".join(map(str, frames))
    by_file = groupby(zip(files, frames, strict=True), itemgetter(0))
    return printable("; ".join(f"{', '.join(str(frame) for _, frame in places)} of {file}" for file, places in by_file))


def finding_text(finding: Finding, style: Style, *, names_files: bool = False) -> Iterator[str]:
    heading = f"{style.paint(finding.severity, finding.severity)} {style.paint('title', finding.code)}"
    frames = frames_text(finding.frames, finding.files, names_files=names_files) + ", …" * (
        finding.count > len(finding.frames)
    )
    if finding.count > 1:
        heading += f" in {finding.count:,} frames: {frames}"
    elif finding.frames:
        heading += f" in frame {frames}"
    yield heading
    yield from wrapped(printable(finding.message), "  ")


def wrapped(text: str, opening: str) -> list[str]:
    indent = " " * len(opening)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=opening, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )
