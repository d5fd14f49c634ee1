"""Expands the directories and globs that `topology` is given to captures and `ibnetdiscover` files."""

import glob
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ibwire.capture.errors import get_file_name
from ibwire.capture.file_sets import InputFile, describe_unread, find_input_files, list_unread
from ibwire.capture.files import File
from ibwire.fabric.ibnetdiscover import SAMPLE_SIZE, is_ibnetdiscover, parse_date


class Input(NamedTuple):
    """One argument and its files, oldest first. Its captures are from one tap."""

    name: str
    files: list[File]


def find_inputs(sources: Sequence[File], warn: Callable[[str], object]) -> list[Input]:
    """Return the files of each source. `warn` is told of captures in subdirectories, which are not read."""
    inputs, everything = [], list[InputFile]()
    for source in sources:
        name = get_file_name(source)
        if isinstance(source, str | os.PathLike) and _is_directory_or_glob(name):
            found = find_input_files(name, also=lambda path: _find_text_date(path) is not None)
            # The captures are in order already, and stay so.
            inputs.append(
                Input(name, [*sorted((each.name for each in found), key=lambda path: _find_text_date(path) or 0)])
            )
        else:
            found = [InputFile(name, source)]
            inputs.append(Input(name, [source]))
        everything += found
    if unread := list_unread(everything):
        warn(describe_unread(unread))
    return inputs


def _is_directory_or_glob(name: str) -> bool:
    return os.path.isdir(name) or (glob.has_magic(name) and not os.path.lexists(name))  # noqa: PTH112


def _find_text_date(path: str) -> float | None:
    """Return when an `ibnetdiscover` file was made, by its heading or else its mtime. None for any other file."""
    with suppress(OSError), Path(path).open("rb") as file:
        if is_ibnetdiscover(start := file.read(SAMPLE_SIZE)):
            return parse_date(start) or os.fstat(file.fileno()).st_mtime
    return None
