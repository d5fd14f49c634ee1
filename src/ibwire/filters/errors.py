"""Errors in a display filter, shown with carets under their position."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lark import Token

# The most characters shown on each side of an error's position, and of a word that a message quotes.
_CONTEXT_WIDTH = 60
_QUOTE_WIDTH = 60


class ParseError(Exception):
    """An error at a position in a filter. `Filter` adds the filter's text, and raises it as a `FilterError`."""

    def __init__(self, cause: str, position: Token | int) -> None:
        self.cause = cause
        self.start, self.length = (
            (position, 1) if isinstance(position, int) else (position.start_pos or 0, len(position))
        )

    def format_message(self, text: str) -> str:
        """Return the cause, then the filter's text around the error, then carets under the error."""
        first, last = max(self.start - _CONTEXT_WIDTH, 0), self.start + _CONTEXT_WIDTH
        end = min(self.start + self.length, last)
        before = "..." * (first > 0) + _escape_unprintable(text[first : self.start])
        marked = _escape_unprintable(text[self.start : end])
        after = _escape_unprintable(text[end:last]) + "..." * (last < len(text))
        carets = " " * _measure_width(before) + "^" * max(_measure_width(marked), 1)
        return f"{self.cause}\n    {before}{marked}{after}\n    {carets}"


def shorten(word: str) -> str:
    return word[:_QUOTE_WIDTH] + "..." * (len(word) > _QUOTE_WIDTH)


def quote(word: str) -> str:
    return repr(shorten(word))


def _escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _measure_width(text: str) -> int:
    spacing = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)
