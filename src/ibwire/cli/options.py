"""What the commands share of click: value types, Tab completion, common options, and a lazy command group."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from ibwire.capture.writer import refuse_to_replace_capture
from ibwire.cli.tshark import DecodeAs, parse_decode_as
from ibwire.codec import plugins, registry
from ibwire.codec.registry import format_unknown_name
from ibwire.units import parse_rate, parse_whole

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

# click does not check paths: the code that opens one reports errors, in the same words for every command.
PATH = click.Path(allow_dash=True, readable=False)


class ParsedType(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """An option type that converts text with `parse`, whose ValueError is shown to the user."""

    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def make_range_type(parse: Callable[[str], int], minimum: str, maximum: str | None = None) -> ParsedType:
    """Return an option type that accepts values from `minimum` to `maximum`, both given as a user types them."""

    def parse_in_range(text: str) -> int:
        value = parse(text)
        if value < parse(minimum) or (maximum and value > parse(maximum)):
            raise ValueError(
                f"{text!r} is not between {minimum} and {maximum}" if maximum else f"{text!r} is below {minimum}"
            )
        return value

    return ParsedType(parse_in_range)


def make_int_type(minimum: int, maximum: int | None = None) -> ParsedType:
    return make_range_type(parse_whole, str(minimum), None if maximum is None else str(maximum))


def complete_words(words: Callable[[], Iterable[str]]) -> Completer:
    """Return a Tab completer that suggests `words()`. It does not restrict the option to them."""
    return lambda context, option, prefix: filter_completions(((word, "") for word in words()), prefix)


def complete_fields(*extra_words: str, suffix: str = "") -> Completer:
    """Return a Tab completer for header and field names, with `suffix` after each field.

    Wireshark's names are suggested only if none of ibwire's matches.
    """

    def complete(context: click.Context, option: click.Parameter, prefix: str) -> list[CompletionItem]:
        names = [(word, "") for word in extra_words]
        names += [] if suffix else [(name, spec.title) for name, spec in registry.SPECS.items()]
        names += [(entry.name + suffix, entry.doc) for entry in registry.iter_named_values()]
        aliases = ((alias + suffix, entry.doc) for entry in registry.iter_named_values() for alias in entry.aliases)
        return filter_completions(names, prefix) or filter_completions(aliases, prefix)

    return complete


def filter_completions(candidates: Iterable[tuple[str, str]], prefix: str) -> list[CompletionItem]:
    """Return the (word, description) candidates that start with `prefix`, as completion items."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(word, help=doc) for word, doc in dict(candidates).items() if word.startswith(prefix)]


Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _load_plugins(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> None:
    if not context.resilient_parsing:  # pressing Tab must not run anyone's code
        for name in names:
            plugins.load(name)


def _refuse_stdout(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    if name == "-":
        raise click.BadParameter("this cannot go to standard output; name a file")
    return name


def _refuse_capture_path(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """Refuse an output path that holds a capture, before any work is done."""
    if name and not context.resilient_parsing:
        refuse_to_replace_capture(name)
    return _refuse_stdout(context, option, name)


def report_file(*names: str, doc: str) -> Decorator:
    """Return an option that names an output file which is not a capture, and must not replace one."""
    return click.option(*names, type=PATH, metavar="OUT", callback=_refuse_capture_path, help=doc)


def output(doc: str, *, is_file: bool = False, **attributes: Any) -> Decorator:
    """Return the -o option. `doc` has no full stop, and `is_file` forbids standard output."""
    doc += "." if is_file else "; - is standard output."
    check = _refuse_stdout if is_file else None
    return click.option("-o", "output", type=PATH, metavar="OUT", help=doc, callback=check, **attributes)


def output_format(choices: Sequence[str], *, stdout_format: str) -> Decorator:
    """Return the --format option. `stdout_format` is the default when writing to standard output."""
    doc = f"By default, by the name of OUT; {stdout_format} on standard output."
    return click.option("--format", "output_format", type=click.Choice(choices), help=doc)


def json_lines(noun: str) -> Decorator:
    """Return the --json option of a command that prints one line for each `noun`."""
    return click.option("--json", "as_json", is_flag=True, help=f"Print a line of JSON for each {noun}.")


PLUGIN = click.Option(
    ["--plugin"],
    type=PATH,
    multiple=True,
    metavar="FILE",
    callback=_load_plugins,
    expose_value=False,
    help="First run this Python file or module, which declares headers of your own. Repeat it for more.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
html = report_file("--html", "page", doc="Also write one offline page, with charts.")
overwrite = click.option(
    "--overwrite", "overwrites", is_flag=True, help="Replace OUT even if a glob may have meant it as an input."
)
everything = click.option("-V", "everything", is_flag=True, help="Show the whole report, however long it is.")
field_names = click.option(
    "-e",
    "fields",
    multiple=True,
    metavar="NAME",
    shell_complete=complete_fields(),
    help="A field to write; see `ibwire fields`. Repeat it for more.",
)
udp_ports = click.option(
    "--udp-port",
    "udp_ports",
    type=make_int_type(0, 65535),
    multiple=True,
    metavar="PORT",
    help="Read this UDP destination port as RoCE v2, even if no good ICRC proves it. Repeat it for more.",
)
decode_as = click.option(
    "-d",
    "decode_as",
    type=ParsedType(parse_decode_as),
    multiple=True,
    metavar="RULE",
    callback=lambda context, option, rules: DecodeAs.merge(rules),
    help="Decode as: udp.port==4792,infiniband; or infiniband,nvme for all SENDs and qp==0x11,nvme for those to one "
    "QP, with nvme, nvme-admin, nvme-io, nfs, iser, srp or none. Repeat it for more.",
)
link_rate = click.option(
    "--link-rate",
    type=ParsedType(parse_rate),
    metavar="RATE",
    help="Show pause quanta as time at this rate, such as 400G.",
)
hosts = click.option(
    "--hosts", type=PATH, metavar="FILE", help="Give addresses the names in this file, such as /etc/hosts."
)
lossless = click.option(
    "--lossless", is_flag=True, help="The tap neither drops nor copies packets, as in a simulation. Check every rule."
)
dut = click.option(
    "--dut",
    metavar="ADDRESS",
    help="With --lossless: the device under test. What the other end does wrong on purpose is then no error.",
)
color = click.option(
    "--color",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="By default, only on a terminal and unless NO_COLOR is set.",
)
hex_dump = click.option("-x", "hex_dump", is_flag=True, help="Add a hex dump of each packet.")
count = click.option("-c", "count", type=make_int_type(1), metavar="N", help="Stop after reading N frames.")
display_filter = click.option(
    "-Y",
    "filter_text",
    default="",
    metavar="FILTER",
    shell_complete=complete_fields(),
    help="Keep the frames that match this Wireshark display filter.",
)
start = click.option(
    "--start", metavar="TIME", help="Begin this long after the first frame: in seconds, or such as 20ms."
)
end = click.option("--end", metavar="TIME", help="Stop this long after the first frame.")


def connection(purpose: str) -> Decorator:
    """Return the --connection option, whose help begins with `purpose`."""
    return click.option(
        "--connection",
        "endpoints",
        multiple=True,
        metavar="END",
        help=f"{purpose} with this QP number, IP address, GID or LID at either end. Repeat it to narrow them.",
    )


class LazyGroup(click.Group):
    """A command group that imports only the command being run, as start-up dominates on a small capture.

    A subclass implements `list_commands`, `load` and `summary`.
    """

    noun = "command"

    def load(self, name: str) -> click.Command:
        raise NotImplementedError

    def summary(self, name: str) -> str:
        """Return the command's one line in --help."""
        raise NotImplementedError

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in (names := self.list_commands(ctx)):
            found = self.load(cmd_name)
            if PLUGIN not in found.params:
                found.params.append(PLUGIN)
            return found
        if ctx.resilient_parsing:
            return None
        raise click.UsageError(self.describe_unknown(cmd_name, names), ctx)

    def describe_unknown(self, name: str, names: list[str]) -> str:
        """Return the error message for a name that is not a command."""
        return format_unknown_name(self.noun, name, names)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section(f"{self.noun.title()}s"):
            formatter.write_dl([(name, self.summary(name)) for name in self.list_commands(ctx)])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        matches = [(name, self.summary(name)) for name in self.list_commands(ctx) if name.startswith(incomplete)]
        return filter_completions(matches, incomplete) + click.Command.shell_complete(self, ctx, incomplete)


def check_dut(dut: str | None, *, lossless: bool) -> None:
    if dut is not None and not lossless:
        raise click.UsageError("--dut needs --lossless")
