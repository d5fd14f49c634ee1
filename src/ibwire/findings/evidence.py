"""All the frames that show a finding, and the display filter that selects them."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice, pairwise
from operator import itemgetter
from typing import Any

from pyroaring import BitMap64

from ibwire.findings import EVIDENCE, Detection, Frames
from ibwire.style import to_valid_text

# A compressed set of frame numbers: at most two bytes for each, and a bit for each frame of the capture.
FrameSet = BitMap64

# A filter lists at most so many ranges of frames. They are chosen among at most so many.
MAX_RANGES, _MAX_CANDIDATES = 500, 20_000
# A filter must stay shorter than the parser allows.
_MAX_LENGTH = 56_000


def to_frame_set(frames: Iterable[int]) -> FrameSet:
    """Return frame numbers as a set. A NumPy array is read as a whole."""
    astype = getattr(frames, "astype", None)
    return FrameSet(array("Q", astype("u8").tobytes()) if astype else frames)


def list_first(frames: FrameSet) -> tuple[int, ...]:
    return tuple(islice(frames, EVIDENCE))


def unite(parts: Iterable[Iterable[int]]) -> FrameSet:
    return FrameSet.union(FrameSet(), *map(to_frame_set, parts))


def collect_frames(detection: Detection) -> FrameSet:
    return unite([detection.evidence, detection.frames])


@dataclass
class Tally:
    """Counts occurrences and keeps their frames, in whatever order they are added."""

    count: int = 0
    frames: FrameSet = field(default_factory=FrameSet)

    @classmethod
    def of(cls, frames: Frames, count: int | None = None) -> "Tally":
        (tally := cls()).add(frames, count)
        return tally

    def add(self, frames: Frames, count: int | None = None) -> None:
        """Add `count` occurrences, by default one for each frame."""
        self.count += len(frames) if count is None else count
        if len(frames):
            self.frames |= to_frame_set(frames)

    def merge(self, other: "Tally") -> None:
        self.add(other.frames, other.count)

    def detect(self, code: str, variant: str = "", /, **facts: Any) -> Detection:
        """Return a detection in the frames that were counted."""
        return Detection(code, facts, self.count, list_first(self.frames), variant, evidence=self.frames)

    def detect_first(self, detection: Detection) -> Detection:
        """Return a detection in the frames that were counted, whose facts are those of the first frame alone."""
        prefix = "in_first_frame" if self.count > 1 else ""
        return replace(detection, count=self.count, frames=list_first(self.frames), evidence=self.frames, prefix=prefix)


def tell_apart(detections: Sequence[Detection]) -> list[Detection]:
    """Return the detections, with the filters of those that share a code narrowed to their own frames."""
    codes = Counter(each.code for each in detections)
    return [
        replace(each, narrowing=f"finding.first_frame == {each.frames[0] if each.frames else 0}")
        if codes[each.code] > 1
        else each
        for each in detections
    ]


def list_ranges(numbers: FrameSet) -> list[tuple[int, int]]:
    """Return at most `MAX_RANGES` inclusive ranges that hold all of some numbers, and few others or none."""
    count = len(numbers)
    if (step := -(-count // _MAX_CANDIDATES)) > 1:
        spans = [(numbers[at], numbers[min(at + step, count) - 1]) for at in range(0, count, step)]
    else:
        spans = [(each, each) for each in numbers]
    gaps = [(stop, start) for (_, stop), (start, _) in pairwise(spans) if start > stop + 1]
    widest = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[: MAX_RANGES - 1])
    edges = [numbers.min(), *(edge for gap in widest for edge in gap), numbers.max()]
    return list(zip(edges[::2], edges[1::2], strict=True))


def format_ranges(name: str, ranges: Iterable[tuple[int, int]]) -> str:
    members = (str(first) if first == last else f"{first}..{last}" for first, last in ranges)
    return f"{name} in {{{', '.join(members)}}}"


def format_frame_filter(ranges: Sequence[tuple[str, int, int]], *, names_files: bool) -> str:
    """Return a filter for ranges of frames, each given with its file."""
    terms = []
    for file, own in groupby(ranges, itemgetter(0)):
        name = json.dumps(to_valid_text(file), ensure_ascii=False)
        terms.append(f"frame.file == {name} && " * names_files + format_ranges("frame.number", (r[1:] for r in own)))
    text = " || ".join(f"({each})" for each in terms) if terms[1:] else terms[0]
    return text if len(text) <= _MAX_LENGTH else f"frame.number <= {max(last for *_, last in ranges)}"
