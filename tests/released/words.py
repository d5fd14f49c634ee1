"""What users type and what their scripts match: commands and flags, field names, finding codes."""

import click

import ibwire
import ibwire.sim.headers
from ibwire import cli
from ibwire.codec import registry
from ibwire.codec.graph import LINKS
from ibwire.findings.catalogue import list_entries
from ibwire.fuzzing.conversation import CONVERSATION_MUTATORS
from ibwire.fuzzing.mutators import MUTATORS
from released import HERE
from released.python_names import is_ours


def commands():
    mutators = {f"ibwire fuzz --mutator {name}": "" for name in (*MUTATORS, *CONVERSATION_MUTATORS)}
    return dict(_command("ibwire", cli.command, None)) | mutators


def _command(path, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    parameters = command.get_params(context)
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    names = {each: [f"<{arguments.index(each) + 1}>"] if each in arguments else each.opts for each in parameters}
    # As one item, so that needing one more is a change and no addition.
    yield path, "needs " + (" ".join(names[each][0] for each in parameters if each.required) or "nothing")
    for each in parameters:
        for name in names[each] + each.secondary_opts:
            yield f"{path} {name}", "; ".join(_takes(each))
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name), context)


def _takes(parameter):
    if getattr(parameter, "is_flag", False):
        yield "flag"
        return
    yield f"{parameter.nargs} values" if parameter.nargs > 1 else "value"
    if parameter.multiple or parameter.nargs < 0:
        yield "repeats"
    yield from (f"may be {choice}" for choice in getattr(parameter.type, "choices", ()))
    if isinstance(parameter.default, str | int | float) and parameter.default != "":
        yield f"default {parameter.default}"


def fields():
    """Each with its type, the type of its column, and its Wireshark names; and the names of headers and links."""
    foreign = {name for name, spec in registry.SPECS.items() if not is_ours(spec.cls)}
    entries = {each.name: each for each in registry.iter_named_values() if each.group not in foreign}
    columns = ibwire.scan(HERE / "capture.pcapng", fields=list(entries)).collect_schema()
    surface = {f"link {name}": "" for name in LINKS}
    for name, spec in registry.SPECS.items():
        if name not in foreign:
            surface[name] = "; ".join(["header", *(f"or {alias}" for alias in spec.wireshark.split())])
    for name, entry in entries.items():
        surface[name] = "; ".join([str(entry.form), f"column {columns[name]}", *(f"or {a}" for a in entry.aliases)])
    return surface


def finding_codes():
    return dict.fromkeys(list_entries(), "")
