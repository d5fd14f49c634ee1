"""A progress bar on standard error, which is erased when the work ends."""

import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import count
from typing import TextIO

import click

from ibwire.cli.render.style import printable

_ERASE_LINE, _SHOW_CURSOR = "\r\x1b[K", "\x1b[?25h"
_BAR_COLUMNS, _FIGURES_COLUMNS = 20, 32


@contextmanager
def progress_bar(
    label: str, total: int | None, describe: Callable[[int], str] | None = None
) -> Iterator[Callable[[int], None]]:
    """Yield a function that draws the bar, given how much is done. It draws only on a terminal."""
    terminal = sys.stderr
    if not terminal.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda done: None
        return
    # A line that wraps cannot be drawn over.
    room = max(1, shutil.get_terminal_size().columns - _BAR_COLUMNS - _FIGURES_COLUMNS)
    bar = click.progressbar(
        count(),
        length=total,
        label=printable(label)[-room:],
        item_show_func=lambda done: describe(done or 0) if describe else None,
        width=_BAR_COLUMNS,
        update_min_steps=0,
        file=terminal,
    )
    messages = _Messages(terminal)

    def draw(done: int) -> None:
        messages.is_bar_shown = True
        bar.update(done - bar.pos, done)

    try:
        with redirect_stderr(messages):
            yield draw
    finally:
        messages.write("")
        messages.flush()


class _Messages(io.TextIOBase):
    """Stands in for standard error, and erases the bar before anything else is written there."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal, self.is_bar_shown = terminal, False

    def write(self, text: str) -> int:
        if self.is_bar_shown:
            self.is_bar_shown = False
            self._terminal.write(_ERASE_LINE + _SHOW_CURSOR)
        return self._terminal.write(text)

    def flush(self) -> None:
        self._terminal.flush()
