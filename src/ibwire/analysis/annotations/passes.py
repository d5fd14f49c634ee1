"""Starts the first pass over a capture. It imports the analysis only then, so that plain reading starts quickly."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ibwire.capture.analysis_fields import Analysis, list_analysis_fields
from ibwire.capture.errors import describe_error
from ibwire.capture.file_sets import FileSet, InputFile
from ibwire.capture.recognition import Storage
from ibwire.errors import CaptureError
from ibwire.table.cluster import Cluster

if TYPE_CHECKING:
    from ibwire.analysis.analyze import Outcome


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
        self._lock, self._sizes = threading.Lock(), dict[str, int | None]()
        self._outcome: Outcome | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # A frame can be pickled, and its temporary files cannot.
        return FirstPass, self._arguments

    def run(self) -> Outcome:
        """Analyse the files, unless that has been done."""
        with self._lock:
            self._outcome = self._outcome or self._analyze()
        return self._outcome

    def _analyze(self) -> Outcome:
        from ibwire.analysis.analyze import Analyzer

        self.files.restart(self._arguments[0])
        self._sizes = {each.name: each.size for each in self.files.inputs}
        with Analyzer(self.files, self._link_rate, cluster=self._cluster, fields=self._fields) as analyzer:
            try:
                analyzer.read()
            except CaptureError as error:
                if not any(each.error == str(error) for each in self.files.files):
                    raise
            return analyzer.annotate()

    def find_last_frame(self, source: InputFile) -> int | None:
        has_grown = self._outcome and source.size != self._sizes[source.name]
        return next(each.frames for each in self.files.files if each.name == source.name) if has_grown else None

    def list_values(self, name: str, file: str | None, number: int) -> list[Any]:
        return self.run().annotations.list_values(name, file, number)

    def list_columns(self, name: str, file: str | None, numbers: Any) -> list[Any]:
        return self.run().annotations.list_columns(name, file, numbers)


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
        raise CaptureError(f"{source.name}: cannot copy it for a second pass: {describe_error(error)}") from error
    return source._replace(source=copy)
