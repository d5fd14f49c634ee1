"""`ibwire fuzz`"""

import importlib
import os
import runpy
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from ibwire.cli import kinds, options
from ibwire.cli.console import complain, say, say_json, style_for
from ibwire.cli.reading import captured, source_of
from ibwire.cli.render.fuzz_report import fuzz_json, fuzz_text
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.plugins import loaded_names
from ibwire.errors import Error, TargetError
from ibwire.fuzzing import plans, storage
from ibwire.fuzzing.campaign import Budget, Campaign, Report, drawn
from ibwire.fuzzing.cases import UNMUTATED
from ibwire.fuzzing.function_target import FunctionTarget
from ibwire.fuzzing.generators import CARRIERS, LINK_FAMILIES
from ibwire.fuzzing.mutators import MUTATORS
from ibwire.fuzzing.program_target import ProgramTarget
from ibwire.fuzzing.sequences import SEQUENCE_MUTATORS
from ibwire.fuzzing.targets import Options, Target
from ibwire.headers import Opcode, Service
from ibwire.units import parse_duration

_DEFAULT_CASES = 10_000
_PATH = click.Path(path_type=Path, readable=False)
_TIME = kinds.between(parse_duration, "1ms", "1000000s")
_SECOND = 10**9


def _list_mutators(context: click.Context, option: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        say(f"{name:<21} {each.doc}" for name, each in MUTATORS.items())
        say(["", "With --conversations:", *(f"{name:<21} {each.doc}" for name, each in SEQUENCE_MUTATORS.items())])
        context.exit()


def _narrowing(flag: str, words: Iterable[str], doc: str) -> options.Decorator:
    name = flag.removeprefix("--")
    offer, doc = kinds.offer(lambda: words), f"{doc} Repeat it for more."
    return click.option(flag, f"{name}s", multiple=True, metavar=name.upper(), shell_complete=offer, help=doc)


@click.command()
@options.output("Write the cases to a .pcapng, or to a new directory", is_file=True)
@click.option(
    "--target",
    "function",
    type=kinds.PATH,
    metavar="FILE.py:NAME",
    help="Call this function, or MODULE:NAME, with each case's bytes.",
)
@click.option(
    "--run", "program", metavar="COMMAND", help="Run this for each case, given as the file {} or on standard input."
)
@click.option(
    "--compare", is_flag=True, help="The target gives its fields, as a dict or as JSON; report those that differ."
)
@click.option(
    "--allow",
    "allowed",
    multiple=True,
    metavar="NAME|STATUS",
    help="An exception or exit status that only means no. Repeat it for more.",
)
@click.option(
    "--timeout", type=_TIME, default="1s", metavar="TIME", help="When a case counts as a hang. By default, 1s."
)
@click.option(
    "--seed",
    type=kinds.whole(0),
    metavar="N",
    help="The same seed and options give the same run. By default a new one, which is printed.",
)
@click.option("--cases", type=kinds.whole(1), metavar="N", help=f"Stop after N cases. By default, {_DEFAULT_CASES:,}.")
@click.option("--duration", type=_TIME, metavar="TIME", help="Stop after this long, such as 60s.")
@click.option("--from", "capture", type=options.CAPTURE, metavar="FILE", help="Mutate this capture's packets.")
@click.option("--conversations", is_flag=True, help="A case is a whole conversation: a list of bytes, or a pcap.")
@_narrowing(
    "--link",
    [*LINK_FAMILIES, "flow-control", *CARRIERS],
    "ethernet, infiniband, flow-control, or one such as roce-v2. By default, ethernet.",
)
@_narrowing("--service", Service.__members__, "RC, UC, RD, UD, XRC or CNP.")
@_narrowing("--opcode", Opcode.__members__, "An opcode's name or number.")
@_narrowing("--mutator", [UNMUTATED, *MUTATORS, *SEQUENCE_MUTATORS], "One from --list, or none. By default, all.")
@click.option(
    "--list", is_flag=True, is_eager=True, expose_value=False, callback=_list_mutators, help="List the mutators."
)
@click.option(
    "--failures",
    "folder",
    type=_PATH,
    default="ibwire-failures",
    metavar="DIR",
    help="Where to save failures. By default, ibwire-failures.",
)
@click.option(
    "--replay", type=_PATH, metavar="FILE", help="Give the target a saved failure, a directory of them, or any capture."
)
@options.as_json
@options.udp_ports
@options.colour
def fuzz(**given: Any) -> int:
    """Make packets that are wrong in one way each, behind good lengths and CRCs, and see what they break.

    The exit status is 1 if anything failed. Nothing is sent to a network.

    \b
    Examples:
      ibwire fuzz -o corpus.pcapng --cases 1000 --seed 1
      ibwire fuzz --target my_parser.py:parse --allow ValueError
      ibwire fuzz --run './parser {}' --allow 1 --from trace.pcap --duration 60s
    """
    _check_usage(given)
    report = Report(
        None if given["replay"] else int.from_bytes(os.urandom(4)) if given["seed"] is None else given["seed"]
    )
    seconds = given["duration"] and given["duration"] / _SECOND
    budget = Budget(given["cases"] or (None if seconds else _DEFAULT_CASES), seconds)
    if given["output"]:
        cases = (case for case, _ in drawn(_plan(given), report, budget))
        inputs = [source_of(given["capture"])] if given["capture"] else []
        storage.write_corpus(Path(given["output"]), cases, are_conversations=given["conversations"], inputs=inputs)
        return _show(report, given)
    if not given["replay"]:
        storage.require_writable(given["folder"])
    try:
        with closing(_target(given)) as target:
            campaign = Campaign(target, report, given["timeout"] / _SECOND)
            if given["replay"]:
                campaign.replay(storage.saved_cases(given["replay"], are_conversations=given["conversations"]))
            else:
                campaign.run(_plan(given), budget)
    except (KeyboardInterrupt, Error) as error:
        if report.failures or isinstance(error, KeyboardInterrupt):
            _show(report, given)
        raise
    if report.cases and report.rejected == report.cases:
        complain("warning: the target refused every case; does --link give it the kind of frame that it reads?")
    elif given["compare"] and not report.compared:
        complain("warning: the target gave no fields, so nothing was compared")
    return _show(report, given)


def _check_usage(given: dict[str, Any]) -> None:
    def has(*names: str) -> list[str]:
        return [name for name in names if given[name]]

    if len(has("output", "function", "program")) != 1:
        raise click.UsageError("choose one of -o, --target and --run")
    if given["output"] and has("compare", "allowed", "replay"):
        raise click.UsageError("--compare, --allow and --replay need a target: --target or --run")
    if given["capture"] and has("conversations", "links", "services", "opcodes", "replay"):
        raise click.UsageError("--from takes its packets as they are; narrow them with `ibwire rewrite -Y`")
    if given["conversations"] and has("compare", "opcodes"):
        raise click.UsageError("--compare and --opcode are for single packets, not --conversations")
    if strays := [each for each in given["allowed"] if each.isdigit() != bool(given["program"])]:
        raise click.UsageError(f"--allow {strays[0]}: give --target an exception's name, and --run an exit status")


def _plan(given: dict[str, Any]) -> plans.Plan:
    links, services, mutators = given["links"] or "ethernet", given["services"], given["mutators"]
    if given["capture"]:
        seeds: list[DecodedPacket] = []
        with captured(given["capture"], given["udp_ports"]) as reading:
            seeds += plans.worth_mutating(frame.packet for frame in reading.frames())
        return plans.seeded_plan(seeds, mutators)
    if given["conversations"]:
        return plans.conversation_plan(links, services, mutators)
    return plans.packet_plan(links, services, [_opcode(word) for word in given["opcodes"]], mutators)


def _opcode(word: str) -> int | str:
    try:
        return int(word, 0)
    except ValueError:
        return word.upper()


def _target(given: dict[str, Any]) -> Target:
    settings = Options(given["allowed"], given["compare"], given["conversations"])
    if given["function"]:
        return FunctionTarget(_load(given["function"]), settings)
    try:
        words = shlex.split(given["program"])
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--run") from None
    return ProgramTarget(words or [""], settings)


def _load(name: str) -> Callable[[Any], Any]:
    where, _, attribute = name.rpartition(":")
    if not where:
        raise click.BadParameter("name the function too, as in my_parser.py:parse", param_hint="--target")
    is_file = where.endswith(".py")
    sys.path.insert(0, str(Path(where).parent.absolute() if is_file else Path.cwd()))
    try:
        found = runpy.run_path(where, run_name=Path(where).stem) if is_file else vars(importlib.import_module(where))
    except (Exception, SystemExit) as error:  # it is the user's code, which may raise anything
        raise TargetError(f"cannot load {where}: {type(error).__name__}: {error}") from error
    if not callable(function := found.get(attribute)):
        raise TargetError(f"{where} has no function called {attribute}")
    return function  # type: ignore[no-any-return]


def _show(report: Report, given: dict[str, Any]) -> int:
    replays = [""] * len(report.failures)
    if not given["replay"]:
        paths = (
            storage.save_failure(given["folder"], each, is_conversation=given["conversations"])
            for each in report.failures
        )
        replays = [_replay_command(given, path) for path in paths]
    if given["as_json"]:
        say_json(fuzz_json(report, replays))
    else:
        style = style_for(given["colour"])
        say(fuzz_text(report, replays, style, has_target=not given["output"], compares=given["compare"]))
    return int(bool(report.failures))


def _replay_command(given: dict[str, Any], path: Path) -> str:
    words = ["ibwire", "fuzz", *(word for name in loaded_names() for word in ("--plugin", name))]
    words += ["--target", given["function"]] if given["function"] else ["--run", given["program"]]
    words += [word for each in given["allowed"] for word in ("--allow", each)]
    words += ["--compare"] * given["compare"] + ["--conversations"] * given["conversations"]
    words += ["--timeout", f"{given['timeout'] / _SECOND:.10g}s"] * (given["timeout"] != _SECOND)
    return shlex.join([*words, "--replay", str(path)])
