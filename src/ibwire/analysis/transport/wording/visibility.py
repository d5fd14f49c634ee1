"""What the capture lacks, holds twice, or cannot tell."""

from ibwire.analysis.transport.cases import Case
from ibwire.analysis.transport.wording.kind import kind
from ibwire.analysis.transport.wording.phrases import psns
from ibwire.units import counted


def _missing(case: Case) -> str:
    missing = case.total["packets"]
    return (
        f"{counted(missing, 'packet')} ({missing / (missing + case.first('seen')):.0%}) in {counted(case.times, 'gap')}"
    )


@kind(
    "info",
    "Counts of messages and bytes are too low. Capture with a larger buffer, a filter or a snap "
    "length, and without sampling.",
    "packets",
)
def gap(case: Case, asker: str, other: str) -> str:
    why = "They were acknowledged, so the network delivered them, and it was the sniffer that dropped or sampled."
    if case.total["dropped"] == case.total["packets"]:
        why = "The sniffer dropped them: the file's own drop counts cover every gap."
    return f"The capture lacks {_missing(case)} between {asker} and {other}, from {psns(case)}. {why}"


@kind("info", "Capture at both ends, or read the receiver's counters, to tell which.", "packets")
def unknown_gap(case: Case, asker: str, other: str) -> str:
    why = "nothing in the capture acknowledges them" if case.first("is_reliable") else "UC has no acknowledgements"
    return (
        f"{_missing(case)} from {asker} to {other} are not here, from {psns(case)}. It cannot be told "
        f"whether the network or the sniffer dropped them: {why}."
    ) + " The file's drop counts explain only some of the capture's gaps." * bool(case.total["dropped"])


@kind("info", "A mirror of both ingress and egress does this, and so does capturing on 'any'.")
def duplicate(case: Case, asker: str, other: str) -> str:
    return (
        f"{counted(case.times, 'packet')} between {asker} and {other} had come before, byte for byte. Those are "
        "copies and not resends, and do not count."
    )


@kind("info", "Capture both directions, from before the connection is made.")
def unpaired(case: Case, one: str, other: str) -> str:
    why = "no response ties it to just one QP" if case.first("is_heard") else "the capture has only one direction"
    return (
        f"It is not known which QP of {one} talks to {other}: {why}. Its other half, if that is here, "
        "counts as a connection too."
    )
