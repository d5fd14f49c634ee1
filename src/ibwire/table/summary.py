"""The summaries of a table's frames, as the cells of their lines. `capture.summary` words them."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import repeat
from typing import Any

import numpy as np

from ibwire import bulk
from ibwire.capture.frames import Frame
from ibwire.capture.summary import (
    PAYLOAD_LABEL,
    REMARK,
    UNDECODED,
    format_end,
    format_status,
    plan_summary,
    shows_payload,
    summarize_header,
    summarize_jointly,
)
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header
from ibwire.codec.registry import CRCS, clear_on_change
from ibwire.codec.spec import PlacedHeader
from ibwire.codec.stack import Stack
from ibwire.codec.templates import Piece, Template
from ibwire.style import Style, escape_unprintable
from ibwire.table.checksums import verify_crcs
from ibwire.table.columns import Column, factorize, merge_columns
from ibwire.table.fields import HeaderPlaces
from ibwire.table.groups import Dissections, DistinctResults, FrameGroup
from ibwire.table.kinds import Kind
from ibwire.table.lines import NEWLINE, Cell, Texts, format_lines
from ibwire.table.rules import map_by_topics

# A cell that is the same for all frames of a kind, or a function that makes a group's own.
_Part = Cell | Callable[[FrameGroup], Cell]


def list_protocols(frames: Dissections) -> Column:
    """Return the name of each frame's protocol."""
    return Column(frames.kinds.which, None, [plan_summary(kind.stack).protocol for kind in frames.kinds.distinct])


def list_ends(frames: Dissections, end: int) -> Column:
    """Return each frame's source (0) or destination (1), as `format_packet_ends` gives it."""
    columns = []
    for places in frames.kinds.derive(_place_by_spec, _find_address_header):
        assert places.spec.ends
        column = places.decode(frames.frames, frames.kinds.which, places.spec.fields[places.spec.ends[end]])
        if column.dictionary is None:
            firsts, which = bulk.number_rows(column.values.astype(np.uint64)[:, None])
            column = Column(which, column.valid, list(map(format_end, column.values[firsts].tolist())))
        columns.append((slice(None), column))
    if not columns:
        return Column(np.zeros(len(frames), np.int64), np.zeros(len(frames), bool), [""])
    return merge_columns(len(frames), columns)


def _find_address_header(kind: Kind) -> PlacedHeader | None:
    address_at = plan_summary(kind.stack).address_at
    return None if address_at is None else kind.stack.placed[address_at]


def _place_by_spec(headers: list[PlacedHeader | None]) -> list[HeaderPlaces]:
    specs = dict.fromkeys(each.spec for each in headers if each)
    return [HeaderPlaces([each if each and each.spec is spec else None for each in headers]) for spec in specs]


def list_statuses(frames: Dissections, get_frame: Callable[[int], Frame], style: Style) -> DistinctResults[str]:
    """Return what `format_status` gives for each frame. `get_frame` gives the frame at a row of the batch."""
    crcs = (verify_crcs(frames, crc) for crc in CRCS.values())
    return map_by_topics(
        frames,
        (format_status, style),
        lambda row: format_status(get_frame(int(frames.frames.rows[row])).packet, style),
        *(found.status.values if found else np.zeros(len(frames), np.uint8) for found in crcs),
    )


def list_summaries(frames: Dissections, get_frame: Callable[[int], Frame]) -> Column:
    """Return what `summarize_packet` gives for each frame."""
    style = Style()
    layouts = [[NEWLINE, *cells] for cells in lay_out_summaries(frames, list_statuses(frames, get_frame, style), style)]
    lines = str(format_lines(frames, layouts), "utf-8").replace("\n ", "\n").split("\n")
    return Column(np.arange(len(frames)), None, lines[1:])


