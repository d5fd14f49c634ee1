"""Output files that appear whole or not at all."""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, BinaryIO

from ibwire.capture.messages import name_of, reason
from ibwire.capture.reader import CAPTURE_NAME, is_capture, is_packed
from ibwire.errors import CaptureError

Inputs = Iterable[str | os.PathLike[str] | IO[bytes]]


@contextmanager
def atomic_output(
    path: str | os.PathLike[str], *, inputs: Inputs = (), writes_capture: bool = False
) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` once the block has ended without an exception.

    A device, a FIFO or an open descriptor such as /dev/stdout is written directly.
    Raises `CaptureError` if `path` is one of `inputs` (paths or open files) by any name; if it is a capture
    and something else is being written; and in place of any `OSError`, which becomes its `__cause__`.
    """
    with reporting_failure(path), _output(Path(path), inputs, writes_capture) as file:
        yield file


def refuse_to_replace_capture(path: str | os.PathLike[str]) -> None:
    """Raise `CaptureError` if a capture is at `path`, as when a shell's glob has put one after `--html`.

    The name counts too, for a capture that is damaged at its start, unreadable, or only just begun.
    """
    name = os.fspath(path)
    if not os.path.isfile(name):  # noqa: PTH113  # pathlib raises for a name that is too long
        return
    if CAPTURE_NAME.search(os.path.realpath(name)) or is_capture(name):
        raise CaptureError(f"{name}: cannot write: this would replace a capture. Name another file for the output")
    if is_packed(name):
        raise CaptureError(f"{name}: cannot write: this would replace a capture or an archive. Name another file")


@contextmanager
def reporting_failure(target: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CaptureError(f"{name_of(target)}: cannot write: {reason(error)}") from error


def _output(path: Path, inputs: Inputs, writes_capture: bool) -> AbstractContextManager[BinaryIO]:
    try:
        existing = path.stat()
    except FileNotFoundError:
        return _replacing(path.resolve(), mode=None)
    is_regular = stat.S_ISREG(existing.st_mode)
    if is_regular:
        _refuse_an_input(path, existing, inputs)
    if not writes_capture:
        refuse_to_replace_capture(path)
    if (descriptor := _descriptor_behind(path)) is not None:
        # Opening it afresh would empty a file that the shell opened with `>>`.
        return os.fdopen(descriptor, "wb", closefd=False)
    return _replacing(path.resolve(), mode=existing.st_mode & 0o777) if is_regular else path.open("wb")


def _refuse_an_input(path: Path, existing: os.stat_result, inputs: Inputs) -> None:
    for source in inputs:
        with suppress(OSError):  # what is not on disk cannot be overwritten
            status = Path(source).stat() if isinstance(source, str | os.PathLike) else os.fstat(source.fileno())
            if os.path.samestat(existing, status):
                raise CaptureError(f"{path}: cannot write: it is also the input, {name_of(source)}")


def _descriptor_behind(path: Path) -> int | None:
    """1 for /dev/stdout, N for /dev/fd/N. The path exists, so its links do not loop."""
    descriptors = Path("/dev/fd").resolve()
    while not (path.name.isdigit() and path.parent.resolve() == descriptors):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


@contextmanager
def _replacing(path: Path, mode: int | None) -> Iterator[BinaryIO]:
    temporary = path.with_name(f".ibwire-{os.urandom(8).hex()}.part")
    try:
        with temporary.open("xb") as file:
            if mode is not None:
                temporary.chmod(mode)  # a private file stays private
            yield file
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
