"""`dissect -T fields` for one frame at a time, in tshark's layout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ibwire.capture.frames import Frame
from ibwire.codec import registry
from ibwire.codec.fields import NamedValue
from ibwire.style import escape_unprintable

_CHOICES: dict[str, dict[str, Any]] = {
    "header": {"y": True, "n": False},
    "bom": {"y": True, "n": False},
    "occurrence": {"f": "f", "l": "l", "a": "a"},
    "quote": {"d": '"', "s": "'", "n": ""},
}
_ESCAPES = {"/t": "\t", "/s": " "}


@dataclass(frozen=True)
class FieldLayout:
    """The separators, quoting and heading of `-T fields` output: tshark's `-E` options."""

    header: bool = False
    bom: bool = False
    separator: str = "\t"
    occurrence: str = "a"
    aggregator: str = ","
    quote: str = ""

    @classmethod
    def parse(cls, options: Iterable[str]) -> "FieldLayout":
        """Return the layout that options such as "separator=," describe, or raise ValueError."""
        layout = cls()
        for option in options:
            name, _, value = option.partition("=")
            if name in ("separator", "aggregator") and value:
                layout = replace(layout, **{name: _ESCAPES.get(value, value)})  # type: ignore[arg-type]
            elif value[:1] in _CHOICES.get(name, ()):
                layout = replace(layout, **{name: _CHOICES[name][value[0]]})
            else:
                known = ", ".join(f"{key}={'|'.join(choices)}" for key, choices in _CHOICES.items())
                raise ValueError(f"{option!r} is not one of {known}, separator=CHAR, aggregator=CHAR")
        return layout

    def format_heading(self, names: Sequence[str]) -> str:
        return "\ufeff" * self.bom + (self.separator.join(names) + "\n") * self.header

    def line(self, frame: Frame, names: Sequence[str]) -> str:
        """Return the named fields of a frame as one line, without a line break."""
        return self.separator.join([self._format_cell(frame, name) for name in names])

    def _format_cell(self, frame: Frame, name: str) -> str:
        values = frame.all(name)
        if not values:
            return ""
        values = {"a": values, "f": values[:1], "l": values[-1:]}[self.occurrence]
        entry = registry.lookup(name)[0]
        # A header has no value, so print its name to show that it is present.
        texts = [
            escape_unprintable(entry.text(value, name)) if isinstance(entry, NamedValue) else name for value in values
        ]
        text = self.aggregator.join(texts)
        return f"{self.quote}{text.replace(self.quote, 2 * self.quote)}{self.quote}" if self.quote else text
