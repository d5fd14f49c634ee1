"""The `ibwire` command: its entry point, its list of subcommands, and its error reporting.

Only this package prints. The exit status is 0 when done, 1 when a command found a fault, and 2 for wrong usage or
unreadable input.
"""

import gc
import importlib
import os
import re
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import click

from ibwire._startup import INTERRUPTED, exit_quietly
from ibwire.capture.errors import describe_error
from ibwire.cli import options
from ibwire.cli.console import print_error
from ibwire.cli.options import LazyGroup
from ibwire.codec.registry import format_unknown_name
from ibwire.errors import Error

# The summaries are repeated here, so that --help and Tab completion import no command.
_COMMANDS = {
    "dissect": "Print a line, or every field, for each packet of a capture.",
    "view": "Browse a capture in the terminal: packets, fields, bytes and findings.",
    "decode": "Show every field of bytes pasted as hex.",
    "check": "Say whether each packet is well formed, with good CRCs.",
    "analyze": "Say what went wrong on each connection and link.",
    "watch": "Say what goes wrong on a live link, and save the packets around it.",
    "messages": "List each RDMA message, with its size, latency and frames.",
    "io": "List each storage command, and say where its time went.",
    "stats": "Sum up rates, marks, pauses and resends, whole or by interval.",
    "coverage": "Show which opcodes, lengths and syndromes a test's traces lack.",
    "export": "Write fields as columns of Parquet, CSV or JSON lines.",
    "topology": "Rebuild an InfiniBand fabric from its management traffic.",
    "rewrite": "Copy a capture: filtered, edited, converted or anonymised.",
    "diff": "Compare two captures field by field.",
    "fuzz": "Make packets that are wrong in one way each, to test a parser.",
    "simulate": "Model what is hard to capture, and write what a tap would see.",
    "fields": "List the fields, with their places, types and Wireshark names.",
}
_COMPLETE_VARIABLE = "_IBWIRE_COMPLETE"
_signals_received: list[int] = []


class _Commands(LazyGroup):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def load(self, name: str) -> click.Command:
        found: click.Command = getattr(importlib.import_module(f"ibwire.cli.{name}"), name)
        return found

    def summary(self, name: str) -> str:
        return _COMMANDS[name]

    def describe_unknown(self, name: str, names: list[str]) -> str:
        if os.path.isfile(name):  # noqa: PTH113  # pathlib raises for a name that is too long
            return f"say what to do with the file, as in: ibwire dissect {name}"
        return super().describe_unknown(name, names)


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
    """Set up the process, run the command line, and exit with its status."""
    if sys.stdout is None:
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    # Buffered even under PYTHONUNBUFFERED; the commands flush whenever they are about to wait.
    with suppress(OSError, AttributeError):
        descriptor, encoding = sys.stdout.fileno(), sys.stdout.encoding
        sys.stdout = open(descriptor, "w", encoding=encoding, errors="replace", closefd=False)  # noqa: SIM115
    # No command uses linear algebra, and starting its threads would slow NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    stop_signals = [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)]
    stop_signals = [each for each in stop_signals if signal.getsignal(each) != signal.SIG_IGN]
    try:
        # Signals now raise, so that a command can remove a half-written file or print its report.
        for stop in stop_signals:
            signal.signal(stop, _handle_signal)
        status = _run()
        for stop in stop_signals:
            signal.signal(stop, exit_quietly)
    except BaseException:
        # An extension module that is interrupted while it loads raises an error of its own.
        if not _signals_received:
            raise
        status = INTERRUPTED
    # Python would otherwise search every object for cycles as it exits.
    gc.freeze()
    sys.exit(status)


def _handle_signal(number: int, _: object) -> NoReturn:
    _signals_received.append(number)
    raise KeyboardInterrupt


def _run() -> int:
    """Run the command in `sys.argv`, print any error, and return the exit status."""
    status = 0
    try:
        try:
            if instruction := os.environ.get(_COMPLETE_VARIABLE):
                return _run_completion(instruction)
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
        print_error(_format_usage_error(error))
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError) as error:
        if isinstance(error, OSError):
            # What is still buffered cannot be written either; keep Python from trying again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        # A reader such as `head` closed the pipe. That is not an error, and the command's status stands.
        if isinstance(error, BrokenPipeError) or isinstance(error.__cause__, BrokenPipeError):
            return status
        print_error(f"cannot write the output: {describe_error(error)}" if isinstance(error, OSError) else str(error))
        return 2
    return status


def _run_completion(instruction: str) -> int:
    """Print a shell's completion script, or the completions that it asks for.

    click's `main` does this too, but is not used because it formats errors differently.
    """
    from click.shell_completion import shell_complete

    if shell_complete(command, {}, "ibwire", _COMPLETE_VARIABLE, instruction):
        raise Error(f"{_COMPLETE_VARIABLE}: {instruction!r} is not one of bash_source, zsh_source, fish_source")
    return 0


def _format_usage_error(error: click.UsageError) -> str:
    """Return a click error in ibwire's form: the option, the cause, and a pointer to --help."""
    where = error.ctx.command_path if error.ctx else "ibwire"
    return f"{_describe_usage_error(error)}\nTry '{where} --help'."


def _describe_usage_error(error: click.UsageError) -> str:
    if isinstance(error, click.NoSuchOption):
        if error.ctx and not error.ctx.parent and error.option_name in ("-r", "-Y", "-V", "-T", "-n", "-q"):
            return "tshark's options go after a command, as in: ibwire dissect -r trace.pcap"
        return format_unknown_name("option", error.option_name, error.possibilities or ())
    if isinstance(error, click.MissingParameter):
        return f"{_get_parameter_name(error)} is missing"
    if isinstance(error, click.BadParameter):
        return f"{_get_parameter_name(error)}: {_sentence_to_clause(error.message)}"
    return _sentence_to_clause(error.message)


def _get_parameter_name(error: click.BadParameter) -> str:
    if error.param_hint or not error.param:
        return str(error.param_hint or "a value").strip("'")
    return error.param.opts[0] if isinstance(error.param, click.Option) else error.param.human_readable_name.rstrip(".")


def _sentence_to_clause(message: str) -> str:
    """Return one of click's messages without its capital letter and full stop."""
    return re.sub("^(Argument|Got|Missing|Option) ", lambda first: first[0].lower(), message).removesuffix(".")
