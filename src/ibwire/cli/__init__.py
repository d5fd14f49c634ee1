"""Arguments in, exit status out. The only place that prints.

Exit status: 0 done, 1 a check found an error, 2 wrong usage or unreadable input.
"""

import gc
import importlib
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import click

from ibwire._startup import INTERRUPTED, exit_quietly
from ibwire.capture.messages import reason
from ibwire.cli import options
from ibwire.cli.console import complain
from ibwire.cli.group import LateGroup
from ibwire.errors import Error

# Summed up here, so that listing or completing the commands imports none of them.
_COMMANDS = {
    "dissect": "Print a line, or every field, for each packet of a capture.",
    "decode": "Show every field of bytes pasted as hex.",
    "check": "Say whether each packet is well formed, with good CRCs.",
    "analyze": "Say what went wrong on each connection and link.",
    "export": "Write fields as columns of Parquet, CSV or JSON lines.",
    "topology": "Rebuild an InfiniBand fabric from its management traffic.",
    "rewrite": "Copy a capture: filtered, edited, converted or anonymised.",
    "diff": "Compare two captures field by field.",
    "fuzz": "Make packets that are wrong in one way each, to test a parser.",
    "simulate": "Model what is hard to capture, and write what a tap would see.",
    "fields": "List the fields, with their places, types and Wireshark names.",
}
_COMPLETE = "_IBWIRE_COMPLETE"
_interrupts: list[int] = []


class _Commands(LateGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def load(self, name: str) -> click.Command:
        found: click.Command = getattr(importlib.import_module(f"ibwire.cli.{name}"), name)
        return found

    def summary(self, name: str) -> str:
        return _COMMANDS[name]

    def refusal(self, name: str, names: list[str]) -> str:
        if os.path.isfile(name):  # noqa: PTH113  # pathlib raises for a name that is too long
            return f"say what to do with the file, as in: ibwire dissect {name}"
        return super().refusal(name, names)


@click.group(cls=_Commands, params=[options.PLUGIN], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ibwire", prog_name="ibwire")
def command() -> None:
    """Dissect and check InfiniBand and RoCE packets.

    Each command has its own --help. The exit status is 0 when done, 1 when a command found what it looks for (an
    error, a difference or a failure), and 2 for wrong usage or input that cannot be read.

    \b
    Examples:
      ibwire dissect trace.pcap
      ibwire analyze trace.pcap
      eval "$(_IBWIRE_COMPLETE=bash_source ibwire)"  # Tab completion
    """


def main() -> NoReturn:
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    # Buffered even under PYTHONUNBUFFERED; the commands flush whenever they are about to wait.
    with suppress(OSError, AttributeError):
        descriptor, encoding = sys.stdout.fileno(), sys.stdout.encoding
        sys.stdout = open(descriptor, "w", encoding=encoding, errors="replace", closefd=False)  # noqa: SIM115
    # No command uses linear algebra, and starting its threads would slow NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and decoding make many objects and few cycles, so look for those seldom.
    gc.set_threshold(100_000)
    stops = [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)]
    stops = [each for each in stops if signal.getsignal(each) != signal.SIG_IGN]
    try:
        # From here on there may be a half-written file to remove, or a report to give.
        for stop in stops:
            signal.signal(stop, _interrupt)
        status = _run()
        for stop in stops:
            signal.signal(stop, exit_quietly)
    except BaseException:
        # An extension module that is interrupted while it loads raises an error of its own.
        if not _interrupts:
            raise
        status = INTERRUPTED
    sys.exit(status)


def _interrupt(number: int, _: object) -> NoReturn:
    _interrupts.append(number)
    raise KeyboardInterrupt


def _run() -> int:
    status = 0
    try:
        try:
            if instruction := os.environ.get(_COMPLETE):
                return _complete(instruction)
            with command.make_context("ibwire", sys.argv[1:]) as context:
                status = command.invoke(context) or 0
        finally:
            sys.stdout.flush()
    except click.exceptions.Exit as done:
        return done.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        from ibwire.cli.usage import usage_message

        complain(usage_message(error))
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError) as error:
        if isinstance(error, OSError):
            # What is still buffered cannot be written either; keep Python from trying again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # The reader has seen enough, as `head` does. That is no failure, and it hides none.
        if isinstance(error, BrokenPipeError) or isinstance(error.__cause__, BrokenPipeError):
            return status
        complain(f"cannot write the output: {reason(error)}" if isinstance(error, OSError) else str(error))
        return 2
    return status


def _complete(instruction: str) -> int:
    """Print a shell's script, or answer it. click's `main` would, but it has its own ways with errors."""
    from click.shell_completion import shell_complete

    if shell_complete(command, {}, "ibwire", _COMPLETE, instruction):
        raise Error(f"{_COMPLETE}: {instruction!r} is not one of bash_source, zsh_source, fish_source")
    return 0
