"""Rows of integers that are read back in order of a key, from a temporary file once they are many."""

import io
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from itertools import pairwise
from typing import IO, Any, NamedTuple

import numpy as np

from ibwire.analysis.annotations.log import Scratch
from ibwire.analysis.arrays import INT64_MAX, NONE, Columns, find_sorted, take_rows
from ibwire.capture.errors import describe_temporary_file
from ibwire.capture.writer import report_write_errors
from ibwire.table.columns import Ints

_IN_MEMORY = 4 << 20
_SAMPLES = 32


def concatenate(parts: Sequence[Columns]) -> Columns:
    """Return the rows of all the parts, with the columns of the last."""
    return {name: np.concatenate([each[name] for each in parts]) for name in parts[-1]} if parts[1:] else parts[0]


def sort_rows(names: Sequence[str], parts: Sequence[Columns]) -> Columns:
    """Return the rows of some parts, which have these columns, in order of the first."""
    rows = concatenate(parts or [dict.fromkeys(names, np.zeros(0, np.int64))])
    keys = rows[names[0]]
    return take_rows(rows, np.argsort(keys, kind="stable")) if (keys[1:] < keys[:-1]).any() else rows


class _Stored(NamedTuple):
    """Where one column of a run is. It is kept as the differences from its least value, which are narrow."""

    offset: int
    dtype: np.dtype[Any]
    least: np.int64


class _Run(NamedTuple):
    """Some rows in order. `samples` are the keys at `places`, which end with the last row."""

    places: Ints
    samples: Ints
    columns: dict[str, _Stored]


class Spool:
    """Takes rows in any order. The first of `names` is their key. About `size` rows are in memory at a time.

    Several threads may read at once.
    """

    def __init__(self, names: Sequence[str], size: int, scratch: Scratch) -> None:
        self._names, self._key, self._size = names, names[0], size
        folder = os.fspath(scratch) if scratch else None
        self._name = describe_temporary_file(folder)
        self._file: IO[bytes] = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._runs, self._waiting = list[_Run](), list[Columns]()
        self.count = self._written = 0
        self._lock = threading.Lock()

    def keep_in_memory(self) -> None:
        """Use no file, which a forked child would share. Call it before any row is added."""
        self._file = io.BytesIO()

    def add(self, rows: Columns) -> None:
        if count := len(rows[self._key]):
            self._waiting.append({name: np.array(rows[name], np.int64) for name in self._names})
            self.count += count
            if 4 * (self.count - self._written) >= self._size:
                self._flush()

    def _flush(self) -> None:
        with self._lock, report_write_errors(self._name):
            if not self._waiting:
                return
            rows, self._waiting, self._written = sort_rows(self._names, self._waiting), [], self.count
            keys = rows[self._key]
            places = np.append(np.arange(0, len(keys), max(1, self._size // _SAMPLES)), len(keys) - 1)
            self._runs.append(_Run(places, keys[places], {name: self._write(each) for name, each in rows.items()}))
            self._file.flush()

    def _write(self, values: Ints) -> _Stored:
        least = values.min()
        stored = _Stored(self._file.seek(0, 2), np.min_scalar_type(int(values.max()) - int(least)), least)
        self._file.write((values - least).astype(stored.dtype).data)
        return stored

    def _load(self, column: _Stored, start: int, stop: int) -> Ints:
        with self._lock:
            self._file.seek(column.offset + start * column.dtype.itemsize)
            return np.frombuffer(self._file.read((stop - start) * column.dtype.itemsize), column.dtype)

    def _read_run(self, run: _Run, low: int, high: int, wanted: Ints | None = None) -> Columns:
        first, last = run.samples.searchsorted([low, high])
        start, stop = int(run.places[max(first - 1, 0)]), int(run.places[min(last, len(run.places) - 1)]) + 1
        keys = self._load(run.columns[self._key], start, stop).astype(np.int64) + run.columns[self._key].least
        kept = slice(*keys.searchsorted([low, high])) if wanted is None else find_sorted(wanted, keys) != NONE
        return {
            name: np.add(self._load(each, start, stop)[kept], each.least, dtype=np.int64, casting="unsafe")
            for name, each in run.columns.items()
        }

    def read(self, low: int, high: int) -> Columns:
        """Return the rows whose key is from `low` up to `high`."""
        self._flush()
        runs = (each for each in self._runs if each.samples[0] < high and each.samples[-1] >= low)
        return sort_rows(self._names, [self._read_run(each, low, high) for each in runs])

    def select(self, keys: Ints) -> Columns:
        """Return the rows that have one of some keys."""
        self._flush()
        keys, parts = np.sort(keys), []
        for run in self._runs:
            if len(own := keys[slice(*keys.searchsorted([run.samples[0], run.samples[-1] + 1]))]):
                parts.append(self._read_run(run, own[0], own[-1] + 1, own))
        return sort_rows(self._names, parts)

    def list_ranges(self) -> list[tuple[int, int]]:
        """Return the arguments by which `read` gives all the rows, some at a time."""
        self._flush()
        samples = np.sort(np.concatenate([np.zeros(0, np.int64), *(each.samples[:-1] for each in self._runs)]))
        return list(pairwise([*np.unique(samples[::_SAMPLES]).tolist(), INT64_MAX]))
