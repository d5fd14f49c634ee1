"""`ibwire fields`, which also writes the field reference in `docs/`."""

from collections.abc import Iterable, Iterator
from typing import Any

import click

from ibwire.cli import options
from ibwire.cli.console import make_style, print_json, print_lines
from ibwire.codec import registry
from ibwire.codec.fields import Field, NamedValue, View
from ibwire.errors import UnknownNameError
from ibwire.style import Style


def _find_entries(word: str) -> list[NamedValue]:
    """Return the fields of the header or field that `word` names or, if there is none, those that mention it."""
    entries, word = list(registry.iter_named_values()), word.lower()
    specs = registry.SPECS.values()
    groups = {word} | {spec.name for spec in specs if word in (spec.cls.__name__.lower(), *spec.wireshark.split())}
    named = [entry for entry in entries if entry.group in groups or word in (entry.name, *entry.aliases)]
    if not named and (message := registry.explain_unsupported_name(word)):
        raise UnknownNameError(message)
    return named or [entry for entry in entries if word in f"{entry.name} {entry.wireshark} {entry.doc}".lower()]


def _format_offset(entry: NamedValue) -> str:
    """Return a field's offset in its header as `byte` or `byte.bit`, with bit 0 the most significant."""
    if not isinstance(entry, Field):
        return "derived" if isinstance(entry, View) else ""
    if entry.offset is None:
        return "varies"
    byte, bit = divmod(entry.offset, 8)
    return f"{byte}.{bit}" if bit else str(byte)


def _format_group_title(group: str) -> str:
    if spec := registry.SPECS.get(group):
        return f"{spec.title} ({spec.cls.__name__}, {spec.size}{'+' * bool(spec.tail)} bytes)"
    return crc.title if (crc := registry.CRCS.get(group)) else f"The {group}"


def _group_entries(entries: Iterable[NamedValue]) -> dict[str, list[NamedValue]]:
    """Return the entries by header, in order of first appearance."""
    groups: dict[str, list[NamedValue]] = {}
    for entry in entries:
        groups.setdefault(entry.group, []).append(entry)
    return groups


def _describe_entry(entry: NamedValue) -> str:
    return entry.doc + "; computed unless given" * bool(isinstance(entry, Field) and entry.role)


def _format_text(entries: Iterable[NamedValue], style: Style, *, values: bool = False) -> Iterator[str]:
    for group, members in _group_entries(entries).items():
        yield style.paint("title", _format_group_title(group))
        for entry in members:
            aliases = style.paint("dim", f"  [{', '.join(entry.aliases)}]" if entry.aliases else "")
            offset, doc = _format_offset(entry), _describe_entry(entry)
            yield f"  {entry.name:<26} {offset:>7}  {entry.form!s:<12}  {doc}{aliases}"
            if values:
                yield from (f"      {entry.text(value):>6}  {name}" for name, value in entry.names.items())


def _entry_to_json(entry: NamedValue) -> dict[str, Any]:
    return {
        "name": entry.name,
        "type": str(entry.form),
        "bits": entry.form.bits,
        "bit_offset": entry.offset if isinstance(entry, Field) else None,
        "doc": entry.doc,
        "wireshark": list(entry.aliases),
        "values": entry.names,
    }


def _format_markdown(entries: Iterable[NamedValue]) -> Iterator[str]:
    yield "# Fields"
    yield ""
    yield "`ibwire fields --markdown` writes this page from the registry. Either name of a field works wherever one"
    yield "is typed. A place is `byte` or `byte.bit` in the header, with bit 0 the most significant."
    for group, members in _group_entries(entries).items():
        yield from ("", f"## {_format_group_title(group)}", "")
        yield from ("| Name | Place | Type | Meaning | Wireshark |", "|---|---|---|---|---|")
        for entry in members:
            aliases = ", ".join(f"`{alias}`" for alias in entry.aliases)
            yield f"| `{entry.name}` | {_format_offset(entry)} | {entry.form} | {_describe_entry(entry)} | {aliases} |"


@click.command()
@click.argument("words", nargs=-1, metavar="[WORD]...", shell_complete=options.complete_fields())
@options.json_lines("field")
@click.option("--markdown", is_flag=True, help="Print the reference as a page of Markdown.")
@options.color
def fields(words: tuple[str, ...], as_json: bool, markdown: bool, color: str) -> None:
    """List the fields, with their places, types and Wireshark names.

    A WORD is a header, a field (whose named values are then listed too), or something to search for.

    \b
    Examples:
      ibwire fields bth
      ibwire fields bth.opcode
    """
    if as_json and markdown:
        raise click.UsageError("choose one of --json and --markdown")
    entries = [] if words else list(registry.iter_named_values())
    for word in words:
        if not (found := _find_entries(word)):
            known = [*registry.SPECS, *(entry.name for entry in registry.iter_named_values())]
            raise UnknownNameError(registry.format_unknown_name("header or field", word, known))
        entries += [entry for entry in found if entry not in entries]
    if as_json:
        for entry in entries:
            print_json(_entry_to_json(entry))
    elif markdown:
        print_lines(_format_markdown(entries))
    else:
        print_lines(_format_text(entries, make_style(color), values=len(entries) <= len(words)))
