"""The report of `fuzz` as text and JSON: what the run covered, and each failure."""

from collections.abc import Iterator, Sequence
from typing import Any

from ibwire.capture.summary import summarize_packet
from ibwire.cli.render import SCHEMA_VERSION
from ibwire.cli.render.findings import wrap_text
from ibwire.codec.decoder import decode
from ibwire.fuzzing.campaign import MAX_FAILURES, Failure, Report
from ibwire.fuzzing.cases import UNMUTATED
from ibwire.headers.operations import OPERATIONS, format_opcode
from ibwire.style import Style, escape_unprintable
from ibwire.units import counted

_MAX_BYTES = 160


def format_fuzz_report(
    report: Report, replays: Sequence[str], style: Style, *, has_target: bool, compares: bool
) -> Iterator[str]:
    """Yield the lines of the report. `replays` holds the command that reruns each failure."""
    verdict = _format_verdict(report, style, compares)
    counts = [counted(report.cases, "case"), *[verdict] * has_target]
    counts += [
        f"{number:,} {what}"
        for number, what in ((report.rejected, "rejected"), (report.compared, "compared"))
        if number
    ]
    yield ("" if report.seed is None else f"seed {report.seed}: ") + ", ".join(counts)
    if len(report.failures) >= MAX_FAILURES:
        yield f"  It stopped early, at the limit of {MAX_FAILURES} failures."
    defined = len(report.opcodes.keys() & OPERATIONS.keys())
    yield f"  opcodes   {defined} of the {len(OPERATIONS)} defined, and {len(report.opcodes) - defined} others"
    yield from wrap_text(", ".join(sorted(report.headers)), "  headers   ", style.width)
    yield from wrap_text(", ".join(sorted(report.mutators)), "  mutators  ", style.width)
    for failure, replay in zip(report.failures, replays, strict=True):
        yield ""
        yield from _format_failure(failure, replay, style)


def _format_verdict(report: Report, style: Style, compares: bool) -> str:
    if report.failures:
        return style.paint("error", counted(len(report.failures), "failure"))
    if compares and not report.compared:
        return style.paint("warning", "nothing compared")
    return style.paint("good", "no failures")


def _format_failure(failure: Failure, replay: str, style: Style) -> Iterator[str]:
    kind, place, detail = failure.fault
    case, place = failure.case, escape_unprintable(place)
    yield f"{style.paint('error', kind)} {style.paint('title', place)} ({counted(failure.count, 'case')})"
    if detail:
        yield f"  {escape_unprintable(detail)}"
    if not failure.repeats:
        yield "  It did not fail again in a fresh process, so the target may keep state. This case is not shrunk."
    for packet in case.packets:
        yield f"  packet: {summarize_packet(decode(bytes(packet), packet.link, wire_length=packet.wire_length), style)}"
    yield f"  case:   {escape_unprintable(case.description)}" + (
        f" ({case.mutator})" if case.mutator != UNMUTATED else ""
    )
    if len(case.packets) == 1 and case.packet.captured_length <= _MAX_BYTES:
        yield f"  bytes:  {bytes(case.packet).hex()}"
    if replay:
        yield f"  replay: {escape_unprintable(replay)}"


def fuzz_report_to_json(report: Report, replays: Sequence[str]) -> dict[str, Any]:
    return {
        "schema": SCHEMA_VERSION,
        **{name: getattr(report, name) for name in ("seed", "cases", "rejected", "compared", "headers", "mutators")},
        "opcodes": {
            format_opcode(opcode) + f" ({opcode:#04x})": number for opcode, number in sorted(report.opcodes.items())
        },
        "failures": [
            {
                **failure.fault._asdict(),
                "count": failure.count,
                "repeats": failure.repeats,
                "mutator": failure.case.mutator,
                "description": failure.case.description,
                "packets": [bytes(packet).hex() for packet in failure.case.packets],
                "replay": replay,
            }
            for failure, replay in zip(report.failures, replays, strict=True)
        ],
    }
