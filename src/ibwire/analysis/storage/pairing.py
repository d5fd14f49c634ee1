"""Pairs each command with its completion, by their tag.

A tag is used again as soon as its command has completed, and a sniffer may write one direction a little ahead of the
other. So where the capture lacks nothing, the commands and the completions of one tag are paired by count. Where it
does, counts are no guide, and a completion is that of the command just before it.
"""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.arrays import (
    NONE,
    Columns,
    accumulate_max,
    argsort_groups,
    find_latest,
    find_run_starts,
    shift_left,
    shift_right,
    take_or,
)
from ibwire.analysis.storage.capsules import Kind
from ibwire.table.columns import Bools, Ints, factorize

# How far a sniffer's two directions may be apart, for its times to be used.
SKEW_NS = 1_000_000
# A tag that is used again this much later, with no completion between, was freed by an abort.
_ABORT_NS = 500_000_000


class Pairs(NamedTuple):
    """For each I/O, rows of the messages, or NONE."""

    command: Ints
    completion: Ints
    # The next command with its tag.
    successor: Ints
    # Not by I/O: the completions that are more than `SKEW_NS` out of place, or have no command in mid-capture.
    misplaced: Ints


def pair_commands(messages: Columns, is_lossy: Bools) -> Pairs:
    """Return the I/Os of some messages in order. `is_lossy` is by connection."""
    at = np.flatnonzero((messages["kind"] == Kind.COMMAND) | (messages["kind"] == Kind.COMPLETION))
    if not len(at):
        return Pairs(at, at, at, at)
    tags = factorize(len(at), [messages["queue"][at], messages["tag"][at]]).which
    at, tags = at[order := argsort_groups(tags)], tags[order]
    is_command, is_new_tag = messages["kind"][at] == Kind.COMMAND, find_run_starts(tags)
    waits, is_lossy = np.diff(messages["start"][at], prepend=0), is_lossy[messages["queue"][at] >> 1]
    is_after_abort = shift_right(is_command, False) & (waits > _ABORT_NS)
    starts = is_new_tag | (is_command & (is_lossy | is_after_abort))

    is_surplus = _find_surplus(is_command, starts)
    # A completion is ahead of its command if the command's ACK is too, or if no other completion follows.
    is_alone, is_early = shift_left(is_command | is_new_tag, True), messages["is_acked_early"][at]
    is_behind = (is_alone & (waits <= SKEW_NS)) | (is_early & (waits <= _ABORT_NS))
    is_ahead = shift_left(~starts & is_command & is_behind, False)
    is_orphan = is_surplus & ~is_ahead

    commands, completions = np.flatnonzero(is_command), np.flatnonzero(~is_command & ~is_orphan)
    runs = np.cumsum(starts)
    firsts = (np.cumsum(is_command) - is_command)[find_latest(starts)[completions]]
    places = firsts + np.arange(len(completions)) - find_latest(find_run_starts(runs[completions]))
    is_paired = take_or(runs[commands], places) == runs[completions]
    completion = np.full(len(commands), NONE)
    completion[places[is_paired]] = at[completions[is_paired]]
    successor = np.where(shift_left(tags[commands]) == tags[commands], shift_left(at[commands]), NONE)
    orphans = at[np.append(np.flatnonzero(is_orphan), completions[~is_paired])]
    lacking = np.full(len(orphans), NONE)
    sent, done, reused = (take_or(messages["start"], each) for each in (at[commands], completion, successor))
    is_late = (successor != NONE) & (done > reused + SKEW_NS)
    misplaced = completion[(completion != NONE) & ((done + SKEW_NS < sent) | is_late)]
    columns = (at[commands], lacking), (completion, orphans), (successor, lacking)
    return Pairs(*map(np.concatenate, (*columns, (misplaced, at[is_orphan & ~is_new_tag & ~is_lossy]))))


def _find_surplus(is_command: Bools, starts: Bools) -> Bools:
    """Return the completions that come when no command of their run is open."""
    steps = np.where(is_command, -1, 1)
    totals = np.cumsum(steps)
    most = accumulate_max(np.maximum(totals - (totals - steps)[find_latest(starts)], 0), starts)
    result: Bools = most > shift_right(most) * ~starts
    return result
