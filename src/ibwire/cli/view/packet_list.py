"""The list of packets."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

from textual import work

from ibwire.capture.analysis_fields import Analysis
from ibwire.capture.frames import Frame
from ibwire.capture.summary import summarize_packet
from ibwire.cli.render.annotations import format_marks
from ibwire.cli.render.summary import list_cells
from ibwire.cli.render.times import TimeColumn
from ibwire.cli.view.panes import TablePane
from ibwire.cli.view.session import Session
from ibwire.errors import CaptureError, Error
from ibwire.findings.evidence import FrameSet

# tshark's names for them, and their headings.
_TIMES = {"r": "Time", "d": "Delta", "a": "Local time", "u": "UTC"}
# Below this width the summary is worth more than the protocol, the length and the nanoseconds.
_WIDE = 110
_CACHED_FRAMES = 512


class _KnownValues(Analysis):
    """The analysis fields that the worker has sent. Other frames have none yet."""

    def __init__(self) -> None:
        self.by_frame: dict[int, dict[str, list[Any]]] = {}

    def list_values(self, name: str, file: str | None, number: int) -> list[Any]:
        return self.by_frame.get(number, {}).get(name, [])


class PacketList(TablePane):
    """Lists all the frames that have been indexed, or only the `matches` of a filter."""

    def __init__(self, session: Session, on_frame: Callable[[Frame | None], object]) -> None:
        """`on_frame` is called when the cursor comes to another frame, or more is known of its frame."""
        super().__init__("packets")
        self._session, self._on_frame, self._known = session, on_frame, _KnownValues()
        self.matches: FrameSet | None = None
        self.times = next(iter(_TIMES))
        # The cursor goes to this frame, or the next that is shown, as soon as the list has it.
        self.awaited: int | None = None
        self._is_looking_up = False
        self._announced: tuple[int | None, bool] = None, False
        self._read = lru_cache(_CACHED_FRAMES)(self._read_frame)

    def count(self) -> int:
        return len(self._session.index if self.matches is None else self.matches)

    def _get_number(self, row: int) -> int:
        return row + 1 if self.matches is None else self.matches[row]

    @property
    def number(self) -> int | None:
        """The number of the frame under the cursor."""
        return self._get_number(self.cursor) if self.cursor < self.count() else None

    def show(self, matches: FrameSet | None, number: int) -> None:
        """List other frames, and go to one."""
        self.matches, self.top, self.left = matches, 0, 0
        self.widths.clear()
        self.go_to(number)

    def go_to(self, number: int) -> None:
        row = number - 1 if self.matches is None else self.matches.rank(number - 1)
        self.jump_to(row)
        self.awaited = number if row >= self.count() else None

    def move_by(self, rows: int, *, scrolls: bool = False) -> None:
        self.awaited = None
        super().move_by(rows, scrolls=scrolls)

    def catch_up(self) -> None:
        """Show what has been added to the list, or is now known of it."""
        if self.awaited:
            self.go_to(self.awaited)
        else:
            self.move_to(self.cursor)

    def change_times(self) -> None:
        kinds = list(_TIMES)
        self.times = kinds[(kinds.index(self.times) + 1) % len(kinds)]
        self.widths.clear()
        self.refresh()

    def on_resize(self) -> None:
        self.widths.clear()

    def cursor_moved(self) -> None:
        number = self.number
        if self._announced != (state := (number, number in self._known.by_frame)):
            self._announced, found = state, self._read(number) if number else None
            self._on_frame(found[0] if found else None)
        if self._session.findings is not None and not self._is_looking_up and self._list_unknown(0):
            self._is_looking_up = True
            self._look_up()

    def _list_unknown(self, margin: int) -> list[int]:
        rows = range(max(self.top - margin, 0), min(self.top + self.page_size + margin, self.count()))
        return [number for number in map(self._get_number, rows) if number not in self._known.by_frame]

    @work
    async def _look_up(self) -> None:
        """Fetch the analysis fields of the frames on the screen and near it."""
        if len(self._known.by_frame) > 8 * _CACHED_FRAMES:
            self._known.by_frame.clear()
        try:
            self._known.by_frame |= await self._session.call("look_up", self._list_unknown(2 * self.page_size))
        except Error as error:
            self._session.problem = str(error)
        else:
            self._is_looking_up = False
            self.catch_up()

    def _read_frame(self, number: int) -> tuple[Frame | None, str]:
        """Return a frame and its summary."""
        try:
            frame = self._session.index.read_frame(number, self._known)
        except CaptureError as error:
            self._session.problem = str(error)
            return None, "cannot be read"
        return frame, summarize_packet(frame.packet, self._session.style)

    def draw(self, rows: range) -> Sequence[str]:
        is_wide = self.size.width >= _WIDE
        headings = ["No.", _TIMES[self.times], "Source", "Destination", *["Protocol", "Length"] * is_wide, "Info"]
        cells = (self._list_cells(self._get_number(row), is_wide) for row in rows)
        return self.align([headings, *map(list, cells)], (2, 3, 4, 6), " " * (1 + is_wide))

    def _list_cells(self, number: int, is_wide: bool) -> Iterable[str]:
        (frame, summary), style = self._read(number), self._session.style
        if not frame:
            return str(number), *[""] * (3 + 2 * is_wide), style.paint("error", summary)
        own = list_cells(frame, TimeColumn(self.times))
        time = style.paint("dim", own["time"] if is_wide else own["time"][:-3])
        middle = (own["protocol"], str(own["length"])) if is_wide else ()
        # The marks come first, since the end of the line may be off the screen.
        info = f"{format_marks(frame.all, summary, style)} {summary}".lstrip()
        return str(number), time, own["source"], own["destination"], *middle, info
