"""Panes that scroll over any number of lines, and make only those that are on the screen."""

from collections.abc import Container, Sequence

from rich.style import Style
from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from ibwire.cli.view.text import measure, to_segments

_CURSOR, _IDLE_CURSOR, _HEADING = Style(reverse=True), Style(bold=True, underline=True), Style(dim=True)
_WHEEL_LINES, _SIDEWAYS = 3, 16


class Pane(Widget):
    """A pane of `lines`, with no cursor unless a subclass `has_cursor`."""

    ALLOW_SELECT = False
    has_cursor = has_heading = False

    class Clicked(Message):
        def __init__(self, pane: "Pane", *, is_double: bool) -> None:
            super().__init__()
            self.pane, self.is_double = pane, is_double

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.lines: Sequence[str] = ()
        self.cursor = self.top = self.left = 0
        self.is_active = False
        self._drawn: Sequence[str] = ()

    def count(self) -> int:
        return len(self.lines)

    def draw(self, rows: range) -> Sequence[str]:
        """Return the heading, if the pane has one, and the lines of some rows."""
        return self.lines[rows.start : rows.stop]

    def cursor_moved(self) -> None:
        pass

    @property
    def page_size(self) -> int:
        return max(self.size.height - self.has_heading, 1)

    def move_to(self, row: int) -> None:
        """Put the cursor on a row, or the nearest, and scroll as little as it takes to show it."""
        self.cursor = max(min(row, self.count() - 1), 0)
        self.top = min(max(self.top, self.cursor - self.page_size + 1), self.cursor) if self.has_cursor else self.cursor
        self._keep_full()
        self.cursor_moved()
        self.refresh()

    def jump_to(self, row: int) -> None:
        """Put the cursor on a row. If that is not on the screen, show the rows on both sides of it."""
        if not self.top <= row < self.top + self.page_size:
            self.top = row - self.page_size // 3
        self.move_to(row)

    def move_by(self, rows: int, *, scrolls: bool = False) -> None:
        self.top += rows * scrolls
        self.move_to(self.cursor + rows)

    def move_sideways(self, steps: int) -> None:
        hidden = max(map(measure, self._drawn), default=0) - self.size.width
        self.left = max(min(self.left + steps * _SIDEWAYS, hidden), 0)
        self.refresh()

    def _keep_full(self) -> None:
        self.top = max(min(self.top, self.count() - self.page_size), 0)
        self.cursor = self.cursor if self.has_cursor else self.top

    def on_resize(self) -> None:
        self.move_to(self.cursor)

    def on_mouse_scroll_down(self) -> None:
        self.move_by(_WHEEL_LINES, scrolls=True)

    def on_mouse_scroll_up(self) -> None:
        self.move_by(-_WHEEL_LINES, scrolls=True)

    def on_click(self, event: events.Click) -> None:
        place = event.get_content_offset(self)
        if self.has_cursor and place and place.y >= self.has_heading:
            self.move_by(self.top + place.y - self.has_heading - self.cursor)
        self.post_message(self.Clicked(self, is_double=event.chain > 1))

    def render_lines(self, crop: Region) -> list[Strip]:
        self._drawn = self.draw(range(self.top, min(self.top + self.page_size, self.count())))
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        strip = Strip(to_segments(self._drawn[y] if y < len(self._drawn) else ""))
        strip = strip.crop_extend(self.left, self.left + self.size.width, Style())
        if y < self.has_heading:
            return strip.apply_style(_HEADING)
        if self.has_cursor and self.count() and self.top + y - self.has_heading == self.cursor:
            return strip.apply_style(_CURSOR if self.is_active else _IDLE_CURSOR)
        return strip


class TablePane(Pane):
    """A pane of columns. They widen for the rows that are shown and do not shrink, so that scrolling is steady."""

    has_cursor = has_heading = True

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id)
        self.widths: dict[int, int] = {}

    def align(self, rows: Sequence[Sequence[str]], left: Container[int], gap: str) -> list[str]:
        sizes = [list(map(measure, row)) for row in rows]
        for own in sizes:
            for at, size in enumerate(own):
                self.widths[at] = max(self.widths.get(at, 0), size)
        lines = []
        for row, own in zip(rows, sizes, strict=True):
            cells = ((at, cell, " " * (self.widths[at] - own[at])) for at, cell in enumerate(row) if self.widths[at])
            lines.append(gap.join(cell + fill if at in left else fill + cell for at, cell, fill in cells).rstrip())
        return lines
