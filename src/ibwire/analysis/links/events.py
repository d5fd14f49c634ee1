"""Takes from a table the link packets, pause frames and DCBX announcements, on any thread."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ibwire.analysis.links.dcbx import Announcement, extract_announcements
from ibwire.capture.batch import LINKS
from ibwire.flow_control import blocks
from ibwire.headers.crcs import VCRC
from ibwire.headers.flow_control import PRIORITIES, LinkOp
from ibwire.headers.routing import LRH, MANAGEMENT_VL
from ibwire.table.checksums import BAD
from ibwire.table.columns import Ints, Rows, factorize
from ibwire.table.table import Table, get_frame_metadata, get_integers, has_field, map_to_integers

# What stands for the op of a data packet, which has none.
DATA = -1
# What stands for the priority of a PAUSE frame, which stops them all.
WHOLE_LINK = len(PRIORITIES)
# The frames whose MAC addresses are read: the first few, and then one in a prime number, to be in step with no traffic.
_SAMPLED_FIRST, _SAMPLED_EVERY = 256, 251
_MAC_SIZE = 6
# The credit that a packet takes, by its LRH's length, which is in words and leaves out the VCRC.
_BLOCKS_BY_LENGTH = np.array(
    [blocks(4 * words + VCRC.size) for words in range(1 << (LRH._spec.fields["packet_length"].form.bits or 0))]
)


class LanePackets(NamedTuple):
    """The InfiniBand flow-control packets and data packets of a table, as columns."""

    frames: Ints
    times: Ints
    ports: Ints
    vls: Ints
    ops: Ints
    # In 64-byte blocks: a link packet's FCTBS, or the credit that a data packet takes; and a link packet's FCCL.
    blocks: Ints
    limits: Ints

    def take(self, rows: slice | Ints) -> "LanePackets":
        return LanePackets(*(column[rows] for column in self))


class PauseRequests(NamedTuple):
    """The PAUSE and PFC frames of a table, as columns, with a row for each priority that a frame names."""

    frames: Ints
    times: Ints
    ports: Ints
    senders: Ints
    priorities: Ints
    quanta: Ints

    def split_by_queue(self) -> Iterator[tuple[tuple[int, int, int], Rows]]:
        """Yield each port, sender and priority with its rows, in the order of their first. There must be some."""
        distinct = factorize(len(self.frames), (self.ports, self.senders, self.priorities))
        for first, rows in sorted(zip(distinct.first_rows.tolist(), distinct.split(), strict=True)):
            yield (int(self.ports[first]), int(self.senders[first]), int(self.priorities[first])), rows


class AddressSample(NamedTuple):
    """The MAC addresses of a few of a table's unicast frames, as columns."""

    frames: Ints
    ports: Ints
    sources: Ints
    destinations: Ints


class LinkEvents(NamedTuple):
    """All that one table holds about flow control."""

    lanes: LanePackets | None
    pauses: PauseRequests | None
    announcements: list[Announcement]
    addresses: AddressSample | None


def extract_link_events(table: Table) -> LinkEvents | None:
    """Return the flow-control events of a table, or None if it has none."""
    events = LinkEvents(
        _extract_lane_packets(table) if table.headers & {"lrh", "flow_control"} else None,
        extract_pause_requests(table) if table.headers & {"pause", "pfc"} else None,
        list(extract_announcements(table)),
        _sample_addresses(table) if "ethernet" in table.headers else None,
    )
    return events if any(events) else None


def _extract_lane_packets(table: Table) -> LanePackets:
    is_link, ops = has_field(table, "flow_control"), get_integers(table, "flow_control.op")
    # A receiver throws away a link packet that is damaged.
    is_valid = (ops <= max(LinkOp)) & (get_integers(table, "lpcrc.status") != BAD)
    vls = np.where(is_link, get_integers(table, "flow_control.vl"), get_integers(table, "lrh.vl"))
    costs = _BLOCKS_BY_LENGTH[get_integers(table, "lrh.packet_length")]
    keep = np.where(is_link, is_valid, has_field(table, "lrh")) & (vls != MANAGEMENT_VL)
    counts = np.where(is_link, get_integers(table, "flow_control.fctbs"), costs)
    narrow = vls, np.where(is_link, ops, DATA), counts, get_integers(table, "flow_control.fccl")
    return LanePackets(*get_frame_metadata(table, keep), *(column[keep].astype(np.int16) for column in narrow))


def _sample_addresses(table: Table) -> AddressSample:
    """Read from the bytes, since a column would take a pass over every frame."""
    batch, numbers = table.batch, table.batch.first_number + table.rows
    rows = table.rows[(numbers <= _SAMPLED_FIRST) | (numbers // _SAMPLED_EVERY * _SAMPLED_EVERY == numbers)]
    rows = rows[(batch.links[rows] == LINKS.index("ethernet")) & (batch.sizes[rows] >= 2 * _MAC_SIZE)]
    octets = np.frombuffer(batch.data, np.uint8)[batch.starts[rows, None] + np.arange(2 * _MAC_SIZE)]
    is_unicast = octets[:, 0] & 1 == 0
    rows, macs = rows[is_unicast], octets[is_unicast].reshape(-1, 2, _MAC_SIZE) @ 256 ** np.arange(_MAC_SIZE)[::-1]
    return AddressSample(batch.first_number + rows, batch.interfaces[rows], macs[:, 1], macs[:, 0])


def extract_pause_requests(table: Table) -> PauseRequests:
    enable = get_integers(table, "pfc.enable") | has_field(table, "pause").astype(np.int64) << WHOLE_LINK
    rows = np.flatnonzero(enable)
    names = [*(f"pfc.quanta{priority}" for priority in PRIORITIES), "pause.quanta"]
    used = np.flatnonzero(np.bitwise_or.reduce(enable) >> np.arange(len(names)) & 1)
    quanta = np.array([get_integers(table, names[bit])[rows] for bit in used], np.int64).reshape(len(used), len(rows))
    at, which = np.nonzero(enable[rows, None] >> used & 1)
    senders = map_to_integers(table, "ethernet.src", lambda mac: int(mac.replace(":", ""), 16))
    return PauseRequests(*get_frame_metadata(table, rows[at]), senders[rows[at]], used[which], quanta[which, at])
