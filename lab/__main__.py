"""Build a Linux guest, play the scenario to its Soft-RoCE driver, check what it does, and record the packets."""

from pathlib import Path

import click

import ibwire
from lab.commands import cache_option, reporting_errors, save_capture
from lab.guest import Guest, LabError, booted, build
from lab.scenario import Step, steps, transport

# How long an emulated guest may take to reply, and how long it must then stay quiet.
_PATIENCE_S, _SILENCE_S = 10, 1


def play(guest: Guest, step: Step) -> None:
    for packet in step.requests:
        guest.send(packet)
    replies: list[ibwire.Packet] = []
    while reply := guest.receive(_PATIENCE_S if len(replies) < len(step.replies) else _SILENCE_S):
        replies.append(reply)
    completions, memory = guest.state()

    if list(map(transport, replies)) != list(map(transport, step.replies)):
        raise LabError(f"{step.title}: the replies were {replies}, not {step.replies}")
    if any(reply.icrc.status != "good" for reply in replies):
        raise LabError(f"{step.title}: a reply's ICRC is not the one that ibwire computes")
    if completions != list(step.completions):
        raise LabError(f"{step.title}: the completions were {completions}, not {step.completions}")
    if wrong := [offset for offset, pair in enumerate(zip(memory, step.memory, strict=True)) if pair[0] != pair[1]]:
        raise LabError(f"{step.title}: {len(wrong)} bytes of memory are wrong, from offset {wrong[0]}")


@click.command(help=__doc__)
@click.argument("recording", type=click.Path(dir_okay=False, path_type=Path))
@cache_option
def main(recording: Path, cache: Path) -> None:
    with reporting_errors():
        build(cache)
        with booted(cache) as guest:
            click.echo(f"Linux {guest.kernel}")
            try:
                for step in steps(guest.qpn, guest.va, guest.r_key):
                    play(guest, step)
                    click.echo(f"ok  {step.title}")
            finally:
                # The packets are most wanted when a step has failed.
                save_capture(recording, guest.recording)


if __name__ == "__main__":
    main()
