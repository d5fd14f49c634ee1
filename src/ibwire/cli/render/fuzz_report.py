"""What a fuzzing run covered and found."""

from collections.abc import Iterator, Sequence
from typing import Any

from ibwire.cli.render.as_json import SCHEMA
from ibwire.cli.render.reports import wrapped
from ibwire.cli.render.style import Style, printable
from ibwire.cli.render.summary import describe
from ibwire.codec.decoder import decode
from ibwire.fuzzing.campaign import MAX_FAILURES, Failure, Report
from ibwire.fuzzing.cases import UNMUTATED
from ibwire.headers.operations import OPERATIONS, label
from ibwire.units import counted

_BYTES_SHOWN = 160


def fuzz_text(
    report: Report, replays: Sequence[str], style: Style, *, has_target: bool, compares: bool
) -> Iterator[str]:
    verdict = _verdict(report, style, compares)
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
    yield from wrapped(", ".join(sorted(report.headers)), "  headers   ")
    yield from wrapped(", ".join(sorted(report.mutators)), "  mutators  ")
    for failure, replay in zip(report.failures, replays, strict=True):
        yield ""
        yield from _failure_text(failure, replay, style)


def _verdict(report: Report, style: Style, compares: bool) -> str:
    if report.failures:
        return style.paint("error", counted(len(report.failures), "failure"))
    if compares and not report.compared:
        return style.paint("warning", "nothing compared")
    return style.paint("good", "no failures")


def _failure_text(failure: Failure, replay: str, style: Style) -> Iterator[str]:
    kind, place, detail = failure.fault
    case = failure.case
    yield f"{style.paint('error', kind)} {style.paint('title', printable(place))} ({counted(failure.count, 'case')})"
    if detail:
        yield f"  {printable(detail)}"
    if not failure.repeats:
        yield "  It did not fail again in a fresh process, so the target may keep state. This case is not shrunk."
    for packet in case.packets:
        yield f"  packet: {describe(decode(bytes(packet), packet.link, wire_length=packet.wire_length), style)}"
    yield f"  case:   {printable(case.description)}" + (f" ({case.mutator})" if case.mutator != UNMUTATED else "")
    if len(case.packets) == 1 and case.packet.captured_length <= _BYTES_SHOWN:
        yield f"  bytes:  {bytes(case.packet).hex()}"
    if replay:
        yield f"  replay: {printable(replay)}"


def fuzz_json(report: Report, replays: Sequence[str]) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        **{name: getattr(report, name) for name in ("seed", "cases", "rejected", "compared", "headers", "mutators")},
        "opcodes": {label(opcode) + f" ({opcode:#04x})": number for opcode, number in sorted(report.opcodes.items())},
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
