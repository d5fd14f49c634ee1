"""Keeps a file that a shell glob put where a command expects its output, as in `ibwire rewrite *.pcap`.

The command cannot see the glob, so it replaces a file only if it wrote that file from the same input, or if the new
file starts with all of the old one's bytes. An extended attribute tells the first, and leaves the content as it is.
"""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from ibwire.capture.reader import is_capture, is_compressed_or_archive
from ibwire.errors import CaptureError

_ATTRIBUTE = "user.ibwire.origin"


class Origin(NamedTuple):
    """What an output is made from: the inputs as the user named them, and whether they are anonymised."""

    inputs: tuple[str, ...]
    is_anonymized: bool = False


def is_named_like_inputs(output: str, inputs: Sequence[str]) -> bool:
    """Return whether a glob such as `*.txt` may have given the output and all the inputs."""
    return {PurePath(name).suffix for name in inputs if name != "-"} == {PurePath(output).suffix}


def is_capture_like_inputs(output: str, inputs: Sequence[str]) -> bool:
    """Return whether the output is a capture that a glob such as `*.pcap` or `*/*` may have given with an input."""
    depths = {len(PurePath(name).parts) for name in inputs if os.path.isfile(name)}  # noqa: PTH113  # pathlib may raise
    is_beside = len(PurePath(output).parts) in depths and os.path.isfile(output)  # noqa: PTH113
    return is_beside and (is_capture(output) or is_compressed_or_archive(output))


def mark_output(path: Path, origin: Origin) -> None:
    """Record a file's origin in an extended attribute, if its file system has those."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, _ATTRIBUTE, _make_mark(path, origin))


def is_earlier_output(path: Path, origin: Origin) -> bool:
    """Return whether a file has this origin, and has not been changed, moved or copied since it was marked.

    An anonymised copy may replace a plain one, but not the reverse: the user may be about to send that file.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            marks = _make_mark(path, origin), _make_mark(path, origin._replace(is_anonymized=False))
            return os.getxattr(path, _ATTRIBUTE) in marks
    return False


def _make_mark(path: Path, origin: Origin) -> bytes:
    from hashlib import blake2b

    status, names = path.stat(), [os.path.realpath(name) for name in (str(path), *origin.inputs)]
    # A hash, because a name may be private, and some archives keep attributes.
    facts = names, origin.is_anonymized, status.st_ino, status.st_size, status.st_mtime_ns
    return blake2b(ascii(facts).encode(), digest_size=16).hexdigest().encode()


def require_same_start(path: Path, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield the chunks, and raise `CaptureError` as soon as they fail to start with all of the file's bytes."""
    with path.open("rb") as old:
        for chunk in chunks:
            if not bytes(chunk).startswith(old.read(len(chunk))):
                break
            yield chunk
        else:
            if not old.read(1):
                return
    raise CaptureError(
        f"{path}: cannot write: this would replace a capture or other file that is not known to be this command's "
        "earlier output. Name another file, or give --overwrite. To read several files, put their glob in quotes"
    )
