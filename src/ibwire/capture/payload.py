"""What pcap and pcapng store for a record that is being written."""

from ibwire.capture import erf
from ibwire.capture.limits import MAX_WRITTEN_PACKET_SIZE
from ibwire.capture.links import WRITTEN_AS_ERF
from ibwire.capture.record import Record
from ibwire.errors import CaptureError


def stored(record: Record) -> tuple[bytes, int]:
    """The bytes to store, and their length had the packet not been cut."""
    size = len(record.data)
    wire_length = max(record.wire_length, size)
    if record.link in WRITTEN_AS_ERF:
        return erf.wrap(record, wire_length)
    if size > MAX_WRITTEN_PACKET_SIZE:
        raise CaptureError(f"a packet of {size} bytes is past the limit of {MAX_WRITTEN_PACKET_SIZE}")
    if wire_length >> 32:
        raise CaptureError(f"a wire length of {wire_length} does not fit in 32 bits")
    return record.data, wire_length
