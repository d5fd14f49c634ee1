"""What `analyze` says of the capture itself."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from ibwire.capture.file_sets import CaptureFile
from ibwire.findings import EVIDENCE, Diagnosis, Tally
from ibwire.table.columns import Array
from ibwire.units import counted, format_duration

# A sniffer with several queues writes a little out of order, which this share of a file's time allows for.
_OVERLAP, _FEW_FRAMES = 0.1, 10


def unread(cut: Tally) -> Iterator[Diagnosis]:
    if cut.count:
        message = (
            f"The snap length cut {counted(cut.count, 'frame')} in an AETH, a DETH or a CM message. NAKs and "
            "handshakes there cannot be followed, so a fault may not show."
        )
        advice = "Capture 400 bytes or more of each frame."
        yield Diagnosis("capture.unread", "info", message, cut.count, tuple(cut.frames), advice)


def stray_cnps(frames: Array) -> Iterator[Diagnosis]:
    if len(frames):
        message = (
            f"{counted(len(frames), 'CNP')} went to QPs whose connections the capture does not show: there is "
            "congestion."
        )
        advice = "Capture both directions, from before the connections are made, to see whose they are."
        yield Diagnosis("ecn.stray_cnp", "info", message, len(frames), tuple(frames[:EVIDENCE].tolist()), advice)


def overlaps(files: Sequence[CaptureFile]) -> Iterator[Diagnosis]:
    spans = [
        (each, each.first_ns, each.last_ns)
        for each in files
        if each.frames >= _FEW_FRAMES and each.first_ns is not None and each.last_ns is not None
    ]
    found = [
        (one, other, both)
        for (one, start, stop), (other, next_start, next_stop) in pairwise(spans)
        if one.tap == other.tap
        and (both := min(stop, next_stop) - next_start) > _OVERLAP * min(stop - start, next_stop - next_start)
    ]
    if found:
        one, other, both = found[0]
        message = (
            f"{one.name} and {other.name} cover the same {format_duration(both)}, so they are not one tap's files in "
            "turn. They were read one after the other all the same: a packet that is in both counts twice, and "
            "resends and stalls here may be false."
        )
        advice = (
            "Name each place with --tap, as in: --tap a=one.pcap --tap b=other.pcap. If the files are the two "
            "directions of one link, join them with mergecap first."
        )
        yield Diagnosis("capture.overlap", "warning", message, len(found), (), advice)
