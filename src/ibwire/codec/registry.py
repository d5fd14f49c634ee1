"""The index of every header and every named value, by ibwire's names and by Wireshark's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache, partial
from operator import attrgetter
from typing import Any, Protocol, TypeVar, get_args

from ibwire.codec.checksums import Status
from ibwire.codec.fields import AnalysisField, Checksum, GeneratedField, NamedValue
from ibwire.codec.forms import Form, Text, Unsigned
from ibwire.codec.spec import Crc, Spec
from ibwire.errors import UnknownNameError


class _Cached(Protocol):
    def cache_clear(self) -> None: ...


C = TypeVar("C", bound=_Cached)

SPECS: dict[str, Spec] = {}
CRCS: dict[str, Crc] = {}
GENERATED_FIELDS: dict[str, GeneratedField] = {}
# Wireshark's names that ibwire lacks, as space-separated shell patterns: the reason, and what to use instead.
UNSUPPORTED_NAMES: dict[str, str] = {}
_listeners: list[Callable[[], object]] = []


def clear_on_change(cached: C) -> C:
    """Decorate a cached function so that its cache is cleared when a header or a binding is added."""
    on_change(cached.cache_clear)
    return cached


def on_change(listener: Callable[[], object]) -> None:
    _listeners.append(listener)


def notify_change() -> None:
    for listener in _listeners:
        listener()


def register_header(spec: Spec) -> None:
    if spec.name in SPECS:
        raise TypeError(f"there is already a header called {spec.name}")
    SPECS[spec.name] = spec
    if spec.crc:
        _register_crc(spec.crc)
    for member, _ in spec.with_role(Checksum):
        _add_status_field(f"{member.name}_status", _make_status_reader(spec.name))
    notify_change()


def _add_status_field(name: str, read: Callable[[Any], Any]) -> None:
    choices = partial(get_args, Status)
    register_field(GeneratedField(Text(), "good, bad or unchecked", name=name, read=read, choices=choices))


def _make_status_reader(name: str) -> Callable[[Any], Any]:
    return lambda packet: (verdict := packet.checksum(name)) and verdict.status


def _register_crc(crc: Crc) -> None:
    CRCS[crc.name] = crc

    def make_reader(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda packet: (verdict := packet._crc(crc)) and read(verdict)

    def swap_bytes(verdict: Any) -> int | None:
        return verdict.value and int.from_bytes(verdict.value.to_bytes(crc.size, "little"))

    number = Unsigned(8 * crc.size)
    _add_status_field(f"{crc.name}.status", make_reader(attrgetter("status")))
    add_generated_field(
        f"{crc.name}.value", number, f"{crc.title}, as found", make_reader(attrgetter("value")), hex=True
    )
    add_generated_field(
        f"{crc.name}.expected", number, "What it should be", make_reader(attrgetter("expected")), hex=True
    )
    doc = "The value with its bytes in wire order, as Wireshark and scapy show it"
    add_generated_field(f"{crc.name}.wire", number, doc, make_reader(swap_bytes), hex=True, wireshark=crc.wireshark)


def add_generated_field(
    name: str, form: Form, doc: str, read: Callable[[Any], Any], *, hex: bool = False, wireshark: str = ""
) -> None:
    """Register a value computed from a packet."""
    register_field(GeneratedField(form, doc, name=name, read=read, hex=hex, wireshark=wireshark))


def register_field(entry: GeneratedField) -> None:
    GENERATED_FIELDS[entry.name] = entry
    notify_change()


def iter_named_values(*, with_analysis: bool = True) -> Iterator[NamedValue]:
    for spec in SPECS.values():
        yield from spec.fields.values()
        yield from spec.views.values()
    yield from (each for each in GENERATED_FIELDS.values() if with_analysis or not isinstance(each, AnalysisField))


@clear_on_change
@cache
def _build_index() -> dict[str, tuple[NamedValue | Spec, ...]]:
    index: dict[str, tuple[NamedValue | Spec, ...]] = {}
    named: list[tuple[NamedValue | Spec, Iterable[str]]] = [(entry, entry.aliases) for entry in iter_named_values()]
    named += [(spec, spec.wireshark.split()) for spec in SPECS.values()]
    for target, aliases in named:
        for name in dict.fromkeys([target.name, *aliases]):
            index[name] = (*index.get(name, ()), target)
    return index


def lookup(name: str) -> tuple[NamedValue | Spec, ...]:
    """Return the headers or fields that a name stands for. A Wireshark name such as `ip.addr` has several."""
    if found := _build_index().get(name):
        return found
    raise UnknownNameError(explain_unsupported_name(name) or format_unknown_name("field", name, _build_index()))


def explain_unsupported_name(name: str) -> str | None:
    """Return the message for one of Wireshark's names that ibwire lacks, or None for any other name."""
    for patterns, reason in UNSUPPORTED_NAMES.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return f"ibwire lacks Wireshark's {name[:100]!r}. {reason}"
    return None


def is_registered(name: str) -> bool:
    return name in _build_index()


def format_unknown_name(noun: str, name: str, known: Iterable[str]) -> str:
    """Return the message for an unknown name, with the closest known names."""
    import difflib

    known, folded = list(known), name[:100].lower()
    near = [other for other in known if folded in (other.lower(), other.rpartition(".")[2])][:3]
    near = near or difflib.get_close_matches(folded, known, n=1, cutoff=0.65)
    return f"no {noun} is called {name!r}" + (f"; did you mean {' or '.join(near)}?" if near else "")
