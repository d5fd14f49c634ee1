"""Joining replies with their queries, for a whole table at once, into the rows that the matcher takes."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ibwire.capture.record import MIN_TIME_NS
from ibwire.fabric.columns import MadColumns
from ibwire.fabric.mads import MAX_REMEMBERED_REPLIES, Mad, Skip
from ibwire.fabric.model import FrameRef
from ibwire.table.columns import Bools, Ints

T = TypeVar("T", bound=tuple[Any, ...])

_SILENCE_BETWEEN_SWEEPS_NS = 5 * 10**9


class MadPairer:
    """Makes the rows of one tap, from its tables in turn.

    A query and its reply are one row if they are in one table, with no other MAD of their transaction between them.
    """

    def __init__(self) -> None:
        self._latest_ns, self._last_used_ns = MIN_TIME_NS, 0

    def pair(self, mads: MadColumns, is_damaged: Bools) -> Iterator[Mad]:
        """Return the rows of the next table. A bad ICRC counts only where `is_damaged`."""
        is_whole = np.isin(mads.skip, [Skip.NONE, Skip.BAD_PATH, Skip.RMPP_CONTROL])
        skip = np.where(is_whole & is_damaged, Skip.BAD_ICRC, mads.skip)
        is_used = skip == Skip.NONE
        queries, is_last = _find_queries(mads, is_used)
        has_row = skip != Skip.OTHER
        has_row[queries[queries >= 0]] = False
        latest_ns = np.maximum.accumulate(mads.time_ns).clip(min=self._latest_ns)
        self._latest_ns = int(latest_ns[-1])
        is_reply, has_query = is_used & mads.is_from_node & ~mads.is_trap, queries >= 0
        columns = vars(mads) | {
            "latest_ns": latest_ns,
            "skip": skip,
            "is_unchecked": is_whole & mads.is_icrc_bad & ~is_damaged & mads.is_from_node,
            "starts_sweep": self._find_sweep_starts(mads, is_used, has_row),
            "may_be_repeated": _find_repeatable(is_reply, has_query, is_last),
            "query_type": np.where(has_query, mads.type[queries], np.array(None)),
            "query_file": mads.file[queries],
            "query_number": mads.number[queries],
        }
        frames = _make_tuples(FrameRef, mads.file[has_row].tolist(), mads.number[has_row].tolist())
        return _make_tuples(
            Mad, *(frames if name == "frame" else columns[name][has_row].tolist() for name in Mad._fields)
        )

    def _find_sweep_starts(self, mads: MadColumns, is_used: Bools, has_row: Bools) -> Bools:
        """Return which rows are the first since a trap or a silence."""
        starts = np.zeros(len(mads), bool)
        if len(times := mads.time_ns[is_used]):
            is_break = mads.is_trap[is_used] | (np.diff(times, prepend=self._last_used_ns) > _SILENCE_BETWEEN_SWEEPS_NS)
            starts[is_used & has_row] = np.diff(is_break.cumsum()[has_row[is_used]], prepend=0) > 0
            self._last_used_ns = int(times[-1])
        return starts


def _find_queries(mads: MadColumns, is_used: Bools) -> tuple[Ints, Bools]:
    """Return the query just before each reply in its transaction, or -1; and which MADs are a transaction's last."""
    rows = np.flatnonzero(is_used & ~mads.is_trap)
    rows = rows[np.argsort(mads.transaction[rows], kind="stable")]
    transactions, is_reply = mads.transaction[rows], mads.is_from_node[rows]
    is_same = transactions[:-1] == transactions[1:]
    pairs = np.flatnonzero(is_same & ~is_reply[:-1] & is_reply[1:])
    queries, is_last = np.full(len(mads), -1), np.ones(len(mads), bool)
    queries[rows[pairs + 1]], is_last[rows[:-1]] = rows[pairs], ~is_same
    return queries, is_last


def _find_repeatable(is_reply: Bools, has_query: Bools, is_last: Bools) -> Bools:
    """Return which MADs are still remembered at the next reply that has no query, or at the table's end."""
    answered = np.cumsum(has_query & is_last)
    at_next = np.minimum.accumulate(np.where(is_reply & ~has_query, answered, answered[-1])[::-1])[::-1]
    is_remembered: Bools = at_next - answered < MAX_REMEMBERED_REPLIES
    return is_remembered


def _make_tuples(cls: type[T], *columns: Any) -> Iterator[T]:
    """Return a named tuple for each row, without a call of its constructor, which is Python code."""
    return map(partial(tuple.__new__, cls), zip(*columns, strict=True))
