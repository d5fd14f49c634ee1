"""Helpers for capture errors, whose messages read "file: frame: cause"."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ibwire.errors import CaptureError


def add_location(error: CaptureError, location: str) -> None:
    """Prefix an error's message with a location, such as a file name or a frame number."""
    error.args = (f"{location}: {error}",)


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Prefix a location to the message of any `CaptureError` raised in the block."""
    try:
        yield
    except CaptureError as error:
        add_location(error, location)
        raise


def get_file_name(file: object) -> str:
    """Return the name of a path or a file object, for use in messages."""
    for stream, label in ((sys.stdin, "standard input"), (sys.stdout, "standard output")):
        if file is getattr(stream, "buffer", stream):
            return label
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else "<stream>"


def describe_temporary_file(folder: str | os.PathLike[str] | None = None, setting: str = "--scratch or TMPDIR") -> str:
    """Return the name of a temporary file for use in messages: where it is, and what puts it elsewhere."""
    from tempfile import gettempdir

    return f"a temporary file in {folder or gettempdir()} ({setting} sets another place)"


def describe_error(error: Exception) -> str:
    """Return an error's message without the errno and the file name."""
    return getattr(error, "strerror", None) or str(error)
