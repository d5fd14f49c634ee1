"""The summary lines of a whole table. Each part of a line is made once for all the frames that share it."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat

import numpy as np

from ibwire.codec.places import Placed
from ibwire.registry.compiler import unpacker
from ibwire.registry.header import Header
from ibwire.render.style import Style
from ibwire.render.summary import line, outline, remarked, route, said, verdicts
from ibwire.table.columns import Ints, Kinds, kinds
from ibwire.table.groups import Frames, Group
from ibwire.table.seals import crc_verdicts, judged_kinds
from ibwire.table.table import Table


def summary_lines(table: Table, style: Style) -> str:
    if not len(table):
        return ""
    routes, descriptions = np.empty(len(table), object), np.empty(len(table), object)
    for group in table.groups:
        routes[group.rows], descriptions[group.rows] = _routes(group), _descriptions(table, group, style)
    numbers, times, sizes = (
        table.occurrences(f"frame.{name}")[0].to_list() for name in ("number", "time_relative", "wire_length")
    )
    lines = map(line, repeat(style), numbers, map(_seconds, times), routes.tolist(), sizes, descriptions.tolist())
    return "\n".join(lines) + "\n"


def _seconds(ns: int | None) -> str:
    return "" if ns is None else f"{'-' * (ns < 0)}{abs(ns) // 10**9}.{abs(ns) % 10**9:09}"


def _spread(texts: Iterable[str], sorting: Kinds) -> Ints:
    return np.array(list(texts), object)[sorting.which]


def _of_header(frames: Frames, placed: Placed, words: Iterable[Ints], show: Callable[[Header], str]) -> Ints:
    sorting, unpack, size = kinds(len(frames), words), unpacker(placed.spec), placed.stop - placed.start
    data = frames.octets(placed.start, placed.stop)[sorting.firsts].tobytes()
    return _spread((show(unpack(data, at * size)) for at in range(len(sorting.firsts))), sorting)


def _routes(group: Group) -> Ints | str:
    protocol, addressed, _ = outline(group.stack)
    if addressed is None:
        return route(None, protocol)
    placed = group.stack.placed[addressed]
    places = (placed.bits(placed.spec.fields[name]) for name in placed.spec.ends or ())
    words = (word for bits in places for word in group.frames.words(bits.start, bits.stop))
    return _of_header(group.frames, placed, words, partial(route, protocol=protocol))


def _descriptions(table: Table, group: Group, style: Style) -> list[str]:
    frames, placed, subject = group.frames, group.stack.placed, outline(group.stack).subject

    def each(headers: Iterable[Placed], show: Callable[[Header], str]) -> list[Ints]:
        return [_of_header(frames, one, frames.words(one.start, one.stop), show) for one in headers]

    crcs = filter(None, (crc_verdicts(group, seal.crc) for seal in group.stack.crcs.values()))
    sorting = judged_kinds(group, *(found.status.values for found in crcs))
    samples = (table.frame(row).packet for row in frames.rows[sorting.firsts].tolist())
    parts = [
        *each(placed[subject:], partial(said, style=style)),
        _spread((verdicts(packet, style) for packet in samples), sorting),
        *each((one for one in placed[:subject] if one.spec.cls.remark is not Header.remark), remarked),
    ]
    return [" ".join(filter(None, words)) for words in zip(*(part.tolist() for part in parts), strict=True)]
