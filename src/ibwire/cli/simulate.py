"""`ibwire simulate`: a subcommand for each scenario, with options generated from its settings."""

import dataclasses
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import click

from ibwire.capture.writer import atomic_output
from ibwire.cli import options
from ibwire.cli.console import get_binary_stdout, make_style, print_json, print_lines, progress_bar
from ibwire.cli.options import LazyGroup
from ibwire.cli.render.simulation import SimulationRun, format_simulation, simulation_to_json
from ibwire.sim.scenarios import SCENARIOS
from ibwire.sim.settings import Settings, format_flag

_output_option = options.output("Write what the tap saw, such as out.pcapng")
_jobs_option = click.option(
    "--jobs",
    type=options.make_int_type(1, 256),
    metavar="N",
    help="Work in N processes. By default, one for each core.",
)

OnProgress = Callable[[float], object]
_BAR_STEPS = 1000


class _ScenarioGroup(LazyGroup):
    """Imports a scenario only when it is needed, because importing some of them declares headers."""

    noun = "scenario"

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*SCENARIOS, "compare"]

    def load(self, name: str) -> click.Command:
        module = importlib.import_module(f"ibwire.sim.scenarios.{name}")
        if name in SCENARIOS:
            return _build_command(name, module, _run_scenario, _output_option)
        return _build_command(name, module, _run_comparison, _jobs_option)

    def summary(self, name: str) -> str:
        return self.load(name).get_short_help_str(limit=120)


@click.group(cls=_ScenarioGroup, subcommand_metavar="SCENARIO [OPTIONS]")
def simulate() -> None:
    """Model what is hard to capture, and write what a tap would have seen.

    These are small reference models, for learning and for testing tools. Each scenario has its own --help.

    \b
    Examples:
      ibwire simulate credits -o out.pcapng
      ibwire simulate pfc --headroom 8KB --html pfc.html
      ibwire simulate compare
    """


def _build_command(
    name: str, module: Any, run_model: Callable[..., SimulationRun], extra_option: Callable[[Any], Any]
) -> click.Command:
    """Return a scenario's command, which has an option for each field of the module's `Settings`."""
    fields = dataclasses.fields(module.Settings)

    @click.command(name, help=inspect.getdoc(module.Settings), params=[_build_option(field) for field in fields])
    @extra_option
    @options.as_json
    @options.html
    @options.color
    def command(as_json: bool, page: str | None, color: str, **values: Any) -> None:
        settings = module.Settings(**{field.name: values.pop(field.name) for field in fields})
        capture = values.get("output")
        if capture == "-" and as_json:
            raise click.UsageError("-o - needs standard output to itself, so it does not go with --json")
        if page and capture and Path(page).resolve() == Path(capture).resolve():
            raise click.UsageError(f"-o and --html both name {page}")
        # Opened first, so that a path which cannot be written is refused before the run.
        with atomic_output(page) if page else nullcontext() as output:
            with _show_progress(name) as on_progress:
                result = run_model(name, module, settings, on_progress, **values)
            if output:
                from ibwire.cli.render.html.simulation import render_simulation_page

                output.write(render_simulation_page(result).encode(errors="replace"))
        if as_json:
            print_json(simulation_to_json(result))
        elif capture != "-":
            print_lines(format_simulation(result, make_style(color)))

    return command


def _build_option(field: dataclasses.Field[Any]) -> click.Option:
    value_type, default, doc, repeats = (field.metadata[key] for key in ("type", "default", "doc", "repeats"))

    def apply_default(context: click.Context, option: click.Parameter, values: Any) -> Any:
        return field.default if values is None or (repeats and not values) else values

    return click.Option(
        [format_flag(field.name), field.name],
        type=options.ParsedType(value_type.parse),
        metavar=value_type.metavar,
        multiple=repeats,
        callback=apply_default,
        shell_complete=options.complete_words(lambda: value_type.choices),
        help=doc if default is None else f"{doc} By default, {default}.",
    )


def _run_scenario(
    name: str, module: Any, settings: Settings, on_progress: OnProgress, output: str | None
) -> SimulationRun:
    from ibwire.sim.runner import run

    model = module.Model(settings)
    if output == "-":
        frames = run(model, get_binary_stdout("a capture"), format="pcapng", on_progress=on_progress)
    else:
        frames = run(model, output, on_progress=on_progress)
    return SimulationRun(
        name, settings, model.build_outcome(), model.simulation.events, model.simulation.counts, output, frames
    )


def _run_comparison(
    name: str, module: Any, settings: Settings, on_progress: OnProgress, jobs: int | None
) -> SimulationRun:
    return SimulationRun(name, settings, module.compare(settings, jobs, on_progress))


@contextmanager
def _show_progress(label: str) -> Iterator[OnProgress]:
    with progress_bar(label, _BAR_STEPS) as draw:
        draw(0)
        yield lambda fraction: draw(round(fraction * _BAR_STEPS))
