"""What several commands take, declared once so that it reads the same in each."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import click

from ibwire.cli.console import complain
from ibwire.errors import TruncatedCaptureError
from ibwire.units import parse_rate

udp_ports = click.option(
    "--udp-port",
    "udp_ports",
    type=click.IntRange(0, 65535),
    multiple=True,
    metavar="PORT",
    help="Also read this UDP destination port as RoCE v2. Repeat it for more.",
)
link_rate = click.option(
    "--link-rate", type=parse_rate, metavar="RATE", help="Show pause quanta as time at this rate, such as 400G."
)
colour = click.option(
    "--color",
    "colour",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="By default, only on a terminal and unless NO_COLOR is set.",
)
hex_dump = click.option("-x", "hex_dump", is_flag=True, help="Add a hex dump of each packet.")


def source_of(name: str) -> str | BinaryIO:
    """A capture's name as the library takes it; `-` is standard input."""
    if name != "-":
        return name
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError("- reads a capture from a pipe, as in: tcpdump -U -w - | ibwire dissect -")
    return sys.stdin.buffer


@contextmanager
def cut_end_is_a_warning() -> Iterator[None]:
    try:
        yield
    except TruncatedCaptureError as error:
        complain(f"warning: {error}")
