"""The values of the `rdma.*`, `io.*` and `finding.*` fields, from the result of the first pass."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from ibwire.analysis.annotations.evidence import ConnectionEvidence, is_in
from ibwire.analysis.annotations.log import EVIDENCE_COLUMNS, FrameLog
from ibwire.analysis.annotations.numbering import MessageNumbers
from ibwire.analysis.arrays import NONE, argsort_groups, find_run_starts, rank_in_run
from ibwire.analysis.storage.capsules import Protocol
from ibwire.capture.analysis_fields import Analysis
from ibwire.capture.file_sets import CaptureFile
from ibwire.errors import CaptureError
from ibwire.findings import Detection
from ibwire.findings.catalogue import get_severity
from ibwire.findings.evidence import collect_frames
from ibwire.style import to_valid_text
from ibwire.table.columns import Column, Ints
from ibwire.transport.rows import Label

# For each flag: the bits of a label that matter, and what they must be.
_FLAGS = {
    "rdma.retransmission": (Label.RESENT | Label.ANSWER, Label.RESENT),
    "rdma.repeated_response": (Label.RESENT | Label.ANSWER, Label.RESENT | Label.ANSWER),
    "rdma.out_of_order": (Label.OVERTAKEN, Label.OVERTAKEN),
    "rdma.duplicate": (Label.COPY, Label.COPY),
    "rdma.gap": (Label.AFTER_GAP, Label.AFTER_GAP),
}
_COLUMNS = dict.fromkeys(_FLAGS, "label") | {
    "rdma.connection": "flow",
    "rdma.message": "flow message related",
    "rdma.repeat_of": "label related message",
    "rdma.response_to": "label related message",
    "rdma.acked_in": "acked_in",
    "rdma.ack_rtt": "ack_rtt",
    "io.number": "message related io io_number",
    "io.latency": "io_latency",
}
# Wireshark's names for `io.latency`: the protocol that each is of, and its units in a second.
_LATENCIES = {"nvme.cmd_latency": (Protocol.NVME, 1000), "rpc.time": (Protocol.NFS, 1)}
_COLUMNS |= dict.fromkeys(_LATENCIES, "io io_latency io_protocol")
_TIMES = ("rdma.ack_rtt", "io.latency", *_LATENCIES)
# A duplicate of a resend leads to its message in two steps.
_MAX_STEPS = 3
# For one frame at a time, so many are looked up at once.
_BLOCK = 4096


def list_log_columns(fields: Iterable[str]) -> set[str]:
    """Return the columns of the log that some fields are made of."""
    return {each for name in fields for each in (_COLUMNS[name].split() if name in _COLUMNS else EVIDENCE_COLUMNS)}


class Annotations(Analysis):
    """The analysis fields of a capture. `message_directions` are those of `Ends`."""

    def __init__(
        self,
        files: Sequence[CaptureFile],
        log: FrameLog,
        message_directions: Ints,
        detections: Sequence[Detection],
        evidence: ConnectionEvidence,
        duration_ns: int,
    ) -> None:
        self._duration_ns = duration_ns
        self._log, self._connections, self._message_directions = log, evidence.by_flow, message_directions
        self._detections, self._evidence = detections, evidence
        self._starts = np.array([0, *accumulate(each.frames for each in files)])
        self._files = {to_valid_text(each.name): at for at, each in enumerate(files)}
        self._list_block = lru_cache(maxsize=32)(self._compute_block)

    def find_number(self, file: str | None, number: int) -> int:
        """Return a frame's number through all the files."""
        return int(self._starts[self._files[file or ""]]) + number

    def _count_frames(self, file: str | None) -> int:
        at = self._files[file or ""]
        return int(self._starts[at + 1] - self._starts[at])

    def list_values(self, name: str, file: str | None, number: int) -> list[Any]:
        self._check_count(file, number)
        block, row = divmod(number - 1, _BLOCK)
        return [each[row] for each in self._list_block(name, file, block) if each[row] is not None]

    def _check_count(self, file: str | None, number: int) -> None:
        if number > (count := self._count_frames(file)):
            raise CaptureError(f"{file}: frame {count + 1}: it was added after the analysis had read the file")

    def _compute_block(self, name: str, file: str | None, block: int) -> list[list[Any]]:
        numbers = np.arange(block * _BLOCK, min((block + 1) * _BLOCK, self._count_frames(file))) + 1
        convert = (lambda ns: Decimal(f"{ns}e-9")) if name in _TIMES else int
        return [
            [
                (each.dictionary[value] if each.dictionary else convert(value)) if is_present else None
                for value, is_present in zip(each.values.tolist(), each.present.tolist(), strict=True)
            ]
            for each in self.list_columns(name, file, numbers)
        ]

    def list_columns(self, name: str, file: str | None, numbers: Ints) -> list[Column]:
        self._check_count(file, int(numbers[-1]))
        frames = numbers + self.find_number(file, 0)
        if name not in _COLUMNS:
            return self._list_findings(name, frames)
        if name in _FLAGS:
            mask, bits = _FLAGS[name]
            return [Column(np.ones(len(frames), np.uint8), self._log.take_labels(frames) & mask == bits)]
        values = self._find_numbers(name, frames)
        return [Column(np.maximum(values, 0), values != NONE)]

    def _find_numbers(self, name: str, frames: Ints) -> Ints:
        take = self._log.take
        match name:
            case "rdma.connection":
                return np.where((numbers := self._connections[take("flow", frames)]) > 0, numbers, NONE)
            case "rdma.message":
                return self._message_numbers.find(self._find_messages(frames))
            case "rdma.ack_rtt":
                # A capture that takes no time has no clock.
                return np.where(self._duration_ns > 0, take("ack_rtt", frames), NONE)
            case "io.number":
                return take("io_number", take("io", self._find_messages(frames)))
            case "io.latency":
                return take("io_latency", frames)
            case _ if name in _LATENCIES:
                (protocol, scale), latency = _LATENCIES[name], take("io_latency", frames)
                is_own = (latency != NONE) & (take("io_protocol", take("io", frames)) == protocol)
                return np.where(is_own, latency * scale, NONE)
            case "rdma.acked_in":
                return self._number_in_file(take("acked_in", frames))
        labels = self._log.take_labels(frames)
        # A READ's response that only fills a gap has the message, and is related to its request.
        is_repeat = (labels & (Label.RESENT | Label.COPY) != 0) & (take("message", frames) == NONE)
        return self._number_in_file(np.where(is_repeat == (name == "rdma.repeat_of"), take("related", frames), NONE))

    def _number_in_file(self, frames: Ints) -> Ints:
        result: Ints = frames - self._starts[np.maximum(self._starts.searchsorted(frames) - 1, 0)]
        return result

    def _find_messages(self, frames: Ints) -> Ints:
        found = messages = self._log.take("message", frames)
        rows = np.arange(len(frames))
        for _ in range(_MAX_STEPS):
            if not len(still_open := np.flatnonzero((found == NONE) & (frames != NONE))):
                break
            rows, frames = rows[still_open], self._log.take("related", frames[still_open])
            messages[rows] = found = self._log.take("message", frames)
        return messages

    @cached_property
    def _message_numbers(self) -> MessageNumbers:
        firsts = (frames.compress(self._log.take("message", frames) == frames) for frames in self._log.split())
        counted = (frames[self._message_directions[self._log.take("flow", frames)] != NONE] for frames in firsts)
        return MessageNumbers(counted, self._log.last_frame)

    @cached_property
    def _frame_sets(self) -> list[Any]:
        return list(map(collect_frames, self._detections))

    def _list_findings(self, name: str, frames: Ints) -> list[Column]:
        found = [np.zeros((3, 0), np.int64)]
        for at, detection in enumerate(self._detections):
            if detection.code in self._evidence.cases:
                rows, connections = self._evidence.find(detection.code, frames)
            else:
                connections = 0 * (rows := np.flatnonzero(is_in(frames, self._frame_sets[at])))
            found.append(np.stack([rows, np.full(len(rows), at), connections]))
        rows, findings, connections = (marks := np.hstack(found))[:, argsort_groups(marks[0])]
        values, dictionary = findings, None
        if name == "finding.connection":
            rows, values = rows[connections > 0], connections[connections > 0]
        elif name == "finding.first_frame":
            values = np.array([each.frames[0] if each.frames else 0 for each in self._detections], np.int64)[findings]
        else:
            dictionary = [each.code if name == "finding.code" else get_severity(each) for each in self._detections]
        occurrences, columns = rank_in_run(find_run_starts(rows)), []
        for occurrence in range(occurrences.max(initial=NONE) + 1):
            column = Column(np.zeros(len(frames), np.int64), np.zeros(len(frames), bool), dictionary)
            own = occurrences == occurrence
            column.values[rows[own]], column.present[rows[own]] = values[own], True
            columns.append(column)
        return columns
