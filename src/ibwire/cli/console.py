"""Terminal output: text, JSON, errors, and a progress bar that is erased when the work ends."""

import io
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import count
from typing import Any, BinaryIO, TextIO

import click

from ibwire.style import LINE_WIDTH, Style, escape_unprintable


def make_style(color: str, link_rate: int | None = None) -> Style:
    """Return the style for standard output, given the value of --color."""
    supports_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    width = min(shutil.get_terminal_size().columns, LINE_WIDTH) if sys.stdout.isatty() else LINE_WIDTH
    return Style(color == "always" or (color == "auto" and supports_color), link_rate, width)


def print_lines(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def print_utf8(text: memoryview) -> None:
    """Print text that is in UTF-8, without decoding it if standard output would only encode it again."""
    if isinstance(sys.stdout, io.TextIOWrapper) and (sys.stdout.encoding.lower(), os.linesep) == ("utf-8", "\n"):
        sys.stdout.flush()
        sys.stdout.buffer.write(text)
    else:
        sys.stdout.write(str(text, "utf-8"))


def format_json_line(value: Any) -> str:
    """Return a value as one line of JSON, in ASCII so that no text from a capture reaches a terminal raw."""
    return json.dumps(value) + "\n"


def print_json(value: Any) -> None:
    sys.stdout.write(format_json_line(value))


def get_binary_stdout(what: str) -> BinaryIO:
    """Return standard output for binary data, unless it is a terminal. `what` names the data in the error."""
    if sys.stdout.isatty():
        raise click.UsageError(f"{what} is not text: redirect it, or name a file")
    return sys.stdout.buffer


def warn(message: str) -> None:
    print_error(f"warning: {message}")


def print_error(message: str) -> None:
    """Print a message on standard error, with unprintable characters escaped."""
    sys.stdout.flush()
    lines = "\n".join(map(escape_unprintable, message.split("\n")))
    sys.stderr.write(f"ibwire: {lines}\n")


_ERASE_LINE, _SHOW_CURSOR = "\r\x1b[K", "\x1b[?25h"
_BAR_COLUMNS, _STATISTICS_COLUMNS = 20, 32


@contextmanager
def progress_bar(
    label: str, total: int | None, describe: Callable[[int], str] | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that draws a bar on standard error, given the amount done. It draws only on a terminal."""
    terminal = sys.stderr
    if not terminal.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda done: None
        return
    import shutil  # late, to keep start-up fast

    # A line that wraps cannot be redrawn.
    label_width = max(1, shutil.get_terminal_size().columns - _BAR_COLUMNS - _STATISTICS_COLUMNS)
    bar = click.progressbar(
        count(),
        length=total,
        label=escape_unprintable(label)[-label_width:],
        item_show_func=lambda done: describe(done or 0) if describe else None,
        width=_BAR_COLUMNS,
        update_min_steps=0,
        file=terminal,
    )
    stderr = _BarErasingStream(terminal)

    def draw(done: int) -> None:
        stderr.is_bar_shown = True
        bar.update(done - bar.pos, done)

    try:
        with redirect_stderr(stderr):
            yield draw
    finally:
        stderr.write("")
        stderr.flush()


class _BarErasingStream(io.TextIOBase):
    """A wrapper of standard error that erases the progress bar before each message."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self.is_bar_shown = terminal, False

    def write(self, text: str) -> int:
        if self.is_bar_shown:
            self.is_bar_shown = False
            self._terminal.write(_ERASE_LINE + _SHOW_CURSOR)
        return self._terminal.write(text)

    def flush(self) -> None:
        self._terminal.flush()
