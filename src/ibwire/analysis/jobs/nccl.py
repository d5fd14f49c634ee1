"""NCCL's clear-to-send (CTS): the WRITE by which a receiver offers a buffer before each transfer.

The layouts are those of `ncclIbSendFifo` in NCCL's InfiniBand transport. Any WRITE may look like one, so a CTS is
believed only if its index rises, and a WRITE the other way then uses its address and R_Key.
"""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import NONE, argsort_groups, find_run_starts, mix, rank_in_run, shift_right
from ibwire.codec.spec import BitRange
from ibwire.headers import Opcode, Service
from ibwire.table.columns import Bools, Ints, Records, factorize
from ibwire.table.frame_bytes import gather_bytes
from ibwire.table.kinds import Kind, ends_in_reth
from ibwire.table.table import Table


class _Layout(NamedTuple):
    versions: str
    # The sizes of one element. A CTS has `requests` of them.
    sizes: tuple[int, ...]
    fields: np.dtype[np.void]


def _declare(versions: str, *sizes: int, **offsets: int) -> _Layout:
    formats = [{"index": "<i8"}.get(name, "<u4") for name in offsets]
    fields = np.dtype({"names": ["va", *offsets], "formats": ["<i8", *formats], "offsets": [0, *offsets.values()]})
    return _Layout(versions, sizes, fields)


# `tag` is the rank of the data's sender. `requests` is the oldest layout's flag `ready`.
_LAYOUTS = (
    _declare("2.3-2.11", 24, 32, sequence=12, r_key=16, requests=20),
    _declare("2.12-2.19", 32, r_key=12, requests=16, tag=20, index=24),
    _declare("2.20-2.23", 64, r_key=12, requests=20, tag=24, index=32),
    _declare("2.24-2.29", 64, r_key=16, requests=32, tag=36, index=40),
    _declare("2.30", 64, r_key=16, requests=48, tag=52, index=56),
)
_MAX_REQUESTS, _MAX_RANK, _MAX_INDEX = 8, 1 << 24, 1 << 40
_WIDEST = max(each.fields.itemsize for each in _LAYOUTS)
_IS_CTS_SIZE = np.isin(np.arange(1 << 16), [24, *range(32, _MAX_REQUESTS * _WIDEST + 1, 32)])
# Of each flow's first packets so many are kept, which is more than the transfers that can be offered at once.
_KEPT = 24

# `flow` is the key of the flow that sends it, with its layout; `buffer` is a hash of the address and the R_Key.
CTS = np.dtype([(name, np.int64) for name in ("flow", "key", "src", "dst", "layout", "buffer", "index", "tag")])
_USE = np.dtype([("flow", np.int64), ("buffer", np.int64)])


def extract_cts(table: Table, records: Records) -> Records:
    """Return the WRITEs of a table that could be a CTS, once for each layout that fits. Any thread may call it."""
    found = [np.zeros(0, CTS)]
    if not len(table):
        return found[0]
    frames = table.dissections
    start = frames.extents.start
    sizes, is_write = frames.extents.payload_end - start, frames.read(_locate_opcode) == Opcode.RC_RDMA_WRITE_ONLY
    if len(at := np.flatnonzero(is_write & _IS_CTS_SIZE.take(sizes, mode="clip"))):
        payloads = gather_bytes(table.batch, (frames.frames.starts + start)[at], _WIDEST)
        captured, sizes = (frames.frames.sizes - start)[at], sizes[at]
        for number, layout in enumerate(_LAYOUTS):
            cts = payloads[:, : layout.fields.itemsize].view(layout.fields)[:, 0]
            # Most WRITEs fail this cheap test. A count of 0 wraps round.
            rows = np.flatnonzero((cts["requests"] - 1 < _MAX_REQUESTS) & (captured >= layout.fields.itemsize))
            if len(rows) and len(rows := rows[_fits(layout, cts[rows], sizes[rows])]):
                numbers = table.batch.first_number + table.rows[at[rows]]
                found.append(_describe(number, cts[rows], records[records["frame"].searchsorted(numbers)]))
    return np.concatenate(found)


