"""Tables of which any rows can be read, in any of several orders, without holding them all in memory."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ibwire.capture.writer import report_write_errors
from ibwire.table.columns import Ints, Records
from ibwire.table.indexing import append

_AT_ONCE = 1 << 15


class RowFile:
    """Rows of one structured type, in a temporary file."""

    def __init__(self) -> None:
        with report_write_errors(f"a temporary file in {tempfile.gettempdir()}"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._type: np.dtype[Any] = np.dtype(np.int64)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, rows: Records) -> None:
        if len(rows):
            append(self._file.fileno(), rows.tobytes())
        self._type, self._count = rows.dtype, self._count + len(rows)

    def _read(self, start: int, count: int) -> bytes:
        return os.pread(self._file.fileno(), count * self._type.itemsize, start * self._type.itemsize)

    def take(self, places: Sequence[int]) -> Records:
        return np.frombuffer(b"".join(self._read(at, 1) for at in places), self._type)

    def split(self) -> Iterator[Records]:
        """Yield all the rows, some at a time."""
        return (np.frombuffer(self._read(at, _AT_ONCE), self._type) for at in range(0, self._count, _AT_ONCE))

    def read_column(self, name: str) -> Ints:
        column = np.empty(self._count, np.int64)
        for at, rows in enumerate(self.split()):
            column[at * _AT_ONCE :][:_AT_ONCE] = rows[name]
        return column


class SortedRows:
    """The rows of a file at some `places`, in that order or by the greatest value of a column."""

    def __init__(self, file: RowFile, places: Ints) -> None:
        self._file, self._places = file, places.astype(np.min_scalar_type(len(file)))
        self._column, self._sorted = "", self._places

    def __len__(self) -> int:
        return len(self._places)

    def read(self, start: int, stop: int, by: str = "") -> Records:
        if by and by != self._column:
            keys = self._file.read_column(by)[self._places]
            self._column, self._sorted = by, self._places[np.argsort(np.negative(keys, out=keys), kind="stable")]
        return self._file.take((self._sorted if by else self._places)[start:stop].tolist())
