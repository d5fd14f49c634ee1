"""From what a user names, be it files, directories or globs, to capture files in order of time."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from ibwire.capture import read_records
from ibwire.capture.files import File
from ibwire.capture.messages import name_of, reason
from ibwire.capture.reader import CAPTURE_NAME, is_capture
from ibwire.errors import CaptureError
from ibwire.units import counted

Sources = File | Iterable[str | os.PathLike[str]]

_MAX_SEARCHED = 10_000  # files in subdirectories that are looked at, to say which captures were not read
_NO_TIME = float("inf")


class Input(NamedTuple):
    # As the user would know it.
    name: str
    # A path is absolute, since it may be opened later or elsewhere.
    source: File
    tap: str | None = None
    # Captures in the subdirectories of what was named with it. They may be from other taps, so they are not read.
    nearby: tuple[str, ...] = ()

    @property
    def is_on_disk(self) -> bool:
        """It can be read twice, and by another process."""
        return isinstance(self.source, Path) and not (self.source.exists() and not self.source.is_file())


def inputs_of(sources: Sources, tap: str | None = None) -> list[Input]:
    """The files of one tap. One that is named twice is taken once."""
    if hasattr(sources, "read"):
        return [Input(name_of(sources), sources, tap)]  # type: ignore[arg-type]
    named = list(sources) if isinstance(sources, Iterable) and not isinstance(sources, str | bytes) else [sources]
    if strays := [type(each).__name__ for each in named if not isinstance(each, str | os.PathLike)]:
        raise TypeError(f"a capture is a path, several paths, or one binary file such as io.BytesIO, not {strays[0]}")
    paths = [path for each in reversed(named) for path in _expanded(os.fsdecode(each))]
    folders = dict.fromkeys(filter(os.path.isdir, paths))
    by_path = {_identity(name): name for name in paths if name not in folders}
    found = [Input(name, Path(name).absolute(), tap) for name in sorted(by_path.values(), key=_natural)]
    if not found:
        raise CaptureError("no capture was named")
    found[0] = found[0]._replace(nearby=tuple(_find_captures_below(folders)))
    if len(found) == 1:
        return found
    if pipes := [each.name for each in found if not each.is_on_disk]:
        raise CaptureError(f"{pipes[0]}: several files are put in order of time, and a pipe cannot be read for that")
    return _in_order_of_time(found)


def inputs_of_taps(taps: Mapping[str, Sources]) -> list[Input]:
    """One tap after another."""
    found = [each for tap, sources in taps.items() for each in inputs_of(sources, tap)]
    seen: dict[str, Input] = {}
    for each in filter(lambda each: isinstance(each.source, Path), found):
        if (other := seen.setdefault(_identity(each.name), each)) is not each:
            raise CaptureError(f"{each.name}: it is named for both tap {other.tap} and tap {each.tap}")
    return found


def list_unread(inputs: Sequence[Input]) -> list[str]:
    """Return the captures in subdirectories that none of these inputs is."""
    nearby = {_identity(name): name for each in inputs for name in each.nearby}
    read = {_identity(each.name) for each in inputs} if nearby else set()
    return sorted(name for path, name in nearby.items() if path not in read)


def describe_unread(names: Sequence[str]) -> str:
    return f"skipped {counted(len(names), 'capture')} in subdirectories, such as {names[0]}"


def _identity(name: str) -> str:
    with suppress(ValueError):  # the name has a NUL, which opening it will report
        return os.path.realpath(name)
    return name


def _expanded(name: str) -> Iterator[str]:
    """Yield the files that a name stands for, and the subdirectories beside them. A name may look like a pattern."""
    if os.path.isdir(name):  # noqa: PTH112  # pathlib raises for a name that is too long
        yield from _captures_in(name)
    elif os.path.lexists(name) or not glob.has_magic(name):
        yield name
    elif matches := glob.glob(name, recursive=True):  # noqa: PTH207
        if any(map(os.path.isfile, matches)):
            yield from (each for each in matches if os.path.isfile(each) or os.path.isdir(each))  # noqa: PTH112, PTH113
        else:
            yield from (each for folder in matches for each in _expanded(folder))
    else:
        raise CaptureError(f"{name}: no file matches this pattern")


def _captures_in(folder: str) -> list[str]:
    """Notes and logs may lie beside them. What is named like a capture is taken even so, for its damage to be told."""
    try:
        paths = [path for path in Path(folder).iterdir() if not path.name.startswith(".")]
        files, folders = [str(path) for path in paths if path.is_file()], [str(path) for path in paths if path.is_dir()]
    except OSError as error:
        raise CaptureError(f"{folder}: cannot read: {reason(error)}") from error
    if captures := [name for name in files if CAPTURE_NAME.search(name) or is_capture(name)]:
        return captures + folders
    if below := next(_find_captures_below(folders), None):
        raise CaptureError(
            f"{folder}: its captures are in subdirectories, which are not read: name one, such as {Path(below).parent}"
        )
    raise CaptureError(f"{folder}: there is no capture in this directory")


def _find_captures_below(folders: Iterable[str]) -> Iterator[str]:
    names = (name for folder in folders for name in glob.iglob(f"{glob.escape(folder)}/**", recursive=True))  # noqa: PTH207
    return filter(is_capture, filter(os.path.isfile, islice(names, _MAX_SEARCHED)))


def _natural(name: str) -> list[str | int]:
    """trace9 comes before trace10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]{1,18})", name))]


def _in_order_of_time(files: list[Input]) -> list[Input]:
    """By their first frames. A ring reuses its names, so those decide only what the times cannot."""
    starts = {each: next(_times(each), _NO_TIME) for each in files}
    ordered = []
    for start, together in groupby(sorted(files, key=starts.__getitem__), starts.__getitem__):
        # With a coarse clock, a short file may begin and end in the tick in which the next begins.
        tied = list(together)
        ordered += sorted(tied, key=lambda each: any(time > start for time in _times(each))) if tied[1:] else tied
    return ordered


def _times(file: Input) -> Iterator[float]:
    """Damage is reported when the file is read in earnest."""
    with suppress(CaptureError):
        yield from (record.time_ns for record in read_records(file.source) if record.time_ns is not None)
