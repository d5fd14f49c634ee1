"""Joins capsules and messages into a row for each I/O, a part of the capture at a time."""

from collections.abc import Iterator
from enum import IntFlag, auto

import numpy as np

from ibwire.analysis.annotations.evidence import is_in
from ibwire.analysis.annotations.log import FrameLog
from ibwire.analysis.arrays import (
    NONE,
    Columns,
    argsort_groups,
    find_sorted,
    max_by_group,
    min_by_group,
    sum_by_group,
    take_or,
    take_rows,
)
from ibwire.analysis.connections.ends import Ends
from ibwire.analysis.storage.capsules import CAPSULE_COLUMNS, Kind, Protocol
from ibwire.analysis.storage.log import StorageLog
from ibwire.analysis.storage.pairing import SKEW_NS, Pairs, pair_commands
from ibwire.analysis.storage.spool import concatenate
from ibwire.analysis.storage.timing import TimeDivider
from ibwire.analysis.storage.transfers import assign_transfers
from ibwire.table.columns import Bools, Ints
from ibwire.table.pipeline import thread_map
from ibwire.transport import opcodes
from ibwire.transport.rows import Status

_FLAGS = np.array(opcodes.OPCODE_FLAGS)
_IS_SEND = np.array(opcodes.OPERATION_INDEXES) == opcodes.OPERATION_NAMES.index("SEND")
# A sniffer with one clock writes few ACKs ahead of their messages.
_EARLY_SHARE = 0.02
_OF_COMMAND = ("operation", "unit", "offset", "inline")
_TIMES = ("latency", "target", "transfer", "recovery", "paused", "cause", "cause_frame")
# `queue` is the direction of its command. `order` and `closed` are the places of its first message and its completion.
IO_COLUMNS = (
    "order", "closed", "queue", "protocol", "tag", *_OF_COMMAND, "length", "result", "credits", "start", *_TIMES,
    "transfers", "moved", "flags", "command_frame", "completion_frame", "first_frame", "last_frame", "refused_frame",
)  # fmt: skip


class Flag(IntFlag):
    """The bits of an I/O's `flags`."""

    # The target acknowledged its command. The capture would show that; and would show its completion.
    IS_DELIVERED = auto()
    SHOWS_DELIVERY = auto()
    SHOWS_COMPLETION = auto()
    # The capture lacks a message of the target's during it, the end of one of its own, or a buffer of its command.
    MAY_LACK_TRANSFER = auto()
    # Its completion may be that of another command with its tag, as when the capture lacks a message in each direction.
    IS_DOUBTFUL = auto()
    # It lacks the last packet of its completion.
    LACKS_END = auto()
    # Its refused transfer lay outside the buffer; or came after the completion.
    IS_OUTSIDE = auto()
    IS_STALE = auto()
    # The two directions of its connection were timed by different clocks.
    IS_SKEWED = auto()


