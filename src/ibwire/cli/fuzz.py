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

from ibwire.cli import options
from ibwire.cli.console import make_style, print_json, print_lines, warn
from ibwire.cli.reading import open_with_progress, resolve_source
from ibwire.cli.render.fuzz import format_fuzz_report, fuzz_report_to_json
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.plugins import list_loaded
from ibwire.errors import Error, TargetError
from ibwire.fuzzing import plans, storage
from ibwire.fuzzing.campaign import Budget, Campaign, Report, generate_cases
from ibwire.fuzzing.cases import UNMUTATED, Case
from ibwire.fuzzing.conversation import CONVERSATION_MUTATORS
from ibwire.fuzzing.device import USUAL_MTU, Device
from ibwire.fuzzing.generators import ENCAPSULATIONS, LINK_FAMILIES
from ibwire.fuzzing.memory import Region
from ibwire.fuzzing.mutators import MUTATORS
from ibwire.fuzzing.targets import FunctionTarget, ProgramTarget, Target, TargetOptions
from ibwire.headers import Opcode, Service
from ibwire.headers.operations import MTUS
from ibwire.transport.psn_and_opcodes import PSN_MODULUS
from ibwire.units import parse_duration

_DEFAULT_CASES = 10_000
_PATH = click.Path(path_type=Path, readable=False)
_DURATION = options.make_range_type(parse_duration, "1ms", "1000000s")
_NS_PER_SECOND = 10**9


def _list_mutators(context: click.Context, option: click.Parameter, is_given: bool) -> None:
    if is_given and not context.resilient_parsing:
        print_lines(f"{name:<21} {each.doc}" for name, each in MUTATORS.items())
        print_lines(
            ["", "With --conversations:", *(f"{name:<21} {each.doc}" for name, each in CONVERSATION_MUTATORS.items())]
        )
        context.exit()


def _make_selection_option(flag: str, words: Iterable[str], doc: str) -> options.Decorator:
    """Return a repeatable option that limits the cases to some links, services, opcodes or mutators."""
    name = flag.removeprefix("--")
    complete, doc = options.complete_words(lambda: words), f"{doc} Repeat it for more."
    return click.option(flag, f"{name}s", multiple=True, metavar=name.upper(), shell_complete=complete, help=doc)


