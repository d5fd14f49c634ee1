"""What a table holds about flow control."""

from typing import NamedTuple

import numpy as np

from ibwire.analysis.links.dcbx import Announcement, announcements
from ibwire.flow_control import blocks
from ibwire.headers.crcs import VCRC
from ibwire.headers.flow_control import PRIORITIES, LinkOp
from ibwire.headers.routing import LRH, MANAGEMENT_VL
from ibwire.table.accessors import has, mapped, numbers, stamps
from ibwire.table.checksums import BAD
from ibwire.table.columns import Array
from ibwire.table.table import Table

# The op of a data packet, and the priority of a PAUSE frame.
DATA = -1
WHOLE_LINK = len(PRIORITIES)
# By the LRH's length, which is in words and leaves out the VCRC.
_COSTS = np.array(
    [blocks(4 * words + VCRC.size) for words in range(1 << (LRH._spec.fields["packet_length"].form.bits or 0))]
)


class LanePackets(NamedTuple):
    """Link packets, and the data packets between them."""

    frames: Array
    times: Array
    ports: Array
    vls: Array
    ops: Array
    # A link packet's FCTBS, or what a data packet costs.
    blocks: Array
    limits: Array


class PauseOrders(NamedTuple):
    """A row for each priority that a frame speaks of."""

    frames: Array
    times: Array
    ports: Array
    senders: Array
    priorities: Array
    quanta: Array


class LinkNotes(NamedTuple):
    lanes: LanePackets | None
    pauses: PauseOrders | None
    announcements: list[Announcement]


def link_notes(table: Table) -> LinkNotes | None:
    notes = LinkNotes(
        _lane_packets(table) if table.headers & {"lrh", "flow_control"} else None,
        _pause_orders(table) if table.headers & {"pause", "pfc"} else None,
        list(announcements(table)),
    )
    return notes if any(notes) else None


def _lane_packets(table: Table) -> LanePackets:
    is_link, ops = has(table, "flow_control"), numbers(table, "flow_control.op")
    # A receiver throws away a link packet that is damaged.
    is_sound = (ops <= max(LinkOp)) & (numbers(table, "lpcrc.status") != BAD)
    vls = np.where(is_link, numbers(table, "flow_control.vl"), numbers(table, "lrh.vl"))
    costs = _COSTS[numbers(table, "lrh.packet_length")]
    keep = np.where(is_link, is_sound, has(table, "lrh")) & (vls != MANAGEMENT_VL)
    counts = np.where(is_link, numbers(table, "flow_control.fctbs"), costs)
    small = vls, np.where(is_link, ops, DATA), counts, numbers(table, "flow_control.fccl")
    return LanePackets(*stamps(table, keep), *(column[keep].astype(np.int16) for column in small))


def _pause_orders(table: Table) -> PauseOrders:
    enable = numbers(table, "pfc.enable") | has(table, "pause").astype(np.int64) << WHOLE_LINK
    rows = np.flatnonzero(enable)
    names = [*(f"pfc.quanta{priority}" for priority in PRIORITIES), "pause.quanta"]
    used = np.flatnonzero(np.bitwise_or.reduce(enable) >> np.arange(len(names)) & 1)
    quanta = np.array([numbers(table, names[bit])[rows] for bit in used], np.int64).reshape(len(used), len(rows))
    at, which = np.nonzero(enable[rows, None] >> used & 1)
    senders = mapped(table, "ethernet.src", lambda mac: int(mac.replace(":", ""), 16))
    return PauseOrders(*stamps(table, rows[at]), senders[rows[at]], used[which], quanta[which, at])
