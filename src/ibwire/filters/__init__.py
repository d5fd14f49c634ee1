"""Display filters in Wireshark's syntax. docs/reference/filters.md gives the language."""

from ibwire.errors import FilterError
from ibwire.filters.errors import ParseError
from ibwire.filters.evaluation import HasFields, evaluate
from ibwire.filters.tree import Node, iter_names

__all__ = ["Filter"]


class Filter:
    """A parsed display filter. Raises `FilterError` if `text` is not one. An empty filter matches everything."""

    __slots__ = ("names", "text", "tree")

    def __init__(self, text: str) -> None:
        # Late, because importing Lark takes as long as reading a small capture.
        from ibwire.filters.parser import parse

        self.text = text
        try:
            self.tree: Node = parse(text)
        except ParseError as error:
            raise FilterError(error.format_message(text)) from None
        # The fields and headers that it reads.
        self.names: frozenset[str] = frozenset(iter_names(self.tree))

    def matches(self, frame: HasFields) -> bool:
        """Return whether the filter selects a frame or a packet. Only a frame has `frame.*` and `_ws.*`."""
        return evaluate(self.tree, frame)

    def __reduce__(self) -> tuple[type["Filter"], tuple[str]]:
        # As text, because the tree holds closures.
        return Filter, (self.text,)

    def __repr__(self) -> str:
        return f"Filter({self.text!r})"
