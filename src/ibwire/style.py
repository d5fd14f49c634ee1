"""The display options of text, and the escaping of what a terminal would interpret."""

from dataclasses import dataclass

ANSI_CODES = {"title": "1", "dim": "2", "error": "1;31", "warning": "33", "good": "32", "info": "36"}
LINE_WIDTH = 100
_STATUS_ROLES = {"good": "good", "bad": "error", "unchecked": "dim"}


@dataclass(frozen=True)
class Style:
    """The display options of text output."""

    color: bool = False
    # In bits per second; used to show pause quanta as time.
    link_rate: int | None = None
    # The columns at which sentences are wrapped.
    width: int = LINE_WIDTH

    def paint(self, role: str, text: str) -> str:
        """Return the text in the colour of `role`, such as "error" or "title", if colour is on."""
        return f"\x1b[{ANSI_CODES[role]}m{text}\x1b[0m" if self.color and text else text

    def paint_status(self, status: str, text: str) -> str:
        """Return the text in the colour of a checksum status: good, bad or unchecked."""
        return self.paint(_STATUS_ROLES[status], text)


def escape_unprintable(text: str) -> str:
    """Return the text with control characters, line breaks and direction marks as backslash escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def to_valid_text(name: str) -> str:
    """Return a file's name, which need not be UTF-8, as text that can be stored."""
    return name.encode(errors="backslashreplace").decode()
