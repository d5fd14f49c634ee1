"""The options of the flight recorder."""

from collections.abc import Callable
from fnmatch import filter as filter_names
from functools import reduce, wraps
from typing import Any, NamedTuple, get_args

import click
from click.core import ParameterSource

from ibwire.analysis.watch.recorder import RecorderOptions
from ibwire.capture.analysis_fields import select_analysis_fields
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.cli import options
from ibwire.codec.registry import format_unknown_name
from ibwire.findings import Severity
from ibwire.findings.catalogue import list_entries
from ibwire.units import parse_seconds, parse_size

_SEVERITIES = get_args(Severity)
_SIZE, _TIME = options.make_range_type(parse_size, "1MB"), options.make_range_type(parse_seconds, "0s", "86400s")


class Recording(NamedTuple):
    folder: str
    disk_limit: int
    options: RecorderOptions


def _parse_choice(text: str) -> tuple[str, ...]:
    """Return the patterns for a code, such as "loss.nak", "loss.*" or "loss"; or a severity with those above it."""
    if "," in text:
        return tuple(pattern for each in text.split(",") for pattern in _parse_choice(each))
    if (word := text.strip().lower()) in _SEVERITIES:
        return _SEVERITIES[: _SEVERITIES.index(word) + 1]
    if patterns := tuple(each for each in (word, f"{word}.*") if filter_names(list_entries(), each)):
        return patterns
    raise ValueError(format_unknown_name("finding", text, [*list_entries(), *_SEVERITIES]))


_DECLARED = [
    click.option(
        "--save", "folder", type=options.PATH, metavar="DIR", help="Save the packets around each fault here, as pcapng."
    ),
    click.option(
        "--on",
        "choices",
        type=options.ParsedType(_parse_choice),
        multiple=True,
        metavar="FINDING",
        shell_complete=options.complete_words(lambda: [*_SEVERITIES, *list_entries()]),
        help="Save at this finding, such as loss.nak or loss, or at this severity and worse. By default, warning. "
        "Repeat it for more.",
    ),
    click.option(
        "--on-filter",
        "trigger_text",
        default="",
        metavar="FILTER",
        shell_complete=options.complete_fields(),
        help="Save at a frame that matches this display filter.",
    ),
    click.option(
        "--before", "before_ns", type=_TIME, default="5s", metavar="TIME", help="Save this much before. By default, 5s."
    ),
    click.option(
        "--after", "after_ns", type=_TIME, default="1s", metavar="TIME", help="Save this much after. By default, 1s."
    ),
    click.option(
        "--ring",
        "ring_size",
        type=_SIZE,
        default="512MB",
        metavar="SIZE",
        help="Keep recent packets in this much memory. By default, 512MB.",
    ),
    click.option(
        "--disk-limit",
        type=_SIZE,
        default="2GB",
        metavar="SIZE",
        help="Delete this run's oldest files to stay within this. By default, 2GB.",
    ),
]
_NAMES = ("choices", "trigger_text", "before_ns", "after_ns", "ring_size", "disk_limit")


def recording_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --save and the options that go with it. The command gets them as `recording`, or None without --save."""

    @wraps(command)
    def gather(folder: str | None, **others: Any) -> Any:
        values = {name: others.pop(name) for name in _NAMES}
        if folder is not None:
            return command(recording=_make_recording(folder, **values), **others)
        context = click.get_current_context()
        for each in context.command.params:
            if each.name in values and context.get_parameter_source(each.name) != ParameterSource.DEFAULT:
                raise click.UsageError(f"{each.opts[0]} needs --save")
        return command(recording=None, **others)

    return reduce(lambda function, option: option(function), reversed(_DECLARED), gather)


def _make_recording(
    folder: str,
    choices: tuple[tuple[str, ...], ...],
    trigger_text: str,
    before_ns: int,
    after_ns: int,
    ring_size: int,
    disk_limit: int,
) -> Recording:
    if folder in ("", "-"):
        raise click.BadParameter("name a directory", param_hint="--save")
    trigger = parse_filter(trigger_text.strip())
    if fields := select_analysis_fields(list_filter_names(trigger)):
        cause = f"it tests frames before they are analysed, so it cannot use {min(fields)}; --on takes a finding"
        raise click.BadParameter(cause, param_hint="--on-filter")
    findings = sum(choices, ()) if choices or trigger else _parse_choice("warning")
    return Recording(folder, disk_limit, RecorderOptions(findings, trigger, ring_size, before_ns, after_ns))
