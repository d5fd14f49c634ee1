"""A table of findings, connections, messages, I/Os or jobs, whose rows the worker sends as they are needed."""

from collections.abc import Callable, Sequence

from textual import work

from ibwire.cli.view.panes import Pane, TablePane
from ibwire.cli.view.replies import Page, Row
from ibwire.cli.view.session import Session
from ibwire.errors import Error
from ibwire.units import counted


class Details(Pane):
    """All that is known of a side view's row."""

    def __init__(self) -> None:
        super().__init__("details")

    def cursor_moved(self) -> None:
        hidden = self.count() - self.top - self.page_size
        self.border_title = "Details" + f" ({counted(hidden, 'more line')} below: Tab, then ↓)" * (hidden > 0)


class SideView(TablePane):
    def __init__(self, title: str, session: Session, on_change: Callable[["SideView"], object]) -> None:
        super().__init__()
        self.title, self._session, self._on_change = title, session, on_change
        self.order = 0
        self.page: Page | None = None
        # The row at which the page starts, and the order and the width for which it was made.
        self._start, self._made_for = 0, (0, 0)
        self._is_reading = False

    def count(self) -> int:
        return self.page.total if self.page else 0

    def _get_row(self, row: int) -> Row | None:
        return self.page.rows[row - self._start] if self.page and 0 <= row - self._start < len(self.page.rows) else None

    @property
    def row(self) -> Row | None:
        return self._get_row(self.cursor) if self._made_for[0] == self.order else None

    @property
    def is_waiting(self) -> bool:
        """Whether the worker has yet to send the row under the cursor."""
        return not self.page or (bool(self.page.total) and not self.row)

    def change_order(self) -> None:
        self.order += 1
        self.move_to(0)

    def cursor_moved(self) -> None:
        self._on_change(self)
        shown = range(self.top, min(self.top + self.page_size, self.count()))
        is_stale = self._made_for != (self.order, self.size.width) or not all(map(self._get_row, shown))
        if is_stale and self.size.width and not self._is_reading:
            self._is_reading = True
            self._read_page()

    @work
    async def _read_page(self) -> None:
        start, stop = max(self.top - 2 * self.page_size, 0), self.top + 3 * self.page_size
        order, width = self.order, self.size.width
        try:
            self.page = await self._session.call("read_page", self.title, order, start, stop, width or 1)
        except Error as error:
            self.page = Page([], 0, [], (), str(error))
        if width != self._made_for[1]:
            self.widths.clear()
        self._start, self._made_for, self._is_reading = start, (order, width), False
        self.move_to(self.cursor)

    def draw(self, rows: range) -> Sequence[str]:
        if not (self.page and self.page.total):
            return [f"{self.page.note[:1].upper()}{self.page.note[1:]}." if self.page else "Waiting for the analysis…"]
        cells = (row.cells if row else ["…"] for row in map(self._get_row, rows))
        return self.align([self.page.headings, *cells], self.page.left, "  ")
