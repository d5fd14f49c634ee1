"""What several commands take, declared once so that it reads the same in each."""

from collections.abc import Callable, Sequence
from typing import Any

import click

from ibwire.capture.output import refuse_to_replace_capture
from ibwire.cli import kinds
from ibwire.codec import plugins
from ibwire.units import parse_rate

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _load_plugins(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> None:
    if not context.resilient_parsing:  # pressing Tab must not run anyone's code
        for name in names:
            plugins.load(name)


def _not_a_dash(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    if name == "-":
        raise click.BadParameter("this cannot go to standard output; name a file")
    return name


def _not_a_capture(context: click.Context, option: click.Parameter, name: str | None) -> str | None:
    """Refuse now what writing would refuse after all the work."""
    if name and not context.resilient_parsing:
        refuse_to_replace_capture(name)
    return _not_a_dash(context, option, name)


def output(doc: str, *, is_file: bool = False, **more: Any) -> Decorator:
    """`doc` has no full stop. What `is_file` cannot go to standard output."""
    doc += "." if is_file else "; - is standard output."
    check = _not_a_dash if is_file else None
    return click.option("-o", "output", type=kinds.PATH, metavar="OUT", help=doc, callback=check, **more)


def output_format(choices: Sequence[str], *, for_a_dash: str) -> Decorator:
    doc = f"By default, by the name of OUT; {for_a_dash} on standard output."
    return click.option("--format", "form", type=click.Choice(choices), help=doc)


def json_lines(noun: str) -> Decorator:
    return click.option("--json", "as_json", is_flag=True, help=f"Print a line of JSON for each {noun}.")


CAPTURE = kinds.PATH
PLUGIN = click.Option(
    ["--plugin"],
    type=kinds.PATH,
    multiple=True,
    metavar="FILE",
    callback=_load_plugins,
    expose_value=False,
    help="First run this Python file or module, which declares headers of your own. Repeat it for more.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the whole report as JSON.")
page = click.option(
    "--html",
    "page",
    type=kinds.PATH,
    metavar="OUT",
    callback=_not_a_capture,
    help="Also write one offline page, with charts.",
)
everything = click.option("-V", "everything", is_flag=True, help="Show the whole report, however long it is.")
field_names = click.option(
    "-e",
    "names",
    multiple=True,
    metavar="NAME",
    shell_complete=kinds.offer_fields(),
    help="A field to write; see `ibwire fields`. Repeat it for more.",
)
udp_ports = click.option(
    "--udp-port",
    "udp_ports",
    type=kinds.whole(0, 65535),
    multiple=True,
    metavar="PORT",
    help="Read this UDP destination port as RoCE v2, even if no good ICRC proves it. Repeat it for more.",
)
link_rate = click.option(
    "--link-rate",
    type=kinds.Parsed(parse_rate),
    metavar="RATE",
    help="Show pause quanta as time at this rate, such as 400G.",
)
colour = click.option(
    "--color",
    "colour",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="By default, only on a terminal and unless NO_COLOR is set.",
)
hex_dump = click.option("-x", "hex_dump", is_flag=True, help="Add a hex dump of each packet.")
count = click.option("-c", "count", type=kinds.whole(1), metavar="N", help="Stop after reading N frames.")
display_filter = click.option(
    "-Y",
    "filter_text",
    default="",
    metavar="FILTER",
    shell_complete=kinds.offer_fields(),
    help="Keep the frames that match this Wireshark display filter.",
)
