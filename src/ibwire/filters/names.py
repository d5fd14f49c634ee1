"""Which words of a filter name fields, and what kind of value each field has."""

import re
from dataclasses import dataclass

from lark import Token

from ibwire.codec import registry
from ibwire.codec.fields import Entry
from ibwire.codec.forms import Address, Form, Nanoseconds, Numbers, Seconds, Unsigned
from ibwire.errors import UnknownNameError
from ibwire.filters.mistakes import MistakeError, lacking, quoted, shortened
from ibwire.filters.ranges import Range

# Dots also separate the digits of numbers, addresses and bytes.
_DOTTED_NAME = re.compile(r"(?![0-9A-Fa-f.]+$)[A-Za-z_]\w*\.[\w./-]+")


@dataclass(frozen=True)
class Subject:
    """A field under test, by the name that was typed."""

    name: str
    # The widest, where the name stands for several.
    entry: Entry
    # It is an array, and each of its numbers is tested, as in Wireshark.
    by_item: bool = False

    @property
    def form(self) -> Form:
        form = self.entry.form
        return Unsigned(form.width) if self.by_item and isinstance(form, Numbers) else form

    def against(self, word: Token) -> "Subject":
        """An array is compared as a whole with a list in quotes, and item by item with a number."""
        is_number = word.type != "STRING" and not names_field(word)
        return Subject(self.name, self.entry, by_item=is_number and isinstance(self.entry.form, Numbers))

    @property
    def is_number(self) -> bool:
        return isinstance(self.form, Unsigned | Seconds)

    @property
    def bounds(self) -> Range | None:
        """Its least and greatest value, if its values count as integers."""
        if isinstance(self.form, Seconds | Nanoseconds):
            return -(2**63), 2**63 - 1
        return (0, 2**self.form.bits - 1) if isinstance(self.form, Unsigned | Address) else None

    def __str__(self) -> str:
        return f"{self.name} ({self.form})"


def names_field(word: Token) -> bool:
    """Whether a word is meant as a field, though it may be misspelt. In `ip.proto == udp`, one is."""
    return word.type == "WORD" and _DOTTED_NAME.fullmatch(word) is not None


def subject(word: Token) -> Subject:
    entries = [thing for thing in _lookup(word) if isinstance(thing, Entry)]
    if not entries:
        raise lacking(
            "comparison of a whole header or frame", word, "name a field, such as icrc.status or payload.data"
        )
    return Subject(str(word), max(entries, key=lambda entry: entry.form.bits or 0))


def present(word: Token) -> str:
    """The name that occurs where this header or field does. For a part such as `icrc`, its first field."""
    if word not in registry.SPECS and (first := _first_fact(word)):
        return first
    _lookup(word)
    return str(word)


def _first_fact(group: str) -> str | None:
    return next((fact.name for fact in registry.FACTS.values() if fact.group == group), None)


def _lookup(word: Token) -> tuple[object, ...]:
    if word.type == "STRING" or not word[0].isalpha():
        raise MistakeError(f"a field is needed here, and {quoted(word)} is a value", word)
    if sign := re.search("[-/]", word):
        _lookup(word.update(value=word[: sign.start()]))
        raise lacking("arithmetic", (word.start_pos or 0) + sign.start())
    try:
        return registry.lookup(shortened(word))
    except UnknownNameError as error:
        if _first_fact(word):
            return ()
        raise MistakeError(str(error), word) from None
