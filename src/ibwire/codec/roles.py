"""Why a field is computed when it is not given. The codecs do the computing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class Role:
    """A field with a role may be None in a header, and the encoder fills it in."""


@dataclass(frozen=True)
class Sizer(Role):
    """Sets the size of later fields of its header. Implied by their constructs, never declared."""


@dataclass(frozen=True)
class NextHeader(Role):
    """Announces what follows, by the edges of the parse graph; `otherwise` if no header does."""

    otherwise: int


class Customary(NextHeader):
    """Decides nothing, but has a usual value for what follows, which an edge `implies`."""


@dataclass(frozen=True)
class Length(Role):
    """Counts, in `unit` bytes, from the start or the end of its header to the end of the packet."""

    counts_header: bool
    unit: int = 1


@dataclass(frozen=True)
class PadCount(Role):
    """Counts the bytes that round the payload up to a multiple of `multiple`."""

    multiple: int


@dataclass(frozen=True)
class MessageLength(Role):
    """The size of a message: the payload's size, if `is_whole` says so of the packet's headers."""

    is_whole: Callable[[Sequence[Any]], bool]


@dataclass(frozen=True)
class Checksum(Role):
    """The Internet checksum (RFC 1071) of the header, or of it and all that it carries.

    With a `protocol` number it also covers the pseudo-header: that number, the length, and the addresses
    of the IP header before it. If it is `optional`, zero means that the sender computed none.
    """

    covers_payload: bool
    protocol: int | None = None
    optional: bool = False
