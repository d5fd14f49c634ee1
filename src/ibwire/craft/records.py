"""What a capture records beside a packet, once that packet has been rewritten."""

from ibwire.capture import Record
from ibwire.capture.frames import Frame
from ibwire.capture.record import CRC_ERROR, FCS_LENGTH, HAS_FCS
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.patcher import FCS_SIZE, has_good_fcs, with_fcs


class RecordBuilder:
    """Puts rewritten packets into their frames' records. A wrong FCS or VCRC that is left behind becomes a flag."""

    def __init__(self, *, repairs: bool) -> None:
        self._repairs = repairs
        # Those on which a frame had a good FCS, for a file that does not say that it stores one.
        self._interfaces_with_fcs: set[int] = set()

    def build(self, frame: Frame, packet: DecodedPacket) -> Record:
        number, time_ns, old, _, link, interface, comment, drops, flags = frame._record
        data = bytes(packet)
        if self._ends_in_fcs(frame):
            # The anonymiser zeroes the FCS, and a change of link drops it.
            if packet.link != link or len(packet.trailer) != len(frame.packet.trailer) or not any(packet.trailer):
                flags = flags & ~FCS_LENGTH | CRC_ERROR * (with_fcs(old) != old)
            elif self._repairs:
                data = with_fcs(data)
        if packet.link != link and (vcrc := frame.packet.vcrc) and vcrc.status == "bad":
            flags |= CRC_ERROR
        if self._repairs:
            flags &= ~CRC_ERROR
        return Record(number, time_ns, data, packet.wire_length, packet.link, interface, comment, drops, flags)

    def _ends_in_fcs(self, frame: Frame) -> bool:
        _, _, data, wire_length, link, interface, _, _, flags = frame._record
        if link != "ethernet" or len(data) != wire_length:
            return False
        if flags & FCS_LENGTH == HAS_FCS:
            return True
        if len(trailer := frame.packet.trailer) < FCS_SIZE or not any(trailer):
            return False
        if has_good_fcs(frame.packet):
            self._interfaces_with_fcs.add(interface)
        return interface in self._interfaces_with_fcs


def strip_record(record: Record) -> Record:
    """Return the record without its comment and drop count, and with no flag but that of a CRC error."""
    return record._replace(comment=None, drops=0, flags=record.flags & CRC_ERROR)
