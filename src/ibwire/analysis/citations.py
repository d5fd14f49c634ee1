"""Gives each frame in a report its file, and the number that it has there."""

import re
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeVar

from ibwire.capture.file_sets import FileSet
from ibwire.findings import Finding

T = TypeVar("T")
F = TypeVar("F", bound=Finding)

_MENTION = re.compile(r"(?<=\bframe )\d+\b")


def cited(thing: T, files: FileSet) -> T:
    """For a dataclass with a field such as `files` or `first_file` beside each `frames` or `first_frame`."""
    if not files.files:
        return thing
    changes: dict[str, Any] = {}
    for file_name, frame_name in _pairs(type(thing)):  # type: ignore[arg-type]
        if isinstance(frames := getattr(thing, frame_name), int):
            changes[file_name], changes[frame_name] = files.place(frames)
        elif frames:
            changes[file_name], changes[frame_name] = zip(*map(files.place, frames), strict=True)
    if isinstance(thing, Finding) and len(files.inputs) > 1:
        changes["message"] = _reworded(thing.message, files)
    return replace(thing, **changes)  # type: ignore[type-var]


def _reworded(message: str, files: FileSet) -> str:
    """Messages are written for one file, from one tap."""
    if len(files.taps) > 1:
        message = message.replace("passed this point", "passed a tap").replace("this point", "the taps")
    return _MENTION.sub(lambda number: "{1} of {0}".format(*files.place(int(number[0]))), message)


def all_cited(things: Iterable[T], files: FileSet) -> tuple[T, ...]:
    return tuple(cited(each, files) for each in things)


def each_once(findings: Iterable[F]) -> list[F]:
    """What several taps saw differs only in its frames."""
    by_words: dict[str, F] = {}
    for each in findings:
        by_words.setdefault(_MENTION.sub("", each.message), each)
    return list(by_words.values())


@cache
def _pairs(cls: Any) -> list[tuple[str, str]]:
    return [
        (each.name, each.name.replace("file", "frame")) for each in fields(cls) if each.name.endswith(("file", "files"))
    ]
