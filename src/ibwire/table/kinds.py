"""The kinds of frame in a table, and tables with a row for each, which let one loop serve every kind."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack, TruncatedHeader
from ibwire.table.columns import Array, Factorization, Ints, Rows

T = TypeVar("T")

_MAX_CACHED_TABLES = 1000


class Kind(NamedTuple):
    """Where the walk of the parse graph ended for a frame: its headers, and the next one if that did not fit."""

    stack: Stack
    truncated: TruncatedHeader | None


class PerKind:
    """A number or a flag for each kind."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self._numbers = np.array(list(numbers))
        self._is_constant = (self._numbers == self._numbers[0]).all()

    def take(self, which: Ints) -> Array:
        """Return that of each frame, or one number for all if the kinds agree."""
        return self._numbers[0, ...] if self._is_constant else self._numbers.take(which)


class Kinds:
    """The kind of each of some frames: `which` has its index in `distinct`.

    The methods call `function(kind, *args)` for each kind and remember the results, so it must be no new closure.
    """

    def __init__(self, distinct: tuple[Kind, ...], which: Ints) -> None:
        self.distinct, self.which, self._cache = distinct, which, _get_cache(distinct)

    @classmethod
    def select(cls, known: Sequence[Kind], which: Ints) -> "Kinds":
        """Return the kinds of frames that have these indices in a list, without those that no frame has."""
        is_used = np.zeros(len(known), bool)
        is_used[which] = True
        return cls(tuple(known[at] for at in np.flatnonzero(is_used).tolist()), (is_used.cumsum() - 1).take(which))

    def take(self, rows: Rows) -> "Kinds":
        return self if isinstance(rows, slice) else Kinds.select(self.distinct, self.which[rows])

    @cached_property
    def rows(self) -> Sequence[Rows]:
        """The rows of each kind's frames."""
        return list(Factorization(np.arange(len(self.distinct)), self.which).split())

    def derive(self, combine: Callable[[list[Any]], T], function: Callable[..., Any], *args: Hashable) -> T:
        """Return `combine` of the function's results for all the kinds."""
        if (result := self._cache.get(key := (combine, function, args))) is None:
            if len(self._cache) > _MAX_CACHED_TABLES:
                self._cache.clear()
            result = self._cache[key] = combine([function(kind, *args) for kind in self.distinct])
        return result

    def look_up(self, function: Callable[..., int], *args: Hashable) -> Array:
        """Return the function's number for each frame, or one number for all if the kinds agree."""
        return self.derive(PerKind, function, *args).take(self.which)


@lru_cache(maxsize=64)
def _get_cache(distinct: tuple[Kind, ...]) -> dict[Hashable, Any]:
    return {}


def locate_field(kind: Kind, name: str) -> BitRange | None:
    """Return the place of the innermost field of this name, or None if frames of this kind lack its header."""
    header = name.partition(".")[0]
    return kind.stack.bits(name) if any(spec.name == header for spec in kind.stack.innermost) else None


def get_transport_end(kind: Kind) -> int:
    """Return where the transport's payload starts, with the headers of a MAD, IPoIB or storage."""
    return kind.stack.size - kind.stack.upper_headers_size


def ends_in_reth(kind: Kind) -> bool:
    """Return whether any payload of such frames is the start of what an RDMA WRITE carries."""
    return bool(kind.stack.placed) and kind.stack.placed[-1].spec.name == "reth"
