"""Every header and every named value, by ibwire's names and by Wireshark's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ibwire.codec.crcs import Crc
from ibwire.codec.fields import Entry, Fact
from ibwire.codec.forms import Form, Text, Unsigned
from ibwire.codec.roles import Checksum
from ibwire.errors import UnknownNameError

if TYPE_CHECKING:
    from ibwire.codec.spec import Spec


class _Cached(Protocol):
    def cache_clear(self) -> None: ...


C = TypeVar("C", bound=_Cached)

SPECS: dict[str, Spec] = {}
CRCS: dict[str, Crc] = {}
FACTS: dict[str, Fact] = {}
_listeners: list[Callable[[], object]] = []


def derived(cached: C) -> C:
    """Mark a cache of something made from the registry, to be emptied when a header or an edge is added."""
    on_change(cached.cache_clear)
    return cached


def on_change(listener: Callable[[], object]) -> None:
    _listeners.append(listener)


def changed() -> None:
    for listener in _listeners:
        listener()


def enter(spec: Spec) -> None:
    if spec.name in SPECS:
        raise TypeError(f"there is already a header called {spec.name}")
    SPECS[spec.name] = spec
    if spec.crc:
        _enter_crc(spec.crc)
    for member, _ in spec.with_role(Checksum):
        fact(f"{member.name}_status", Text(), "good, bad or unchecked", _checksum_status(spec.name))
    changed()


def _checksum_status(name: str) -> Callable[[Any], Any]:
    return lambda packet: (verdict := packet.checksum(name)) and verdict.status


def _enter_crc(crc: Crc) -> None:
    CRCS[crc.name] = crc

    def part(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda packet: (verdict := packet._crc(crc)) and read(verdict)

    def swapped(verdict: Any) -> int | None:
        return verdict.value and int.from_bytes(verdict.value.to_bytes(crc.size, "little"))

    number = Unsigned(8 * crc.size)
    fact(f"{crc.name}.status", Text(), "good, bad or unchecked", part(attrgetter("status")))
    fact(f"{crc.name}.value", number, f"{crc.title}, as found", part(attrgetter("value")), hex=True)
    fact(f"{crc.name}.expected", number, "What it should be", part(attrgetter("expected")), hex=True)
    doc = "The value with its bytes in wire order, as Wireshark and scapy show it"
    fact(f"{crc.name}.wire", number, doc, part(swapped), hex=True, wireshark=crc.wireshark)


def fact(
    name: str, form: Form, doc: str, read: Callable[[Any], Any], *, hex: bool = False, wireshark: str = ""
) -> None:
    """Name something about a packet; or about a frame, if the name starts with `frame.`."""
    FACTS[name] = Fact(form, doc, name=name, read=read, hex=hex, wireshark=wireshark)
    changed()


def entries() -> Iterator[Entry]:
    for spec in SPECS.values():
        yield from spec.fields.values()
        yield from spec.views.values()
    yield from FACTS.values()


@derived
@cache
def _index() -> dict[str, tuple[Entry | Spec, ...]]:
    index: dict[str, tuple[Entry | Spec, ...]] = {}
    named: list[tuple[Entry | Spec, Iterable[str]]] = [(entry, entry.aliases) for entry in entries()]
    named += [(spec, spec.wireshark.split()) for spec in SPECS.values()]
    for thing, aliases in named:
        for name in dict.fromkeys([thing.name, *aliases]):
            index[name] = (*index.get(name, ()), thing)
    return index


def lookup(name: str) -> tuple[Entry | Spec, ...]:
    """What a name stands for. Some of Wireshark's stand for several things, as `ip.addr` does."""
    try:
        return _index()[name]
    except KeyError:
        raise UnknownNameError(no_such("field", name, _index())) from None


def no_such(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not known, with the nearest that are."""
    import difflib

    known, folded = list(known), name[:100].lower()
    near = [other for other in known if folded in (other.lower(), other.rpartition(".")[2])][:3]
    near = near or difflib.get_close_matches(folded, known, n=1, cutoff=0.65)
    return f"no {kind} is called {name!r}" + (f"; did you mean {' or '.join(near)}?" if near else "")
