"""Display filters in Wireshark's syntax. docs/filters.md gives the language."""

from ibwire.errors import FilterError
from ibwire.filters.evaluator import Fields, holds
from ibwire.filters.mistakes import MistakeError
from ibwire.filters.nodes import Node

__all__ = ["Filter"]


class Filter:
    """A parsed display filter. Raises `FilterError` if `text` is not one. An empty filter matches everything."""

    __slots__ = ("text", "tree")

    def __init__(self, text: str) -> None:
        # Late, because importing Lark takes as long as reading a small capture.
        from ibwire.filters.parser import parse

        self.text = text
        try:
            self.tree: Node = parse(text)
        except MistakeError as mistake:
            raise FilterError(mistake.shown_in(text)) from None

    def matches(self, frame: Fields) -> bool:
        """Whether the filter selects a frame, or a packet. Only a frame has the `frame.` fields."""
        return holds(self.tree, frame)

    def __reduce__(self) -> tuple[type["Filter"], tuple[str]]:
        # As text, because pickle would run out of stack in a deep tree.
        return Filter, (self.text,)

    def __repr__(self) -> str:
        return f"Filter({self.text!r})"
