"""Finds that files which were given as one capture hold the same packets, and so are from several taps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import combinations, pairwise

import numpy as np

from ibwire.analysis.arrays import find_run_starts, mix
from ibwire.capture.file_sets import InputFile
from ibwire.table.columns import Ints, Records

_SKETCH_SIZE = 512
# Resends, and their answers, put some packets in two files of one tap.
_MIN_SHARED, _MIN_SHARE = 8, 0.25
# A packet in more files than this is one that its sender repeats, such as a CNP.
_MAX_FILES = 16


class Sketches:
    """For each file, the lowest hashes of its packets: a sample that takes the same packets from every file."""

    def __init__(self) -> None:
        self._hashes: dict[str, Ints] = {}

    def add(self, files: Sequence[str], bounds: Ints, records: Records) -> None:
        """Add the records of some files, which begin at these frames."""
        key, psn, opcode, ip_id, number = (records[name] for name in ("key", "psn", "opcode", "ip_id", "number"))
        hashes, rows = mix(key, psn << 32 | ip_id << 8 | opcode, number), records["frame"].searchsorted(bounds)
        for file, (start, stop) in zip(files, pairwise(rows), strict=True):
            self._add_hashes(file, hashes[start:stop])

    def _add_hashes(self, file: str, hashes: Ints) -> None:
        hashes = np.sort(np.concatenate([self._hashes.get(file, hashes[:0]), hashes]))
        self._hashes[file] = hashes[find_run_starts(hashes)][:_SKETCH_SIZE].copy()

    def merge(self, other: "Sketches") -> None:
        for file, hashes in other._hashes.items():
            self._add_hashes(file, hashes)

    def assign_taps(self, inputs: Sequence[InputFile]) -> list[InputFile] | None:
        """Return the files by tap, each tap named after its first file; or None if they are one tap's."""
        if not (rivals := self._find_rivals()):
            return None
        taps: list[list[InputFile]] = []
        for file in inputs:
            free = [tap for tap in taps if not any(each.name in rivals[file.name] for each in tap)]
            if free:
                max(free, key=lambda tap: SequenceMatcher(a=tap[-1].name, b=file.name).ratio()).append(file)
            else:
                taps.append([file])
        return [each._replace(tap=tap[0].name) for tap in taps for each in tap]

    def _find_rivals(self) -> dict[str, set[str]]:
        """Return for each file the others that have much of its packets."""
        holders, rivals = defaultdict[int, list[str]](list), defaultdict[str, set[str]](set)
        names, sketches = list(self._hashes), [np.zeros(0, np.int64), *self._hashes.values()]
        hashes, owners = np.concatenate(sketches), np.arange(len(names)).repeat(list(map(len, sketches[1:])))
        ordered = np.sort(hashes)
        is_repeated = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
        for each, owner in zip(hashes[is_repeated].tolist(), owners[is_repeated].tolist(), strict=True):
            holders[each].append(names[owner])
        shared = Counter(
            pair for files in holders.values() if len(files) <= _MAX_FILES for pair in combinations(files, 2)
        )
        for (one, other), count in shared.items():
            both = self._hashes[one], self._hashes[other]
            limit = min((each[-1] for each in both if len(each) == _SKETCH_SIZE), default=np.iinfo(np.int64).max)
            if count >= max(_MIN_SHARED, _MIN_SHARE * min(np.count_nonzero(each <= limit) for each in both)):
                rivals[one].add(other)
                rivals[other].add(one)
        return rivals