def _locate_opcode(kind: Kind) -> BitRange | None:
    return kind.stack.bits("bth.opcode") if ends_in_reth(kind) else None


def _fits(layout: _Layout, cts: Records, sizes: Ints) -> Bools:
    fits: Bools = cts["va"] != 0
    fits &= np.any([cts["requests"].astype(np.int64) * each == sizes for each in layout.sizes], axis=0)
    if "tag" in (layout.fields.names or ()):
        fits &= (cts["index"] > 0) & (cts["index"] < _MAX_INDEX) & (cts["tag"] < _MAX_RANK)
    return fits


def _describe(layout: int, cts: Records, records: Records) -> Records:
    rows, has_tag = np.empty(len(cts), CTS), "tag" in (cts.dtype.names or ())
    for name in ("key", "src", "dst"):
        rows[name] = records[name]
    rows["flow"], rows["layout"] = records["key"] ^ layout, layout
    rows["buffer"] = mix(cts["va"], cts["r_key"].astype(np.int64))
    rows["index"], rows["tag"] = (cts["index"], cts["tag"]) if has_tag else (cts["sequence"], NONE)
    return rows


class _FirstRows:
    """Keeps the first rows of each `flow`."""

    def __init__(self, kind: np.dtype[np.void]) -> None:
        self.rows, self._full = np.zeros(0, kind), np.zeros(0, np.int64)

    def add(self, new: Records) -> None:
        if len(new := new[~np.isin(new["flow"], self._full)]):
            rows = np.concatenate([self.rows, new])
            rows = rows[argsort_groups(factorize(len(rows), [rows["flow"]]).which)]
            places = rank_in_run(find_run_starts(rows["flow"]))
            self.rows, self._full = rows[places < _KEPT], rows["flow"][places == _KEPT - 1]


class Offers(NamedTuple):
    """For each direction that sends NCCL's CTS: the place of its layout, and the rank that it names. Else NONE."""

    layout: Ints
    tag: Ints

    def get_versions(self, directions: Ints) -> str:
        return _LAYOUTS[np.bincount(self.layout[directions]).argmax()].versions


class CtsMatcher:
    """Looks for WRITEs to the buffers that were offered. A CTS must be added before the messages that follow it."""

    def __init__(self) -> None:
        self._offers, self._uses = _FirstRows(CTS), _FirstRows(_USE)

    def add_cts(self, rows: Records) -> None:
        if len(rows):
            self._offers.add(rows)

    def add_messages(self, messages: Records) -> None:
        if len(self._offers.rows):
            uses = np.empty(len(messages), _USE)
            uses["flow"], uses["buffer"] = messages["flow"], mix(messages["va"], messages["r_key"])
            self._uses.add(uses[np.isin(uses["buffer"], self._offers.rows["buffer"])])

    def finish(self, ends: Records, directions: Ints) -> Offers:
        """`directions` are by flow."""
        offers, uses, result = self._offers.rows, self._uses.rows, Offers(*np.full((2, len(ends)), NONE))
        if not len(uses):
            return result
        writers = directions[uses["flow"]]
        # UCCL has such a CTS too, and sends its data over UC.
        is_rc = (writers != NONE) & (ends["service"][writers] == Service.RC)
        used = mix(ends["address"][writers ^ 1], ends["address"][writers], uses["buffer"])[is_rc]
        is_first = find_run_starts(offers["flow"])
        starts, rises = np.flatnonzero(is_first), (offers["index"] > shift_right(offers["index"])) & ~is_first
        is_used = np.logical_or.reduceat(np.isin(mix(offers["src"], offers["dst"], offers["buffer"]), used), starts)
        # A resend or a copy repeats an index.
        is_rising = 4 * np.add.reduceat(rises, starts, dtype=np.int64) >= np.diff(starts, append=len(offers)) - 1
        believed = offers[starts[is_used & is_rising]]
        believed = believed[np.argsort(believed["key"])]
        at = np.flatnonzero(np.isin(ends["key"], believed["key"]) & (ends["packets"] > 0))
        own = believed[believed["key"].searchsorted(ends["key"][at])]
        result.layout[at], result.tag[at] = own["layout"], own["tag"]
        return result
