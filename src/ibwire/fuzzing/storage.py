"""Corpora and failures on disk."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ibwire.capture import Record, atomic_output, write_records
from ibwire.capture.output import Inputs, reporting_failure
from ibwire.errors import CaptureError
from ibwire.files import read
from ibwire.fuzzing.campaign import Failure
from ibwire.fuzzing.cases import Case
from ibwire.fuzzing.targets import as_file

_GAP_NS = 1000


def _records(cases: Iterable[Case], note: str = "") -> Iterator[Record]:
    number = 0
    for position, case in enumerate(cases, 1):
        comment = f"case {position}, {case.mutator}: {case.description}{note}"
        for packet in case.packets:
            number += 1
            yield Record(number, number * _GAP_NS, bytes(packet), packet.wire_length, packet.link, 0, comment)


def write_corpus(path: Path, cases: Iterable[Case], *, are_conversations: bool, inputs: Inputs = ()) -> None:
    """As a pcapng if the name says so, and otherwise as a new folder with a file for each case."""
    if ".pcapng" in path.suffixes:
        write_records(path, _records(cases), inputs=inputs)
        return
    if ".pcap" in path.suffixes:
        raise CaptureError(f"{path}: pcap has no comments to say what is wrong; name a .pcapng or a folder")
    with reporting_failure(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise CaptureError(f"{path}: cannot write: a corpus goes into a folder that is new or empty")
        draft = path.resolve().with_name(f".ibwire-{os.urandom(8).hex()}.part")
        try:
            draft.mkdir()
            for position, case in enumerate(cases, 1):
                name = f"{position:06}-{case.mutator}.{'pcap' if are_conversations else 'bin'}"
                (draft / name).write_bytes(as_file(case, are_conversations))
            draft.replace(path.resolve())
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def save_failure(folder: Path, failure: Failure, *, is_conversation: bool) -> Path:
    """As a pcapng that says what went wrong; and a single packet as bare bytes too. The same bug gets the same name."""
    kind, place, detail = failure.fault
    stem = "-".join(re.findall(r"[A-Za-z0-9_]+", f"{kind} {place}"))[:100]
    with reporting_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
    write_records(path := folder / f"{stem}.pcapng", _records([failure.case], f"\n{kind}: {place}: {detail}"))
    if not is_conversation:
        with atomic_output(folder / f"{stem}.bin") as file:
            file.write(bytes(failure.case.packet))
    return path


def saved_cases(path: Path, *, are_conversations: bool) -> Iterator[Case]:
    """From a capture, or each pcapng of a folder: each frame, or each file as one conversation."""
    paths = sorted(path.glob("*.pcapng")) if path.is_dir() else [path]
    if not paths:
        raise CaptureError(f"{path}: there is no .pcapng in it to replay")
    for each in paths:
        if not are_conversations:
            yield from (Case((frame.packet,), "replay", f"frame {frame.number} of {each}") for frame in read(each))
        elif packets := tuple(frame.packet for frame in read(each)):
            yield Case(packets, "replay", str(each))
