"""What the worker does for the screen."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ibwire.analysis.browsing.capture import BrowsedCapture
from ibwire.capture.analysis_fields import NO_ANALYSIS
from ibwire.capture.files import parse_filter
from ibwire.capture.index import Part
from ibwire.cli.render.times import TimeColumn
from ibwire.cli.view.replies import Finished, Indexed, Page
from ibwire.cli.view.worker import CLEANS_UP, Report
from ibwire.findings.evidence import to_frame_set
from ibwire.style import Style

if TYPE_CHECKING:
    from ibwire.table.table import Table

F = TypeVar("F", bound=Callable[..., Any])

_SEARCHED_AT_ONCE = 2000


def _cleans_up(task: F) -> F:
    setattr(task, CLEANS_UP, True)
    return task


def _match_words(text: str) -> str:
    """Return a pattern for some text with its ASCII in lower case, however many spaces the columns put in it."""
    return " +".join(map(re.escape, text.encode().lower().decode().split()))


class Tasks:
    """Each task reports the number of the frame that it has reached, or 0, unless it says otherwise."""

    def __init__(self, capture: BrowsedCapture, style: Style) -> None:
        self._capture, self._style = capture, style
        # The results make their tables on first use, which two threads must not both do.
        self._tables = threading.Lock()

    def load(self, report: Report) -> dict[str, int]:
        """Report each part of the index and then its end. Return the number of findings of each severity."""
        files = self._capture.files

        def on_part(part: Part | None) -> None:
            if part:
                report(Indexed(part, files.bytes_read / (files.size or 1)))
            else:
                report(Finished(files.files[0].error, files.is_damaged))

        return Counter(each.severity for each in self._capture.load(on_part).report.findings)

    def look_up(self, report: Report, numbers: Sequence[int]) -> dict[int, dict[str, list[Any]]]:
        with self._tables:
            return self._capture.look_up(numbers)

    def find_answer(self, report: Report, number: int) -> int | None:
        return self._capture.find_answer(number, report)

    def find_repeat(self, report: Report, number: int) -> int | None:
        return self._capture.find_repeat(number, report)

    def filter(self, report: Report, text: str) -> None:
        """Also report the frames that match, a set at a time."""
        for table in self._capture.select([parse_filter(text)], report):
            if len(table):
                report(to_frame_set(table.rows + table.batch.first_number))

    def search(
        self, report: Report, shown: str, wanted: str, is_filter: bool, times: str, start: int, is_backward: bool
    ) -> int | None:
        """Return the nearest frame past `start` that is `shown`, and matches a filter or has some text in its line."""
        past = f"frame.number {'<' if is_backward else '>'} {start}"
        filters = list(map(parse_filter, (past, shown, wanted * is_filter)))
        lacks_marks = False
        for table in self._capture.select(filters, report, start, is_backward=is_backward):
            rows = table.rows.tolist() if is_filter else self._find_text(table, wanted, times)
            if rows:
                return int(table.batch.first_number + rows[-is_backward])
            lacks_marks = not is_filter and table.analysis is NO_ANALYSIS
        if not lacks_marks:
            return None
        # The text may be in a mark, such as [retransmission].
        self._capture.wait_for_results(report)
        return self.search(report, shown, wanted, is_filter, times, start, is_backward)

    def _find_text(self, table: Table, text: str, times: str) -> list[int]:
        """Return the first and the last row whose line has some text, in either case; or nothing."""
        from ibwire.cli.render.summary_table import format_summary_lines

        table, style = self._capture.with_data(table), replace(self._style, color=False)
        lines = format_summary_lines(table, style, TimeColumn(times), with_marks=table.analysis is not NO_ANALYSIS)
        folded = bytes(lines).lower()
        places = [each.start() for each in re.finditer(_match_words(text).encode(), folded)]
        return [table.rows[folded.count(b"\n", 0, at)] for at in places[:1] + places[-1:]]

    def read_page(self, report: Report, title: str, order: int, start: int, stop: int, width: int) -> Page:
        """Return some rows of a side view, with their details wrapped at `width`."""
        results = self._capture.wait_for_results(report)
        from ibwire.cli.view.tables import read_page

        with self._tables:
            return read_page(title, results, order, slice(start, stop), replace(self._style, width=width))

    def search_rows(
        self, report: Report, title: str, order: int, width: int, text: str, start: int, is_backward: bool
    ) -> int | None:
        """Return the nearest row past `start` that has some text in a cell."""
        from ibwire.cli.view.text import remove_colors

        total = self.read_page(report, title, order, 0, 0, width).total
        left = range(start - 1, -1, -1) if is_backward else range(start + 1, total)
        for at in range(0, len(left), _SEARCHED_AT_ONCE):
            first = min(places := left[at : at + _SEARCHED_AT_ONCE])
            rows = self.read_page(report, title, order, first, first + len(places), width).rows
            for place in places:
                if re.search(_match_words(text), remove_colors(" ".join(rows[place - first].cells)), re.IGNORECASE):
                    return place
            report(0)
        return None

    @_cleans_up
    def save(self, report: Report, path: str, shown: str, overwrites: bool) -> tuple[int, list[str]]:
        return self._capture.save(path, parse_filter(shown), report, overwrites=overwrites)
