"""Assigns each RDMA WRITE and READ to the command that offered its buffer."""

import numpy as np

from ibwire.analysis.arrays import INT64_MAX, NONE, Columns, argsort_groups, mix, take_or, take_rows
from ibwire.analysis.storage.pairing import Pairs
from ibwire.table.columns import Bools, Ints, factorize
from ibwire.transport.rows import Status

# Where all commands use one R_Key, so many of the last buffers are tried.
_MAX_BUFFERS = 1 << 10


def assign_transfers(messages: Columns, pairs: Pairs, buffers: Columns) -> tuple[Ints, Bools]:
    """Return for each message the I/O whose data it moves, or NONE; and whether it leaves that buffer.

    `buffers` has each one's `io`. A transfer that the initiator refused is of the last command with its R_Key, whatever
    its address and its time.
    """
    result, command = np.full(len(messages["queue"]), NONE), pairs.command[buffers["io"]]
    is_outside = np.zeros(len(result), bool)
    # The target sends the transfers and then the completion, so PSNs give their order even if a packet came late.
    closed_at = take_or(messages["psn"], pairs.completion[buffers["io"]], INT64_MAX)
    offers = buffers | {"queue": messages["queue"][command], "row": command, "closed_at": closed_at}
    offers = take_rows(offers, argsort_groups(command))
    is_refused = messages["status"] & Status.IS_REFUSED != 0
    # Most transfers start where their buffer does, and are found in one step.
    for keys, steps, is_wanted, is_checked in (
        (("queue", "r_key", "va"), 1, messages["is_transfer"], True),
        (("queue", "r_key"), _MAX_BUFFERS, messages["is_transfer"], True),
        (("queue", "r_key"), 1, messages["is_transfer"] & is_refused, False),
    ):
        rows = np.flatnonzero(is_wanted & (result == NONE))
        if not (len(rows) and len(command)):
            continue
        hashes = np.append(mix(*map(offers.__getitem__, keys)), mix(*(messages[name][rows] for name in keys)))
        groups, own = np.split(factorize(len(hashes), [hashes]).which, [len(command)])
        order = argsort_groups(groups)
        groups = groups[order]
        at = np.searchsorted(groups << 32 | offers["row"][order], own << 32 | rows)
        for _ in range(steps):
            is_left = take_or(groups, at - 1) == own
            rows, own, at = rows[is_left], own[is_left], at[is_left] - 1
            offer = order[at]
            skipped, length = messages["va"][rows] - offers["va"][offer], offers["length"][offer]
            is_open = messages["psn"][rows] < offers["closed_at"][offer]
            fits = ((skipped >= 0) & (skipped < length) & is_open) | (not is_checked)
            result[rows[fits]] = offers["io"][offer[fits]]
            is_outside[rows] = (skipped < 0) | (skipped > length - messages["length"][rows])
            if fits.all():
                break
            rows, own, at = rows[~fits], own[~fits], at[~fits]
    rows = np.flatnonzero(messages["is_transfer"] & (result == NONE))
    result[rows], is_outside[rows] = _find_only_candidates(messages, pairs, rows), False
    return result, is_outside


def _find_only_candidates(messages: Columns, pairs: Pairs, rows: Ints) -> Ints:
    """Return for some transfers the one open I/O of their queue whose buffers are not all known, or NONE."""
    ios = np.flatnonzero(take_or(messages["lacks_buffers"], pairs.command) == 1)
    queues, starts = messages["queue"][pairs.command[ios]] << 32, pairs.command[ios]
    stops = np.where(pairs.completion[ios] == NONE, len(messages["queue"]), np.maximum(pairs.completion[ios], starts))
    keys = np.append(queues | starts, queues | stops)
    order, steps = np.argsort(keys), np.repeat([1, -1], len(ios))
    # Where one is open, the sum of the open ones' numbers is its own.
    counts, sums = np.cumsum(np.array([steps, steps * np.tile(ios, 2)])[:, order], axis=1)
    at = keys[order].searchsorted(messages["queue"][rows] << 32 | rows) - 1
    return np.where(take_or(counts, at) == 1, take_or(sums, at), NONE)
