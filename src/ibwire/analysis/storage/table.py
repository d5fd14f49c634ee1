"""The `io` function: a table with a row for each storage command."""

import os
from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from ibwire.analysis.analyze import Analyzer, open_files
from ibwire.analysis.arrays import Columns
from ibwire.analysis.connections.selection import parse_terms
from ibwire.analysis.messages import locate_frames
from ibwire.analysis.storage.ios import COLUMNS
from ibwire.analysis.storage.rows import RowMaker
from ibwire.analysis.window import Window
from ibwire.capture.file_sets import FileSet, PacketSources, Sources
from ibwire.capture.recognition import Storage
from ibwire.table.cluster import Cluster
from ibwire.units import parse_rate


def io(
    source: PacketSources | None = None,
    *,
    taps: Mapping[str, Sources] | None = None,
    connection: str | int | Iterable[str | int] = (),
    filter: str = "",
    start: float | str | None = None,
    end: float | str | None = None,
    link_rate: int | str | None = None,
    udp_ports: Iterable[int] = (),
    storage: Storage = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> pl.LazyFrame:
    """Return a row for each NVMe-oF, NFS, iSER or SRP command of a capture. The arguments are those of `analyze`."""
    files, cluster = open_files(source, taps, udp_ports, storage), Cluster(jobs, scheduler, scratch)
    rate = parse_rate(link_rate) if isinstance(link_rate, str) else link_rate
    window = Window.parse(filter, start, end)
    with Analyzer(files, rate, parse_terms(connection), cluster, window=window, lists_ios=True) as analyzer:
        analyzer.read()
        maker = analyzer.list_ios()
        return pl.concat(
            [make_io_table(maker, files), *(make_io_table(maker, files, each) for each in maker.ios)]
        ).lazy()


def make_io_table(maker: RowMaker, files: FileSet, rows: Columns | None = None) -> pl.DataFrame:
    """Return some rows of `Ios` as a table; by default none, for its schema."""
    table: dict[str, pl.Series] = {}
    for name, (values, valid, dictionary) in maker.list_columns(
        rows or dict.fromkeys(COLUMNS, np.zeros(0, int))
    ).items():
        own = {name: pl.Series(values)}
        if name.endswith("_frame"):
            own = locate_frames(name.removesuffix("_frame"), np.maximum(values, 1), files)
        elif dictionary is not None:
            own = {name: pl.Series([*dictionary, None], dtype=pl.String).gather(values)}
        is_null = None if valid is None or valid.all() else pl.Series(~valid)
        table |= {key: each if is_null is None else each.set(is_null, None) for key, each in own.items()}
    return pl.DataFrame(table).cast({"connection": pl.UInt32})
