"""A report of `analyze` as text: the verdict, the findings, and the connections that matter most."""

from collections.abc import Iterator, Sequence

from ibwire.analysis.report import AnalysisReport, Connection, End, Passage, Step, address_text
from ibwire.cli.render.analysis_links import links_text
from ibwire.cli.render.columns import aligned
from ibwire.cli.render.reports import damage_text, frames_text, headline, wrapped
from ibwire.cli.render.style import Style, printable
from ibwire.findings import Diagnosis
from ibwire.units import counted, format_bytes, format_duration, format_rate

# Unless everything is asked for.
_FINDINGS, _CONNECTIONS, _STEPS = 4, 5, 40
_MESSAGES = frozenset(("NAK", "RNR NAK", "resend", "gap"))


def analysis_text(
    name: str, report: AnalysisReport, style: Style, *, everything: bool, is_selection: bool
) -> Iterator[str]:
    datagrams = report.services.get("UD", 0)
    connections = counted(len(report.connections) - datagrams, "connection")
    connections += f" and {counted(datagrams, 'datagram flow')}" * bool(datagrams) + " selected" * is_selection
    extent = f"{counted(report.frames, 'frame')} in {format_duration(report.duration_ns)}, {connections}"
    result = headline(report.findings, report.coverage, style, "nothing wrong was found")
    yield f"{printable(name)}: {result} ({extent})"
    names_files = len(report.files) > 1
    yield from damage_text(report.files, style)
    shown = report.findings if everything else report.findings[:_FINDINGS]
    for finding in shown:
        yield ""
        yield from _finding(finding, style, advises=everything or finding.severity != "info", names_files=names_files)
    if rest := report.findings[len(shown) :]:
        yield ""
        yield from wrapped(f"{', '.join(f'{each.code} ({each.severity})' for each in rest)}. -V shows them.", "Also: ")

    chosen = [report.connections[at] for at in (report.ranking if everything else report.ranking[:_CONNECTIONS])]
    if is_selection:
        for connection in filter(lambda each: each.ladder or len(chosen) == 1, chosen):
            yield ""
            yield from _details(connection, style, everything=everything, names_files=names_files)
    if chosen and not (is_selection and len(chosen) == 1):
        yield ""
        yield from _table(chosen, style)
        if more := len(report.connections) - len(chosen):
            yield style.paint("dim", f"and {more:,} more: -V lists them, and --connection shows one in detail")
    yield from _passages(report.passages, style, most=None if everything else _CONNECTIONS)
    yield from links_text(report.links, report.gateways, style, names_files=names_files)


def _passages(passages: Sequence[Passage], style: Style, most: int | None) -> Iterator[str]:
    if not passages:
        return
    rows = [["Between taps", "From", "To", "Passed", "Lost", "Missed by a tap", "Not judged"]]
    for each in passages[:most]:
        taps = printable(f"{each.from_tap} {'→' if each.is_direction_known else 'and'} {each.to_tap}")
        counts = each.passed, each.lost, each.missed_at_from + each.missed_at_to, each.unjudged
        rows.append([taps, *map(address_text, (each.source, each.destination)), *(f"{count:,}" for count in counts)])
    yield ""
    yield from aligned(rows, style, left=(0, 1, 2))
    if more := len(passages) - len(passages[:most]):
        yield style.paint("dim", f"and {more:,} more: -V lists them")


def _finding(finding: Diagnosis, style: Style, *, advises: bool, names_files: bool) -> Iterator[str]:
    heading = f"{style.paint(finding.severity, finding.severity)} {style.paint('title', finding.code)}"
    if finding.connections:
        heading += f", connection {finding.connections[0]}" + f" and {len(finding.connections) - 1:,} more" * bool(
            finding.connections[1:]
        )
    if finding.frames:
        frames = frames_text(finding.frames, finding.files, names_files=names_files)
        heading += f", frame{'s' * bool(finding.frames[1:])} {frames}"
    yield heading
    yield from wrapped(printable(finding.message), "  ")
    if finding.advice and advises:
        yield from wrapped(finding.advice, "  Next: ")


def _end(end: End) -> str:
    return f"{address_text(end.address)} QP {'?' if end.qpn is None else hex(end.qpn)}"


def _class(end: End) -> str:
    if end.dscp is None:
        return "?" if end.priority is None else f"SL{end.priority}"
    return str(end.dscp) + f" p{end.priority}" * (end.priority is not None)


