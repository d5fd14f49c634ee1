"""What the processes of `--jobs` and the Dask workers of `--scheduler` have in common."""

import os
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from ibwire.capture.errors import describe_temporary_file
from ibwire.capture.file_sets import FileSet
from ibwire.capture.writer import report_write_errors
from ibwire.codec import plugins, registry
from ibwire.errors import CaptureError
from ibwire.table.table import Table

T = TypeVar("T")
Directory = str | os.PathLike[str] | None

POLL_SECONDS = 0.25


class Workers(ABC):
    """Processes among which the reading of a capture is shared out."""

    def __init__(self, scratch_parent: Directory, stack: ExitStack) -> None:
        """`stack` is closed after the workers have been released."""
        self._scratch_parent, self._stack = scratch_parent, stack

    @cached_property
    def scratch(self) -> str:
        """A temporary directory for all the workers. It is removed when they are released."""
        parent = Path(self._scratch_parent or tempfile.gettempdir()).absolute()
        with report_write_errors(describe_temporary_file(parent)):
            folder = tempfile.TemporaryDirectory(prefix="ibwire-", dir=parent, ignore_cleanup_errors=True)
        return self._stack.enter_context(folder)

    def map_files(
        self, files: FileSet, work: Callable[[Iterator[Table]], T], *, numbered: bool = True
    ) -> Iterator[tuple[str | None, T]]:
        """Yield the tap of each part of a capture, and the result of `work` on all of the part's tables, in order.

        The files are summarised, and their damage reported, as by `FileSet.map_files`, which explains `numbered`.
        """
        if pipes := [each.name for each in files.inputs if not each.is_on_disk]:
            raise CaptureError(f"{pipes[0]}: workers read files, and this is a pipe")
        return self._map_files(files, work, numbered=numbered)

    @abstractmethod
    def _map_files(
        self, files: FileSet, work: Callable[[Iterator[Table]], T], *, numbered: bool
    ) -> Iterator[tuple[str | None, T]]: ...


def list_plugins() -> list[str]:
    """Return the plugins that workers must load: the named ones, and importable modules that declare headers."""
    named = [str(Path(name).absolute()) if Path(name).is_file() else name for name in plugins.list_loaded()]
    modules = dict.fromkeys(spec.cls.__module__ for spec in registry.SPECS.values())
    others = (name for name in modules if name != "__main__" and not name.startswith("ibwire.headers"))
    return [*named, *(name for name in others if getattr(sys.modules.get(name), "__spec__", None))]
