"""What may be typed at the end of a filter: names of fields, or the values of the field before."""

import re
from collections.abc import Iterable, Iterator

from ibwire.codec import registry
from ibwire.codec.fields import GeneratedField, NamedValue

_WORD = re.compile(r'"?[\w.]*$')
_COMPARED = re.compile(r"([\w.]+)\s*(?:[=!<>]=+|[<>]|\s(?:eq|ne)\s|\sin\s*\{[^}]*)\s*$")
_EXPECTS_NAME = re.compile(r"(^|[(!&|^,]|\b(and|or|not|xor|any|all))\s*$")


def complete_filter(text: str) -> tuple[int, dict[str, str]]:
    """Return where the last word starts, and the words that may replace it, each with what it means."""
    start = next(_WORD.finditer(text)).start()
    before, word = text[:start], text[start:].removeprefix('"').lower()
    if before.count('"') % 2:
        return start, {}
    if compared := _COMPARED.search(before[-200:]):
        return start, _select(_list_values(compared[1]), word)
    if not word or not _EXPECTS_NAME.search(before):
        return start, {}
    entries = list(registry.iter_named_values())
    own = [(name, spec.title) for name, spec in registry.SPECS.items()] + [(each.name, each.doc) for each in entries]
    # An alias such as ip.addr stands for several fields.
    aliases: dict[str, str] = {}
    for alias, doc in dict.fromkeys((alias, each.doc) for each in entries for alias in each.aliases):
        aliases[alias] = f"{aliases[alias]}; or: {doc}" if alias in aliases else doc
    return start, _select(own, word) or _select(aliases.items(), word) or {
        name: doc for name, doc in own if word in name
    }


def _list_values(name: str) -> Iterator[tuple[str, str]]:
    for entry in registry.lookup(name) if registry.is_registered(name) else ():
        if isinstance(entry, GeneratedField) and entry.choices:
            yield from ((f'"{each}"', "") for each in sorted(entry.choices()))
        elif isinstance(entry, NamedValue):
            yield from ((each, entry.text(value)) for each, value in entry.names.items())


def _select(words: Iterable[tuple[str, str]], start: str) -> dict[str, str]:
    return {word: doc for word, doc in words if word.removeprefix('"').lower().startswith(start)}
