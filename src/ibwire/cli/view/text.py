"""Turns the renderers' text into Rich's. Only ibwire's own colour codes take effect, and nothing is markup."""

import re
from collections.abc import Iterator

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from ibwire.style import ANSI_CODES, escape_unprintable

_REVERSE = "7"
_CODES = (*ANSI_CODES.values(), _REVERSE)
_STYLES = {code: Style.parse(str(Text.from_ansi(f"\x1b[{code}m ").spans[0].style)) for code in _CODES}
_PAINTED = re.compile(f"\x1b\\[({'|'.join(_CODES)})m(.*?)\x1b\\[0m")


def highlight(text: str) -> str:
    return f"\x1b[{_REVERSE}m{text}\x1b[0m"


def to_segments(line: str) -> Iterator[Segment]:
    end = 0
    for painted in _PAINTED.finditer(line):
        yield Segment(escape_unprintable(line[end : painted.start()]), Style())
        yield Segment(escape_unprintable(painted[2]), _STYLES[painted[1]])
        end = painted.end()
    yield Segment(escape_unprintable(line[end:]), Style())


def to_text(lines: str) -> Text:
    return Text("\n").join(
        Text.assemble(*((each.text, each.style or "") for each in to_segments(line))) for line in lines.split("\n")
    )


def remove_colors(line: str) -> str:
    return _PAINTED.sub(r"\2", line)


def measure(line: str) -> int:
    """Return the columns that a line takes on the screen."""
    return len(line) if line.isascii() and line.isprintable() else cell_len(escape_unprintable(remove_colors(line)))
