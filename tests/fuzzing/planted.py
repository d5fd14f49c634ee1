"""A small RoCE v2 parser, written without ibwire, with five bugs planted behind its length and ICRC checks."""

import os
import struct
import zlib

BUGS = ("short-reth", "pad-underflow", "nak-table", "psn-loop", "reserved-abort")
WITH_RETH = (0x06, 0x0A, 0x0B, 0x0C)
NAK_REASONS = ["sequence", "invalid request", "access", "operational", "invalid RD request"]


class RejectedError(Exception):
    pass


def checked(frame):
    """The BTH and all after it up to the ICRC, of a frame whose lengths and ICRC are right."""
    if len(frame) < 58 or frame[12:15] != b"\x08\x00\x45" or frame[23] != 17 or frame[36:38] != b"\x12\xb7":
        raise RejectedError("not RoCE v2")
    (ip_length,), (udp_length,) = struct.unpack_from(">H", frame, 16), struct.unpack_from(">H", frame, 38)
    if ip_length != udp_length + 20 or not 58 <= ip_length + 14 <= len(frame):
        raise RejectedError("length")
    packet = bytearray(frame[14 : 14 + ip_length])
    for offset in (1, 8, 10, 11, 26, 27, 32):
        packet[offset] = 0xFF
    if zlib.crc32(b"\xff" * 8 + packet[:-4]).to_bytes(4, "little") != packet[-4:]:
        raise RejectedError("ICRC")
    return frame[42 : 10 + ip_length]


def parse(frame, bugs=BUGS):
    transport = checked(frame)
    opcode, pad, psn, rest = transport[0], transport[1] >> 4 & 3, int.from_bytes(transport[9:12]), transport[12:]
    if opcode in WITH_RETH:
        if len(rest) < 16 and "short-reth" not in bugs:
            raise RejectedError("no RETH")
        struct.unpack_from(">QII", rest)
        rest = rest[16:]
    if opcode == 0x11 and len(rest) >= 4 and rest[0] >> 5 == 3:
        if rest[0] & 31 >= len(NAK_REASONS) and "nak-table" not in bugs:
            raise RejectedError("reserved NAK")
        return NAK_REASONS[rest[0] & 31]
    if pad > len(rest) and "pad-underflow" not in bugs:
        raise RejectedError("pad")
    buffer = bytearray(len(rest) - pad)
    if opcode < 0x20:
        skip_to(psn + 1 if "psn-loop" in bugs else (psn + 1) % 2**24, psn)
    if transport[8] & 0x40 and opcode >> 5 == 1 and "reserved-abort" in bugs:
        os.abort()
    return buffer


def skip_to(wanted, psn):
    while psn != wanted:
        psn = (psn + 1) % 2**24


def parse_fixed(frame):
    return parse(frame, bugs=())
