"""What the value of an option may be: how it is read, and what a shell offers for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from ibwire.codec import registry
from ibwire.units import parse_whole

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]

# Whoever opens a path says what is wrong with it, so that the words are the same in each command.
PATH = click.Path(allow_dash=True, readable=False)


class Parsed(click.ParamType):  # type: ignore[type-arg]  # not generic in click 8.2
    """`parse` raises ValueError, with a message for the user."""

    name = "value"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def between(parse: Callable[[str], int], least: str, most: str | None = None) -> Parsed:
    """The bounds are as a user would type them."""

    def parse_between(text: str) -> int:
        value = parse(text)
        if value < parse(least) or (most and value > parse(most)):
            raise ValueError(f"{text!r} is not between {least} and {most}" if most else f"{text!r} is below {least}")
        return value

    return Parsed(parse_between)


def whole(least: int, most: int | None = None) -> Parsed:
    return between(parse_whole, str(least), None if most is None else str(most))


def offer(words: Callable[[], Iterable[str]]) -> Completer:
    """Words for the shell to offer. The option may take others too."""
    return lambda context, option, begun: completions(((word, "") for word in words()), begun)


def offer_fields(*others: str, then: str = "") -> Completer:
    """Headers and fields; Wireshark's names only where none of ours fits. `then` is what follows a name."""

    def complete(context: click.Context, option: click.Parameter, begun: str) -> list[CompletionItem]:
        ours = [(word, "") for word in others]
        ours += [] if then else [(name, spec.title) for name, spec in registry.SPECS.items()]
        ours += [(entry.name + then, entry.doc) for entry in registry.entries()]
        theirs = ((alias + then, entry.doc) for entry in registry.entries() for alias in entry.aliases)
        return completions(ours, begun) or completions(theirs, begun)

    return complete


def completions(described: Iterable[tuple[str, str]], begun: str) -> list[CompletionItem]:
    """Those of the words, each with its description, that go on from what was typed."""
    from click.shell_completion import CompletionItem

    return [CompletionItem(word, help=doc) for word, doc in dict(described).items() if word.startswith(begun)]
