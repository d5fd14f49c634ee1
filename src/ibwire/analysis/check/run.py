"""Runs `check` on files, in this process or on workers."""

from collections.abc import Iterable

from ibwire.analysis.check.batch import classify
from ibwire.analysis.check.checker import Checker
from ibwire.analysis.check.report import CheckReport
from ibwire.capture.file_sets import FileSet
from ibwire.capture.inputs import Sources, inputs_of
from ibwire.table.cluster import Cluster
from ibwire.table.pipeline import in_parallel, tables
from ibwire.table.table import Table


def check(
    source: Sources, *, udp_ports: Iterable[int] = (), jobs: int | None = None, scheduler: str | None = None
) -> CheckReport:
    """Return what `ibwire check` prints, as objects. `source` may be several files, a directory or a glob.

    `jobs` processes share the files out, or the workers of the Dask `scheduler` at that address do.
    """
    checker, files = Checker(), FileSet(inputs_of(source), udp_ports)
    check_files(checker, files, Cluster(jobs, scheduler))
    return checker.report(files)


def check_files(checker: Checker, files: FileSet, cluster: Cluster) -> None:
    """Give the checker every frame. After an exception, it has those that came before."""
    if not cluster.is_used:
        for classified in in_parallel(classify, files.through(tables)):
            checker.add(classified)
        return
    with cluster.running() as workers:
        for _, part in workers.through(workers.count(files), check_tables):
            checker.merge(part)


def check_tables(source: Iterable[Table]) -> Checker:
    """Return a new checker that has been given these tables, on one thread."""
    checker = Checker()
    for table in source:
        checker.add(classify(table))
    return checker
