"""One capture of a comparison. Its packets wait in a temporary file, and only their hashes stay in memory."""

import pickle
from array import array
from collections.abc import Iterable
from typing import IO, NamedTuple

from ibwire.analysis.diff.fields import is_cut, packet_parts, packet_verdicts
from ibwire.analysis.diff.flows import FlowTable
from ibwire.analysis.diff.ignoring import Ignored, mask_headers
from ibwire.capture.frames import Frame
from ibwire.capture.links import UNKNOWN
from ibwire.codec.decoder import DecodedPacket, decode


class NumberedPacket(NamedTuple):
    number: int
    packet: DecodedPacket


class IndexedCapture:
    """The packets of a capture by position, with hashes of each that leave out what is ignored."""

    def __init__(self, frames: Iterable[Frame], ignored: Ignored, spool: IO[bytes]) -> None:
        # Headers and payload.
        self.content = array("q")
        # The same, and each checksum and CRC that is not good.
        self.content_and_verdicts = array("q")
        # The opcode, QP and PSN, which name a packet however a switch has changed it.
        self.identity = array("q")
        # The opcode, or else the innermost header.
        self.kind = array("q")
        self.kind_and_payload = array("q")
        # Filled only if PSNs are ignored: otherwise they tell similar packets apart by themselves.
        self.flows = FlowTable()
        self.cut_frames = self.unknown_link_frames = 0
        self._ignored, self._spool, self._offsets = ignored, spool, array("q", [0])
        for frame in frames:
            packet = frame.packet
            self._add_hashes(packet)
            if "bth.psn" in ignored.names:
                self.flows.add(packet, frame.number)
            self.cut_frames += is_cut(packet)
            self.unknown_link_frames += frame.link == UNKNOWN
            self._offsets.append(self._offsets[-1] + spool.write(pickle.dumps((frame.number, packet._source))))

    def __len__(self) -> int:
        return len(self.content)

    def __getitem__(self, at: int) -> NumberedPacket:
        self._spool.seek(start := self._offsets[at])
        number, (data, link, wire_length, udp_ports) = pickle.loads(self._spool.read(self._offsets[at + 1] - start))
        return NumberedPacket(number, decode(data, link, wire_length=wire_length, udp_ports=udp_ports))

    def _add_hashes(self, packet: DecodedPacket) -> None:
        stack, names = packet._stack, self._ignored.names
        parts = [value for name, value in packet_parts(packet, self._ignored).items() if name not in names]
        content = hash((stack.placed, mask_headers(packet, self._ignored), *parts))
        faults = [
            (place, verdict)
            for place, verdict in packet_verdicts(packet)
            if verdict.status != "good" and place[0] not in names
        ]
        self.content.append(content)
        self.content_and_verdicts.append(hash((content, *faults)))
        # Without PSNs, only this tells one kind of MAD from another.
        attribute = mad.attribute_id if "bth.psn" in names and (mad := packet.mad) else None
        if bth := packet.bth:
            opcode, qp, psn = (
                None if f"bth.{name}" in names else getattr(bth, name) for name in ("opcode", "dest_qp", "psn")
            )
            self.identity.append(hash((opcode, qp, psn, attribute)))
            self.kind.append(hash((opcode,)))
        else:
            self.identity.append(content)
            self.kind.append(hash(stack.placed[-1].spec.name if stack.placed else packet.link))
        self.kind_and_payload.append(hash((self.kind[-1], attribute, "payload.data" in names or packet.payload)))
