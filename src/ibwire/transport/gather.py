# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""Gathers the tracker's records from the bytes of frames. Like `engine`, it is typed for Cython and may be compiled.

A record has the `FIELDS`:

- `src`, `dst`: host keys. A host has one key under its IPv4 address and its mapped GID, and on InfiniBand under its
  LID and its GID.
- `key`: a hash of those and the QP; `scope`: the VLANs and the VNI, or for LIDs the interface.
- `flags`: those of `opcodes`, or 0 if the packet is not followed.
- `number`: the RETH's length, the AETH's MSN or the DETH's source QP. `va`: also an atomic's original value.
- `size`: of the payload on the wire. `icrc`, `header_crc`: as computed, of the packet and up to the end of its BTH.
- `dscp`, `priority`: -1 if there is none. Any other field that the frame lacks is 0.
"""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Any

import cython
from cython import bint
from cython import int as i32
from cython import longlong as i64
from cython import ulonglong as u64

from ibwire.headers import ECN
from ibwire.transport import opcodes
from ibwire.values import MULTICAST_LIDS

# In the order in which `gather` writes them and `Engine.feed` reads them.
FIELDS = (
    "frame", "time", "key", "src", "dst", "scope", "qp", "psn", "opcode", "syndrome", "flags", "number", "va", "r_key",
    "size", "icrc", "header_crc", "ip_id", "src_port", "p_key", "dscp", "priority", "ttl", "interface", "immediate",
)  # fmt: skip
# What `gather` is told of each frame. `start` is its offset in the buffer.
# `readable` is how many of its bytes are there, if the capture cut a header; and `flags` are those of its ICRC.
GIVEN = ("start", "readable", "payload_end", "flags", "frame", "time", "interface", "icrc", "header_crc")


class Key:
    """The bits that say what a host key or a scope is made of. A GID is hashed into the bits below them."""

    LID, IPV4 = 1 << 62, 1 << 61
    NATIVE, VNI = 1 << 62, 1 << 61


# Declared again, so that they are C variables when compiled.
LID_KEY = cython.declare(i64, Key.LID)
IPV4_KEY = cython.declare(i64, Key.IPV4)
NATIVE_SCOPE = cython.declare(i64, Key.NATIVE)
VNI_SCOPE = cython.declare(i64, Key.VNI)
ACK_REQ = cython.declare(i32, opcodes.ACK_REQ)
SOLICITED = cython.declare(i32, opcodes.SOLICITED)
MARKED = cython.declare(i32, opcodes.MARKED)
ECN_CAPABLE = cython.declare(i32, opcodes.ECN_CAPABLE)
ZERO_MAC = cython.declare(i32, opcodes.ZERO_MAC)
NO_EXTENSION = cython.declare(i32, opcodes.NO_EXTENSION)
IS_DATAGRAM = cython.declare(i32, opcodes.IS_DATAGRAM)
IS_VENDOR = cython.declare(i32, opcodes.IS_VENDOR)
NOT_ECT = cython.declare(i32, ECN.NOT_ECT.value)
CE = cython.declare(i32, ECN.CE.value)
OPCODE_FLAGS = cython.declare(cython.int[::1], opcodes.OPCODE_FLAGS)  # type: ignore[misc]
SYNDROME_FLAGS = cython.declare(cython.int[::1], array("i", opcodes.SYNDROME_FLAGS))  # type: ignore[misc]
EXTENSION_SIZES = cython.declare(cython.int[::1], opcodes.EXTENSION_SIZES)  # type: ignore[misc]
HAS_PAYLOAD = cython.declare(cython.int[::1], opcodes.HAS_PAYLOAD)  # type: ignore[misc]
SIGN = cython.declare(u64, 1 << 63)
ODD = cython.declare(u64, 0x1E3779B97F4A7C15)
FIRST_MULTICAST_LID = cython.declare(i32, MULTICAST_LIDS.start)
MAPPED_PREFIX = cython.declare(i32, 0xFFFF)
Bytes: Any = cython.typedef(cython.const[cython.uchar][::1])
Integers: Any = cython.typedef(cython.const[cython.longlong][::1])
Matrix: Any = cython.typedef(cython.longlong[:, ::1])  # type: ignore[misc]


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mix(state: u64, value: u64) -> u64:
    state = (state ^ value) * ODD & SIGN - 1
    return state ^ state >> 29


@cython.ccall
@cython.nogil
@cython.exceptval(check=False)
def compute_key(src: i64, dst: i64, qp: i64, src_qp: i64) -> i64:
    """Return the key of a flow. `src_qp` is -1 but for a datagram."""
    return _mix(_mix(_mix(0, src), dst), qp << 25 | src_qp + 1)


@cython.final
@cython.cclass
@dataclass
class Bits:
    """A `BitRange` of at most 64 bits. A field that the frames lack has no mask, and may have a `default`."""

    start: i64 = 0
    stop: i64 = 0
    shift: i32 = 0
    mask: u64 = 0
    default: i64 = 0

    @cython.cfunc
    @cython.inline
    @cython.nogil
    @cython.exceptval(check=False)
    def read(self, data: Bytes, frame: i64) -> i64:
        """Return the field of the frame at this offset, as a signed 64-bit number."""
        value: u64 = 0
        at: i64 = frame + self.start
        if cython.compiled and at + 8 <= len(data):
            # One load, and no branch on the size, which differs from one kind of frame to the next.
            word: cython.p_const_uchar = cython.address(data[at])
            value = word[0]
            value = (((value << 8 | word[1]) << 8 | word[2]) << 8 | word[3]) << 8 | word[4]
            value = ((value << 8 | word[5]) << 8 | word[6]) << 8 | word[7]
            value >>= 64 - 8 * (self.stop - self.start) & 63
        else:
            for at in range(frame + self.start, frame + self.stop):
                value = value << 8 | data[at]
        return (value >> self.shift & self.mask ^ SIGN) - SIGN + self.default


@cython.final
@cython.cclass
class Address:
    """The place of an IP address, a GID or nothing, as two halves of a GID."""

    high: Bits
    low: Bits

    def __init__(self, start: int = 0, stop: int = 0) -> None:
        is_ipv4 = stop - start == 4
        self.high = Bits() if is_ipv4 or not stop else Bits(start, start + 8, 0, 2**64 - 1)
        self.low = Bits(max(start, stop - 8), stop, 0, 2**64 - 1)

    @cython.ccall
    @cython.nogil
    @cython.exceptval(check=False)
    def read_key(self, data: Bytes, frame: i64) -> i64:
        """Return the key of the host."""
        high: i64 = self.high.read(data, frame)
        low: i64 = self.low.read(data, frame)
        if not self.high.stop or (not high and low >> 32 == MAPPED_PREFIX):
            return low - (low >> 32 << 32) | IPV4_KEY
        return _mix(_mix(0, high), low) & IPV4_KEY - 1


@cython.final
@cython.cclass
@dataclass
class Layout:
    """Where the fields of a record lie in the frames of one stack."""

    # The flags that all its frames have; where their BTH ends; and where the last of these fields does.
    flags: i32
    size: i64
    stop: i64
    src: Address
    dst: Address
    slid: Bits
    dlid: Bits
    mac: Bits
    outer_vlan: Bits
    vlan: Bits
    vni: Bits
    priority: Bits
    dscp: Bits
    ecn: Bits
    ttl: Bits
    ip_id: Bits
    src_port: Bits
    opcode: Bits
    solicited: Bits
    p_key: Bits
    fecn: Bits
    qp: Bits
    ack_req: Bits
    psn: Bits
    syndrome: Bits
    number: Bits
    va: Bits
    r_key: Bits
    immediate: Bits

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def fill(self, data: Bytes, start: i64, given: Matrix, records: Matrix, row: i64) -> i32:
        """Fill in the record of the frame at this offset, and return its flags."""
        opcode: i32 = self.opcode.read(data, start) & 0xFF
        syndrome: i32 = self.syndrome.read(data, start) & 0xFF
        # From the opcode, since the capture may have cut the extension headers off.
        payload: i64 = self.size + EXTENSION_SIZES[opcode]
        flags: i32 = OPCODE_FLAGS[opcode] | SYNDROME_FLAGS[syndrome] | given[3, row]
        flags |= self._read_flags(data, start) | NO_EXTENSION * (given[1, row] < payload)
        # Without its DETH a datagram has no sender.
        if not OPCODE_FLAGS[opcode] or (flags & IS_DATAGRAM and flags & NO_EXTENSION):
            flags = 0
        src: i64 = 0
        dst: i64 = 0
        scope: i64 = self._read_scope(data, start)
        if self._is_local(data, start):
            src, dst = self.slid.read(data, start) | LID_KEY, self.dlid.read(data, start) | LID_KEY
            scope = given[6, row] | NATIVE_SCOPE
        else:
            src, dst = self.src.read_key(data, start), self.dst.read_key(data, start)
        qp: i64 = self.qp.read(data, start)
        number: i64 = self.number.read(data, start)
        records[row, 0], records[row, 1] = given[4, row], given[5, row]
        records[row, 2] = compute_key(src, dst, qp, number if flags & IS_DATAGRAM else -1)
        records[row, 3], records[row, 4], records[row, 5], records[row, 6] = src, dst, scope, qp
        records[row, 7], records[row, 8], records[row, 9] = self.psn.read(data, start), opcode, syndrome
        records[row, 10], records[row, 11] = flags, number
        records[row, 12], records[row, 13] = self.va.read(data, start), self.r_key.read(data, start)
        records[row, 14] = min(max(0, given[2, row] - payload), 0xFFFF) * HAS_PAYLOAD[opcode]
        records[row, 15], records[row, 16] = given[7, row], given[8, row]
        records[row, 17], records[row, 18] = self.ip_id.read(data, start), self.src_port.read(data, start)
        records[row, 19], records[row, 20] = self.p_key.read(data, start), self.dscp.read(data, start)
        records[row, 21], records[row, 22] = self.priority.read(data, start), self.ttl.read(data, start)
        records[row, 23], records[row, 24] = given[6, row], self.immediate.read(data, start)
        return flags

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _read_flags(self, data: Bytes, start: i64) -> i32:
        ecn: i64 = self.ecn.read(data, start)
        flags: i32 = self.flags | ACK_REQ * self.ack_req.read(data, start) | MARKED * self.fecn.read(data, start)
        flags |= SOLICITED * self.solicited.read(data, start)
        return (
            flags | ECN_CAPABLE * (ecn != NOT_ECT) | MARKED * (ecn == CE) | ZERO_MAC * (not self.mac.read(data, start))
        )

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _read_scope(self, data: Bytes, start: i64) -> i64:
        if self.slid.stop:
            return 0
        vlans: i64 = self.outer_vlan.read(data, start) << 12 | self.vlan.read(data, start)
        return vlans | self.vni.read(data, start) << 24 | VNI_SCOPE if self.vni.stop else vlans

    @cython.cfunc
    @cython.nogil
    @cython.exceptval(check=False)
    def _is_local(self, data: Bytes, start: i64) -> bint:
        """Return whether LIDs name the hosts. Past a router a LID is the router's, and a multicast LID is shared."""
        if not self.slid.stop or not self.src.low.stop:
            return self.slid.stop != 0
        is_same_subnet: bint = self.src.high.read(data, start) == self.dst.high.read(data, start)
        return is_same_subnet and self.dlid.read(data, start) < FIRST_MULTICAST_LID


def gather(layouts: list[Layout | None], which: Integers, data: Bytes, given: Matrix, records: Matrix) -> int:
    """Fill in a record for each column of `given`, by the layout that `which` picks, if that is not None.

    Return how many have a vendor's opcode or are not followed.
    """
    if (given.shape[0], given.shape[1], records.shape[0], records.shape[1]) != (
        len(GIVEN),
        len(which),
        len(which),
        len(FIELDS),
    ):
        raise ValueError("the matrices have the wrong shapes")
    unusual: i64 = 0
    row: i64
    for row in range(len(which)):
        kind: i64 = which[row]
        start: i64 = given[0, row]
        if not 0 <= kind < len(layouts):
            raise ValueError("a frame has no kind")
        layout: Layout | None = layouts[kind]
        if layout is not None:
            if not 0 <= start <= len(data) - layout.stop:
                raise ValueError("a frame is outside the data")
            flags: i32 = layout.fill(data, start, given, records, row)
            unusual += not flags or flags & IS_VENDOR != 0
    return unusual
