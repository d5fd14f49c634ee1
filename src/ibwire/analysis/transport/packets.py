"""What the analysis keeps of each packet."""

from dataclasses import dataclass, field

import numpy as np

from ibwire.analysis.transport.addresses import Addresses, mixed
from ibwire.analysis.transport.handshakes import CmMessage, cm_messages
from ibwire.analysis.transport.opcodes import EXTENSION_SIZE, IS_FOLLOWED, IS_RD_OR_DC
from ibwire.headers import AETH, DETH, ECN, MAD, CMReject, CMReply, CMRequest
from ibwire.headers.crcs import ICRC
from ibwire.table.checksums import BAD, GOOD, verify_crcs
from ibwire.table.columns import Array
from ibwire.table.fields import decode_field, decode_view
from ibwire.table.groups import FrameGroup
from ibwire.table.table import Table

PACKET = np.dtype(
    [
        ("frame", "i8"),
        ("time", "i8"),
        ("src", "i8"),
        ("dst", "i8"),
        ("va", "u8"),
        ("r_key", "u4"),
        ("qp", "i4"),
        ("psn", "i4"),
        # The RETH's length, the AETH's MSN or the DETH's source QP. 0 if that header was cut off.
        ("number", "u4"),
        # The same in two copies of one packet, wherever on its way they were taken.
        ("fingerprint", "u4"),
        ("size", "u2"),
        ("ip_id", "u2"),
        ("src_port", "u2"),
        ("opcode", "u1"),
        ("syndrome", "u1"),
        ("flags", "u1"),
        ("dscp", "i1"),
        ("priority", "i1"),
        # Differs between places on its way.
        ("place", "u1"),
    ]
)
GOOD_ICRC, BAD_ICRC, ECN_CAPABLE, MARKED, OVER_UDP, TRIMMED, NO_EXTENSION, ACK_REQ = (1 << bit for bit in range(8))

# Each column is the first of its fields that the packet has, up to its extension headers.
_SOURCES = {
    "va": "reth.va atomiceth.va",
    "r_key": "reth.r_key atomiceth.r_key",
    "qp": "bth.dest_qp",
    "psn": "bth.psn",
    "number": "reth.dma_length aeth.msn deth.src_qp",
    "ip_id": "ipv4.id",
    "src_port": "udp.src_port",
    "opcode": "bth.opcode",
    "syndrome": "aeth.syndrome",
    "dscp": "ipv4.dscp ipv6.dscp grh.dscp",
    "priority": "lrh.sl vlan.pcp",
    "place": "ipv4.ttl ipv6.hop_limit grh.hop_limit",
}
_NEEDED = (AETH, DETH, MAD, CMRequest, CMReply, CMReject)


def opaque(packets: Array) -> Array:
    """NumPy copies records field by field, and these whole."""
    return packets.view(f"V{PACKET.itemsize}")


@dataclass
class TransportNotes:
    """What one table has for the analysis."""

    packets: Array
    addresses: Addresses
    cm: list[CmMessage] = field(default_factory=list)
    # The frames that were cut in a header that the analysis needs.
    unread: list[int] = field(default_factory=list)
    # The frames of transports that are not followed, by their cause in `coverage.CAUSES`.
    unfollowed: list[tuple[str, Array]] = field(default_factory=list)


def transport_notes(table: Table) -> TransportNotes:
    notes = TransportNotes(np.zeros(len(table), PACKET), Addresses())
    is_followed = np.zeros(len(table), bool)
    for group in table.groups:
        if any(placed.spec.ends for placed in group.stack.transport_headers):
            is_followed[group.rows] = _note(notes, table, group)
    notes.packets["frame"] = table.batch.first_number + table.rows
    notes.packets["time"] = np.where(table.batch.has_time, table.batch.times_ns, table.previous_times)[table.rows]
    if not is_followed.all():
        notes.packets = notes.packets.compress(is_followed)
    notes.cm.sort()
    notes.unread.sort()
    return notes


def _note(notes: TransportNotes, table: Table, group: FrameGroup) -> Array:
    """Fill in the group's rows, and say which of them the analysis follows."""
    frames, stack = group.frames, group.stack
    # Not the headers of a tunnel around the packet, nor those of IPoIB inside it. A tag lies just before the rest.
    first = stack.placed.index(stack.transport_headers[0])
    own = {
        placed.spec.name: placed
        for placed in stack.placed[max(0, first - 1) : len(stack.placed) - len(stack.upper_headers)]
    }

    def read(names: str, otherwise: int = 0) -> Array:
        for header, _, name in (each.partition(".") for each in names.split()):
            if placed := own.get(header):
                spec = placed.spec
                column = (
                    decode_field(frames, placed, spec.fields[name])
                    if name in spec.fields
                    else decode_view(frames, placed, spec.views[name])
                )
                assert column
                return column.values
        return np.full(len(frames), otherwise)

    rows = np.zeros(len(frames), PACKET)
    for name, sources in _SOURCES.items():
        rows[name] = read(sources, -1 if name in ("dscp", "priority") else 0)
    rows["src"], rows["dst"] = notes.addresses.read_ends(frames, stack)
    rows["place"] += 101 * table.batch.interfaces[frames.rows].astype(np.uint8)
    # From the opcode, since the capture may have cut the extension headers off.
    start = stack.transport_headers[-1].stop + EXTENSION_SIZE[rows["opcode"]]
    size = rows["size"] = np.maximum(0, group.extents.each(lambda extents: extents.payload_end) - start)
    is_trimmed = group.extents.each(lambda extents: bool(extents.stop and extents.stop.limit != "snaplen"))

    icrc, ecn = verify_crcs(group, ICRC), read("ipv4.ecn ipv6.ecn grh.ecn")
    assert icrc
    status = icrc.status.values
    rows["fingerprint"] = mixed(
        icrc.value.values, rows["ip_id"], size << 16 | rows["opcode"].astype(np.int64) << 8 | rows["syndrome"]
    )
    rows["flags"] = (
        GOOD_ICRC * (status == GOOD)
        + BAD_ICRC * (status == BAD)
        + ECN_CAPABLE * (ecn != ECN.NOT_ECT)
        + MARKED * ((ecn == ECN.CE) | (read("bth.fecn") == 1))
        + TRIMMED * (is_trimmed & (status != GOOD))
        + NO_EXTENSION * (group.blocked is not None and "aeth" not in own)
        + OVER_UDP * ("udp" in own)
        + ACK_REQ * (read("bth.ack_req") == 1)
    )
    opaque(notes.packets)[group.rows] = opaque(rows)
    notes.cm += cm_messages(table, group, rows["src"], rows["dst"])
    cut = group.blocked and group.blocked.spec.cls
    if cut in _NEEDED:
        notes.unread += (table.batch.first_number + frames.rows).tolist()
    if not (is_followed := IS_FOLLOWED[rows["opcode"]]).all():
        numbers, is_dc = table.batch.first_number + frames.rows, IS_RD_OR_DC[rows["opcode"]]
        notes.unfollowed += [("dc", numbers[is_dc]), ("opcode", numbers[~is_followed & ~is_dc])]
    # Without its DETH a datagram has no sender.
    result: Array = is_followed & (cut is not DETH)
    return result
