"""Where the payload, the pad and the CRCs lie. They are found from declared lengths, never from the frame's end."""

from collections.abc import Hashable
from typing import NamedTuple

from ibwire.codec.packet import Stop
from ibwire.codec.spec import Spec
from ibwire.codec.stack import Stack


class Blocked(NamedTuple):
    """A header that the walk could not place: it needs the frame up to `reach`, or is refused for a reason."""

    spec: Spec
    reach: int
    refusal: str = ""


class Extents(NamedTuple):
    # Where the payload is declared to end, and the whole packet.
    payload_end: int
    declared_end: int
    # The parts that are there: payload and pad, perhaps cut, and each whole CRC.
    parts: dict[str, slice]
    # Where the trailer starts.
    rest: int
    stop: Stop | None


_known: dict[Hashable, Extents] = {}
_MAX_KNOWN = 20_000


def measure(stack: Stack, data: bytes, wire_length: int, blocked: Blocked | None = None) -> Extents:
    """Packets that agree in their sizes and length fields share the answer."""
    key = (stack, stack.length_bytes(data), len(data), wire_length, blocked)
    if (extents := _known.get(key)) is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        extents = _known[key] = _measure(stack, data, wire_length, blocked)
    return extents


def _measure(stack: Stack, data: bytes, wire_length: int, blocked: Blocked | None) -> Extents:
    # `readable` is how far both the capture and every length go, and `cut_by` which of them goes least far.
    readable = outside = len(data)
    short = cut_by = declared_by = "snaplen" if wire_length > readable else "frame"
    start, end = stack.size, wire_length
    for bound in stack.bounds:
        outside, end, declared_by = readable, bound.end(data), bound.name
        if end < readable:
            readable, cut_by = end, bound.name
    if stack.closed:
        end = start

    has_room = end - stack.reserve >= start
    body_end = end - stack.reserve if has_room else end
    pad = stack.pad_count.read(data) if stack.pad_count and has_room else 0
    payload_end = max(start, body_end - pad)
    declared_end = end + sum(seal.crc.size for seal in stack.crcs.values() if not seal.offset)

    stop = None
    if blocked and blocked.refusal:
        stop = Stop(blocked.spec.name, start, 0, 0, blocked.refusal)
    elif blocked and stack.bounds and blocked.reach > body_end:
        stop = Stop(blocked.spec.name, start, blocked.reach - start, body_end - start, declared_by)
    elif blocked:
        stop = Stop(blocked.spec.name, start, blocked.reach - start, readable - start, cut_by)
        return Extents(payload_end, declared_end, {}, start, stop)
    elif not has_room:
        stop = Stop(next(iter(stack.crcs)), start, stack.reserve, end - start, declared_by)

    parts, rest = {}, start
    sizes = [("payload", payload_end - start), ("pad", body_end - payload_end)]
    sizes += [(name, seal.crc.size) for name, seal in stack.crcs.items() if has_room or not seal.offset]
    for name, size in sizes:
        # A CRC after the declared end is bounded only by what lies outside that length.
        have = (outside if rest >= end else readable) - rest
        if have < size:
            stop = stop or Stop(name, rest, size, have, cut_by if rest < end else short)
            if name not in stack.crcs:
                parts[name], rest = slice(rest, rest + have), rest + have
            break
        parts[name], rest = slice(rest, rest + size), rest + size
    return Extents(payload_end, declared_end, parts, rest, stop)
