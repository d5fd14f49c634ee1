"""`Template`: a header's summary as a format string, from which both one line and a table's lines are made."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from string import Formatter
from typing import Any, NamedTuple


class Piece(NamedTuple):
    """Literal text, and the field after it, if any: in the words that `word` gives, or else in `number_format`."""

    before: str
    name: str | None
    number_format: str
    word: Callable[[Any], str] | None


class Template:
    """Stands in for a method that returns text, such as `summary`."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.pieces = pieces

    def __get__(self, header: object, cls: type | None = None) -> Callable[..., str]:
        return self if header is None else partial(self, header)

    def __call__(self, header: object) -> str:
        text = ""
        for before, name, number_format, word in self.pieces:
            text += before
            if name:
                text += word(getattr(header, name)) if word else format(getattr(header, name), number_format)
        return text


def template(text: str, **words: Callable[[Any], str]) -> Any:
    """Declare a method that fills in `text` with a header's big-endian integer fields.

    `{psn}` is decimal, `{va:#x}` is hex, and `{ack_req:flag}` is a space and the field's name if it is set. A field of
    a few bits may have a function in `words`, which is given its value. A large capture is listed many times faster
    from a template than from a method, which must be called for each distinct header.
    """
    pieces = []
    for before, name, number_format, _ in Formatter().parse(text):
        word = partial(_word_flag, name) if number_format == "flag" else words.get(name or "")
        pieces.append(Piece(before, name, number_format or "", word))
    return Template(pieces)


def _word_flag(name: str | None, is_set: int) -> str:
    return f" {name}" if is_set else ""
