"""Tests of values that are no numbers. They are classes, since a closure would not pickle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ibwire.codec.forms import Address, Form, Octets
from ibwire.filters.ranges import Ranges, includes


def rank(form: Form, value: Any) -> Any:
    """What a value is ordered by: an address as a number, and shorter bytes before longer, as in Wireshark."""
    if isinstance(form, Address):
        return int.from_bytes(form.raw(value))
    return (len(value), value) if isinstance(form, Octets) else value


@dataclass(frozen=True)
class AddressWithin:
    form: Form
    mask: int | None
    ranges: Ranges

    def __call__(self, address: str) -> bool:
        number = rank(self.form, address)
        return includes(self.ranges, number if self.mask is None else number & self.mask)


@dataclass(frozen=True)
class ItemsWithin:
    """Any item of an array lies in the ranges, or `every` item does."""

    mask: int | None
    ranges: Ranges
    every: bool

    def __call__(self, items: tuple[int, ...]) -> bool:
        inside = (includes(self.ranges, item if self.mask is None else item & self.mask) for item in items)
        return bool(items) and (all(inside) if self.every else any(inside))


@dataclass(frozen=True)
class Ranked:
    """An operator on the ranks of two values."""

    form: Form
    operator: Callable[[Any, Any], bool]

    def __call__(self, left: Any, right: Any) -> bool:
        return self.operator(rank(self.form, left), rank(self.form, right))


@dataclass(frozen=True)
class Against:
    """A comparison whose right side is given."""

    compare: Callable[[Any, Any], bool]
    right: Any

    def __call__(self, left: Any) -> bool:
        return self.compare(left, self.right)


@dataclass(frozen=True)
class Among:
    """A value lies between the two ranks of some span."""

    form: Form
    spans: tuple[tuple[Any, Any], ...]

    def __call__(self, value: Any) -> bool:
        place = rank(self.form, value)
        return any(low <= place <= high for low, high in self.spans)


@dataclass(frozen=True)
class Contains:
    form: Form
    part: bytes | str

    def __call__(self, value: Any) -> bool:
        return self.part in (self.form.raw(value) if isinstance(self.form, Address) else value)
