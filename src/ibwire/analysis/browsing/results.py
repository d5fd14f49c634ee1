"""The results of `analyze`, `messages` and `io`, and the analysis fields, all from one pass."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ibwire.analysis.analyze import Analyzer
from ibwire.analysis.annotations.fields import Annotations
from ibwire.analysis.annotations.numbering import MessageNumbers
from ibwire.analysis.arrays import NONE
from ibwire.analysis.browsing.rows import RowFile, SortedRows
from ibwire.analysis.browsing.stored import StoredMessages, StoredTimes
from ibwire.analysis.connections.collector import Connections
from ibwire.analysis.connections.figures import FigureCounter
from ibwire.analysis.connections.results import number_connections
from ibwire.analysis.hosts import HostNames
from ibwire.analysis.report import AnalysisReport
from ibwire.analysis.storage.ios import COLUMNS
from ibwire.analysis.storage.report import Io
from ibwire.analysis.storage.rows import RowMaker
from ibwire.capture.analysis_fields import list_analysis_fields
from ibwire.capture.file_sets import FileSet
from ibwire.table.table import Table
from ibwire.transport.columns import Addresses


@dataclass
class Results:
    """A table is in order of time unless it is read `by` "latency" or "length", the greatest first."""

    report: AnalysisReport
    annotations: Annotations
    _files: FileSet
    _found: Connections
    _addresses: Addresses
    _message_file: RowFile
    _io_maker: RowMaker | None

    @cached_property
    def _messages(self) -> tuple[SortedRows, MessageNumbers]:
        read = self._message_file.read_column
        is_counted = (self._found.ends.message_directions != NONE)[read("flow")]
        numbers = MessageNumbers(np.array_split(read("number")[is_counted], 16), self.report.frames)
        order = np.lexsort((read("first_frame"), read("start")))
        return SortedRows(self._message_file, order[is_counted[order]]), numbers

    def count_messages(self) -> int:
        return len(self._messages[0])

    def list_messages(self, start: int, stop: int, by: str = "") -> list[dict[str, Any]]:
        """Return some rows of the table of `messages`."""
        from ibwire.analysis.messages import tabulate_messages  # late, since Polars takes memory

        (rows, numbers), connections = self._messages, number_connections(self._found.ends.rows)[0]
        if not len(own := rows.read(start, stop, by)):
            return []
        return tabulate_messages(own, numbers, self._found, connections, self._addresses, self._files).to_dicts()

    @cached_property
    def _ios(self) -> SortedRows:
        file = RowFile()
        for columns in self._io_maker.ios if self._io_maker else ():
            rows = np.empty(len(columns["io"]), [(name, np.int64) for name in COLUMNS])
            for name in COLUMNS:
                rows[name] = columns[name]
            file.add(rows)
        return SortedRows(file, np.arange(len(file)))

    def count_ios(self) -> int:
        return len(self._ios)

    def list_ios(self, start: int, stop: int, by: str = "") -> list[Io]:
        """Return some rows of the table of `io`."""
        if not (self._io_maker and len(rows := self._ios.read(start, stop, by))):
            return []
        return self._io_maker.make_records({name: rows[name] for name in COLUMNS})


class _StoringAnalyzer(Analyzer):
    """Keeps the messages and their times in files."""

    def run(self, tables: Iterable[Table]) -> Results:
        self._collector.messages = messages = StoredMessages()
        self._collector.figures = FigureCounter(StoredTimes)
        # Without threads, each of which would hold a table.
        self._taps[None].feed(self._result.add(map(self._extract, tables)))
        report, _, found, *_, ios = diagnosed = self.diagnose()
        annotations = self.annotate(diagnosed).annotations
        return Results(report, annotations, self._files, found, self._result.addresses, messages.file, ios)


def analyze_tables(files: FileSet, tables: Iterable[Table], hosts: HostNames | None, link_rate: int | None) -> Results:
    """Analyse all the tables of `files`, in this process."""
    with _StoringAnalyzer(files, link_rate, hosts=hosts, fields=list_analysis_fields()) as analyzer:
        return analyzer.run(tables)
