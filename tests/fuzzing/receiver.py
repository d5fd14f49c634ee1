"""An RC responder's checks of a RoCE v2 request, written without ibwire, and two copies that each have a bug."""

import struct
import zlib

MTU, QP = 512, 17
# By opcode: the bytes of extension headers, and whether a payload may follow.
LAYOUTS = {0x04: (0, True), 0x05: (4, True), 0x0A: (16, True), 0x0C: (16, False)}
expected_psn = 0xFFFFF0


def require(condition, reason):
    if not condition:
        raise ValueError(reason)


def receive(frame, largest=MTU):
    global expected_psn
    require(len(frame) >= 58 and frame[12:15] == b"\x08\x00\x45", "not IPv4")
    require(sum(struct.unpack_from(">10H", frame, 14)) % 0xFFFF == 0, "IP checksum")
    end = 14 + int.from_bytes(frame[16:18])
    require(58 <= end <= len(frame) and end % 4 == 2 and int.from_bytes(frame[38:40]) == end - 34, "length")
    masked = bytes(0xFF if at in (15, 22, 24, 25, 40, 41, 46) else byte for at, byte in enumerate(frame[: end - 4]))
    require(zlib.crc32(b"\xff" * 8 + masked[14:]).to_bytes(4, "little") == frame[end - 4 : end], "ICRC")
    require(frame[30:34] == bytes([10, 0, 0, 7]) and int.from_bytes(frame[47:50]) == QP, "not for us")
    require(frame[42] in LAYOUTS and not frame[43] & 15, "opcode or version")
    require(int.from_bytes(frame[51:54]) == expected_psn, "PSN")
    extension, has_payload = LAYOUTS[frame[42]]
    size, length = end - 58 - extension - (frame[43] >> 4 & 3), int.from_bytes(frame[66:70])
    require(0 <= size <= largest * has_payload, f"a payload of {size} bytes")
    require(frame[42] != 0x0A or length == size, "DMA length")
    va, r_key = int.from_bytes(frame[54:62]), int.from_bytes(frame[62:66])
    require(extension < 16 or not length or (r_key == 7 and 0x1000 <= va <= 0x11000 - length), "access")
    expected_psn = (expected_psn + (max(1, -(-length // MTU)) if frame[42] == 0x0C else 1)) % 2**24


def too_strict(frame):
    receive(frame, MTU - 1)


def too_lax(frame):
    receive(frame, MTU + 4)
