"""Turns the numbers that frames have in a whole capture into a file's name and a number in that file."""

from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar

from ibwire.capture.file_sets import FileSet
from ibwire.findings.catalogue import Formatter

T = TypeVar("T")


def make_formatter(files: FileSet, unrepeatable: tuple[str, ...] = ()) -> Formatter:
    """Return a formatter of findings that names the frames of these files."""
    locate = files.locate_frame if files.files else None
    return Formatter(locate, len(files.inputs) > 1, len(files.taps) > 1, unrepeatable)


def resolve_frames(record: T, files: FileSet) -> T:
    """Return a copy of a dataclass in which each frame has its file, and its number in that file.

    Beside each field such as `frames` or `first_frame`, the dataclass must have one named `files` or `first_file`.
    """
    if not files.files:
        return record
    changes: dict[str, Any] = {}
    for file_field, frame_field in _list_field_pairs(type(record)):  # type: ignore[arg-type]
        if isinstance(frames := getattr(record, frame_field), int):
            changes[file_field], changes[frame_field] = files.locate_frame(frames)
        elif frames:
            changes[file_field], changes[frame_field] = zip(*map(files.locate_frame, frames), strict=True)
    return replace(record, **changes)  # type: ignore[type-var]


@cache
def _list_field_pairs(cls: Any) -> list[tuple[str, str]]:
    names = (each.name for each in fields(cls))
    return [(name, name.replace("file", "frame")) for name in names if name.endswith(("file", "files"))]
