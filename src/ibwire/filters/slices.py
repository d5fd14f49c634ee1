"""The ranges in square brackets: slices of bytes and text, and the layers after `#`."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from lark import Token

from ibwire.codec.forms import Octets, Text
from ibwire.filters.errors import ParseError, quote
from ibwire.filters.literals import parse_integer
from ibwire.filters.ranges import Range
from ibwire.filters.terms import Term, call
from ibwire.filters.tree import FixedSlice

_MAX_PARTS = 16
# A slice of up to this many bytes is read as a number, which the column path does for all frames at once.
_MAX_NUMBER_SIZE = 64
_PART = re.compile(r"(?P<first>-?\w{1,10})?(?:(?P<colon>:)(?P<size>-?\w{1,10})?|-(?P<last>-?\w{1,10}))?", re.ASCII)

S = TypeVar("S", bytes, str)


class _Part(NamedTuple):
    """One range of a slice. A negative offset counts from the end, and no size means all that follows."""

    offset: int
    size: int | None


def build_slice(term: Term, brackets: Token) -> Term:
    """Return the term for a slice, such as `eth.src[0:3]`. It is absent where any of its ranges is."""
    parts, label = _parse_parts(brackets, brackets), term.label + brackets
    # A range that does not depend on where a header ends may lie past that end, as `udp[8:4]` does.
    if all(part.offset >= 0 and part.size for part in parts):
        term = term.with_payload()
    whole = term.to_sequence("a slice", brackets)
    if term.kind is Text:
        return Term(label, Text(), call(lambda text: _cut(text, parts), whole))
    fixed = tuple((offset, size) for offset, size in parts if size)
    width = sum(size for _, size in fixed)
    if len(fixed) < len(parts) or width > _MAX_NUMBER_SIZE:
        return Term(label, Octets(), call(lambda data: _cut(data, parts), whole))

    def read_number(data: bytes) -> int | None:
        return None if (found := _cut(data, parts)) is None else int.from_bytes(found)

    return Term.of_number(label, Octets(8 * width), FixedSlice(read_number, (whole,), fixed))


def parse_layers(token: Token) -> tuple[Range, ...]:
    """Parse `#2` or `#[2-3, -1]` into the first and last layer of each range."""
    parts = _parse_parts(token[1:], token)
    if any(part.offset == 0 for part in parts):
        raise ParseError("the outermost layer is 1, and the innermost -1", token)
    ends = ((first, -1 if size is None else first + size - 1) for first, size in parts)
    return tuple((first, min(last, -1) if first < 0 else last) for first, last in ends)


def _cut(whole: S, parts: Sequence[_Part]) -> S | None:
    result = whole[:0]
    for offset, size in parts:
        start = offset + len(whole) if offset < 0 else offset
        stop = len(whole) if size is None else start + size
        if not 0 <= start < stop <= len(whole):
            return None
        result += whole[start:stop]
    return result


def _parse_parts(text: str, token: Token) -> list[_Part]:
    texts = text.strip().removeprefix("[").removesuffix("]").split(",")
    if len(texts) > _MAX_PARTS:
        raise ParseError(f"there are too many ranges: the limit is {_MAX_PARTS}", token)
    return [_parse_part(re.sub(r" ?([-:]) ?", r"\1", " ".join(each.split())), token) for each in texts]


def _parse_part(text: str, token: Token) -> _Part:
    try:
        if not text or not (match := _PART.fullmatch(text)):
            raise ValueError
        first, size, last = (match[name] and parse_integer(match[name]) for name in ("first", "size", "last"))
    except ValueError:
        advice = "write offset:length, first-last, offset, :length or offset:"
        raise ParseError(f"{quote(text)} is not a range; {advice}", token) from None
    first = first or 0
    if isinstance(last, int):
        if (first < 0) != (last < 0):
            raise ParseError(f"the ends of {quote(text)} must both count from the start, or both from the end", token)
        size = last - first + 1
    if isinstance(size, int) and size < 1:
        raise ParseError(f"the range {quote(text)} is empty; it is offset:length, or first-last", token)
    return _Part(first, size if isinstance(size, int) else None if match["colon"] else 1)
