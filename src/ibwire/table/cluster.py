"""The options that choose between this process and workers. Only `scheduler` imports Dask, an optional extra."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ibwire.errors import missing_extra

if TYPE_CHECKING:
    from ibwire.table.workers import Workers


@dataclass(frozen=True)
class Cluster:
    """Where the work runs: in this process by default, in `jobs` local processes, or on a Dask `scheduler`."""

    # Processes to start on this machine; or the address of a scheduler whose workers see the same files.
    jobs: int | None = None
    scheduler: str | None = None
    # Where temporary files go. By default, TMPDIR.
    scratch: str | os.PathLike[str] | None = None
    connect_seconds: float = 10

    def __post_init__(self) -> None:
        if self.jobs is not None and self.scheduler:
            raise ValueError("give jobs or scheduler, not both")
        if self.jobs is not None and self.jobs < 1:
            raise ValueError(f"jobs must be 1 or more, not {self.jobs}")

    @property
    def uses_workers(self) -> bool:
        return bool(self.scheduler) or (self.jobs or 1) > 1

    def start(self) -> AbstractContextManager[Workers]:
        """Return a context manager that starts or connects to the workers, and releases them on exit."""
        if not self.scheduler:
            from ibwire.table.pool import start_pool

            return start_pool(self.jobs or 1, self.scratch)
        try:
            from ibwire.table.scheduler import connect
        except ModuleNotFoundError as error:
            raise missing_extra("cluster", "--scheduler") from error
        return connect(self.scheduler, self.scratch, self.connect_seconds)
