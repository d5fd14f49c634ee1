"""Whether two packets with one PSN are the same request."""

import zlib

from ibwire.transport.engine import Flow, Packet, has_same_headers
from ibwire.transport.opcodes import EXTENSION_SIZES, IS_READ, NO_EXTENSION, TRIMMED

# Connecting anew takes at least this long, and no ACK is overtaken for so long.
RECONNECT_NS = 10**8


def is_resend(request: Packet, psn: int, earlier: Packet, flow: Flow) -> bool:
    """Return whether a request says what the earlier one with its PSN did."""
    if request.opcode != earlier.opcode:
        return False
    if (request.flags | earlier.flags) & (TRIMMED | NO_EXTENSION):
        return True
    if request.flags & IS_READ:
        # A READ is asked again for what is left of it, or for a part of that.
        return request.r_key == earlier.r_key and 0 <= request.va - earlier.va <= max(
            earlier.number - request.number, 0
        )
    if not has_same_headers(request, earlier):
        return False
    # An adapter reads the payload anew for a resend, and an application may have changed it meanwhile.
    is_going_back = bool(flow.is_in_round) or psn in (flow.wanted or ())
    return is_going_back or not (request.icrc and earlier.icrc) or has_same_bytes(request, earlier)


def has_same_bytes(one: Packet, other: Packet) -> bool:
    """Return whether two packets have the same bytes after the BTH, whatever their IP ids and UDP ports.

    A CRC is linear, so the ICRCs then differ by just what the headers' difference becomes over that many bytes.
    """
    if one.opcode >= len(EXTENSION_SIZES) or (not one.size and not EXTENSION_SIZES[one.opcode]):
        return True
    zeros = bytes(EXTENSION_SIZES[one.opcode] + one.size + -one.size % 4)
    return one.icrc ^ other.icrc == zlib.crc32(zeros, one.header_crc) ^ zlib.crc32(zeros, other.header_crc)
