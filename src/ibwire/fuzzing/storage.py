"""Saving and loading of fuzz corpora and failures."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path

from ibwire.capture.files import read_frames
from ibwire.capture.limits import MAX_RECORD_SIZE
from ibwire.capture.record import Record
from ibwire.capture.writer import ProtectedFiles, atomic_output, report_write_errors, write_records
from ibwire.errors import CaptureError
from ibwire.fuzzing.campaign import Failure
from ibwire.fuzzing.cases import REPLAYED, Case
from ibwire.fuzzing.targets import serialize_case
from ibwire.headers.link_guessing import guess_link

_FRAME_GAP_NS = 1000


def _make_records(cases: Iterable[Case], note: str = "") -> Iterator[Record]:
    number = 0
    for position, case in enumerate(cases, 1):
        comment = f"case {position}, {case.mutator}: {case.description}{note}"
        for packet in case.packets:
            number += 1
            yield Record(number, number * _FRAME_GAP_NS, bytes(packet), packet.wire_length, packet.link, 0, comment)


def write_corpus(path: Path, cases: Iterable[Case], *, are_conversations: bool, inputs: ProtectedFiles = ()) -> None:
    """Write cases to a pcapng if the path ends so, and otherwise to a new folder with one file for each case."""
    if ".pcapng" in path.suffixes:
        write_records(path, _make_records(cases), inputs=inputs)
        return
    if ".pcap" in path.suffixes:
        raise CaptureError(f"{path}: pcap has no comments to say what is wrong; name a .pcapng or a directory")
    with report_write_errors(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise CaptureError(f"{path}: cannot write: a corpus goes into a directory that is new or empty")
        temporary = path.resolve().with_name(f".ibwire-{os.urandom(8).hex()}.part")
        try:
            temporary.mkdir()
            for position, case in enumerate(cases, 1):
                name = f"{position:06}-{case.mutator}.{'pcap' if are_conversations else 'bin'}"
                (temporary / name).write_bytes(serialize_case(case, are_conversations))
            temporary.replace(path.resolve())
        finally:
            shutil.rmtree(temporary, ignore_errors=True)


def save_failure(folder: Path, failure: Failure, *, is_conversation: bool) -> Path:
    """Save a failure as a commented pcapng, and a single packet also as a .bin. The same bug gets the same name."""
    kind, place, detail = failure.fault
    stem = _choose_file_stem(folder, kind, place)
    with report_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    write_records(path := folder / f"{stem}.pcapng", _make_records([failure.case], f"\n{kind}: {place}: {detail}"))
    if not is_conversation:
        with atomic_output(folder / f"{stem}.bin") as file:
            file.write(bytes(failure.case.packet))
    return path


def _choose_file_stem(folder: Path, kind: str, place: str) -> str:
    """Name a failure's files. The name keeps only part of the place, so it is numbered if another bug has it."""
    first = stem = "-".join(re.findall(r"[A-Za-z0-9_]+", f"{kind} {place}"))[:100]
    numbers = count(2)
    while (path := folder / f"{stem}.pcapng").exists() and f"\n{kind}: {place}: " not in _read_first_comment(path):
        stem = f"{first}-{next(numbers)}"
    return stem


def _read_first_comment(path: Path) -> str:
    with suppress(CaptureError):
        for frame in read_frames(path):
            return frame.comment or ""
    return ""


def require_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise CaptureError(f"{folder}: cannot save failures there")


def load_cases(path: Path, *, are_conversations: bool) -> Iterator[Iterable[Case]]:
    """Yield the cases in a capture, in a .bin file of one raw packet, or in a folder of either.

    They come in runs that each start with a fresh target: a capture, or all the raw packets.
    """
    if not (paths := _list_replay_files(path) if path.is_dir() else [path]):
        raise CaptureError(f"{path}: there is no .pcapng, .pcap or .bin in it to replay")
    for is_raw, files in groupby(paths, lambda each: each.suffix == ".bin" and each.is_file()):
        if is_raw:
            yield map(_load_raw_case, files)
        else:
            yield from (_load_captured_cases(each, are_conversations) for each in files)


def _load_raw_case(path: Path) -> Case:
    return Case((guess_link(_read_raw_packet(path)).packet,), _find_mutator(path.name), str(path))


def _load_captured_cases(path: Path, are_conversations: bool) -> Iterator[Case]:
    if are_conversations:
        # The frames of one of our cases share a comment.
        for comment, frames in groupby(read_frames(path), lambda frame: frame.comment):
            yield Case(tuple(frame.packet for frame in frames), _find_mutator(comment), str(path))
    else:
        for frame in read_frames(path):
            yield Case((frame.packet,), _find_mutator(frame.comment), f"frame {frame.number} of {path}")


def _find_mutator(label: str | None) -> str:
    """Return the mutator that a saved case's comment or file name gives."""
    found = re.match(r"case \d+, ([a-z-]+): |\d{6,}-([a-z-]+)\.bin$", label or "")
    return found[1] or found[2] if found else REPLAYED


def _list_replay_files(folder: Path) -> list[Path]:
    """List a folder's captures and .bin files, but not the .bin copy of a saved failure."""
    captures = {each for each in folder.glob("*") if {".pcap", ".pcapng"} & {*map(str.lower, each.suffixes)}}
    return sorted(captures | {each for each in folder.glob("*.bin") if each.with_suffix(".pcapng") not in captures})


def _read_raw_packet(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_RECORD_SIZE + 1)
    except OSError as error:
        raise CaptureError(f"{path}: cannot read: {error.strerror}") from None
    if len(data) > MAX_RECORD_SIZE:
        raise CaptureError(f"{path}: a packet is past the limit of {MAX_RECORD_SIZE} bytes")
    return data
