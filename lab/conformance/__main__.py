"""Run the conformance suite on Soft-RoCE, then every RC operation against the reference endpoint, and record it all."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from ibwire.conformance import RULES, Rule
from lab.commands import cache_option, reporting_errors, save_capture
from lab.conformance.deviations import FLUSH_RULES, UNRECORDED, WITH_LINUX_ICRC, list_deviations
from lab.conformance.rxe import Rxe
from lab.conformance.traffic import run_rxe_as_requester, run_rxe_as_responder
from lab.guest import LabError, build, started
from lab.scenario import GUEST_ADDRESS, GUEST_MAC


def list_runs() -> Iterator[tuple[str, Rule, bool]]:
    """Yield each run's name, its rule, and whether a FLUSH gets Linux's ICRC."""
    yield from ((rule.name, rule, False) for rule in RULES)
    yield from ((rule.name + WITH_LINUX_ICRC, rule, True) for rule in RULES if rule.name in FLUSH_RULES)


def play(rxe: Rxe, seed: int) -> None:
    deviations, surprises = list_deviations(rxe.kernel), []
    for name, rule, has_linux_icrc in list_runs():
        recorded = len(rxe.recording)
        result = rule.run(partial(rxe.connect, name, has_linux_icrc=has_linux_icrc))
        if name.startswith(UNRECORDED) and result.status != "failed":
            del rxe.recording[recorded:], rxe.setups[name]
        click.echo(f"{replace(result, rule=name)}{' (a known deviation)' * (name in deviations)}")
        if (result.status == "failed") != (name in deviations):
            surprises.append(name)
    click.echo(f"passed  Soft-RoCE as the responder: {run_rxe_as_responder(rxe, seed)}")
    click.echo(f"passed  Soft-RoCE as the requester: {run_rxe_as_requester(rxe, seed)}")
    if surprises:
        raise LabError(f"these rules did not end as lab/conformance/deviations.py says: {', '.join(surprises)}")


def save(rxe: Rxe, folder: Path) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(setup._asdict())}" for name, setup in rxe.setups.items()]
    (folder / "setups.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_capture(folder / "recording.pcap.gz", rxe.recording)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--kernel", default="linux-image-6.12-amd64", show_default=True, help="Debian's kernel metapackage.")
@click.option("--mtu", type=click.Choice([256, 512, 1024]), default=256, show_default=True)
@click.option("--seed", default=0, show_default=True, help="Chooses the packets that are lost.")
@cache_option
def main(folder: Path, kernel: str, mtu: int, seed: int, cache: Path) -> None:
    with reporting_errors():
        build(cache, Path(__file__).with_name("install.sh"), kernel=kernel)
        with started(cache, GUEST_MAC, {"address": GUEST_ADDRESS}) as machine:
            rxe = Rxe(machine, mtu)
            click.echo(f"Linux {rxe.kernel}")
            try:
                play(rxe, seed)
            finally:
                # The packets are most wanted when something has failed.
                save(rxe, folder)


if __name__ == "__main__":
    main()
