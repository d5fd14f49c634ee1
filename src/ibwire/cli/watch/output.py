"""The outputs of `watch`: lines for a log, the same above a live table in a terminal, or lines of JSON."""

import math
import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ibwire.analysis.report import AnalysisReport
from ibwire.analysis.watch.saving import Saved
from ibwire.analysis.watch.updates import Update
from ibwire.cli.capturing import describe_drops
from ibwire.cli.console import print_error, print_json, print_lines
from ibwire.cli.render import watch as render
from ibwire.cli.render.analysis import format_analysis, format_analysis_json
from ibwire.cli.watch.inputs import Input
from ibwire.style import Style
from ibwire.units import format_duration

_ERASE_BELOW, _WRAP_OFF, _WRAP_ON = "\r\x1b[J", "\x1b[?7l", "\x1b[?7h"
# A warning is repeated when its amount has grown so many times.
_WARNING_FACTOR = 10
# An interface that has had no RDMA for so long from the start may be one that cannot see any.
_NO_RDMA_SECONDS = 10


class Output:
    """Prints updates as lines of text, without the intervals if `is_quiet`. The other outputs extend it."""

    def __init__(self, style: Style, *, is_quiet: bool) -> None:
        self._style, self._is_quiet = style, is_quiet
        self._messages = deque[str]()
        self._next_drops, self._next_lag_ns = 1, render.NOTABLE_LAG_NS
        self._was_idle, self._no_rdma_at = False, time.monotonic() + _NO_RDMA_SECONDS
        # A terminal's last findings wait for the report, so that the screen does not have them twice in a row.
        self._last: Update | None = None

    def tell(self, message: str) -> None:
        """Keep a message for standard error until the next `flush`. Any thread may call it."""
        self._messages.append(message)

    def flush(self) -> None:
        while self._messages:
            print_error(self._messages.popleft())
        sys.stdout.flush()

    def show(self, update: Update, saved: Sequence[Saved], source: Input) -> None:
        self._warn_of_shortfalls(update, source)
        self.flush()
        self._show_news(update, saved, source)
        if not self._is_quiet:
            self._show_interval(update, source)
        sys.stdout.flush()

    def show_report(self, report: AnalysisReport, source: Input, *, everything: bool, is_selection: bool) -> None:
        lines = list(
            format_analysis(source.name, report, self._style, everything=everything, is_selection=is_selection)
        )
        if last := self._last:
            others = tuple(each for each in last.findings if not render.is_shown(each, lines, self._style))
            self._show_news(replace(last, findings=others, is_last=False), (), source)
        print_lines(lines)

    def _warn_of_shortfalls(self, update: Update, source: Input) -> None:
        if source.is_live and update.dropped >= self._next_drops:
            self._next_drops = _WARNING_FACTOR * update.dropped
            self.tell(f"warning: {describe_drops(update.dropped)}")
        if source.is_live and not (update.totals.packets or update.is_last) and time.monotonic() >= self._no_rdma_at:
            self._no_rdma_at = math.inf
            self.tell(
                f"{source.name} has had no RDMA packet yet. An RDMA adapter bypasses the kernel, so if a job is "
                "running, capture on the RDMA device, as with -i mlx5_0, or on a switch's mirror port"
            )
        if update.lag_ns >= self._next_lag_ns:
            self._next_lag_ns = _WARNING_FACTOR * update.lag_ns
            self.tell(f"warning: the analysis is {format_duration(update.lag_ns)} behind. Capture less, with -s or -f")

    def _show_news(self, update: Update, saved: Sequence[Saved], source: Input) -> None:
        if update.is_last and sys.stdout.isatty():
            self._last, update = update, replace(update, findings=())
        show_files = len(source.inputs) > 1
        paragraphs: list[Iterable[str]] = [
            *(render.format_finding(each, update, self._style, show_files=show_files) for each in update.findings),
            *(render.format_saved(each, self._style) for each in saved),
        ]
        for lines in paragraphs:
            print_lines([*lines, ""])

    def _show_interval(self, update: Update, source: Input) -> None:
        is_idle = not any(update.counts)
        if not (update.is_last or (is_idle and self._was_idle)):
            print_lines(render.format_interval(update))
        self._was_idle = is_idle


class _TerminalOutput(Output):
    """The cursor rests at the top of the table, so that erasing it does not depend on the terminal's size."""

    _worst: Update | None = None

    def flush(self) -> None:
        sys.stdout.write(_ERASE_BELOW)
        # Unless there is a message, the erasing goes out with the next table, which then does not flicker.
        if self._messages:
            super().flush()

    def _show_interval(self, update: Update, source: Input) -> None:
        if update.is_last:
            return
        self._worst = update if update.worst else self._worst
        columns, height = shutil.get_terminal_size()
        # Half of the screen is left for the findings.
        lines = list(render.format_table(update, self._worst, self._style, columns, max(height // 4 - 3, 1)))
        lines = lines[: max(height - 2, 1)]
        print_lines([f"{_WRAP_OFF}{line}{_WRAP_ON}" for line in lines])
        sys.stdout.write(f"\x1b[{len(lines)}A")


class _JsonOutput(Output):
    def show_report(self, report: AnalysisReport, source: Input, *, everything: bool, is_selection: bool) -> None:
        pieces = format_analysis_json(report)
        sys.stdout.write(next(pieces).replace(", ", ', "type": "report", ', 1))
        sys.stdout.writelines(pieces)

    def _show_news(self, update: Update, saved: Sequence[Saved], source: Input) -> None:
        for finding in update.findings:
            print_json(render.finding_to_json(finding, update))
        for each in saved:
            print_json(render.saved_to_json(each))

    def _show_interval(self, update: Update, source: Input) -> None:
        print_json(render.interval_to_json(update, counts_drops=source.counts_drops))


def make_output(style: Style, *, as_json: bool, is_quiet: bool) -> Output:
    draws = sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not is_quiet
    return (_JsonOutput if as_json else _TerminalOutput if draws else Output)(style, is_quiet=is_quiet)
