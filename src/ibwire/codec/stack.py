"""Where the parts of a frame lie: `Stack` has the headers, and `Extents` the payload, the pad and the CRCs."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from ibwire.codec.checksums import ChecksumPlan, CrcPlan, Verdict
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.fields import Checksum, PadCount
from ibwire.codec.spec import BitRange, Crc, LengthField, PlacedHeader, Spec, list_byte_offsets, make_key_getter

N = TypeVar("N", bound=Any)


class Stack:
    """A sequence of headers at their offsets. All packets with the same headers of the same sizes share one."""

    def __init__(self, placed: tuple[PlacedHeader, ...]) -> None:
        self.placed = placed
        self.size = placed[-1].stop if placed else 0
        # The unpacker and offset of each header; then those of the innermost header of each spec.
        self.unpackers: list[tuple[Callable[[bytes, int], Any], int]] = [
            (compile_unpacker(each.spec), each.start) for each in placed
        ]
        self.innermost = {each.spec: unpacker for each, unpacker in zip(placed, self.unpackers, strict=True)}

    def add_header(self, spec: Spec, tail: tuple[int, ...] = ()) -> "Stack":
        """Return this stack with one more header."""
        return get_stack((*self.placed, PlacedHeader(spec, self.size, tail)))

    def bits(self, name: str) -> BitRange:
        """Return the position of the innermost field of this name."""
        group, _, attribute = name.partition(".")
        placed = next(placed for placed in reversed(self.placed) if placed.spec.name == group)
        return placed.bits(placed.spec.fields[attribute])

    def _iter_framing_headers(self) -> Iterator[PlacedHeader]:
        """Yield the headers that may say where the packet ends: those up to the first that has a CRC."""
        for placed in self.placed:
            yield placed
            if placed.spec.crc:
                return

    @cached_property
    def length_fields(self) -> list[LengthField]:
        """The length fields that frame the packet, outermost first."""
        return [bound for placed in self._iter_framing_headers() if (bound := placed.length_field)]

    @cached_property
    def closed(self) -> bool:
        """Whether the packet has no payload, so that what follows its headers is the frame's trailer."""
        return any(placed.spec.closed for placed in self._iter_framing_headers())

    @cached_property
    def pad_count(self) -> BitRange | None:
        places = (placed.bits(member) for placed in self.placed for member, _ in placed.spec.with_role(PadCount))
        return next(places, None)

    @cached_property
    def length_offsets(self) -> list[int]:
        """The offsets of the bytes that say where the payload, the pad and the CRCs lie."""
        offsets = [offset for bound in self.length_fields for offset in (bound.high, bound.low)]
        return offsets + (list_byte_offsets([self.pad_count]) if self.pad_count else [])

    @cached_property
    def length_bytes(self) -> Callable[[bytes], Hashable]:
        return make_key_getter(self.length_offsets)

    @cached_property
    def check_plans(self) -> list[ChecksumPlan | CrcPlan]:
        """The plan of every checksum and CRC, innermost first, since each may cover those inside it."""
        plans: list[ChecksumPlan | CrcPlan] = []
        for count, placed in enumerate(self.placed, 1):
            if placed.spec.crc:
                plans.append(CrcPlan(placed.spec.crc, self.placed[:count]))
            for member, role in placed.spec.with_role(Checksum):
                if placed.bits(member).mask:
                    plans.append(ChecksumPlan(member, role, self.placed[:count]))
        return plans[::-1]

    @cached_property
    def crcs(self) -> dict[str, CrcPlan]:
        """The CRC plans by name, in wire order."""
        return {plan.name: plan for plan in self.check_plans if isinstance(plan, CrcPlan)}

    @cached_property
    def checksum_plans(self) -> list[ChecksumPlan]:
        """The plans of all the Internet checksums, outermost first."""
        return [plan for plan in reversed(self.check_plans) if isinstance(plan, ChecksumPlan)]

    @cached_property
    def checksums(self) -> dict[str, ChecksumPlan]:
        """The plan of the innermost Internet checksum, by header name."""
        return {plan.name: plan for plan in self.checksum_plans}

    def verify_checksum(self, header: str, data: bytes) -> Verdict | None:
        plan = self.checksums.get(header)
        return plan.verdict(data) if plan else None

    @cached_property
    def transport_headers(self) -> list[PlacedHeader]:
        """The headers from the first that a CRC covers through the one that has the invariant CRC: LRH or IP to BTH."""
        ends = [plan.stop for plan in self.crcs.values() if plan.crc.invariant]
        start = min((plan.stop - 1 if plan.start is None else plan.start for plan in self.crcs.values()), default=0)
        return [placed for placed in self.placed if ends and start < placed.stop <= ends[0]]

    @cached_property
    def upper_headers(self) -> tuple[PlacedHeader, ...]:
        """The headers that are payload to the transport, such as a MAD's or NVMe's: no opcode announces them."""
        for at, (before, placed) in enumerate(pairwise(self.placed), 1):
            edges = before.spec.edges_to(placed.spec)
            is_unannounced = placed.spec.protocol or (edges and all(each.after for each in edges))
            if is_unannounced and self.transport_headers and placed.start >= self.transport_headers[-1].stop:
                return self.placed[at:]
        return ()

    @cached_property
    def upper_headers_size(self) -> int:
        return self.size - self.upper_headers[0].start if self.upper_headers else 0

    @cached_property
    def inner_crc_size(self) -> int:
        """The number of CRC bytes inside the declared length."""
        return -sum(plan.offset for plan in self.crcs.values())

    @cached_property
    def outer_crc_size(self) -> int:
        """The number of CRC bytes after the declared length."""
        return sum(plan.crc.size for plan in self.crcs.values() if not plan.offset)


