"""Runs the fuzz targets, and prints a line for each. README.md says what they promise."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

import sanitizer
from targets import TARGETS

# An input that takes longer, or more, is a failure.
_SECONDS_AN_INPUT = 60
_MEGABYTES = 2048
_ROW = "{:<12}{:>8}{:>12}{:>7}{:>8}  {}"


class Outcome(NamedTuple):
    name: str
    log: Path
    has_failed: bool

    def row(self) -> str:
        log = self.log.read_text(errors="replace")
        patterns = (r"runs in (\d+) second", r"number_of_executed_units: (\d+)", r" cov: (\d+)", r" corp: (\d+)")
        figures = [f"{int(found[-1]):,}" if (found := re.findall(pattern, log)) else "-" for pattern in patterns]
        return _ROW.format(self.name, *figures, f"FAILED: see {self.log}" if self.has_failed else "ok")


def fuzz(
    name: str, directory: Path, seconds: int, mutations: int | None, seed: int, *, blind: bool, sanitize: bool
) -> Outcome:
    directory.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {"PYTHONHASHSEED": str(seed), "PYTHONOPTIMIZE": ""}  # the promises are asserts
    if modules := sanitizer.list_compiled() if sanitize else TARGETS[name].sanitized:
        environment |= sanitizer.build(directory, modules)
    flags = [f"-timeout={_SECONDS_AN_INPUT}", f"-rss_limit_mb={_MEGABYTES}", "-print_final_stats=1"]
    if not mutations:
        flags.append(f"-max_total_time={seconds}")
    worker = [sys.executable, str(Path(__file__).with_name("worker.py"))]
    command = [*worker, name, str(directory), str(seed), str(mutations or 0), str(int(not blind)), *flags]
    with (directory / "log").open("wb") as log:
        done = subprocess.run(command, stdout=log, stderr=log, env=environment)
    return Outcome(name, directory / "log", done.returncode != 0)


@click.command(context_settings={"show_default": True})
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--seconds", type=click.IntRange(1), default=60, help="How long each target runs.")
@click.option("--mutations", type=click.IntRange(1), help="In place of a time: how many inputs follow the corpus.")
@click.option("--seed", type=click.IntRange(1, 2**31 - 1), default=1, help="Of the first inputs and the mutations.")
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count() or 1, help="How many targets run at once.")
@click.option("--work", type=Path, help="Where corpora, logs and failures are kept; by default, a new directory.")
@click.option("--blind", is_flag=True, help="Start quickly, with no coverage of ibwire to guide the mutations.")
@click.option("--sanitize", is_flag=True, help="Build all the compiled modules with the sanitizers, in some minutes.")
def main(
    names: tuple[str, ...],
    seconds: int,
    mutations: int | None,
    seed: int,
    jobs: int,
    work: Path | None,
    blind: bool,
    sanitize: bool,
) -> None:
    """Fuzz the named targets, or all. Exits 1 if any breaks its promise."""
    root = work or Path(tempfile.mkdtemp(prefix="ibwire-fuzz-"))
    click.echo(f"Working in {root}", err=True)
    click.echo(_ROW.format("target", "seconds", "executions", "edges", "corpus", "result"))
    has_failed = False
    chosen = dict.fromkeys(names or TARGETS)
    with ThreadPoolExecutor(jobs) as pool:
        run = partial(fuzz, seconds=seconds, mutations=mutations, seed=seed, blind=blind, sanitize=sanitize)
        for outcome in pool.map(lambda name: run(name, root / name), chosen):
            click.echo(outcome.row())
            has_failed |= outcome.has_failed
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
