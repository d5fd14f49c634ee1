"""What runs on a worker. A task leaves nothing that a second try would trip over, so Dask may repeat any of them."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ibwire.capture.batch import LINKS
from ibwire.capture.file_sets import CaptureFile, summary_of
from ibwire.capture.files import Start, reading_of
from ibwire.capture.inputs import Input
from ibwire.codec import plugins
from ibwire.errors import CaptureError
from ibwire.table.pipeline import tables
from ibwire.table.table import Table

T = TypeVar("T")


class Census(NamedTuple):
    file: CaptureFile
    links: set[str]
    damage: CaptureError | None


def census(file: Input) -> Census:
    """A walk over the records, with no decoding. It lets each file's frames be numbered before any is decoded."""
    reading, links, damage = None, set[str](), None
    try:
        with reading_of(file.source, name=file.name) as reading:
            for table in tables(reading, decodes=False):
                links.update(LINKS[code] for code in np.flatnonzero(np.bincount(table.batch.links)))
    except CaptureError as error:
        damage = error
    return Census(summary_of(file, reading, damage), links, damage)


def on_tables(
    work: Callable[[Iterator[Table]], T], file: Input, counted: CaptureFile, start: Start, udp_ports: Sequence[int]
) -> T:
    """It reads no further than the census did, so it meets no damage, and a file may grow meanwhile."""
    with reading_of(file.source, udp_ports, name=file.name, start=start) as reading:
        result = work(tables(reading, counted.frames))
    if (reading.count, reading.own_first_ns) != (counted.frames, counted.first_ns):
        raise CaptureError(f"{file.name}: it changed while it was being read")
    return result


def with_plugins(names: Sequence[str], task: Callable[..., T], *arguments: Any) -> T:
    for name in names:
        plugins.load(name)
    return task(*arguments)


def own_version() -> str:
    return version("ibwire")


def can_write(folder: str) -> bool:
    return os.access(folder, os.W_OK)
