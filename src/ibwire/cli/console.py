"""Standard output and standard error."""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any, BinaryIO

import click

from ibwire.cli.render.style import Style, printable


def style_for(colour: str, link_rate: int | None = None) -> Style:
    is_wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return Style(colour == "always" or (colour == "auto" and is_wanted), link_rate)


def say(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)


def json_line(value: Any) -> str:
    """In ASCII, so that no text from a capture reaches the terminal unescaped."""
    return json.dumps(value) + "\n"


def say_json(value: Any) -> None:
    sys.stdout.write(json_line(value))


def standard_output(form: str) -> BinaryIO:
    """For what is not text, which would garble a terminal."""
    if sys.stdout.isatty():
        raise click.UsageError(f"{form} is not text: redirect it, or name a file")
    return sys.stdout.buffer


def complain(message: str) -> None:
    sys.stdout.flush()
    lines = "\n".join(map(printable, message.split("\n")))
    sys.stderr.write(f"ibwire: {lines}\n")
