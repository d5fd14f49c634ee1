"""What is wrong with a filter, and how its place is shown."""

from __future__ import annotations

import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lark import Token

# Characters shown on each side of the place, and of a word that a message quotes.
_CONTEXT = 60
_QUOTED = 60


class MistakeError(Exception):
    """Raised where only a part of the filter is at hand. `Filter` makes a `FilterError` of it."""

    def __init__(self, cause: str, place: Token | int) -> None:
        self.cause = cause
        self.start, self.length = (place, 1) if isinstance(place, int) else (place.start_pos or 0, len(place))

    def shown_in(self, text: str) -> str:
        """The cause, the filter around the place, and carets under the place."""
        first, last = max(self.start - _CONTEXT, 0), self.start + _CONTEXT
        end = min(self.start + self.length, last)
        before = "..." * (first > 0) + _visible(text[first : self.start])
        culprit = _visible(text[self.start : end])
        after = _visible(text[end:last]) + "..." * (last < len(text))
        carets = " " * _columns(before) + "^" * max(_columns(culprit), 1)
        return f"{self.cause}\n    {before}{culprit}{after}\n    {carets}"


def lacking(syntax: str, place: Token | int, advice: str = "") -> MistakeError:
    """For what Wireshark has and ibwire has not."""
    return MistakeError(f"ibwire's filters have no {syntax}" + (f"; {advice}" if advice else ""), place)


def shortened(word: str) -> str:
    return word[:_QUOTED] + "..." * (len(word) > _QUOTED)


def quoted(word: str) -> str:
    return repr(shortened(word))


def _visible(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _columns(text: str) -> int:
    spacing = (character for character in text if not unicodedata.combining(character))
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in spacing)
