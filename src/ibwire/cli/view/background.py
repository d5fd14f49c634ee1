"""Runs the worker's tasks for the screen, and shows their progress, results and failures."""

from collections.abc import Callable
from typing import Any

from ibwire.cli.view.layout import Layout
from ibwire.cli.view.session import Session
from ibwire.errors import Error
from ibwire.findings.evidence import FrameSet
from ibwire.style import escape_unprintable

# News from the worker is drawn at most this often.
_REDRAW_SECONDS = 0.2
# The kinds of task. One of each runs at a time, and a new one cancels the one before.
FILTERING, SEARCHING, SAVING = "filtering", "searching", "saving"


class Background:
    def __init__(self, session: Session, panes: Layout) -> None:
        self._session, self._panes, self._is_redraw_due = session, panes, False

    def _run(self, work: Any, kind: str) -> None:
        self._panes.run_worker(work, group=kind, exclusive=True)

    def start_loading(self) -> None:
        self._run(self._load, "loading")

    async def _load(self) -> None:
        try:
            await self._session.load(self._redraw_soon)
        except Error as error:
            self._session.problem = str(error)
        self._redraw()

    def _redraw_soon(self) -> None:
        if self._panes.packets.count() and not self._panes.frame:
            self._redraw()
        elif not self._is_redraw_due:
            self._is_redraw_due = True
            self._panes.set_timer(_REDRAW_SECONDS, self._redraw)

    def _redraw(self) -> None:
        self._is_redraw_due = False
        self._panes.packets.catch_up()
        self._panes.update_lines()

    def say(self, text: str, role: str = "warning") -> None:
        self._panes.message = self._session.style.paint(role, escape_unprintable(text))

    def start(self, kind: str, task: str, *arguments: Any, then: Callable[[Any], object]) -> None:
        """Run one of the worker's tasks, with its progress in the status line, and `then` use its result."""
        activities, matches = self._panes.activities, self._panes.packets.matches

        def on_update(update: int | FrameSet) -> None:
            if isinstance(update, int):
                activities[kind] = f"{kind}, at frame {update:,}" if update else kind
            elif matches is not None:
                matches.update(update)
            self._redraw_soon()

        async def run() -> None:
            try:
                then(await self._session.call(task, *arguments, on_update=on_update))
            except Error as error:
                self.say(str(error), "error")
            activities.pop(kind, None)
            self._redraw()

        activities[kind] = kind
        self._run(run, kind)

    def stop(self, kind: str) -> bool:
        """Cancel a task, and return whether there was one."""
        self._panes.workers.cancel_group(self._panes, kind)
        return self._panes.activities.pop(kind, None) is not None