get_stack = lru_cache(maxsize=4096)(Stack)


@dataclass(frozen=True)
class Stop:
    """Why decoding ended early: `layer`, at `offset`, needs `need` bytes, and `limit` leaves it `have`.

    `limit` is "snaplen" if the capture kept too little of the frame, "frame" if the frame itself was too
    short, "depth" if it has too many headers, or else the name of the field that declares too little.
    """

    layer: str
    offset: int
    need: int
    have: int
    limit: str

    def __str__(self) -> str:
        if self.limit == "depth":
            return f"{self.layer} at byte {self.offset} is past the limit on headers in a packet"
        cause = {"snaplen": "the capture kept", "frame": "the frame has"}.get(self.limit, f"{self.limit} leaves")
        return f"{self.layer} at byte {self.offset} needs {self.need} bytes, but {cause} {self.have}"


class TruncatedHeader(NamedTuple):
    """A header that could not be decoded: it needs `min_length` bytes of frame, or `refusal` names another cause."""

    spec: Spec
    min_length: int
    refusal: str = ""


def has_transport_payload(stack: Stack, truncated: TruncatedHeader | None) -> bool:
    """Return whether a frame has a transport, and all of that transport's own headers."""
    return bool(stack.transport_headers and (not truncated or stack.add_header(truncated.spec).upper_headers))


class Extents(NamedTuple):
    """Where the payload, the pad and the CRCs lie. They follow from declared lengths, never from the frame's end."""

    # Where the payload is declared to end, and the whole packet.
    payload_end: int
    declared_end: int
    # The parts that were captured: payload and pad, perhaps truncated, and each whole CRC.
    parts: dict[str, slice]
    # Where the trailer starts.
    rest: int
    stop: Stop | None


class Dissection:
    """A frame's bytes, with the position of each of its headers and other parts."""

    __slots__ = ("data", "extents", "stack", "truncated")

    def __init__(self, stack: Stack, data: bytes, wire_length: int, truncated: TruncatedHeader | None) -> None:
        self.stack, self.data, self.truncated = stack, data, truncated
        self.extents = measure_extents(stack, data, wire_length, truncated)

    def get_part(self, name: str) -> bytes:
        """Return the captured bytes of "payload", "pad" or a CRC."""
        place = self.extents.parts.get(name)
        return self.data[place] if place else b""

    def verify_crc(self, crc: Crc) -> Verdict | None:
        if plan := self.stack.crcs.get(crc.name):
            place = self.extents.parts.get(crc.name)
            return plan.verdict(self.data, place.start) if place else Verdict(None, None)
        return Verdict(None, None) if self.truncated and self.truncated.spec.crc is crc else None


