"""Runs the analyses of this package for `analyze`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ibwire.analysis.series import Series
from ibwire.analysis.storage.findings import Detector, detect_refused_logins
from ibwire.analysis.storage.report import StorageQueue
from ibwire.analysis.storage.rows import RowMaker
from ibwire.analysis.storage.summary import Summary
from ibwire.findings import Detection
from ibwire.table.columns import Bools


class StorageResults(NamedTuple):
    """What storage adds to a report."""

    # By direction.
    is_storage: Bools
    # The facts of the I/O that a fatal NAK hit, for the directions that got one.
    refused: Mapping[int, Mapping[str, Any]]
    queues: tuple[StorageQueue, ...] = ()
    detections: tuple[Detection, ...] = ()
    latency: tuple[Series, ...] = ()
    depth: tuple[Series, ...] = ()


def diagnose_storage(maker: RowMaker, *, has_numbers: bool) -> StorageResults:
    summary, detector = Summary(maker), Detector(maker, has_numbers=has_numbers)
    for rows in maker.ios:
        summary.add(rows)
        detector.add(rows)
    charts = summary.latency.list_series("longest"), summary.depth.list_series("deepest")
    detections = *detect_refused_logins(maker.ios.refusals, maker.addresses), *detector.detect()
    return StorageResults(maker.ios.is_storage.repeat(2), detector.refused, summary.list_queues(), detections, *charts)
