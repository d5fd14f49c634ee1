"""What the commands that record a guest share."""

import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import click

import ibwire
from lab.guest import LabError, build

Run = TypeVar("Run")

cache_option = click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path.home() / ".cache" / "ibwire-lab",
    help="Where the guest is built.",
    show_default=True,
)


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn what may go wrong with a guest or a recording into a message."""
    try:
        yield
    except (LabError, OSError, subprocess.CalledProcessError, ibwire.Error) as error:
        raise click.ClickException(str(error)) from None


def save_capture(path: str | Path, frames: Iterable[tuple[int, ibwire.Packet] | ibwire.Frame]) -> None:
    click.echo(f"{ibwire.write(path, frames)} packets in {path}")


def make_record_command(
    runs: Mapping[str, Run], record: Callable[[Run, Path, Path], None], installer: Path, prefix: str, doc: str | None
) -> click.Command:
    """Return a command that builds the guest, and calls `record` with each run, the cache and the stem of its files."""

    @click.command(help=doc)
    @click.argument("out", type=click.Path(exists=True, file_okay=False, path_type=Path))
    @click.argument("names", nargs=-1, type=click.Choice(list(runs)))
    @cache_option
    def main(out: Path, names: tuple[str, ...], cache: Path) -> None:
        with reporting_errors():
            build(cache, installer)
            for name in names or runs:
                record(runs[name], cache, out / f"{prefix}-{name}")

    return main
