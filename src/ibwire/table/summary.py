"""The summaries of a table's frames, as the cells of their lines. `capture.summary` words them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from ibwire.capture.summary import (
    PAYLOAD_LABEL,
    REMARK,
    UNDECODED,
    format_crc,
    format_end,
    format_faults,
    plan_summary,
    shows_payload,
    summarize_header,
    summarize_jointly,
)
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import PlacedHeader
from ibwire.codec.stack import Stack
from ibwire.codec.templates import Piece, Template
from ibwire.style import Style, escape_unprintable
from ibwire.table.checksums import STATUSES, map_by_rule_inputs, verify_crcs
from ibwire.table.columns import Column, Ints, Rows, factorize, merge_columns
from ibwire.table.groups import FrameGroup
from ibwire.table.lines import NEWLINE, Cell, Texts, format_lines

if TYPE_CHECKING:
    from ibwire.table.table import Table

# A cell that is the same for every group with some stack, or a function that makes a group's own.
_Part = Cell | Callable[[FrameGroup], Cell]


def list_protocols(table: Table) -> Column:
    """Return the name of each frame's protocol."""
    which = np.empty(len(table), np.int64)
    for number, group in enumerate(table.groups):
        which[group.rows] = number
    return Column(which, None, [plan_summary(group.stack).protocol for group in table.groups])


def list_ends(table: Table, end: int) -> Column:
    """Return each frame's source (0) or destination (1), as `format_packet_ends` gives it."""
    is_named: dict[str, Any] = {}
    for group in table.groups:
        if (address_at := plan_summary(group.stack).address_at) is not None:
            spec = group.stack.placed[address_at].spec
            assert spec.ends
            if (name := spec.fields[spec.ends[end]].name) not in is_named:
                is_named[name] = np.zeros(len(table), bool)
            is_named[name][group.rows] = True
    parts: list[tuple[Rows, Column]] = []
    for name, has_it in is_named.items():
        column, rows = table.column(name), slice(None) if has_it.all() else np.flatnonzero(has_it)
        assert column
        values, ends = column.values[rows], column.dictionary
        if ends is None:
            firsts, which = factorize(len(values), [values])
            values, ends = which, list(map(format_end, values[firsts].tolist()))
        parts.append((rows, Column(values, None, ends)))
    return merge_columns(len(table), parts) if parts else Column(np.zeros(len(table), np.int64), np.zeros(len(table), bool), [""])


def list_faults(table: Table, style: Style) -> Column:
    """Return what `format_faults` gives for each frame."""
    parts = []
    for group in table.groups:
        texts, which = map_by_rule_inputs(
            group, (format_faults, style), lambda at: format_faults(table.frame(int(group.frames.rows[at])).packet, style)
        )
        parts.append((group.rows, Column(which, None, texts)))
    return merge_columns(len(table), parts)


def list_summaries(table: Table) -> Column:
    """Return what `summarize_packet` gives for each frame."""
    style = Style()
    layouts = [[*cells, NEWLINE] for cells in lay_out_summaries(table, style, list_faults(table, style))]
    texts = str(format_lines(table.groups, layouts), "utf-8").removeprefix(" ").replace("\n ", "\n").split("\n")
    return Column(np.arange(len(table)), None, texts[:-1])


def lay_out_summaries(table: Table, style: Style, faults: Column) -> Iterator[list[Cell]]:
    """Yield for each group the cells of `summarize_packet`, with a space before each part."""
    lengths = table.column("payload.length")
    lengths = np.full(len(table), -1) if lengths is None else np.where(lengths.present & (lengths.values > 0), lengths.values.astype(np.int64), -1)
    fault_cell = Cell("", faults.values, _to_parts(faults.dictionary or ()))
    for group in table.groups:
        headers, remarks = _plan_cells(group.stack, style)
        cells = [part if isinstance(part, Cell) else part(group) for part in headers]
        if shows_payload(group.stack):
            cells.append(Cell(f" {PAYLOAD_LABEL}", lengths[group.rows], ""))
        for name, plan in group.stack.crcs.items():
            cells.append(Cell(" ", verify_crcs(group, plan.crc).status.values, _word_statuses(name, style)))
        yield [*cells, fault_cell, *remarks]


@clear_on_change
@lru_cache(maxsize=4096)
def _plan_cells(stack: Stack, style: Style) -> tuple[list[_Part], list[Cell]]:
    """Return what summarises these headers: before the packet's status, and after it."""
    _, _, subject_at, joint_at = plan_summary(stack)
    parts: list[_Part] = [] if stack.placed else [Cell(f" {UNDECODED}")]
    for placed in stack.placed[subject_at:joint_at]:
        if isinstance(summary := placed.spec.cls.summary, Template):
            parts += _expand_template(summary, placed, " {}")
        elif summary is Header.summary:
            parts.append(Cell(escape_unprintable(f" {placed.spec.title}")))
        else:
            parts.append(partial(_summarize_distinct_headers, placed, style))
    if stack.placed[joint_at:]:
        parts.append(partial(_summarize_distinct_tails, joint_at))
    carriers = stack.placed[:subject_at]
    return parts, [cell for each in carriers for cell in _expand_template(each.spec.cls._summary_tag, each, f" {REMARK}")]


@clear_on_change
@lru_cache(maxsize=4096)
def _expand_template(template: Template, placed: PlacedHeader, around: str) -> list[Cell]:
    """Return the cells of a header's template. Its text, unless it is empty, replaces the braces of `around`."""
    match template.pieces:
        case []:
            return []
        case [Piece("", str(name), _, word)] if word:
            member = placed.spec.fields[name]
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


@cache
def _word_statuses(crc: str, style: Style) -> Texts:
    return Texts(format_crc(crc, status, style) for status in STATUSES)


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
