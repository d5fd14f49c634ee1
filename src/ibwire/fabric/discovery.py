"""`topology`: reads captures and `ibnetdiscover` files, and builds the fabric that they show."""

import heapq
import io
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from itertools import count, repeat
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from ibwire.capture.errors import describe_error, get_file_name
from ibwire.capture.files import File, FrameReader, open_frame_reader
from ibwire.errors import CaptureError, CaptureWarning, TruncatedCaptureError
from ibwire.fabric import checks
from ibwire.fabric.attributes import AttributeApplier
from ibwire.fabric.fabric import Fabric
from ibwire.fabric.ibnetdiscover import SAMPLE_SIZE, IbnetdiscoverParser, is_ibnetdiscover
from ibwire.fabric.inputs import Input, find_inputs
from ibwire.fabric.mads import Mad
from ibwire.fabric.matcher import MadMatcher
from ibwire.fabric.model import Node
from ibwire.fabric.state import FabricState, Observation

if TYPE_CHECKING:
    from ibwire.fabric.columns import MadColumns

# Every capture has a control character in its first header, and a pipe may not have given all of that yet.
_PLAIN_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1a\x1c-\x1f]{24,}")

Opener = Callable[[File], AbstractContextManager[FrameReader]]


def topology(*sources: File) -> Fabric:
    """Return the fabric that these captures and outputs of `ibnetdiscover` show.

    A source may be a directory or a glob, whose captures are the files of one tap. The texts are the starting point,
    and the captures follow in order of time. A last record cut short gives a `CaptureWarning`, and any other damage to
    a file a `CaptureError`.
    """
    if not sources:
        raise TypeError("topology needs a capture, or what ibnetdiscover printed")
    discovery, messages = Discovery(), list[str]()
    discovery.read(find_inputs(sources, messages.append), open_frame_reader, messages.append)
    for message in messages:
        warnings.warn(message, CaptureWarning, stacklevel=2)
    return discovery.finish()


class Discovery:
    """Builds one fabric from several inputs: call `read`, then `finish`."""

    def __init__(self) -> None:
        self._state = FabricState()
        self._applier = AttributeApplier(self._state)
        self._matchers: list[MadMatcher] = []
        self._origins: set[Node] = set()
        self._order = count()
        # How many frames were read that have a MAD, or may have.
        self.mads = 0

    def read(self, inputs: Iterable[Input], open_capture: Opener, warn: Callable[[str], object]) -> None:
        """Read the `ibnetdiscover` files, then all captures merged by time. `warn` is told of a truncated one."""

        def read_tap(name: str, captures: list[File]) -> Iterator[tuple[Mad, MadMatcher]]:
            # The output of `ibnetdiscover` is read without NumPy.
            from ibwire.fabric import taps

            def read_file(source: File) -> Iterator["MadColumns"]:
                with open_capture(source) as reading:
                    try:
                        for mads in taps.read_capture(reading):
                            self.mads += len(mads)
                            yield mads
                    except TruncatedCaptureError as cut:
                        self._state.log.add("capture.unexamined", [], "mad_truncated_file", file=get_file_name(source))
                        warn(str(cut))

            self._matchers.append(matcher := MadMatcher(self._state, self._applier, name))
            return zip(taps.read_tap(map(read_file, captures)), repeat(matcher))

        with ExitStack() as stack:
            streams = []
            for name, files in inputs:
                captures = []
                for given in files:
                    source, text = _detect_input_type(given, stack)
                    if text:
                        self._read_ibnetdiscover(text, get_file_name(given))
                    else:
                        captures.append(source)
                if captures:
                    streams.append(read_tap(name, captures))
            merged = heapq.merge(*streams, key=lambda each: each[0].latest_ns)
            for order, (mad, matcher) in zip(self._order, merged, strict=False):
                matcher.feed(mad, order)

    def log_early_end(self, *, is_interrupt: bool) -> None:
        """Record that the rest of the input was not read, after an interrupt or else after damage."""
        self._state.log.add("capture.unexamined", [], "mad_interrupted" if is_interrupt else "mad_damaged_file")

    def _read_ibnetdiscover(self, file: BinaryIO, name: str) -> None:
        parser = IbnetdiscoverParser(self._state, name, Observation(next(self._order), object(), None))
        try:
            parser.read(file, _peek(file))
        except OSError as error:
            raise CaptureError(f"{name}: cannot read: {describe_error(error)}") from error
        if parser.origin:
            self._origins.add(parser.origin)

    def finish(self) -> Fabric:
        """Resolve what is still pending, check the fabric, and return it."""
        state = self._state
        for step in (MadMatcher.resolve_known_nodes, MadMatcher.add_unknown_nodes):
            for matcher in self._matchers:
                step(matcher)
        self._applier.finish()
        if local := set().union(*map(MadMatcher.find_local_nodes, self._matchers)) or self._origins:
            for node in state.nodes:
                node.is_local = node in local
        for matcher in self._matchers:
            matcher.log_findings()
        self._applier.drop_outdated_lft_tops()
        state.remove_lost_nodes()
        checks.check_fabric(state)
        return Fabric(state.nodes, checks.find_managers(state), state.log.make_findings())


def _detect_input_type(source: File, stack: ExitStack) -> tuple[File, BinaryIO | None]:
    """Return the source to read a capture from, and the open file if it is `ibnetdiscover` output instead."""
    if isinstance(source, str | os.PathLike):
        try:
            file: BinaryIO = stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
        except (OSError, ValueError):
            return source, None  # The capture reader says why.
    elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        return source, None
    elif hasattr(source, "peek") or source.seekable():
        file = source
    else:
        file = io.BufferedReader(source)  # type: ignore[type-var]
        stack.callback(file.detach)
    try:
        start = _peek(file)
    except (OSError, ValueError, EOFError) as error:
        raise CaptureError(f"{get_file_name(source)}: cannot read: {describe_error(error)}") from error
    if is_ibnetdiscover(start):
        return file, file
    if _PLAIN_TEXT.fullmatch(start):
        raise CaptureError(
            f"{get_file_name(source)}: neither a capture nor ibnetdiscover's default output (without -p or -l)"
        )
    if isinstance(source, str | os.PathLike) and file.seekable():
        file.close()
        return source, None
    return file, None


def _peek(file: BinaryIO) -> bytes:
    """Return the first bytes of a file without consuming them."""
    if hasattr(file, "peek"):
        return bytes(file.peek(SAMPLE_SIZE)[:SAMPLE_SIZE])
    start = file.read(SAMPLE_SIZE)
    file.seek(-len(start), os.SEEK_CUR)
    return start
