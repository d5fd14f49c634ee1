"""A fabric for reading: what is the matter first, then who is linked to whom."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ibwire.cli.render.reports import wrapped
from ibwire.cli.render.style import Style, printable
from ibwire.fabric import Fabric, Link, Node, Port, Route
from ibwire.findings import Finding
from ibwire.units import counted, format_duration, format_rate

# Past these, the rest is summed up unless everything is asked for.
MOST_NODES = 200
MOST_OF_A_CODE = 10

_NOUNS = {
    "switch": ("switch", "switches"),
    "adapter": ("adapter",),
    "router": ("router",),
    "unknown": ("node of unknown type", "nodes of unknown type"),
}
_SKIPS = ("capture.cut", "capture.unexamined")


def fabric_text(fabric: Fabric, style: Style, *, names_files: bool, everything: bool) -> Iterator[str]:
    skipped = dict.fromkeys(each.message for each in fabric.findings if each.code in _SKIPS)
    yield ". ".join([_headline(fabric, style), *([printable(" ".join(skipped))] if skipped else [])])
    for code, group in groupby(fabric.findings, lambda finding: finding.code):
        findings = list(group)
        shown = findings if everything else findings[:MOST_OF_A_CODE]
        yield ""
        yield f"{style.paint(findings[0].severity, findings[0].severity)} {style.paint('title', code)}"
        for finding in shown:
            first, *rest = wrapped(printable(finding.message + _evidence(finding, names_files)), "    ")
            yield from (first[2:], *rest)
        if len(shown) < len(findings):
            yield f"  … and {len(findings) - len(shown):,} more, which -V lists"
    if not fabric.vertices:
        return
    yield ""
    yield from _managers(fabric)
    if everything or len(fabric.subvertices) <= MOST_NODES:
        yield from _nodes(fabric, style)
    else:
        yield from ("", *_links_by_rate(fabric.links), "", "-V lists every node and link.")


def route_text(route: Route, style: Style) -> Iterator[str]:
    verdicts = {
        "arrives": style.paint("good", "arrives") + f" in {counted(len(route.hops), 'hop')}",
        "blocked": style.paint("error", "is blocked"),
        "loop": style.paint("error", "loops"),
        "dead_end": style.paint("error", "ends nowhere"),
        "unknown": style.paint("warning", "is not known"),
    }
    detail = f": {printable(route.reason)}" if route.reason else ""
    detail += f", at up to {_bits(route.bandwidth)}" if route.bandwidth else ""
    yield f"The route from LID {route.source} to LID {route.destination} {verdicts[route.outcome]}{detail}"
    yield from _columns([f"  {hop.out_port}", ">", str(hop.in_port), _rate(hop.out_port.link)] for hop in route.hops)


def _headline(fabric: Fabric, style: Style) -> str:
    if not fabric.vertices:
        return "No fabric was found"
    types = Counter(node.type for node in fabric.subvertices)
    parts = [counted(count, *_NOUNS[kind]) for kind, count in types.items()] + [counted(len(fabric.links), "link")]
    severities = Counter(finding.severity for finding in fabric.findings)
    faults = [style.paint(each, counted(severities[each], each)) for each in ("error", "warning") if severities[each]]
    codes, size = {finding.code for finding in fabric.findings}, ", ".join(parts)
    if "graph.ambiguous" in codes:
        size += " (some may be counted twice" + ", and others missing" * ("graph.partial" in codes) + ")"
    elif "graph.partial" in codes:
        size = f"At least {size}"
    return f"{size}: {', '.join(faults) or style.paint('good', 'no warnings')}"


def _evidence(finding: Finding, names_files: bool) -> str:
    parts = []
    for file, places in groupby(zip(finding.files, finding.frames, strict=True), lambda place: place[0]):
        frames = [str(frame) for _, frame in places]
        parts.append(f"frame{'s' * (len(frames) > 1)} {', '.join(frames)}" + f" of {file}" * names_files)
    more = f", … {finding.count:,} in all" if finding.count > len(finding.frames) else ""
    return f" ({'; '.join(parts)}{more})" if parts else ""


def _managers(fabric: Fabric) -> Iterator[str]:
    for manager in fabric.subnet_managers:
        facts = [manager.state or "state unknown", f"LID {manager.port.lid or 'unknown'}"]
        facts += [] if manager.priority is None else [f"priority {manager.priority}"]
        yield printable(f"Subnet manager on {manager.port.node}: {', '.join(facts)}")
    if not fabric.subnet_managers:
        yield "Subnet manager: unknown"
    local = [node._label for node in fabric.subvertices if node.is_local]
    yield printable(f"Seen from: {', '.join(local) or 'unknown'}")


def _nodes(fabric: Fabric, style: Style) -> Iterator[str]:
    """An adapter that hangs on switches is shown under them."""
    alone = []
    for node in fabric.subvertices:
        linked = [port for port in node.ports.values() if port.peer]
        if not linked:
            alone.append([node.type, node._label, *_address(node, None)])
        elif node.type == "switch" or any(port.peer and port.peer.node.type != "switch" for port in linked):
            system = f"  part of {node.vertex._label}" if len(node.vertex.subvertices) > 1 else ""
            title = style.paint("title", printable(f"{node.type} {node._label}"))
            yield from ("", f"{title}  {'  '.join(_address(node, None))}{printable(system)}")
            yield from _columns(_port_cells(port) for port in node.ports.values() if port.number and _is_up(port))
    if alone:
        yield from ("", style.paint("title", "With no known link"), *_columns([f"  {a}", *b] for a, *b in alone))


def _is_up(port: Port) -> bool:
    return bool(port.link) or port.state not in (None, "down")


def _port_cells(port: Port) -> list[str]:
    if not (port.link and port.peer):
        return [f"  {port.number:>3}", str(port.rate or "rate unknown"), "far end unknown"]
    latency = [format_duration(port.link.latency_ns)] if port.link.latency_ns else []
    peer = port.peer
    return [f"  {port.number:>3}", _rate(port.link), str(peer), peer.node.type, *_address(peer.node, peer), *latency]


def _address(node: Node, port: Port | None) -> list[str]:
    ports = [port] if port and node.type != "switch" else node.ports.values()
    spans = [f"{lids[0]}-{lids[-1]}" if len(lids) > 1 else str(lids[0]) for each in ports if (lids := each.lids)]
    return [str(node.guid or "GUID unknown"), f"LID {', '.join(spans) or 'unknown'}"]


def _rate(link: Link | None) -> str:
    return str((link and link.rate) or "rate unknown")


def _bits(rate: int) -> str:
    return format_rate(round(rate, -8))


def _links_by_rate(links: Iterable[Link]) -> Iterator[str]:
    counts = Counter((" to ".join(port.node.type for port in link.ports), _rate(link)) for link in links)
    return _columns([kind, rate, counted(count, "link")] for (kind, rate), count in counts.most_common())


def _columns(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    table = [[printable(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in table:
        for column, cell in enumerate(row):
            widths[column] = max(widths.get(column, 0), len(cell))
    return ("  ".join(cell.ljust(widths[column]) for column, cell in enumerate(row)).rstrip() for row in table)