def lay_out_summaries(frames: Dissections, statuses: DistinctResults[str], style: Style) -> Iterator[list[Cell]]:
    """Yield for each kind of frame the cells of `summarize_packet`, with a space before each part."""
    extents = frames.extents
    lengths = extents.payload_end - extents.start
    is_shown = (lengths > 0) & ~extents.is_header_cut & frames.kinds.look_up(_shows_payload)
    payload = Cell(f" {PAYLOAD_LABEL}", np.where(is_shown, lengths, -1), "")
    status = Cell("", statuses.which, _to_parts(statuses.values))
    for group in frames.groups:
        headers, remarks = _plan_cells(group.stack, style)
        yield [*(part if isinstance(part, Cell) else part(group) for part in headers), payload, status, *remarks]


def _shows_payload(kind: Kind) -> bool:
    return shows_payload(kind.stack)


@clear_on_change
@lru_cache(maxsize=4096)
def _plan_cells(stack: Stack, style: Style) -> tuple[list[_Part], list[Cell]]:
    """Return what summarises these headers: before the packet's status, and after it."""
    _, _, subject_at, joint_at = plan_summary(stack)
    parts: list[_Part] = [] if stack.placed else [Cell(f" {UNDECODED}")]
    for placed in stack.placed[subject_at:joint_at]:
        # A class that only inherits a template may have declared its fields otherwise.
        if isinstance(summary := vars(placed.spec.cls).get("summary"), Template):
            parts += _expand_template(summary, placed, " {}")
        elif placed.spec.cls.summary is Header.summary:
            parts.append(Cell(escape_unprintable(f" {placed.spec.title}")))
        else:
            parts.append(partial(_summarize_distinct_headers, placed, style))
    if stack.placed[joint_at:]:
        parts.append(partial(_summarize_distinct_tails, joint_at))
    remarks = (_expand_template(each.spec.cls._summary_tag, each, f" {REMARK}") for each in stack.placed[:subject_at])
    return parts, [cell for cells in remarks for cell in cells]


@clear_on_change
@lru_cache(maxsize=4096)
def _expand_template(template: Template, placed: PlacedHeader, around: str) -> list[Cell]:
    """Return the cells of a header's template. Its text, unless it is empty, replaces the braces of `around`."""
    match template.pieces:
        case []:
            return []
        case [Piece("", str(only), _, word)] if word:
            member = placed.spec.fields[only]
            return [Cell("", placed.bits(member), _word_values(member, word, around))]
    before, after = around.split("{}")
    cells = []
    for text, name, number_format, word in template.pieces:
        before += text
        if name:
            member = placed.spec.fields[name]
            cells.append(Cell(before, placed.bits(member), _word_values(member, word) if word else number_format))
            before = ""
    return [*cells, Cell(before + after)] if before + after else cells


@clear_on_change
@cache
def _word_values(member: Field, word: Callable[[Any], str], around: str = "{}") -> Texts:
    """Return the words for every value that a field can have."""
    texts = (escape_unprintable(word(member.value(raw))) for raw in range(member.largest + 1))
    return Texts(text and around.format(text) for text in texts)


def _summarize_distinct_headers(placed: PlacedHeader, style: Style, group: FrameGroup) -> Cell:
    """Return the cell of a header whose summary is a method. It is called once for each distinct header."""
    frames, size = group.frames, placed.stop - placed.start
    firsts, which = factorize(len(frames), frames.words(placed.start, placed.stop))
    data = frames.octets(placed.start, placed.stop)[firsts].tobytes()
    headers = map(compile_unpacker(placed.spec), repeat(data), (size * np.arange(len(firsts))).tolist())
    return Cell("", which, _to_parts(map(summarize_header, headers, repeat(style))))


def _summarize_distinct_tails(joint_at: int, group: FrameGroup) -> Cell:
    """Return the cell of the last headers, which are summarised as one."""
    frames, stack = group.frames, group.stack
    firsts, which = factorize(len(frames), frames.words(stack.placed[joint_at].start, stack.size))
    unpackers = stack.unpackers[joint_at:]
    tails = ([unpack(data, at) for unpack, at in unpackers] for data in map(frames.data, firsts.tolist()))
    return Cell("", which, _to_parts(map(summarize_jointly, tails)))


def _to_parts(texts: Iterable[str]) -> Texts:
    return Texts([text and f" {text}" for text in texts])
