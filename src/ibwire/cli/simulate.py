"""`ibwire simulate`"""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

from ibwire.capture import atomic_output
from ibwire.cli import kinds, options
from ibwire.cli.console import say, say_json, standard_output, style_for
from ibwire.cli.group import LateGroup
from ibwire.cli.progress import progress_bar
from ibwire.cli.render.simulation import Run, simulation_json, simulation_text
from ibwire.sim.scenarios import SCENARIOS
from ibwire.sim.settings import Settings, flag_of

_output = options.output("Write what the tap saw, such as out.pcapng")
_jobs = click.option(
    "--jobs", type=kinds.whole(1, 256), metavar="N", help="Work in N processes. By default, one for each core."
)

Progress = Callable[[float], object]
_BAR_STEPS = 1000


class _Scenarios(LateGroup):
    """Some scenarios declare headers when they are imported."""

    noun = "scenario"

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*SCENARIOS, "compare"]

    def load(self, name: str) -> click.Command:
        module = importlib.import_module(f"ibwire.sim.scenarios.{name}")
        if name in SCENARIOS:
            return _command(name, module, _run_scenario, _output)
        return _command(name, module, _run_comparison, _jobs)

    def summary(self, name: str) -> str:
        return self.load(name).get_short_help_str(limit=120)


@click.group(cls=_Scenarios, subcommand_metavar="SCENARIO [OPTIONS]")
def simulate() -> None:
    """Model what is hard to capture, and write what a tap would have seen.

    These are small reference models, for learning and for testing tools. Each scenario has its own --help.

    \b
    Examples:
      ibwire simulate credits -o out.pcapng
      ibwire simulate pfc --headroom 8KB --html pfc.html
      ibwire simulate compare
    """


def _command(name: str, module: Any, work: Callable[..., Run], own_option: Callable[[Any], Any]) -> click.Command:
    """Each field of the module's `Settings` becomes an option."""
    fields = dataclasses.fields(module.Settings)

    @click.command(name, help=inspect.getdoc(module.Settings), params=[_option(field) for field in fields])
    @own_option
    @options.as_json
    @options.page
    @options.colour
    def command(as_json: bool, page: str | None, colour: str, **given: Any) -> None:
        settings = module.Settings(**{field.name: given.pop(field.name) for field in fields})
        capture = given.get("output")
        if capture == "-" and as_json:
            raise click.UsageError("-o - needs standard output to itself, so it does not go with --json")
        if page and capture and Path(page).resolve() == Path(capture).resolve():
            raise click.UsageError(f"-o and --html both name {page}")
        # Opened first, so that a path which cannot be written is refused before the run.
        with atomic_output(page) if page else nullcontext() as output:
            with _progress(name) as on_progress:
                done = work(name, module, settings, on_progress, **given)
            if output:
                from ibwire.cli.render.html.simulation import simulation_page

                output.write(simulation_page(done).encode(errors="replace"))
        if as_json:
            say_json(simulation_json(done))
        elif capture != "-":
            say(simulation_text(done, style_for(colour)))

    return command


def _option(field: dataclasses.Field[Any]) -> click.Option:
    kind, default, doc, repeats = (field.metadata[key] for key in ("kind", "default", "doc", "repeats"))

    def or_default(context: click.Context, option: click.Parameter, given: Any) -> Any:
        return field.default if given is None or (repeats and not given) else given

    return click.Option(
        [flag_of(field.name), field.name],
        type=kinds.Parsed(kind.parse),
        metavar=kind.metavar,
        multiple=repeats,
        callback=or_default,
        shell_complete=kinds.offer(lambda: kind.choices),
        help=doc if default is None else f"{doc} By default, {default}.",
    )


def _run_scenario(name: str, module: Any, settings: Settings, on_progress: Progress, output: str | None) -> Run:
    from ibwire.sim.running import run

    model = module.Model(settings)
    if output == "-":
        frames = run(model, standard_output("a capture"), format="pcapng", on_progress=on_progress)
    else:
        frames = run(model, output, on_progress=on_progress)
    return Run(name, settings, model.outcome(), model.simulation.events, model.simulation.counts, output, frames)


def _run_comparison(name: str, module: Any, settings: Settings, on_progress: Progress, jobs: int | None) -> Run:
    return Run(name, settings, module.compare(settings, jobs, on_progress))


@contextmanager
def _progress(label: str) -> Iterator[Progress]:
    with progress_bar(label, _BAR_STEPS) as draw:
        draw(0)
        yield lambda share: draw(round(share * _BAR_STEPS))