@click.command()
@options.output("Write the cases to a .pcapng, or to a new directory", is_file=True)
@click.option(
    "--target",
    "function",
    type=options.PATH,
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
    help="An exception or exit status by which the target rejects a case. Repeat it for more.",
)
@click.option("--strict", is_flag=True, help="Also fail if the target accepts a bad packet, or rejects a good one.")
@click.option(
    "--timeout", type=_DURATION, default="1s", metavar="TIME", help="When a case counts as a hang. By default, 1s."
)
@click.option(
    "--seed",
    type=options.make_int_type(0),
    metavar="N",
    help="The same seed and options give the same run. By default a new one, which is printed.",
)
@click.option(
    "--cases", type=options.make_int_type(1), metavar="N", help=f"Stop after N cases. By default, {_DEFAULT_CASES:,}."
)
@click.option("--duration", type=_DURATION, metavar="TIME", help="Stop after this long, such as 60s.")
@click.option("--from", "capture", type=options.PATH, metavar="FILE", help="Mutate this capture's packets.")
@click.option("--conversations", is_flag=True, help="A case is a whole conversation: a list of bytes, or a pcap.")
@_make_selection_option(
    "--link",
    [*LINK_FAMILIES, "flow-control", *ENCAPSULATIONS],
    "ethernet, infiniband, flow-control, or one such as roce-v2. By default ethernet, or one link for a device.",
)
@_make_selection_option("--service", Service.__members__, "RC, UC, RD, UD, XRC or CNP.")
@_make_selection_option("--opcode", Opcode.__members__, "An opcode's name or number.")
@_make_selection_option(
    "--mutator", [UNMUTATED, *MUTATORS, *CONVERSATION_MUTATORS], "One from --list, or none. By default, all."
)
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="FIELD=VALUE",
    shell_complete=options.complete_fields(suffix="="),
    help="Fix a field in every case, such as the device's address or QP. Repeat it for more.",
)
@click.option(
    "--region",
    "regions",
    multiple=True,
    type=options.ParsedType(Region.parse),
    metavar="VA,SIZE,R_KEY",
    help="The device's memory region, which good requests stay inside. Repeat it for more.",
)
@click.option("--mtu", type=click.Choice(MTUS), help="The device's path MTU. By default any, or 1024 with --psn.")
@click.option(
    "--psn",
    type=options.make_int_type(0, PSN_MODULUS - 1),
    metavar="N",
    help="Make requests whose PSNs run on from N. A bad packet uses none up.",
)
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
@options.color
def fuzz(**args: Any) -> int:
    """Make packets that are wrong in one way each, behind good lengths and CRCs, and see what they break.

    The exit status is 1 if anything failed. Nothing is sent to a network.

    \b
    Examples:
      ibwire fuzz -o corpus.pcapng --cases 1000 --seed 1
      ibwire fuzz --target my_parser.py:parse --allow ValueError
      ibwire fuzz --run './parser {}' --allow 1 --from trace.pcap --duration 60s
      ibwire fuzz -o stimulus.pcapng --set ipv4.dst=192.0.2.2 --set bth.dest_qp=17 --region 0x1000,64KB,7 --psn 0
    """
    _check_usage(args)
    seed = int.from_bytes(os.urandom(4)) if args["seed"] is None else args["seed"]
    report = Report(None if args["replay"] else seed)
    seconds = args["duration"] and args["duration"] / _NS_PER_SECOND
    budget = Budget(args["cases"] or (None if seconds else _DEFAULT_CASES), seconds)
    device = Device(
        args["assignments"], args["mtu"], args["psn"], args["regions"], takes_conversations=args["conversations"]
    )
    if args["output"]:
        cases = _generate_corpus(_make_plan(args, device), report, budget, device)
        inputs = [resolve_source(args["capture"])] if args["capture"] else []
        storage.write_corpus(Path(args["output"]), cases, are_conversations=args["conversations"], inputs=inputs)
        _warn_of_missing_region(device)
        return _save_and_print_report(report, args)
    if not args["replay"]:
        storage.require_writable(args["folder"])
    try:
        with closing(_make_target(args)) as target:
            campaign = Campaign(target, report, args["timeout"] / _NS_PER_SECOND, device, is_strict=args["strict"])
            if args["replay"]:
                for cases in storage.load_cases(args["replay"], are_conversations=args["conversations"]):
                    campaign.replay(cases)
            else:
                campaign.run(_make_plan(args, device), budget)
    except (KeyboardInterrupt, Error) as error:
        if report.failures or isinstance(error, KeyboardInterrupt):
            _save_and_print_report(report, args)
        raise
    _warn_of_missing_region(device)
    if report.cases and report.rejected == report.cases:
        warn("the target refused every case; does --link give it the kind of frame that it reads?")
    elif args["compare"] and not report.compared:
        warn("the target gave no fields, so nothing was compared")
    return _save_and_print_report(report, args)


def _warn_of_missing_region(device: Device) -> None:
    if device.lacks_region:
        warn("without --region, no WRITE, READ or atomic that touches memory counts as good")


def _generate_corpus(plan: plans.Plan, report: Report, budget: Budget, device: Device) -> Iterable[Case]:
    for case, _ in generate_cases(plan, report, budget):
        yield case
        device.receive(case)


def _check_usage(args: dict[str, Any]) -> None:
    def list_given(*names: str) -> list[str]:
        return [name for name in names if args[name]]

    if len(list_given("output", "function", "program")) != 1:
        raise click.UsageError("choose one of -o, --target and --run")
    if args["output"] and list_given("compare", "allowed", "strict", "replay"):
        raise click.UsageError("--compare, --allow, --strict and --replay need a target: --target or --run")
    if args["capture"] and list_given("conversations", "links", "services", "opcodes", "replay"):
        raise click.UsageError("--from takes its packets as they are; narrow them with `ibwire rewrite -Y`")
    if args["conversations"] and list_given("compare", "strict", "opcodes"):
        raise click.UsageError("--compare, --strict and --opcode are for single packets, not --conversations")
    if args["strict"] and not args["allowed"]:
        raise click.UsageError("--strict needs --allow, to say how the target rejects a packet")
    if args["replay"] and args["psn"] is not None:
        raise click.UsageError("--replay gives the cases as they were saved, with their own PSNs; leave out --psn")
    if mismatched := [each for each in args["allowed"] if each.isdigit() != bool(args["program"])]:
        raise click.UsageError(f"--allow {mismatched[0]}: give --target an exception's name, and --run an exit status")


