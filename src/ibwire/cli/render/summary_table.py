"""Summary lines for a whole table at once, with NumPy. Text that frames share is formatted only once."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import numpy as np

from ibwire.cli.render.style import Style
from ibwire.cli.render.summary import (
    format_addresses,
    format_remark,
    format_status,
    make_prefix_template,
    plan_summary,
    summarize_header,
    summarize_jointly,
)
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.packet import Header
from ibwire.codec.spec import PlacedHeader
from ibwire.table.checksums import map_by_rule_inputs, verify_crcs
from ibwire.table.columns import Array, Column, Ints, factorize
from ibwire.table.groups import FrameBytes, FrameGroup
from ibwire.table.table import Table


def format_summary_lines(table: Table, style: Style) -> str:
    """Return the summary lines of all the table's frames: the same text as `format_summary_line` gives."""
    if not len(table):
        return ""
    numbers, times, sizes = (
        table.occurrences(f"frame.{name}")[0] for name in ("number", "time_relative", "wire_length")
    )
    lines = np.empty(len(table), object)
    for group in table.groups:
        rows, words = group.rows, _format_summary_columns(table, group, style)
        cells = [
            numbers.values[rows].tolist(),
            _format_seconds(times.take(rows)),
            _format_address_column(group),
            sizes.values[rows].tolist(),
        ]
        template = make_prefix_template(style) + "%s" * len(words)
        lines[rows] = list(map(template.__mod__, zip(*cells, *words, strict=True)))
    return "\n".join(lines.tolist()) + "\n"


def _format_seconds(times: Column) -> list[str]:
    """Return times in nanoseconds as seconds with nine decimals, and "" for a missing time."""
    whole, ns = np.divmod(np.abs(times.values), 10**9)
    texts = list(map("%d.%09d".__mod__, zip(whole.tolist(), ns.tolist(), strict=True)))
    for row in np.flatnonzero(~times.present | (times.values < 0)).tolist():
        texts[row] = f"-{texts[row]}" if times.present[row] else ""
    return texts


def _expand_to_rows(texts: list[str], which: Ints) -> list[str]:
    """Return `texts[i]` for each index in `which`."""
    spread: list[str] = np.array(texts, object)[which].tolist()
    return spread


def _find_distinct_headers(
    frames: FrameBytes, placed: PlacedHeader, words: Iterable[Array]
) -> tuple[Iterator[Header], Ints]:
    """Return one decoded header for each distinct value of `words`, and each frame's index among them."""
    sorting, size = factorize(len(frames), words), placed.stop - placed.start
    data = frames.octets(placed.start, placed.stop)[sorting.first_rows].tobytes()
    return map(
        compile_unpacker(placed.spec), repeat(data), (size * np.arange(len(sorting.first_rows))).tolist()
    ), sorting.which


def _format_address_column(group: FrameGroup) -> list[str]:
    protocol, address_at, *_ = plan_summary(group.stack)
    if address_at is None:
        return [format_addresses(None, protocol)] * len(group.frames)
    placed = group.stack.placed[address_at]
    places = (placed.bits(placed.spec.fields[name]) for name in placed.spec.ends or ())
    words = (word for bits in places for word in group.frames.words(bits.start, bits.stop))
    headers, which = _find_distinct_headers(group.frames, placed, words)
    return _expand_to_rows([format_addresses(header, protocol) for header in headers], which)


def _format_summary_columns(table: Table, group: FrameGroup, style: Style) -> list[list[str]]:
    """Return the parts of `summarize_packet` as columns of text, each cell empty or starting with a space."""
    frames, stack, (*_, subject_at, joint_at) = group.frames, group.stack, plan_summary(group.stack)

    def expand_with_space(texts: Iterable[str], which: Ints) -> list[str]:
        return _expand_to_rows([text and f" {text}" for text in texts], which)

    def format_header(placed: PlacedHeader, show: Callable[..., str], *more: object) -> list[str]:
        headers, which = _find_distinct_headers(frames, placed, frames.words(placed.start, placed.stop))
        return expand_with_space(map(show, headers, *map(repeat, more)), which)

    def format_joint() -> list[str]:
        firsts, which = factorize(len(frames), frames.words(stack.placed[joint_at].start, stack.size))
        packets = map(frames.data, firsts.tolist())
        return expand_with_space(
            (summarize_jointly([unpack(data, at) for unpack, at in stack.unpackers[joint_at:]]) for data in packets),
            which,
        )

    crcs = filter(None, (verify_crcs(group, plan.crc) for plan in stack.crcs.values()))
    endings = map_by_rule_inputs(
        group,
        (format_status, style),
        lambda at: format_status(table.frame(int(frames.rows[at])).packet, style),
        *(found.status.values for found in crcs),
    )
    carriers = (
        placed for placed in stack.placed[:subject_at] if placed.spec.cls._summary_tag is not Header._summary_tag
    )
    return [
        *(format_header(placed, summarize_header, style) for placed in stack.placed[subject_at:joint_at]),
        *([format_joint()] if stack.placed[joint_at:] else []),
        expand_with_space(*endings),
        *(format_header(placed, format_remark) for placed in carriers),
    ]
