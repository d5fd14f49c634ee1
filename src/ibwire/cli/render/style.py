"""Colour, and keeping text from a capture as text."""

from dataclasses import dataclass

_CODES = {"title": "1", "dim": "2", "error": "1;31", "warning": "33", "good": "32", "info": "36"}
_STATUS_ROLES = {"good": "good", "bad": "error", "unchecked": "dim"}


@dataclass(frozen=True)
class Style:
    colour: bool = False
    # Bits a second, for showing pause quanta as time.
    link_rate: int | None = None

    def paint(self, role: str, text: str) -> str:
        return f"\x1b[{_CODES[role]}m{text}\x1b[0m" if self.colour and text else text

    def status(self, status: str, text: str) -> str:
        return self.paint(_STATUS_ROLES[status], text)


def printable(text: str) -> str:
    """With control characters, line breaks and direction marks written as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