def _table(connections: Sequence[Connection], style: Style) -> Iterator[str]:
    rows = [["#", "", "From", "To", "DSCP", "Messages", "Bytes", "Goodput", "Latency p99", "Resent", "NAKs"]]
    rows += [
        [
            str(each.number),
            each.service,
            *map(_end, each.ends),
            "/".join(map(_class, each.ends)),
            f"{each.messages:,}",
            format_bytes(each.payload_bytes),
            _rate(each.goodput),
            format_duration(each.latency_ns.p99) if each.latency_ns else "-",
            f"{each.resent_packets:,}",
            f"{each.sequence_naks + each.rnr_naks:,}",
        ]
        for each in connections
    ]
    return aligned(rows, style, left=(1, 2, 3, 4))


def _rate(bits_per_second: int | None) -> str:
    return "-" if bits_per_second is None else format_rate(int(float(f"{bits_per_second:.3g}")))


def _details(connection: Connection, style: Style, *, everything: bool, names_files: bool) -> Iterator[str]:
    how = {"cm": "by the CM's handshake", "psn": "by their PSNs", "datagram": "by their QP numbers", None: ""}[
        connection.paired_by
    ]
    title = style.paint("title", f"Connection {connection.number}")
    first, last = (
        frames_text([frame], [file], names_files=names_files)
        for frame, file in (
            (connection.first_frame, connection.first_file),
            (connection.last_frame, connection.last_file),
        )
    )
    yield (
        f"{title}: {connection.service}, frames {first} to {last}, {f'ends paired {how}' if how else 'ends not paired'}"
    )
    for letter, end in zip("AB", connection.ends, strict=True):
        yield from wrapped(f"{_end(end)}: {_about(end)}", f"  {letter}  ")
    operations = (
        f"{amount.messages:,} {name} ({format_bytes(amount.bytes)})" for name, amount in connection.operations.items()
    )
    lines = {
        "Messages": ", ".join(operations) + f"; goodput {_rate(connection.goodput)}" * bool(connection.goodput),
        "Sizes": ", ".join(
            f"{count:,} up to {limit:,} B" if limit else f"{count:,} empty" for limit, count in connection.sizes.items()
        ),
        "Latency": ", ".join(f"{name} {format_duration(ns)}" for name, ns in connection.latency_ns._asdict().items())
        if connection.latency_ns
        else "",
    }
    for name, text in lines.items():
        yield from wrapped(text, f"  {name + ':':<10}")
    if connection.ladder:
        yield ""
        yield from _ladder(connection.ladder, style, everything=everything, names_files=names_files)


def _about(end: End) -> str:
    facts = [f"sent {counted(end.packets, 'packet')}", f"MTU {end.mtu}" * bool(end.mtu)]
    facts += [
        f"DSCP {end.dscp}" * (end.dscp is not None),
        f"{'priority' if end.lid is None else 'SL'} {end.priority}" * (end.priority is not None),
    ]
    if end.outstanding_messages:
        facts.append(
            f"at most {counted(end.outstanding_messages, 'message')} and "
            f"{counted(end.outstanding_packets or 0, 'PSN')} outstanding"
        )
    if end.ecn_capable or end.ecn_marked or end.cnps_received:
        facts.append(
            f"{end.ecn_capable:,} ECN-capable, {end.ecn_marked:,} marked, {counted(end.cnps_received, 'CNP')} received"
        )
    return ", ".join(filter(None, facts))


def _ladder(steps: Sequence[Step], style: Style, *, everything: bool, names_files: bool) -> Iterator[str]:
    """Of a long one: how it starts and ends, and the steps around the first trouble."""
    kept = set(range(len(steps)))
    if not everything and len(steps) > _STEPS:
        trouble = (near for at, step in enumerate(steps) if step.kind in _MESSAGES for near in (at - 1, at, at + 1))
        wanted = dict.fromkeys([0, 1, 2, len(steps) - 1, *trouble, *range(_STEPS)])
        kept = set([at for at in wanted if 0 <= at < len(steps)][:_STEPS])
    rows = [["Frame", "Time", "A" + " " * 24 + "B", "PSN", "Packets", "Took", ""]]
    for at in sorted(kept):
        if at and at - 1 not in kept:
            rows.append(["…", *[""] * 6])
        step = steps[at]
        text = f" {step.kind}{f' {format_bytes(step.bytes)}' * (step.kind not in _MESSAGES or bool(step.bytes))} "
        arrow = f"◀{text:─^25}" if step.sender else f"{text:─^25}▶"
        took = "" if step.latency_ns is None else format_duration(step.latency_ns)
        frame = frames_text([step.frame], [step.file], names_files=names_files)
        rows.append([frame, f"{step.time_ns / 1e9:.6f}", arrow, str(step.psn), str(step.packets), took, step.note])
    yield from aligned(rows, style, left=(2, 6))
    if len(kept) < len(steps):
        yield style.paint("dim", f"{len(steps) - len(kept):,} more steps: -V shows them")
