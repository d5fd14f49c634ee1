"""`ibwire fields`"""

import click

from ibwire.cli import kinds, options
from ibwire.cli.console import say, say_json, style_for
from ibwire.cli.render.reference import find, reference_json, reference_markdown, reference_text
from ibwire.codec import registry
from ibwire.errors import UnknownNameError


@click.command()
@click.argument("words", nargs=-1, metavar="[WORD]...", shell_complete=kinds.offer_fields())
@options.json_lines("field")
@click.option("--markdown", is_flag=True, help="Print the reference as a page of Markdown.")
@options.colour
def fields(words: tuple[str, ...], as_json: bool, markdown: bool, colour: str) -> None:
    """List the fields, with their places, types and Wireshark names.

    A WORD is a header, a field (whose named values are then listed too), or something to search for.

    \b
    Examples:
      ibwire fields bth
      ibwire fields bth.opcode
    """
    if as_json and markdown:
        raise click.UsageError("choose one of --json and --markdown")
    entries = [] if words else list(registry.entries())
    for word in words:
        if not (found := find(word)):
            known = [*registry.SPECS, *(entry.name for entry in registry.entries())]
            raise UnknownNameError(registry.no_such("header or field", word, known))
        entries += [entry for entry in found if entry not in entries]
    if as_json:
        for entry in entries:
            say_json(reference_json(entry))
    elif markdown:
        say(reference_markdown(entries))
    else:
        say(reference_text(entries, style_for(colour), values=len(entries) <= len(words)))
