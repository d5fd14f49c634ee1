"""Flow control and gateways as a few short tables: the worst of each kind."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from ibwire.analysis.links.dcbx import listed
from ibwire.analysis.links.wording import percent
from ibwire.cli.render.reports import frames_text
from ibwire.cli.render.style import Style, printable
from ibwire.units import format_duration

if TYPE_CHECKING:
    from ibwire.analysis.gateways import Gateway, Gateways, Load, Move, Unanswered
    from ibwire.analysis.links import DCBX, Credit, Links, Pauses

T = TypeVar("T")

_SHOWN = 5
_UNKNOWN = "-"


def links_text(links: Links, gateways: Gateways, style: Style, *, names_files: bool = False) -> Iterator[str]:
    """Each table follows an empty line."""
    yield from _table(style, "Credit (blocks)|Least|Typical|Starved|Share|Past the limit", links.credits, _credit)
    yield from _table(style, "Pauses from|Priority|Pauses|Resumes|Quanta|Paused|Share", links.pauses, _pauses)
    yield from _table(style, "DCBX from|PFC on|Willing|RoCE priority|ETS shares", links.dcbx, _dcbx)
    ports = [(gateway, load) for gateway in gateways.gateways for load in gateway.ports or gateway.gids]
    yield from _table(style, "Gateway|Port|GIDs|Hosts|Packets|Bytes", ports, _load)
    yield from _table(style, "Moved|From|To|At|Frames", gateways.moves, partial(_move, names_files))
    unanswered = partial(_unanswered, names_files)
    yield from _table(style, "No answer to|About|Kind|Tries|First frame", gateways.unanswered, unanswered)


def _table(style: Style, headings: str, things: Sequence[T], cells: Callable[[T], list[str]]) -> Iterator[str]:
    if not things:
        return
    rows = [headings.split("|"), *(list(map(printable, cells(each))) for each in things[:_SHOWN])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    yield from ("", style.paint("title", heading), *lines)
    if len(things) > _SHOWN:
        yield style.paint("dim", f"and {len(things) - _SHOWN:,} more")


def _known(value: T | None, form: Callable[[T], str] = "{:,}".format) -> str:
    return _UNKNOWN if value is None else form(value)


def _credit(credit: Credit) -> list[str]:
    return [
        f"port {credit.port} VL {credit.vl}",
        _known(credit.least),
        _known(credit.typical),
        _known(credit.starved_ns, format_duration),
        _known(credit.starved_share, percent),
        _known(credit.blocks_over),
    ]


def _pauses(pauses: Pauses) -> list[str]:
    bounds = dict.fromkeys(map(format_duration, (pauses.least_paused_ns, pauses.most_paused_ns)))
    return [
        pauses.sender,
        "all" if pauses.priority is None else str(pauses.priority),
        *map(_known, (pauses.frames, pauses.resumes, pauses.quanta)),
        " to ".join(bounds),
        "needs --link-rate" if pauses.share is None else percent(pauses.share),
    ]


def _dcbx(dcbx: DCBX) -> list[str]:
    return [
        dcbx.sender,
        _known(dcbx.pfc, listed),
        _known(dcbx.willing, lambda is_willing: "yes" if is_willing else "no"),
        _known(dcbx.roce_priority),
        listed(dcbx.ets.bandwidth) if dcbx.ets else _UNKNOWN,
    ]


def _load(pair: tuple[Gateway, Load]) -> list[str]:
    gateway, load = pair
    return [gateway.address, load.name, *map(_known, (load.gids, load.hosts, load.packets, load.bytes))]


def _move(names_files: bool, move: Move) -> list[str]:
    frames = frames_text(move.frames, move.files, names_files=names_files)
    return [move.gid, move.before, move.after, format_duration(move.time_ns), frames]


def _unanswered(names_files: bool, asked: Unanswered) -> list[str]:
    frame = frames_text(asked.frames[:1], asked.files[:1], names_files=names_files)
    return [asked.asker, asked.target, asked.protocol, _known(asked.requests), frame]
