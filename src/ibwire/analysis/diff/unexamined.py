"""What in two captures could not be compared, and why."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ibwire.analysis.diff.capture import IndexedCapture
from ibwire.units import counted

Cause = Literal["empty", "filter", "unknown_link", "snaplen", "truncated_file", "interrupted"]


class Unexamined(NamedTuple):
    """Input that was not compared, or not field by field."""

    cause: Cause
    # "a", "b", or None for both.
    capture: str | None
    # None if it is not known how many.
    frames: int | None
    message: str


INTERRUPTED = Unexamined("interrupted", None, None, "the command was interrupted")


def find_unexamined(letter: str, capture: IndexedCapture, frames_read: int, *, truncated: bool) -> Iterator[Unexamined]:
    """Yield what limits the comparison of capture "a" or "b", of which `frames_read` reached the filter."""
    name = letter.upper()
    if truncated:
        yield Unexamined("truncated_file", letter, None, f"{name} ends in the middle of a record")
    elif not frames_read:
        yield Unexamined("empty", letter, 0, f"{name} is empty")
    if frames_read and not capture:
        message = f"the filter matched nothing in {name}'s {counted(frames_read, 'frame')}"
        yield Unexamined("filter", letter, frames_read, message)
    if count := capture.unknown_link_frames:
        message = f"an unknown link type left {counted(count, 'frame')} of {name} undecoded"
        yield Unexamined("unknown_link", letter, count, message)
    if count := capture.cut_frames:
        yield Unexamined("snaplen", letter, count, f"the snap length cut {counted(count, 'frame')} of {name}")
