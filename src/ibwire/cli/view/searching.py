"""Searching the list of packets, or a side view."""

from collections.abc import Callable
from functools import partial

from ibwire.capture.files import parse_filter
from ibwire.cli.view.background import SEARCHING, Background
from ibwire.cli.view.layout import Layout
from ibwire.errors import FilterError


class Searcher:
    def __init__(self, panes: Layout, background: Background) -> None:
        self._panes, self._background, self._wanted = panes, background, ""

    def ask(self) -> None:
        def submit(text: str) -> None:
            self._wanted = text or self._wanted
            self.search_on(False)

        hint = "text in a row" if self._panes.side else 'text in the list, or a filter such as frame contains "abc"'
        self._panes.prompt.ask("Search:", hint, submit, completes=not self._panes.side)

    def search_on(self, is_backward: bool) -> None:
        side, packets, wanted = self._panes.side, self._panes.packets, self._wanted
        if not wanted:
            self._background.say("Press / to say what to search for")
            return
        failure = f"Not found {'above' if is_backward else 'below'}: {wanted}"

        def arrive(go: Callable[[int], object], found: int | None) -> None:
            if found is None:
                self._background.say(failure)
            else:
                go(found)

        if side:
            place = side.title, side.order, side.size.width, wanted, side.cursor, is_backward
            self._background.start(SEARCHING, "search_rows", *place, then=partial(arrive, side.jump_to))
            return
        try:
            is_filter = bool(parse_filter(wanted))
        except FilterError as error:
            is_filter = False
            failure += f". As a filter: {str(error).splitlines()[0]}" * any(each in wanted for each in ".=<>")
        query = self._panes.filter, wanted, is_filter, packets.times, packets.number or 0, is_backward
        self._background.start(SEARCHING, "search", *query, then=partial(arrive, packets.go_to))
