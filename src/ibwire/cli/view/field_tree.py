"""The fields of one frame, and its bytes."""

import json
from collections.abc import Callable, Sequence

from ibwire.capture.frames import Frame
from ibwire.capture.hexdump import format_hex
from ibwire.cli.render.packet_details import TreeLine, list_frame_tree
from ibwire.cli.view.panes import Pane
from ibwire.cli.view.text import highlight, to_text
from ibwire.codec import registry
from ibwire.codec.fields import NamedValue
from ibwire.codec.forms import Text, UnsignedArray
from ibwire.codec.spec import BitRange
from ibwire.style import Style

_INDENT = "    "
# What carries RDMA is closed at first, so that a small screen shows the transport headers.
_FOLDED = ("frame.number", "ethernet", "vlan", "ipv4", "ipv6", "udp")
_BYTES_PER_LINE = 16


class FieldTree(Pane):
    """Shows the lines of `dissect -V`. Closed headers and the selected field carry over to the next frame."""

    has_cursor = True

    def __init__(self, style: Style, on_line: Callable[[TreeLine | None], object]) -> None:
        super().__init__("fields")
        self.border_title = "Fields"
        self._style, self._on_line, self._folded = style, on_line, set(_FOLDED)
        self._all: list[TreeLine] = []
        self._open: list[TreeLine] = []
        self._chosen = ""

    @property
    def line(self) -> TreeLine | None:
        return self._open[self.cursor] if self.cursor < len(self._open) else None

    def show(self, frame: Frame | None) -> None:
        self._all = list(list_frame_tree(frame, self._style, with_analysis=True)) if frame else []
        self._lay_out()
        self.move_to(next((at for at, each in enumerate(self._open) if each.name == self._chosen != ""), 0))

    def _lay_out(self) -> None:
        self._open, lines, is_closed = [], [], False
        for line, following in zip(self._all, [*self._all[1:], TreeLine("")], strict=False):
            if not _is_child(line):
                is_closed = line.name in self._folded
                lines.append(("▸ " if is_closed else "▾ ") * _is_child(following) or "  ")
                lines[-1] += line.text
            elif is_closed:
                continue
            else:
                lines.append(line.text)
            self._open.append(line)
        self.lines = lines

    def move_by(self, rows: int, *, scrolls: bool = False) -> None:
        super().move_by(rows, scrolls=scrolls)
        self._chosen = self.line.name if self.line else ""

    def toggle(self) -> None:
        """Open or close the header that the cursor is in."""
        if self.line:
            title = next(at for at in range(self.cursor, -1, -1) if not _is_child(self._open[at]))
            self._folded ^= {self._open[title].name}
            self._lay_out()
            self.move_by(title - self.cursor)

    def toggle_all(self) -> None:
        line, self._folded = self.line, set() if self._folded else {each.name for each in self._all}
        self._lay_out()
        self.move_to(self._open.index(line) if line and line in self._open else 0)

    def cursor_moved(self) -> None:
        self._on_line(self.line)


def _is_child(line: TreeLine) -> bool:
    return line.text.startswith(_INDENT)


def make_filter(line: TreeLine) -> str:
    """Return a filter for a line's header, or for its field with this value; or "" if there is none."""
    if not registry.is_registered(line.name):
        return ""
    entry = registry.lookup(line.name)[0]
    if line.value is None or not isinstance(entry, NamedValue):
        return line.name
    if isinstance(line.value, bytes):
        return f"{line.name} == {line.value.hex(':')}"
    text = entry.text(line.value)
    if isinstance(entry.form, Text | UnsignedArray):
        quoted = json.dumps(text, ensure_ascii=False)
        text = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)
    return f"{line.name} == {text}"


class ByteDump(Pane):
    """The lines of `dissect -x`, with the bytes of one field highlighted."""

    def __init__(self) -> None:
        super().__init__("bytes")
        self._chosen = range(0)

    def show(self, frame: Frame | None) -> None:
        self.lines = format_hex(frame.data) if frame else ()

    def choose(self, line: TreeLine | None) -> None:
        place = line.place if line else None
        self._chosen = range(0) if place is None else range(place.start, place.stop)
        self.border_title = to_text(_describe(line, self._chosen))
        first, last = (each // _BYTES_PER_LINE for each in (self._chosen.start, self._chosen.stop - 1))
        self.move_to(min(max(self.top, last - self.page_size + 1), first))

    def draw(self, rows: range) -> Sequence[str]:
        return [self._highlight(self.lines[row], row * _BYTES_PER_LINE) for row in rows]

    def _highlight(self, line: str, offset: int) -> str:
        first, stop = max(self._chosen.start - offset, 0), min(self._chosen.stop - offset, _BYTES_PER_LINE)
        if first >= stop:
            return line
        hex_at = line.index(" ") + 2
        text_at = hex_at + 3 * _BYTES_PER_LINE + 2
        for start, end in (text_at + first, text_at + stop), (hex_at + 3 * first, hex_at + 3 * stop - 1):
            line = line[:start] + highlight(line[start:end]) + line[end:]
        return line


def _describe(line: TreeLine | None, chosen: range) -> str:
    """Return which bytes a line has, and what its field is."""
    title = f"Bytes [{chosen.start}:{chosen.stop}]" if chosen else "Bytes"
    if line and isinstance(bits := line.place, BitRange) and bits.mask.bit_length() < 8 * len(chosen):
        title += f" & {bits.mask << bits.shift:#0{2 + 2 * len(chosen)}x}"
    if line and chosen and registry.is_registered(line.name):
        entry = registry.lookup(line.name)[0]
        title += f"  {line.name}: {entry.doc}" if isinstance(entry, NamedValue) else ""
    return title
