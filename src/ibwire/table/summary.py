"""The summaries of a group of frames at once. Text that frames share is formatted only once."""

from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import numpy as np

from ibwire.capture.frames import Frame
from ibwire.capture.summary import (
    format_ends,
    format_remark,
    format_status,
    plan_summary,
    summarize_header,
    summarize_jointly,
)
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.packet import Header
from ibwire.codec.spec import PlacedHeader
from ibwire.style import Style
from ibwire.table.checksums import verify_crcs
from ibwire.table.columns import Array, Ints, factorize
from ibwire.table.frame_bytes import FrameBytes
from ibwire.table.groups import DistinctResults, FrameGroup
from ibwire.table.rules import map_by_topics


def expand_to_rows(texts: list[str], which: Ints) -> list[str]:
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


def format_distinct_ends(group: FrameGroup) -> DistinctResults[list[str]]:
    """Return what `format_packet_ends` gives for each frame."""
    if (address_at := plan_summary(group.stack).address_at) is None:
        return DistinctResults([[]], np.zeros(len(group.frames), np.int64))
    placed = group.stack.placed[address_at]
    places = (placed.bits(placed.spec.fields[name]) for name in placed.spec.ends or ())
    words = (word for bits in places for word in group.frames.words(bits.start, bits.stop))
    headers, which = _find_distinct_headers(group.frames, placed, words)
    return DistinctResults(list(map(format_ends, headers)), which)


def summarize_group(group: FrameGroup, get_frame: Callable[[int], Frame], style: Style) -> list[list[str]]:
    """Return the parts of `summarize_packet` as columns of text, each cell empty or starting with a space."""
    frames, stack, (*_, subject_at, joint_at) = group.frames, group.stack, plan_summary(group.stack)

    def expand_with_space(texts: Iterable[str], which: Ints) -> list[str]:
        return expand_to_rows([text and f" {text}" for text in texts], which)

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
    endings = map_by_topics(
        group,
        (format_status, style),
        lambda at: format_status(get_frame(int(frames.rows[at])).packet, style),
        *(found.status.values for found in crcs),
        group.extents.payload_end,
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
