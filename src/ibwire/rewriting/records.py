"""What a capture records beside a packet, once that packet has been rewritten."""

from ibwire.capture import Record
from ibwire.capture.record import CRC_ERROR, FCS_LENGTH, HAS_FCS
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.patcher import with_fcs
from ibwire.frames import Frame


def replace_packet(frame: Frame, packet: DecodedPacket, *, repairs: bool) -> Record:
    """Return the frame's record with another packet. A wrong FCS or VCRC that is left behind becomes an error flag."""
    number, time_ns, old, wire_length, link, interface, comment, drops, flags = frame._record
    data = bytes(packet)
    if link == "ethernet" and flags & FCS_LENGTH == HAS_FCS and len(old) == wire_length:
        # The anonymiser zeroes the FCS, and a change of link drops it.
        if packet.link != link or len(packet.trailer) != len(frame.packet.trailer) or not any(packet.trailer):
            flags = flags & ~FCS_LENGTH | CRC_ERROR * (with_fcs(old) != old)
        elif repairs:
            data = with_fcs(data)
    if (vcrc := frame.packet.vcrc) and not packet.vcrc and vcrc.status == "bad":
        flags |= CRC_ERROR
    if repairs:
        flags &= ~CRC_ERROR
    return Record(number, time_ns, data, packet.wire_length, packet.link, interface, comment, drops, flags)


def strip_record(record: Record) -> Record:
    """Return the record without its comment and drop count, and with no flag but that of a CRC error."""
    return record._replace(comment=None, drops=0, flags=record.flags & CRC_ERROR)
