"""Arguments in, exit status out. The only place that prints.

Exit status: 0 done, 1 a check found an error, 2 wrong usage or unreadable input.
"""

import io
import os
import sys
from typing import NoReturn

import click

from ibwire.cli.check import check
from ibwire.cli.console import complain
from ibwire.cli.decode import decode
from ibwire.cli.dissect import dissect
from ibwire.cli.fields import fields
from ibwire.errors import Error

_INTERRUPTED = 130


@click.group(commands=[dissect, decode, check, fields], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ibwire", prog_name="ibwire")
def command() -> None:
    """Dissect and check InfiniBand and RoCE packets.

    \b
    Example:
      ibwire dissect trace.pcap
    """


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    sys.exit(_run())


def _run() -> int:
    try:
        try:
            with command.make_context("ibwire", sys.argv[1:]) as context:
                return command.invoke(context) or 0
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (Error, OSError) as error:
        if isinstance(error, OSError):
            # What is still buffered cannot be written either; keep Python from trying again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # The reader has seen enough, as `head` does. That is no failure.
        if isinstance(error, BrokenPipeError) or isinstance(error.__cause__, BrokenPipeError):
            return 0
        complain(f"cannot write the output: {error.strerror}" if isinstance(error, OSError) else str(error))
        return 2
