"""Flow control and gateways as tables."""

from collections.abc import Sequence

from ibwire.analysis.gateways import Gateways, Load
from ibwire.analysis.links import Links, Pauses
from ibwire.cli.render.html.tables import UNKNOWN, Cell, Table, count, duration, serial, share, table, text
from ibwire.cli.render.reports import frames_text
from ibwire.units import format_duration

_MOST_ROWS = 300


def link_tables(links: Links, names_files: bool) -> list[Table]:
    credits = table(
        "Credit, in blocks of 64 bytes",
        links.credits,
        {
            "Port": lambda each: text(each.port),
            "VL": lambda each: text(each.vl),
            "Packets": lambda each: count(each.packets),
            "Link packets": lambda each: count(each.link_packets),
            "Least on hand": lambda each: count(each.least),
            "Typical": lambda each: count(each.typical),
            "Starved": lambda each: duration(each.starved_ns),
            "Share": lambda each: share(each.starved_share),
            "Longest": lambda each: duration(each.longest_starved_ns),
            "Past the limit": lambda each: count(each.blocks_over),
        },
        _MOST_ROWS,
    )
    pauses = table(
        "Pauses",
        links.pauses,
        {
            "Sender": lambda each: text(each.sender),
            "Priority": lambda each: text("all" if each.priority is None else each.priority),
            "Pauses": lambda each: count(each.frames),
            "Resumes": lambda each: count(each.resumes),
            "Quanta": lambda each: count(each.quanta),
            "Paused": _paused,
            "Share": lambda each: share(each.share),
            "Longest": lambda each: duration(each.longest_ns),
        },
        _MOST_ROWS,
    )
    if any(each.paused_ns is None for each in links.pauses):
        pauses = pauses._replace(note=f"Give --link-rate for exact times and a timeline. {pauses.note}")
    dcbx = table(
        "DCBX",
        links.dcbx,
        {
            "Sender": lambda each: text(each.sender),
            "PFC on priorities": lambda each: _listed(each.pfc),
            "Willing": lambda each: text({True: "yes", False: "no", None: None}[each.willing]),
            "ETS shares": lambda each: _listed(each.ets.bandwidth if each.ets else None),
            "RoCE priority": lambda each: text(each.roce_priority),
            "Frame": lambda each: serial(each.frame),
            "File": lambda each: text(each.file if names_files else None),
        },
        _MOST_ROWS,
    )
    return [each for each in (credits, pauses, dcbx) if each.rows]


def gateway_tables(gateways: Gateways, names_files: bool) -> list[Table]:
    moves = table(
        "GIDs that moved",
        gateways.moves,
        {
            "GID": lambda each: text(each.gid),
            "From": lambda each: text(each.before),
            "To": lambda each: text(each.after),
            "At": lambda each: duration(each.time_ns),
            "Gap": lambda each: duration(each.gap_ns),
            "Frames": lambda each: text(frames_text(each.frames, each.files, names_files=names_files)),
        },
        _MOST_ROWS,
    )
    unanswered = table(
        "Requests left unanswered",
        gateways.unanswered,
        {
            "Asker": lambda each: text(each.asker),
            "About": lambda each: text(each.target),
            "Kind": lambda each: text(each.protocol),
            "Tries": lambda each: count(each.requests),
            "At": lambda each: duration(each.time_ns),
            "Answered after": lambda each: duration(each.answered_after_ns),
            "Frames": lambda each: text(frames_text(each.frames, each.files, names_files=names_files)),
        },
        _MOST_ROWS,
    )
    ports = _loads("port", [(gateway.address, load) for gateway in gateways.gateways for load in gateway.ports])
    gids = _loads("GID", [(gateway.address, load) for gateway in gateways.gateways for load in gateway.gids])
    hosts = table(
        "Who served each host",
        [(gateway.address, served) for gateway in gateways.gateways for served in gateway.hosts],
        {
            "Host": lambda pair: text(pair[1].host),
            "Gateway": lambda pair: text(pair[0]),
            "GID": lambda pair: text(pair[1].gid),
            "LID": lambda pair: serial(pair[1].lid),
            "Port": lambda pair: text(pair[1].port),
            "Frame": lambda pair: serial(pair[1].frame),
            "File": lambda pair: text(pair[1].file if names_files else None),
        },
        _MOST_ROWS,
    )
    return [each for each in (moves, unanswered, ports, gids, hosts) if each.rows]


def _loads(kind: str, loads: Sequence[tuple[str, Load]]) -> Table:
    return table(
        f"Load by {kind}",
        loads,
        {
            "Gateway": lambda pair: text(pair[0]),
            f"Its {kind}": lambda pair: text(pair[1].name),
            "GIDs": lambda pair: count(pair[1].gids if kind == "port" else None),
            "Hosts": lambda pair: count(pair[1].hosts),
            "Packets": lambda pair: count(pair[1].packets),
            "Bytes": lambda pair: count(pair[1].bytes),
        },
        _MOST_ROWS,
    )


def _paused(pauses: Pauses) -> Cell:
    if pauses.paused_ns is not None:
        return duration(pauses.paused_ns)
    bounds = dict.fromkeys(map(format_duration, (pauses.least_paused_ns, pauses.most_paused_ns)))
    return Cell([" to ".join(bounds)], pauses.least_paused_ns, "number")


def _listed(numbers: Sequence[int] | None) -> Cell:
    return UNKNOWN if numbers is None else text(", ".join(map(str, numbers)) or "none")
