"""What each key does."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from textual import events
from textual.app import App

from ibwire.capture.files import parse_filter
from ibwire.cli.render.annotations import LINK_FIELDS
from ibwire.cli.view.background import FILTERING, SAVING, SEARCHING, Background
from ibwire.cli.view.field_tree import make_filter
from ibwire.cli.view.keys import ACTIONS
from ibwire.cli.view.layout import HELP, PACKETS, Layout
from ibwire.cli.view.panes import Pane
from ibwire.cli.view.prompt import remove_quotes
from ibwire.cli.view.saving import Saver
from ibwire.cli.view.searching import Searcher
from ibwire.cli.view.session import Session
from ibwire.errors import Error
from ibwire.findings.evidence import FrameSet
from ibwire.units import counted, parse_whole

_MAX_HISTORY = 50
# So long after a key, the keys that follow wait for its result. What takes longer goes on in the background.
_TYPE_AHEAD_SECONDS = 1.0


class _Place(NamedTuple):
    view: int
    filter: str
    # None unless the filter had finished.
    matches: FrameSet | None
    number: int


class Viewer(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, session: Session, filter_text: str = "") -> None:
        super().__init__(ansi_color=True)
        self._session, self._first_filter = session, filter_text
        self._history = deque[_Place](maxlen=_MAX_HISTORY)
        self._before_help, self._deadline = PACKETS, 0.0

    def get_default_screen(self) -> Layout:
        self.panes = panes = Layout(self._session)
        self._background = background = Background(self._session, panes)
        self._searcher, self._saver = Searcher(panes, background), Saver(self._session, panes, background)
        return self.panes

    def on_mount(self) -> None:
        # After Ctrl-Z and fg the screen is blank, and Textual draws only what changes.
        self.app_resume_signal.subscribe(self, lambda _: self.panes.refresh())
        self._set_filter(self._first_filter, 1)
        self._background.start_loading()

    async def on_event(self, event: events.Event) -> None:
        """Handle each key in turn. Through Textual's queues, keys that are typed ahead would reach the wrong widget."""
        if not isinstance(event, events.Key | events.Paste):
            await super().on_event(event)
            return
        action = ACTIONS.get(event.key) if isinstance(event, events.Key) else None
        while action != "escape" and self._is_result_due and time.monotonic() < self._deadline:
            await asyncio.sleep(0.005)
        self.app_focus, self.panes.message, was_due = True, "", self._is_result_due
        if self.panes.prompt.is_open:
            await self.panes.prompt.type(event)
        elif action:
            await self.run_action(action)
        if not was_due:
            self._deadline = time.monotonic() + _TYPE_AHEAD_SECONDS
        self.panes.update_lines()

    @property
    def _is_result_due(self) -> bool:
        """Whether the worker has yet to say where the cursor is. Nothing is due while it analyses the capture."""
        panes = self.panes
        return self._session.findings is not None and bool(
            SEARCHING in panes.activities
            or (FILTERING in panes.activities and panes.packets.awaited)
            or (panes.side and panes.side.is_waiting)
        )

    def on_pane_clicked(self, click: Pane.Clicked) -> None:
        self.panes.prompt.close()
        self.panes.activate(click.pane)
        if click.is_double:
            self.action_enter()
        self.panes.update_lines()

    def on_click(self, event: events.Click) -> None:
        if event.widget is self.panes.prompt.input and not self.panes.prompt.is_open:
            self.action_filter()
            self.panes.update_lines()

    # Views and movement

    def action_view(self, view: int) -> None:
        self.panes.show_view(view)

    def action_help(self) -> None:
        view, self._before_help = self._before_help if self.panes.view == HELP else HELP, self.panes.view
        self.panes.show_view(view)

    def action_leave(self) -> None:
        if self.panes.view == HELP:
            self.action_help()
        elif SAVING in self.panes.activities:
            self._background.say("The save has not finished. Esc stops it, and Q quits without it")
        else:
            self.exit()

    def action_escape(self) -> None:
        if self.panes.view == HELP:
            self.action_help()
        elif self._background.stop(SEARCHING):
            self._background.say("The search was stopped")
        elif self._background.stop(SAVING):
            self._background.say("The save was stopped")
        elif self.panes.side:
            self.panes.show_view(PACKETS)
        elif self.panes.filter:
            self._apply_filter("")

    def action_next_pane(self, step: int) -> None:
        self.panes.activate_next(step)

    def action_zoom(self) -> None:
        self.panes.is_zoomed ^= True
        self.panes.activate(self.panes.pane)

    def action_move(self, rows: int) -> None:
        self.panes.pane.move_by(rows)

    def action_page(self, pages: float) -> None:
        self.panes.pane.move_by(int(pages * self.panes.pane.page_size), scrolls=True)

    def action_end(self, direction: int) -> None:
        self.panes.pane.move_by(direction * self.panes.pane.count())

    def action_sideways(self, steps: int) -> None:
        self.panes.pane.move_sideways(steps)

    def action_packet(self, rows: int) -> None:
        self.panes.packets.move_by(rows)

    def action_expand(self) -> None:
        self.panes.fields.toggle_all()

    def action_times(self) -> None:
        self.panes.packets.change_times()

    def action_order(self) -> None:
        if self.panes.side:
            self.panes.side.change_order()

    def action_enter(self) -> None:
        panes, line = self.panes, self.panes.fields.line
        if panes.side and (row := panes.side.row):
            if row.filter:
                self._apply_filter(row.filter, 1)
            else:
                self._background.say("This row is about no packet in particular")
        elif panes.pane is panes.packets:
            panes.activate(panes.fields)
        elif panes.pane is panes.fields and line:
            if line.name in LINK_FIELDS:
                self._go_to(line.value)
            else:
                panes.fields.toggle()

    def action_search(self) -> None:
        self._searcher.ask()

    def action_search_on(self, is_backward: bool) -> None:
        self._searcher.search_on(is_backward)

    def action_save(self) -> None:
        self._saver.ask()

    # Filters, and the way back

    def action_filter(self) -> None:
        self.panes.prompt.ask("Filter:", "Tab completes a name", self._apply_filter, self.panes.filter, completes=True)

    def action_filter_by_field(self) -> None:
        if self.panes.view == PACKETS and (line := self.panes.fields.line) and (text := make_filter(line)):
            self.panes.prompt.ask("Filter:", "", self._apply_filter, text, completes=True)
        else:
            self._background.say("Put the cursor on a field first")

    def action_filter_by(self, name: str) -> None:
        if self.panes.view != PACKETS or not (number := self.panes.packets.number):
            return

        def apply(by_frame: dict[int, dict[str, list[int]]]) -> None:
            if values := by_frame[number].get(name):
                self._apply_filter(f"{name} == {values[0]}", number)
            else:
                self._background.say(f"Frame {number} belongs to no {name.partition('.')[2]}")

        if self._session.findings is None:
            self._background.say("This needs the analysis, which has not finished")
        else:
            self._background.start(SEARCHING, "look_up", [number], then=apply)

    def _apply_filter(self, text: str, number: int | None = None) -> None:
        parse_filter(text := remove_quotes(text))
        self._remember()
        self._set_filter(text, number or self.panes.packets.number or 1)
        self.panes.show_view(PACKETS)

    def _set_filter(self, text: str, number: int, matches: FrameSet | None = None) -> None:
        self._background.stop(FILTERING)
        self._background.stop(SEARCHING)
        self.panes.filter, is_new = text, bool(text) and matches is None
        self.panes.prompt.show_filter(text)
        self.panes.packets.show(FrameSet() if is_new else matches, number)
        if is_new:
            self._background.start(FILTERING, "filter", text, then=self._finish_filter)

    def _finish_filter(self, _: None) -> None:
        if not self.panes.packets.count():
            self._background.say("No frame matches the filter. Backspace goes back")

    def _remember(self) -> None:
        packets = self.panes.packets
        matches = None if FILTERING in self.panes.activities else packets.matches
        view = self._before_help if self.panes.view == HELP else self.panes.view
        self._history.append(_Place(view, self.panes.filter, matches, packets.number or 1))

    def action_go_back(self) -> None:
        if self._history:
            place = self._history.pop()
            self._set_filter(place.filter, place.number, place.matches)
            if place.view != self.panes.view:
                self.panes.show_view(place.view)

    # Going to a frame

    def action_go_to(self) -> None:
        def submit(text: str) -> None:
            try:
                number, frames = parse_whole(text.replace(",", "")) if text else None, len(self._session.index)
            except ValueError as error:
                raise Error(str(error)) from None
            if number is not None and (number < 1 or (self._session.is_read and number > frames)):
                raise Error(f"there is no frame {number}: the capture has {counted(frames, 'frame')}")
            if number:
                self._go_to(number)

        self.panes.prompt.ask("Go to frame:", "", submit)

    def _go_to(self, number: int) -> None:
        self._remember()
        if (matches := self.panes.packets.matches) is not None and number not in matches:
            self._set_filter("", number)
            self._background.say(f"The filter was cleared to show frame {number}. Backspace goes back", "info")
        else:
            self.panes.packets.go_to(number)
        if self.panes.view != PACKETS:
            self.panes.show_view(PACKETS)

    def action_answer(self) -> None:
        self._follow("find_answer", "The capture has no ACK of frame {}, nor a request that it answers")

    def action_repeat(self) -> None:
        self._follow("find_repeat", "The capture has frame {}'s packet only once")

    def _follow(self, task: str, failure: str) -> None:
        if self.panes.view != PACKETS or not (frame := self.panes.frame):
            return
        if not frame["bth"]:
            failure = "Frame {} has no BTH. Only RDMA's own ACKs and resends are followed"
        elif frame["mad"]:
            failure = "Frame {} is a MAD. For its reply and its retries, press = on mad.transaction_id"

        def arrive(found: int | None) -> None:
            if found:
                self._go_to(found)
            else:
                self._background.say(failure.format(frame.number))

        self._background.start(SEARCHING, task, frame.number, then=arrive)