def _make_plan(args: dict[str, Any], device: Device) -> plans.Plan:
    """Return the plan for generating cases that the options describe."""
    links, services, mutators = args["links"], args["services"], args["mutators"]
    if args["capture"]:
        seeds: list[DecodedPacket] = []
        with open_with_progress(args["capture"], args["udp_ports"]) as reading:
            seeds += plans.select_seed_packets(frame.packet for frame in reading.frames())
        return plans.plan_from_seeds(seeds, mutators, device)
    if args["conversations"]:
        return plans.plan_conversations(links, services, mutators, device)
    return plans.plan_packets(links, services, [_parse_opcode(word) for word in args["opcodes"]], mutators, device)


def _parse_opcode(word: str) -> int | str:
    try:
        return int(word, 0)
    except ValueError:
        return word.upper()


def _make_target(args: dict[str, Any]) -> Target:
    settings = TargetOptions(args["allowed"], args["compare"], args["conversations"])
    if args["function"]:
        return FunctionTarget(_load_function(args["function"]), settings)
    try:
        words = shlex.split(args["program"])
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--run") from None
    return ProgramTarget(words or [""], settings)


def _load_function(name: str) -> Callable[[Any], Any]:
    """Import and return the function named FILE.py:NAME or MODULE:NAME."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise click.BadParameter("name the function too, as in my_parser.py:parse", param_hint="--target")
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).parent.absolute() if is_file else Path.cwd()))
    try:
        found = runpy.run_path(module, run_name=Path(module).stem) if is_file else vars(importlib.import_module(module))
    except (Exception, SystemExit) as error:  # it is the user's code, which may raise anything
        raise TargetError(f"cannot load {module}: {type(error).__name__}: {error}") from error
    if not callable(function := found.get(attribute)):
        raise TargetError(f"{module} has no function called {attribute}")
    return function  # type: ignore[no-any-return]


def _save_and_print_report(report: Report, args: dict[str, Any]) -> int:
    """Save each failure to a file, print the report, and return the exit status."""
    replays = [""] * len(report.failures)
    if not args["replay"]:
        paths = (
            storage.save_failure(args["folder"], each, is_conversation=args["conversations"])
            for each in report.failures
        )
        replays = [_format_replay_command(args, path) for path in paths]
    if args["as_json"]:
        print_json(fuzz_report_to_json(report, replays))
    else:
        style = make_style(args["color"])
        print_lines(format_fuzz_report(report, replays, style, has_target=not args["output"], compares=args["compare"]))
    return int(bool(report.failures))


def _format_replay_command(args: dict[str, Any], path: Path) -> str:
    """Return the shell command that reruns the failure saved at `path`."""
    words = ["ibwire", "fuzz", *(word for name in list_loaded() for word in ("--plugin", name))]
    words += ["--target", args["function"]] if args["function"] else ["--run", args["program"]]
    words += [word for each in args["allowed"] for word in ("--allow", each)]
    words += ["--compare"] * args["compare"] + ["--conversations"] * args["conversations"]
    if args["strict"]:
        mtu = args["mtu"] or (args["psn"] is not None and USUAL_MTU)
        words += ["--strict", *(["--mtu", str(mtu)] if mtu else [])]
        words += [word for each in args["regions"] for word in ("--region", str(each))]
    words += ["--timeout", f"{args['timeout'] / _NS_PER_SECOND:.10g}s"] * (args["timeout"] != _NS_PER_SECOND)
    return shlex.join([*words, "--replay", str(path)])
