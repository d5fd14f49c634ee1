"""An open capture, as the screen sees it: the index that grows, and the worker that makes it."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from ibwire.capture.file_sets import FileSet, InputFile
from ibwire.capture.index import FrameIndex
from ibwire.capture.recognition import Storage
from ibwire.capture.writer import report_write_errors
from ibwire.cli.view.replies import Finished, Indexed
from ibwire.cli.view.worker import Report, Worker
from ibwire.style import Style, to_valid_text


class Session:
    def __init__(self, index: FrameIndex, worker: Worker, style: Style) -> None:
        self.index, self.style, self._worker = index, style, worker
        self._loading = worker.start("load")
        self.share_read, self.is_read = 0.0, False
        self.damage: str | None = None
        self.is_damaged = False
        # Why the worker could not do what every screen needs.
        self.problem: str | None = None
        # By severity; None until the analysis has finished.
        self.findings: dict[str, int] | None = None

    async def load(self, on_change: Callable[[], object]) -> None:
        """Follow the worker until it has read and analysed the capture."""

        def add(update: Indexed | Finished) -> None:
            if isinstance(update, Indexed):
                self.index.parts.append(update.part)
                self.share_read = update.share
            else:
                self.is_read, (self.damage, self.is_damaged) = True, update
            on_change()

        self.findings = await self._worker.wait(self._loading, add)

    async def call(self, task: str, *arguments: Any, on_update: Report = lambda update: None) -> Any:
        """Return the result of a method of `Tasks`."""
        return await self._worker.wait(self._worker.start(task, *arguments), on_update)


@contextmanager
def open_session(
    source: InputFile,
    udp_ports: tuple[int, ...] = (),
    storage: Storage = None,
    hosts: str | None = None,
    link_rate: int | None = None,
) -> Iterator[Session]:
    """Start reading a file. The index is in a temporary file that has no name, so nothing can be left behind."""
    files, style = FileSet([source], udp_ports, lambda error: None, storage), Style(True, link_rate)
    parent = os.getpid()
    with ExitStack() as stack:
        capture = stack.enter_context(open(source.source, "rb"))  # type: ignore[arg-type]  # noqa: PTH123
        with report_write_errors(f"a temporary file in {tempfile.gettempdir()}"):
            place = to_valid_text(source.name), capture.fileno(), stack.enter_context(tempfile.TemporaryFile()).fileno()

        def make_tasks() -> object:
            from ibwire.analysis.browsing.capture import BrowsedCapture
            from ibwire.analysis.browsing.memory import share_one_heap
            from ibwire.cli.view.tasks import Tasks

            if os.getpid() != parent:
                share_one_heap()
            return Tasks(BrowsedCapture(files, FrameIndex(*place), hosts, link_rate), style)

        yield Session(FrameIndex(*place), stack.enter_context(closing(Worker(make_tasks))), style)
