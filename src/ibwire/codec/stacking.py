"""Which values of a reused header the encoder computes afresh."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ibwire.codec.fields import Field
from ibwire.codec.roles import Checksum, Customary, MessageLength, NextHeader, Sizer
from ibwire.codec.spec import announcements

if TYPE_CHECKING:
    from ibwire.codec.packet import Header


class Computed(frozenset[int]):
    """The `_seen` of a header of a built packet. `filled` are the indices of the fields that the encoder filled in."""

    filled: frozenset[int]

    @classmethod
    def of(cls, seen: Iterable[int], filled: Iterable[int]) -> Computed:
        made = cls(seen)
        made.filled = made.intersection(filled)
        return made


def as_given(header: Header) -> Header:
    """Return the header without the values that were computed for the built packet that it came from."""
    if not isinstance(header._seen, Computed):
        return header
    given, filled = object.__new__(type(header)), header._seen.filled
    given._values = tuple(None if index in filled else value for index, value in enumerate(header._values))
    given._seen = header._seen - filled
    return given


def afresh(headers: Sequence[Header]) -> Iterator[Header]:
    headers = [as_given(header) for header in headers]
    for position, header in enumerate(headers):
        members = (member for member in header._spec.fields.values() if member.index in header._seen)
        stale = {member.attribute: None for member in members if _is_stale(member, headers, position)}
        yield header.replace(**stale) if stale else header


def _is_stale(member: Field, headers: Sequence[Header], position: int) -> bool:
    header = headers[position]
    value = header._values[member.index]
    match member.role:
        case Sizer():
            return False  # its own header holds all that it describes
        case Customary():
            return False
        case NextHeader() if position + 1 == len(headers):
            return False  # it alone says what the payload is
        case NextHeader():
            edges = header._spec.edges_to(headers[position + 1]._spec)
            if all(edge.when.get(member.attribute, value) != value for edge in edges):
                return True
            # It may announce a header further on, as a MAD's attribute ID does.
            announced = announcements([each._spec for each in headers])[position].get(member.attribute)
            return announced not in (None, value) and not any(member.attribute in edge.when for edge in edges)
        case MessageLength(is_whole):
            return is_whole(headers)
        case Checksum(optional=True):
            return bool(value)
    return True
