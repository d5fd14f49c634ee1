"""The simplest choices that still give a failure."""

from collections.abc import Callable

Record = dict[str, int]
# Tries a record. If the failure stays, it gives the choices that were really used.
Attempt = Callable[[Record], Record | None]

_SMALL = 24


def shrink(record: Record, attempt: Attempt) -> Record:
    while True:
        before = record
        record = _lowered(_forgotten(record, attempt), attempt)
        if record == before:
            return record


def _forgotten(record: Record, attempt: Attempt) -> Record:
    """Half of the choices at a time, then a quarter, and so on."""
    size = len(record)
    while size:
        labels = list(record)
        for start in range(0, len(labels), size):
            kept = {label: value for label, value in record.items() if label not in labels[start : start + size]}
            if kept != record and (simpler := attempt(kept)) is not None:
                record = simpler
        size //= 2
    return record


def _lowered(record: Record, attempt: Attempt) -> Record:
    for label in list(record):
        # A failure seldom grows steadily with an index, so the small ones are each tried. Then it is halving.
        low = 0
        while low < (high := record.get(label, 0)):
            value = low if low < _SMALL else (low + high) // 2
            if (simpler := attempt(record | {label: value})) is not None and simpler.get(label, 0) < high:
                record = simpler
            else:
                low = value + 1
    return record
