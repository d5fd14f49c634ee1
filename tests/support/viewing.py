"""Drive `ibwire view` by keys, with Textual's pilot, and read its screen."""

import asyncio
import functools
from contextlib import asynccontextmanager

import polars  # noqa: F401  # the worker is then a thread, since a fork of the tests' process is not safe
from textual import events

from ibwire.capture.file_sets import make_input
from ibwire.cli.view.app import Viewer
from ibwire.cli.view.session import open_session


def in_event_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(test(*args, **kwargs))

    return run


class User:
    def __init__(self, pilot):
        self.pilot, self.app, self.panes = pilot, pilot.app, pilot.app.panes

    async def settle(self):
        """Wait until the worker has answered, and the answer is on the screen."""
        async with asyncio.timeout(100):
            await self.pilot.pause(0)
            await self.pilot.pause()
            while any(not each.is_finished for each in self.app.workers):
                await self.pilot.pause(0.01)
                await self.pilot.pause()

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.settle()

    async def answer(self, key, text, *, enter=True):
        """Press a key that asks for a line, and type that line at once, as a slow link delivers it."""
        await self.pilot.press(key)
        self.app.post_message(events.Key("ctrl+u", None))
        for each in text:
            self.app.post_message(events.Key(each, each))
        await self.press(*["enter"] * enter)
        await self.settle()

    def list_strips(self, pane=None):
        strips = self.app.screen._compositor.render_strips()
        area = pane.content_region if pane else self.app.screen.region
        return [each.crop(area.x, area.right) for each in strips[area.y : area.bottom]]

    def read(self, pane=None):
        return "\n".join(each.text.rstrip() for each in self.list_strips(pane))

    def read_highlighted(self, pane):
        """The highlighted text of each line that has any."""
        lines = ([each.text for each in strip if each.style and each.style.reverse] for strip in self.list_strips(pane))
        return list(filter(None, lines))

    @property
    def row(self):
        """The line under the cursor of the active pane."""
        (parts,) = self.read_highlighted(self.panes.pane)
        return "".join(parts).strip()

    @property
    def frame(self):
        return self.panes.frame.number

    @property
    def shown(self):
        return list(self.panes.packets.matches)

    async def choose_field(self, name):
        while self.panes.pane is not self.panes.fields:
            await self.pilot.press("tab")
        await self.pilot.press("home")
        steps = next(at for at, line in enumerate(self.panes.fields.lines) if line.split()[0] == name)
        for _ in range(steps):
            self.app.post_message(events.Key("j", "j"))
        await self.settle()
        assert self.row.split()[0] == name


@asynccontextmanager
async def view(path, size=(80, 24), filter_text="", *, settles=True, **options):
    with open_session(make_input(path), **options) as session:
        async with Viewer(session, filter_text).run_test(size=size) as pilot:
            user = User(pilot)
            if settles:
                await user.settle()
            yield user
