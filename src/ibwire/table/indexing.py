"""Writes the index of a capture's tables, and makes any of them again from it."""

import os
import tempfile
from typing import Any

import numpy as np

from ibwire.capture.batch import COLUMNS, LINKS, Batch
from ibwire.capture.index import SAMPLE_SIZE, Extent, FrameIndex, Part, StoredColumn
from ibwire.capture.reader import FilePosition
from ibwire.capture.writer import report_write_errors
from ibwire.table.columns import Ints
from ibwire.table.table import Table


def append(descriptor: int, data: bytes | memoryview) -> Extent:
    """Write bytes at the end of a temporary file, and return where they are."""
    rest = memoryview(data).cast("B")
    extent = Extent(descriptor, os.lseek(descriptor, 0, os.SEEK_END), len(rest))
    with report_write_errors(f"a temporary file in {tempfile.gettempdir()}"):
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    return extent


def add_table(index: FrameIndex, table: Table, position: FilePosition | None) -> Part:
    """Index the capture's next table. Unless its batch has a `position` in the capture, the frames are copied."""
    batch, descriptor = table.batch, index.descriptor
    comments = {row: text.encode() for row, text in sorted(batch.comments.items())}
    sizes = np.full(len(batch), -1)
    sizes[list(comments)] = list(map(len, comments.values()))
    columns = {name: getattr(batch, name) for name in COLUMNS} | {
        "previous_times": table.previous_times,
        "storage": np.zeros(1, np.int64) if table.storage is None else table.storage,
        "comment_starts": sizes.clip(0).cumsum() - sizes.clip(0),
        "comment_sizes": sizes,
    }
    data = Extent(index.capture_descriptor, position.offset, len(batch.data)) if position else None
    part = Part(
        batch.first_number,
        len(batch),
        data or append(descriptor, batch.data),
        bytes(batch.data[:SAMPLE_SIZE]),
        append(descriptor, b"".join(comments.values())),
        {name: _store(descriptor, values) for name, values in columns.items()},
        LINKS,
        table.first_ns,
        table.udp_ports,
    )
    index.parts.append(part)
    return part


def _store(descriptor: int, values: Ints) -> StoredColumn:
    least, most = int(values.min()), int(values.max())
    if least == most:
        return StoredColumn(0, 0, least)
    width = np.min_scalar_type(most - least).itemsize
    differences = np.subtract(values, least, dtype=np.int64).astype(f"<u{width}")
    return StoredColumn(append(descriptor, differences.data).offset, width, least)


def load_table(index: FrameIndex, part: Part, *, with_data: bool = True) -> Table:
    """Return a part's table. Unless it is `with_data`, only the frames' numbers and analysis fields can be read."""

    def load(name: str) -> Ints:
        offset, width, least = part.columns[name]
        if not width:
            return np.full(part.frames, least)
        differences = np.frombuffer(os.pread(index.descriptor, width * part.frames, offset), f"<u{width}")
        return differences.astype(np.int64) + least

    columns: dict[str, Any] = {name: load(name) for name in COLUMNS}
    columns |= {"has_time": columns["has_time"].astype(bool), "links": columns["links"].astype(np.uint8)}
    text = os.pread(index.descriptor, part.comments.size, part.comments.offset)
    starts, sizes = load("comment_starts"), load("comment_sizes")
    comments = {
        row: text[starts[row] : starts[row] + sizes[row]].decode() for row in np.flatnonzero(sizes >= 0).tolist()
    }
    data = index.read_data(part, 0, part.data.size) if with_data else b""
    batch = Batch(data, part.first_number, comments=comments, **columns)
    table = Table(batch, part.first_ns, int(load("previous_times")[0]), part.udp_ports, file=index.name)
    if (storage := load("storage")).any():
        table.set_storage(storage.astype(np.uint8))
    return table
