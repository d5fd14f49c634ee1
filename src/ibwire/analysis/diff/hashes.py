"""The hashes by which packets are paired. They leave out what is ignored."""

import numpy as np

from ibwire.analysis.arrays import mix
from ibwire.analysis.diff.ignored import Ignored
from ibwire.analysis.diff.packets import ABSENT, PacketColumns, read_or_absent
from ibwire.analysis.diff.verdicts import verify_frames
from ibwire.capture.batch import LINKS
from ibwire.table.checksums import GOOD
from ibwire.table.columns import Array
from ibwire.table.table import get_integers, has_field


def hash_packets(packets: PacketColumns, ignored: Ignored) -> dict[str, Array]:
    """Return these columns of hashes:

    - `content`: the headers and the payload.
    - `faults`: each checksum and CRC that is not good.
    - `identity`: the opcode, QP and PSN, which name a packet however a switch has changed it.
    - `kind`: the opcode, or else the name of the innermost header or of the link.
    - `kind_and_payload`.
    """
    table, names, nothing = packets.table, ignored.names, np.zeros(len(packets.table), np.int64)
    payload = nothing if "payload.data" in names else packets.payload.hash()
    parts = {
        "payload.length": packets.payload_length,
        "pad.data": packets.pad.hash(),
        "trailer.data": packets.trailer.hash(),
        "frame.link": packets.link,
        "frame.wire_length": packets.wire_length,
        "frame.captured_length": packets.frames.sizes,
    }
    stacks = [layout.stack.placed for layout in packets.layouts]
    headers = np.array(list(map(hash, stacks)))[packets.layout], packets.headers.hash()
    content = mix(*headers, payload, *(part for name, part in parts.items() if name not in names))
    faults = nothing.copy()
    for place, (statuses, values) in verify_frames(table.dissections).items():
        if place[0] not in names:
            faults += mix(values ^ hash(place), statuses) * ((statuses != GOOD) & (statuses != ABSENT))

    # Without PSNs, only this tells one kind of MAD from another.
    attribute = read_or_absent(table, "mad.attribute_id") if "bth.psn" in names else nothing
    opcode, qp, psn = (
        nothing if name in names else get_integers(table, name) for name in ("bth.opcode", "bth.dest_qp", "bth.psn")
    )
    has_bth = has_field(table, "bth")
    innermost = np.array([hash(placed[-1].spec.name) if placed else 0 for placed in stacks])[packets.layout]
    kind = np.where(has_bth, opcode, np.where(innermost, innermost, np.array(list(map(hash, LINKS)))[packets.link]))
    return {
        "content": content,
        "faults": faults,
        "identity": np.where(has_bth, mix(opcode ^ hash("identity"), qp, psn, attribute), content),
        "kind": kind,
        "kind_and_payload": mix(kind ^ hash("kind_and_payload"), attribute, payload),
    }