class Assembler:
    """Reads a log once. With `frame_log`, it writes there the first frame of the I/O of each message."""

    def __init__(self, log: StorageLog, ends: Ends, divider: TimeDivider, frame_log: FrameLog | None) -> None:
        self._log, self._ends, self._divider, self._frame_log = log, ends, divider, frame_log
        count = len(ends.rows)
        # By direction: whether the capture lacks its last messages, or any; and how many gaps it has had so far.
        self._is_cut = np.isin(ends.rows["id"], log.cut_flows) | (ends.rows["packets"] == 0)
        self._is_lossy, self._gaps = self._is_cut | (ends.rows["missing"] > 0), np.zeros(count, np.int64)
        # Until the ends of a connection were told from their rivals, its answers were not timed.
        self._is_timed = ~np.isin(np.arange(count), ends.directions[ends.directions != ends.message_directions])
        # By connection: whether it carries storage, its NVMe queue, and how many commands it was set up for.
        self.is_storage, (self.queue_ids, self.queue_sizes) = np.zeros(count // 2, bool), np.full((2, count // 2), NONE)
        # By connection: its messages, those whose ACK was captured first, and its misplaced and unpaired completions.
        self._counts = {name: np.zeros(count // 2, np.int64) for name in ("all", "early", "misplaced", "unpaired")}
        replies = ends.rows["handshake_frame"][1::2]
        setups = log.capsules.select(replies)
        self.queue_sizes[:] = take_or(setups["credits"], find_sorted(setups["frame"], replies))

    @property
    def has_gaps(self) -> Bools:
        """The connections of which the capture lacks a message."""
        result: Bools = self._is_lossy[::2] | self._is_lossy[1::2]
        return result

    def list_skew_flags(self) -> Ints:
        """Return for each connection the flags of all its I/Os. Call it after the last I/O."""
        total, early, misplaced, unpaired = self._counts.values()
        is_skewed = (early > _EARLY_SHARE * total) & (misplaced > 0)
        result: Ints = is_skewed * (Flag.IS_SKEWED.value | (unpaired > 0) * Flag.IS_DOUBTFUL.value)
        return result

    def _count(self, name: str, directions: Ints) -> None:
        self._counts[name] += sum_by_group(directions >> 1, len(self.is_storage))

    def __iter__(self) -> Iterator[Columns]:
        """Yield the I/Os, with the columns of `IO_COLUMNS`, in no order."""
        waiting: list[Columns] = []
        # Reading goes on in other threads, and takes as long as the rest.
        for part in thread_map(self._read, self._log.messages.list_ranges()):
            if len((new := self._admit(part))["order"]):
                messages = concatenate([*waiting, new])
                pairs = self._join(messages)
                is_open = self._find_open(messages, pairs, new["start"][-1])
                waiting = [take_rows(messages, np.flatnonzero(take_or(is_open, messages["io"], False)))]
                # Of those given up with no completion, only one whose tag was used again is known to have had none.
                is_over = (pairs.successor != NONE) & ~self._is_lossy[messages["queue"][pairs.command] ^ 1]
                yield from self._describe(messages, pairs, ~is_open, is_over)
        for messages in waiting:
            pairs = self._join(messages)
            yield from self._describe(messages, pairs, *np.ones((2, len(pairs.command)), bool))

    def _read(self, orders: tuple[int, int]) -> Columns:
        """Return a range of the messages, with what their capsules say. Any thread may call it."""
        rows = self._log.messages.read(*orders)
        rows["direction"] = self._ends.message_directions[rows.pop("flow")]
        capsules = self._log.capsules.select(rows["number"])
        at = find_sorted(capsules["frame"], rows["number"])
        return rows | {name: np.append(capsules[name], NONE)[at] for name in CAPSULE_COLUMNS[1:]}

    def _admit(self, rows: Columns) -> Columns:
        """Return those of the next messages that are of storage connections, with their queues and the gaps so far."""
        is_io = (rows["kind"] == Kind.COMMAND) | (rows["kind"] == Kind.COMPLETION)
        self.is_storage[rows["direction"][is_io & (rows["direction"] != NONE)] >> 1] = True
        if not (is_kept := take_or(self.is_storage, rows["direction"] >> 1, False)).all():
            rows = take_rows(rows, np.flatnonzero(is_kept))
        opcode, direction, status = rows.pop("opcode"), rows["direction"], rows["status"]
        np.maximum.at(self.queue_ids, direction >> 1, rows.pop("queue_id"))
        np.maximum.at(self.queue_sizes, direction >> 1, np.where(rows["kind"] == Kind.COMMAND, rows["credits"], NONE))
        rows["queue"] = direction ^ (rows["kind"] != Kind.COMMAND)
        rows["is_read"] = _FLAGS[opcode] & opcodes.IS_READ != 0
        rows["is_transfer"] = (_FLAGS[opcode] & opcodes.HAS_LENGTH != 0) & (status & Status.LACKS_EXTENSION == 0)
        is_untimed = (status & Status.IS_ANSWERED != 0) & (rows.pop("latency") == NONE)
        rows["is_acked_early"] = is_untimed & (status & Status.HAS_GAP == 0) & self._is_timed[direction]
        self._count("all", direction)
        self._count("early", direction[rows["is_acked_early"]])
        has_start = status & (Status.HAS_START | Status.LACKS_REQUEST) == Status.HAS_START
        # A SEND that cannot be read is as good as missing.
        is_gap = is_in(rows["number"], self._log.after_gaps) | (_IS_SEND[opcode] & (rows["kind"] == NONE) & has_start)
        self._is_lossy[direction[is_gap]] = True
        # So is a message without its start, though a capture that drops nothing may begin with some.
        is_gap |= ~has_start
        # Nothing shows what a tap that drops packets missed before a direction's first message.
        firsts = min_by_group(direction, len(self._gaps), np.arange(len(direction)))
        is_gap[firsts[(firsts != NONE) & self._is_lossy & (self._gaps == 0)]] = True
        return rows | self._count_gaps(direction, is_gap, rows["kind"] == Kind.COMPLETION)

    def _count_gaps(self, direction: Ints, is_gap: Bools, looks_ahead: Bools) -> Columns:
        """Return for each message the gaps so far in its own direction, and in the other.

        A gap shows only at the message after it, so where it `looks_ahead`, the other direction's next is counted too.
        """
        own, other = self._gaps[direction], self._gaps[direction ^ 1]
        if is_gap.any() or self.has_gaps[direction >> 1].any():
            order, places = argsort_groups(direction), np.arange(len(direction))
            keys, totals = direction[order] << 32 | order, np.append(0, np.cumsum(is_gap[order]))
            for counts, way in ((own, direction), (other, direction ^ 1)):
                at = keys.searchsorted(way << 32 | places, "right")
                counts += totals[at] - totals[keys.searchsorted(way << 32)]
            has_next = take_or(direction[order], at) == way
            other += looks_ahead & np.where(has_next, take_or(is_gap[order], at, False), self._is_lossy[way])
            self._gaps += sum_by_group(direction[is_gap], len(self._gaps))
        return {"gaps": own, "other_gaps": other}

    def _join(self, messages: Columns) -> Pairs:
        """Return the I/Os, and give each message its `io`, or NONE."""
        pairs = pair_commands(messages, self.has_gaps)
        self._count("misplaced", messages["queue"][pairs.misplaced])
        self._count("unpaired", messages["queue"][pairs.completion[pairs.command == NONE]])
        commands = np.flatnonzero(pairs.command != NONE)
        frames = messages["number"][pairs.command[commands]]
        order, buffers = np.argsort(frames), self._log.buffers.select(frames)
        buffers["io"] = commands[order[frames[order].searchsorted(buffers["frame"])]]
        io, outside = assign_transfers(messages, pairs, buffers)
        for rows in pairs[:2]:
            io[rows[rows != NONE]] = np.flatnonzero(rows != NONE)
        reused_at = take_or(take_or(messages["start"], pairs.successor), io)
        messages.update(io=io, is_outside=outside.view(np.int8), reused_at=reused_at)
        return pairs

    def _find_open(self, messages: Columns, pairs: Pairs, now: int) -> Bools:
        """Return the I/Os that later messages may add to, as far as there is room for them."""
        first = np.where(pairs.command == NONE, pairs.completion, pairs.command)
        back = messages["queue"][first] ^ 1
        # A successor that is close may only have been captured ahead of the completion.
        is_pending = (pairs.successor == NONE) | (take_or(messages["start"], pairs.successor) + SKEW_NS >= now)
        is_pending &= self._ends.rows["packets"][back] > 0
        is_recent = take_or(messages["done"], pairs.completion) + SKEW_NS >= now
        at = np.flatnonzero(np.where(pairs.completion == NONE, is_pending, is_recent))
        # Those that may turn out incomplete have the first claim.
        at = at[np.lexsort((-first[at], (pairs.completion[at] != NONE) | self._is_lossy[back[at]]))]
        sizes, is_open = sum_by_group(messages["io"] + 1, len(first) + 1)[1:], np.zeros(len(first), bool)
        is_open[at[np.cumsum(sizes[at]) <= 4 * self._log.size]] = True
        return is_open

    def _describe(self, messages: Columns, pairs: Pairs, is_final: Bools, is_over: Bools) -> Iterator[Columns]:
        """Yield the rows of some of the I/Os, if there are any."""
        if not is_final.any():
            return
        messages["io"] = io = np.where(take_or(is_final, messages["io"], False), messages["io"], NONE)
        count = len(is_final)
        command, completion = pairs.command, pairs.completion
        first = np.where(command == NONE, completion, command)
        rows = {name: messages[name][first] for name in ("order", "queue", "protocol", "tag", "start")}
        rows |= {name: take_or(messages[name], command) for name in _OF_COMMAND}
        rows["closed"] = take_or(messages["order"], completion)
        rows["command_frame"], rows["completion_frame"] = (take_or(messages["number"], each) for each in pairs[:2])
        rows["credits"] = take_or(messages["credits"], completion)

        own = np.flatnonzero(io != NONE)
        transfers = own[messages["is_transfer"][own]]
        rows["transfers"] = sum_by_group(io[transfers], count)
        rows["moved"] = sum_by_group(io[transfers], count, messages["length"][transfers])
        rows["first_frame"] = min_by_group(io[own], count, messages["number"][own])
        rows["last_frame"] = max_by_group(io[own], count, messages["last_frame"][own])
        # A long RPC reply is written into a buffer, and its SEND only says so.
        answer, bodies = completion.copy(), transfers[messages["kind"][transfers] == Kind.BODY]
        bodies = bodies[(messages["tag"][bodies] == rows["tag"][io[bodies]]) & (completion[io[bodies]] != NONE)]
        answer[io[bodies]] = bodies
        rows["result"], rows["length"] = take_or(messages["result"], answer), take_or(messages["size"], command)

        refused, refusal = own[messages["status"][own] & Status.IS_REFUSED != 0], np.full(count, NONE)
        refusal[io[refused]] = refused
        rows["refused_frame"] = take_or(messages["number"], refusal)
        rows["flags"] = self._list_flags(messages, pairs, rows, refusal, is_over)
        rows |= self._divider.divide(messages, pairs)
        rows["latency"][rows["flags"] & (Flag.IS_DOUBTFUL | Flag.LACKS_END).value != 0] = NONE
        if self._frame_log:
            self._frame_log.put("io", messages["number"][own], rows["first_frame"][io[own]])
        yield take_rows(rows, np.flatnonzero(is_final))

    def _list_flags(self, messages: Columns, pairs: Pairs, rows: Columns, refusal: Ints, is_over: Bools) -> Ints:
        command, completion, back = pairs.command, pairs.completion, rows["queue"] ^ 1
        status, is_paired = messages["status"][command], (command != NONE) & (completion != NONE)
        has_gap = is_paired & (messages["gaps"][completion] > messages["other_gaps"][command])
        may_recur = (messages["other_gaps"][completion] > messages["gaps"][command]) & (
            rows["protocol"] != Protocol.NFS
        )
        is_delivered = (status & Status.IS_ANSWERED != 0) | (completion != NONE)
        # Where only the tap has lost the target's packets, the initiator does not send the command again.
        shows_delivery = is_delivered | ((messages["is_resent"][command] == 1) & ~self._is_cut[back])
        shows_all = is_over & ~self._is_cut[back] & (messages["other_gaps"][command] == self._gaps[back])
        is_stale = is_paired & (messages["psn"][refusal] > messages["psn"][completion])
        is_partial = (rows["length"] == NONE) | (rows["moved"] + rows["inline"] < rows["length"])
        is_partial &= take_or(messages["lacks_buffers"], command) == 1
        lacks_end, io = messages["status"] & Status.HAS_END == 0, messages["io"]
        is_unfinished = sum_by_group(io[lacks_end & (io != NONE)], len(command)) > 0
        flags = {
            Flag.IS_DELIVERED: is_delivered,
            Flag.SHOWS_DELIVERY: shows_delivery,
            Flag.SHOWS_COMPLETION: shows_delivery & shows_all,
            Flag.MAY_LACK_TRANSFER: has_gap | is_unfinished | is_partial,
            Flag.IS_DOUBTFUL: has_gap & may_recur,
            Flag.LACKS_END: take_or(lacks_end, completion, False),
            Flag.IS_OUTSIDE: take_or(messages["is_outside"] & messages["is_transfer"], refusal) == 1,
            Flag.IS_STALE: is_stale & take_or(messages["is_transfer"], refusal, False),
        }
        result: Ints = np.sum([each * flag.value for flag, each in flags.items()], axis=0)
        return result