_cache: dict[Hashable, Extents] = {}
_MAX_CACHED = 20_000


def measure_extents(stack: Stack, data: bytes, wire_length: int, truncated: TruncatedHeader | None = None) -> Extents:
    """Return where a frame's payload, pad and CRCs lie. The result is cached by sizes and length fields."""
    key = (stack, stack.length_bytes(data), len(data), wire_length, truncated)
    if (extents := _cache.get(key)) is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        extents = _cache[key] = _compute_extents(stack, data, wire_length, truncated)
    return extents


def locate_parts(
    start: N, end: N, readable: N, outside: N, pad: N, inner_crc: N, outer_crc: N, *, least: Callable[[N, N], N] = min
) -> tuple[N, N, N, N, N]:
    """Return whether the inner CRC has room; and where the payload, the pad, the packet and the captured parts end.

    The headers end at `start`, and the length field says `end`. Bytes can be read up to `readable`, and those of the
    outer CRC up to `outside`. The numbers are those of one frame, or arrays with NumPy's `minimum` for `least`.
    """
    has_room = end - inner_crc >= start
    pad_end = end - inner_crc * has_room
    rest = least(readable, pad_end) + (end - pad_end) * (readable >= end)
    rest += outer_crc * ((rest == end) & (outside >= end + outer_crc))
    return has_room, pad_end - least(pad * has_room, pad_end - start), pad_end, end + outer_crc, rest


def _compute_extents(stack: Stack, data: bytes, wire_length: int, truncated: TruncatedHeader | None) -> Extents:
    # `readable` is the least of the captured size and every declared length; `limited_by` names that least.
    readable = outside = len(data)
    short = limited_by = declared_by = "snaplen" if wire_length > readable else "frame"
    start, end = stack.size, wire_length
    for bound in stack.length_fields:
        outside, end, declared_by = readable, bound.end(data), bound.name
        if end < readable:
            readable, limited_by = end, bound.name
    if stack.closed:
        end = start

    pad = stack.pad_count.read(data) if stack.pad_count else 0
    has_room, payload_end, pad_end, declared_end, rest = locate_parts(
        start, end, readable, outside, pad, stack.inner_crc_size, stack.outer_crc_size
    )

    stop = None
    if truncated and truncated.refusal:
        stop = Stop(truncated.spec.name, start, 0, 0, truncated.refusal)
    elif truncated and stack.length_fields and truncated.min_length > pad_end:
        stop = Stop(truncated.spec.name, start, truncated.min_length - start, pad_end - start, declared_by)
    elif truncated:
        stop = Stop(truncated.spec.name, start, truncated.min_length - start, readable - start, limited_by)
        return Extents(payload_end, declared_end, {}, start, stop)
    elif not has_room:
        stop = Stop(next(iter(stack.crcs)), start, stack.inner_crc_size, end - start, declared_by)

    parts, at = {}, start
    sizes = [("payload", payload_end - start), ("pad", pad_end - payload_end)]
    sizes += [(name, plan.crc.size) for name, plan in stack.crcs.items() if has_room or not plan.offset]
    for name, size in sizes:
        if at + size > rest:
            # A CRC after the declared end is bounded only by what lies outside that length.
            have, limit = (readable, limited_by) if at < end else (outside, short)
            stop = stop or Stop(name, at, size, have - at, limit)
            if name not in stack.crcs:
                parts[name] = slice(at, rest)
            break
        parts[name], at = slice(at, at + size), at + size
    return Extents(payload_end, declared_end, parts, rest, stop)
