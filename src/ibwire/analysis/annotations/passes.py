"""Starts the first pass over a capture. It imports the analysis only then, so that plain reading starts quickly."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibwire.capture.analysis_fields import Analysis, list_analysis_fields
from ibwire.capture.errors import describe_error, describe_temporary_file
from ibwire.capture.file_sets import FileSet, InputFile
from ibwire.capture.recognition import Storage
from ibwire.errors import CaptureError
from ibwire.style import to_valid_text
from ibwire.table.cluster import Cluster

if TYPE_CHECKING:
    from ibwire.analysis.analyze import Outcome
    from ibwire.findings import Diagnosis


class FirstPass(Analysis):
    """The analysis of some files, which runs when a field is first needed.

    It keeps only what the `fields` take, by default all. `link_rate` is in bits a second.
    """

    def __init__(
        self,
        inputs: Sequence[InputFile],
        udp_ports: Iterable[int] = (),
        fields: Collection[str] | None = None,
        cluster: Cluster | None = None,
        link_rate: int | None = None,
        storage: Storage = None,
    ) -> None:
        # The second pass meets any damage again, and reports it.
        self.files = FileSet(inputs, udp_ports, on_damage=lambda error: None, storage=storage)
        self._arguments = inputs, self.files.udp_ports, fields, None, None, storage
        self._fields, self._cluster, self._link_rate = fields or list_analysis_fields(), cluster or Cluster(), link_rate
        self._lock, self._outcomes = threading.Lock(), list["Outcome"]()
        # By file: its tap's fields, its size before it was read, and its frames.
        self._read: dict[str | None, tuple[Analysis, int | None, int]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A frame can be pickled, and its temporary files cannot.
        return FirstPass, self._arguments

    def run(self) -> list[Outcome]:
        """Analyse the files, unless that has been done. If they are of several taps, each has its own outcome."""
        with self._lock:
            self._outcomes = self._outcomes or self._analyze(self._arguments[0])
            self.needs_recognition = any(each.has_recognized for each in self._outcomes)
        return self._outcomes

    def _analyze(self, inputs: Sequence[InputFile]) -> list[Outcome]:
        from ibwire.analysis.analyze import Analyzer

        self.files.restart(inputs)
        sizes, by_tap = [each.size for each in inputs], None
        with Analyzer(self.files, self._link_rate, cluster=self._cluster, fields=self._fields) as analyzer:
            try:
                by_tap = analyzer.read_once()
            except CaptureError as error:
                if not any(each.error == str(error) for each in self.files.files):
                    raise
            if not by_tap:
                outcome = analyzer.annotate()
                for file, size in zip(self.files.files, sizes, strict=True):
                    self._read[to_valid_text(file.name)] = outcome.annotations, size, file.frames
                return [outcome]
        taps = ([each._replace(tap=None) for each in own] for _, own in groupby(by_tap, attrgetter("tap")))
        return [outcome for own in taps for outcome in self._analyze(own)]

    def list_findings(self) -> list[Diagnosis]:
        return [finding for each in self.run() for finding in each.findings]

    def find_last_frame(self, source: InputFile) -> int | None:
        _, size, frames = self._read.get(to_valid_text(source.name), (None, source.size, None))
        return None if size == source.size else frames

    def _get_annotations(self, file: str | None) -> Analysis:
        self.run()
        return self._read[file][0]

    def list_values(self, name: str, file: str | None, number: int) -> list[Any]:
        return self._get_annotations(file).list_values(name, file, number)

    def list_columns(self, name: str, file: str | None, numbers: Any) -> list[Any]:
        return self._get_annotations(file).list_columns(name, file, numbers)


class _Copy(os.PathLike[str]):
    """A temporary file, which lasts as long as this object."""

    def __init__(self, scratch: str | os.PathLike[str] | None) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="ibwire-", dir=scratch)
        os.close(descriptor)
        weakref.finalize(self, os.unlink, self._path)

    def __fspath__(self) -> str:
        return self._path


def copy_to_disk(source: InputFile, scratch: str | os.PathLike[str] | None = None) -> InputFile:
    """Return an input that can be read twice: a file as it is, and a pipe as a copy. Ctrl-C ends the pipe."""
    if source.is_on_disk:
        return source
    stream: Any = source.source
    try:
        copy = _Copy(scratch)
        with (
            nullcontext(stream) if hasattr(stream, "read") else Path(stream).open("rb") as pipe,
            Path(copy).open("wb") as file,
            suppress(KeyboardInterrupt),
        ):
            # `read` would lose what it holds at Ctrl-C.
            file.writelines(iter(lambda: getattr(pipe, "read1", pipe.read)(1 << 20), b""))
    except OSError as error:
        place, cause = describe_temporary_file(scratch), describe_error(error)
        raise CaptureError(f"{source.name}: cannot copy it to {place} for a second pass: {cause}") from error
    return source._replace(source=copy)
