"""A group that imports only the command that is run: on a small capture, starting up is most of the time."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from ibwire.cli import options
from ibwire.cli.kinds import completions
from ibwire.codec.registry import no_such

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class LateGroup(click.Group):
    """A subclass gives `list_commands`, `load` and `summary`."""

    noun = "command"

    def load(self, name: str) -> click.Command:
        raise NotImplementedError

    def summary(self, name: str) -> str:
        raise NotImplementedError

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in (names := self.list_commands(ctx)):
            found = self.load(cmd_name)
            if options.PLUGIN not in found.params:
                found.params.append(options.PLUGIN)
            return found
        if ctx.resilient_parsing:
            return None
        raise click.UsageError(self.refusal(cmd_name, names), ctx)

    def refusal(self, name: str, names: list[str]) -> str:
        return no_such(self.noun, name, names)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section(f"{self.noun.title()}s"):
            formatter.write_dl([(name, self.summary(name)) for name in self.list_commands(ctx)])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        fitting = [(name, self.summary(name)) for name in self.list_commands(ctx) if name.startswith(incomplete)]
        return completions(fitting, incomplete) + click.Command.shell_complete(self, ctx, incomplete)
