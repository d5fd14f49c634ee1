"""The field reference: for `ibwire fields`, and as the page in `docs/`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from ibwire.cli.render.style import Style
from ibwire.codec import registry
from ibwire.codec.fields import Entry, Field, View


def find(word: str) -> list[Entry]:
    """The entries of the header or field that this names; failing that, those that mention it."""
    everything, word = list(registry.entries()), word.lower()
    specs = registry.SPECS.values()
    groups = {word} | {spec.name for spec in specs if word in (spec.cls.__name__.lower(), *spec.wireshark.split())}
    named = [entry for entry in everything if entry.group in groups or word in (entry.name, *entry.aliases)]
    return named or [entry for entry in everything if word in f"{entry.name} {entry.wireshark} {entry.doc}".lower()]


def _place(entry: Entry) -> str:
    """`byte` or `byte.bit` in the header, with bit 0 the most significant."""
    if not isinstance(entry, Field):
        return "derived" if isinstance(entry, View) else ""
    if entry.offset is None:
        return "varies"
    byte, bit = divmod(entry.offset, 8)
    return f"{byte}.{bit}" if bit else str(byte)


def _title(group: str) -> str:
    if spec := registry.SPECS.get(group):
        return f"{spec.title} ({spec.cls.__name__}, {spec.size}{'+' * bool(spec.tail)} bytes)"
    return crc.title if (crc := registry.CRCS.get(group)) else f"The {group}"


def _groups(entries: Iterable[Entry]) -> Iterator[tuple[str, list[Entry]]]:
    entries = list(entries)
    order = list(dict.fromkeys(entry.group for entry in entries))
    for group, members in groupby(sorted(entries, key=lambda e: order.index(e.group)), lambda e: e.group):
        yield group, list(members)


def _doc(entry: Entry) -> str:
    return entry.doc + "; computed unless given" * bool(isinstance(entry, Field) and entry.role)


def reference_text(entries: Iterable[Entry], style: Style, *, values: bool = False) -> Iterator[str]:
    for group, members in _groups(entries):
        yield style.paint("title", _title(group))
        for entry in members:
            aliases = style.paint("dim", f"  [{', '.join(entry.aliases)}]" if entry.aliases else "")
            yield f"  {entry.name:<26} {_place(entry):>7}  {entry.form!s:<12}  {_doc(entry)}{aliases}"
            if values:
                yield from (f"      {entry.text(value):>6}  {name}" for name, value in entry.names.items())


def reference_json(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "type": str(entry.form),
        "bits": entry.form.bits,
        "bit_offset": entry.offset if isinstance(entry, Field) else None,
        "doc": entry.doc,
        "wireshark": list(entry.aliases),
        "values": entry.names,
    }


def reference_markdown(entries: Iterable[Entry]) -> Iterator[str]:
    yield "# Fields"
    yield ""
    yield "`ibwire fields --markdown` writes this page from the registry. Either name of a field works wherever one"
    yield "is typed. A place is `byte` or `byte.bit` in the header, with bit 0 the most significant."
    for group, members in _groups(entries):
        yield from (
            "",
            f"## {_title(group)}",
            "",
            "| Name | Place | Type | Meaning | Wireshark |",
            "|---|---|---|---|---|",
        )
        for entry in members:
            aliases = ", ".join(f"`{alias}`" for alias in entry.aliases)
            yield f"| `{entry.name}` | {_place(entry)} | {entry.form} | {_doc(entry)} | {aliases} |"
