"""The summary lines of a whole table. Each part of a line is made once for all the frames that share it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import numpy as np

from ibwire.cli.render.style import Style
from ibwire.cli.render.summary import opening, outline, remarked, route, said, spoken, verdicts
from ibwire.codec.compiler import unpacker
from ibwire.codec.packet import Header
from ibwire.codec.places import Placed
from ibwire.table.checksums import crc_verdicts, judged
from ibwire.table.columns import Array, Column, kinds
from ibwire.table.groups import Frames, Group
from ibwire.table.table import Table


def summary_lines(table: Table, style: Style) -> str:
    if not len(table):
        return ""
    numbers, times, sizes = (
        table.occurrences(f"frame.{name}")[0] for name in ("number", "time_relative", "wire_length")
    )
    lines = np.empty(len(table), object)
    for group in table.groups:
        rows, words = group.rows, _words(table, group, style)
        cells = [numbers.values[rows].tolist(), _seconds(times.take(rows)), _routes(group), sizes.values[rows].tolist()]
        template = opening(style) + "%s" * len(words)
        lines[rows] = list(map(template.__mod__, zip(*cells, *words, strict=True)))
    return "\n".join(lines.tolist()) + "\n"


def _seconds(times: Column) -> list[str]:
    whole, ns = np.divmod(np.abs(times.values), 10**9)
    texts = list(map("%d.%09d".__mod__, zip(whole.tolist(), ns.tolist(), strict=True)))
    for row in np.flatnonzero(~times.present | (times.values < 0)).tolist():
        texts[row] = f"-{texts[row]}" if times.present[row] else ""
    return texts


def _spread(texts: list[str], which: Array) -> list[str]:
    spread: list[str] = np.array(texts, object)[which].tolist()
    return spread


def _distinct(frames: Frames, placed: Placed, words: Iterable[Array]) -> tuple[Iterator[Header], Array]:
    """A header for each kind of frame, where frames are of one kind if they agree in these words."""
    sorting, size = kinds(len(frames), words), placed.stop - placed.start
    data = frames.octets(placed.start, placed.stop)[sorting.firsts].tobytes()
    return map(unpacker(placed.spec), repeat(data), (size * np.arange(len(sorting.firsts))).tolist()), sorting.which


def _routes(group: Group) -> list[str]:
    protocol, addressed, *_ = outline(group.stack)
    if addressed is None:
        return [route(None, protocol)] * len(group.frames)
    placed = group.stack.placed[addressed]
    places = (placed.bits(placed.spec.fields[name]) for name in placed.spec.ends or ())
    words = (word for bits in places for word in group.frames.words(bits.start, bits.stop))
    headers, which = _distinct(group.frames, placed, words)
    return _spread([route(header, protocol) for header in headers], which)


def _words(table: Table, group: Group, style: Style) -> list[list[str]]:
    """The parts of `summary.describe`, each with a space in front unless it is empty."""
    frames, stack, (*_, subject, speaker) = group.frames, group.stack, outline(group.stack)

    def spaced(texts: Iterable[str], which: Array) -> list[str]:
        return _spread([text and f" {text}" for text in texts], which)

    def of_header(placed: Placed, show: Callable[..., str], *more: object) -> list[str]:
        headers, which = _distinct(frames, placed, frames.words(placed.start, placed.stop))
        return spaced(map(show, headers, *map(repeat, more)), which)

    def of_the_rest() -> list[str]:
        firsts, which = kinds(len(frames), frames.words(stack.placed[speaker].start, stack.size))
        datas = map(frames.data, firsts.tolist())
        return spaced((spoken([unpack(data, at) for unpack, at in stack.makers[speaker:]]) for data in datas), which)

    crcs = filter(None, (crc_verdicts(group, seal.crc) for seal in stack.crcs.values()))
    endings = judged(
        group,
        (verdicts, style),
        lambda at: verdicts(table.frame(int(frames.rows[at])).packet, style),
        *(found.status.values for found in crcs),
    )
    carriers = (placed for placed in stack.placed[:subject] if placed.spec.cls._remark is not Header._remark)
    return [
        *(of_header(placed, said, style) for placed in stack.placed[subject:speaker]),
        *([of_the_rest()] if stack.placed[speaker:] else []),
        spaced(*endings),
        *(of_header(placed, remarked) for placed in carriers),
    ]
