"""Wrong usage, in the form of every other error: the place, then the cause."""

import re

import click

from ibwire.codec.registry import no_such


def usage_message(error: click.UsageError) -> str:
    where = error.ctx.command_path if error.ctx else "ibwire"
    return f"{_cause(error)}\nTry '{where} --help'."


def _cause(error: click.UsageError) -> str:
    if isinstance(error, click.NoSuchOption):
        return no_such("option", error.option_name, error.possibilities or ())
    if isinstance(error, click.MissingParameter):
        return f"{_place(error)} is missing"
    if isinstance(error, click.BadParameter):
        return f"{_place(error)}: {_as_a_clause(error.message)}"
    return _as_a_clause(error.message)


def _place(error: click.BadParameter) -> str:
    if error.param_hint or not error.param:
        return str(error.param_hint or "a value").strip("'")
    return error.param.opts[0] if isinstance(error.param, click.Option) else error.param.human_readable_name.rstrip(".")


def _as_a_clause(message: str) -> str:
    """click writes sentences."""
    return re.sub("^(Argument|Got|Missing|Option) ", lambda first: first[0].lower(), message).removesuffix(".")
