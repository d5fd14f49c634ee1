"""Reading the captures of one tap as one sequence of MADs, and judging their ICRCs."""

from collections.abc import Iterable, Iterator
from itertools import chain
from math import inf

import numpy as np

from ibwire.capture.files import FrameReader
from ibwire.errors import CaptureError
from ibwire.fabric.columns import MadColumns, read_mads, select_mads
from ibwire.fabric.mads import Mad
from ibwire.fabric.pairing import MadPairer
from ibwire.table.columns import Bools
from ibwire.table.pipeline import read_tables

# Frames of one tap may be out of order by this much where a file ends.
_MAX_OVERLAP_NS = 10**7
# A bad ICRC is judged by the MADs up to the end of its block of this many, wherever a table or a file ends.
_BLOCK_SIZE = 256
# Real damage does not hit this many MADs in a row in one direction and spare the other.
_MIN_BAD_TO_BLAME_CAPTURE = 8


def read_capture(reading: FrameReader) -> Iterator[MadColumns]:
    """Return the MADs of one file, a table at a time."""
    return map(read_mads, filter(None, map(select_mads, read_tables(reading))))


def read_tap(files: Iterable[Iterator[MadColumns]]) -> Iterator[Mad]:
    """Return the rows for the matcher, given what `read_capture` yields for each of a tap's files."""
    icrcs, pairer = _IcrcCounts(), MadPairer()
    tables = _align_to_blocks(_chain_files(files))
    return chain.from_iterable(pairer.pair(mads, icrcs.find_damaged(mads)) for mads in tables)


def _chain_files(files: Iterable[Iterator[MadColumns]]) -> Iterator[MadColumns]:
    """Yield the MADs of one tap's files in turn. Refuse files that overlap, since a path depends on its tap."""
    last_file, last_ns = None, 0
    for tables in files:
        for at, mads in enumerate(tables):
            if not at and last_file is not None and last_ns - (int(mads.time_ns[0]) or inf) > _MAX_OVERLAP_NS:
                raise CaptureError(
                    f"{mads.file[0]} starts before {last_file} ends, so they are not files of one tap: give each as "
                    "its own argument"
                )
            last_file, last_ns = mads.file[-1], int(mads.time_ns[-1])
            yield mads


def _align_to_blocks(tables: Iterator[MadColumns]) -> Iterator[MadColumns]:
    """Yield the same MADs in tables of whole blocks, and then the rest, even after damage or an interrupt."""
    rest, failure = None, None
    try:
        for table in tables:
            mads = rest.join(table) if rest else table
            size = len(mads) - len(mads) % _BLOCK_SIZE
            rest = mads.take(np.arange(size, len(mads)))
            if size:
                yield mads.take(slice(size))
    except (CaptureError, KeyboardInterrupt) as error:
        failure = error
    if rest:
        yield rest
    if failure:
        raise failure


class _IcrcCounts:
    """Counts one capture's good and bad ICRCs, to tell a damaged MAD from an ICRC that the capture did not keep.

    Each direction is counted apart, since a host may capture a packet before its ICRC is added.
    """

    def __init__(self) -> None:
        # The good, the bad and the zero ones: to the nodes, and from them.
        self._counts = np.zeros((3, 2), np.int64)

    def find_damaged(self, mads: MadColumns) -> Bools:
        """Return which MADs have a bad ICRC, unless the capture changed every ICRC in their direction."""
        blocks, directions = np.arange(len(mads)) // _BLOCK_SIZE, mads.is_from_node.astype(np.uint8)
        cells, size = 2 * blocks + directions, 2 * (blocks[-1] + 1)
        statuses = mads.is_icrc_good, mads.is_icrc_bad, mads.is_icrc_zero
        by_block = np.stack([np.bincount(cells[each], minlength=size).reshape(-1, 2) for each in statuses])
        good, bad, zero = counts = self._counts[:, None] + by_block.cumsum(axis=1)
        self._counts = counts[:, -1]
        is_none_good = (good.sum(axis=1) == 0) & (bad.sum(axis=1) > 1)
        blames_capture = (good == 0) & (is_none_good[:, None] | (bad == zero) | (bad >= _MIN_BAD_TO_BLAME_CAPTURE))
        is_damaged: Bools = mads.is_icrc_bad & ~blames_capture[blocks, directions]
        return is_damaged
