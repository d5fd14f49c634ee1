"""The extended transport headers that may follow a BTH. `operations` says which opcode has which."""

from enum import IntEnum
from functools import cache

from construct import BitsInteger, Bytes, Int8ub, Int24ub, Int32ub, Int64ub, Nibble, this

from ibwire.codec.fields import MessageLength
from ibwire.codec.templates import template
from ibwire.declare import Content, Header, Key, Memory, field, header, view

MANAGEMENT_Q_KEY = 0x80010000
# The top bit marks a key as privileged.
Q_KEYS = Key(has_flag=True, common=(0, MANAGEMENT_Q_KEY & ~(1 << 31)))


@header("rdeth", "Reliable Datagram Extended Transport Header", size=4, safe=True, wireshark="infiniband.rdeth")
class RDETH(Header):
    reserved: int = field(Int8ub, "Reserved", default=0)
    ee_context: int = field(Int24ub, "End-to-end context", default=0, per_run=True, wireshark="infiniband.rdeth.eecnxt")

    summary = template("read as RD: eec={ee_context}")


@header("dceth", "Mellanox DC header (inferred)", size=20, safe=True)
class DCETH(Header):
    """The header of Mellanox's DC transport, in place of RD's RDETH and DETH. Its layout is not published."""

    flags: int = field(Int8ub, "Not decoded; the byte that RD reserves", default=0x10, hex=True)
    data: bytes = field(Bytes(19), "Not decoded", default=bytes(19), per_run=True)

    summary = template("read as Mellanox DC:")


@header("deth", "Datagram Extended Transport Header", size=8, safe=True, wireshark="infiniband.deth")
class DETH(Header):
    q_key: int = field(
        Int32ub, "Queue key", default=0, identifies=Q_KEYS, hex=True, wireshark="infiniband.deth.q_key:#018x"
    )
    reserved: int = field(Int8ub, "Reserved", default=0)
    src_qp: int = field(
        Int24ub, "Source queue pair", default=2, per_run=True, hex=True, wireshark="infiniband.deth.srcqp:#010x"
    )

    summary = template("src_qp={src_qp:#x} q_key={q_key:#x}")


@header("xrceth", "XRC Extended Transport Header", size=4, safe=True)
class XRCETH(Header):
    reserved: int = field(Int8ub, "Reserved", default=0)
    srq: int = field(Int24ub, "Shared receive queue", default=0, per_run=True, hex=True)

    summary = template("srq={srq:#x}")


# The opcodes whose RETH gives the size of their own payload. `operations.set_meaning` fills it.
SINGLE_PACKET_WRITES: set[int] = set()


@header("reth", "RDMA Extended Transport Header", size=16, safe=True, wireshark="infiniband.reth")
class RETH(Header):
    va: int = field(
        Int64ub, "Virtual address", default=0, identifies=Memory(), hex=True, wireshark="infiniband.reth.va"
    )
    r_key: int = field(Int32ub, "Remote key", default=0, identifies=Key(), hex=True, wireshark="infiniband.reth.r_key")
    dma_length: int | None = field(
        Int32ub,
        "Bytes in the whole message",
        default=None,
        role=MessageLength("opcode", SINGLE_PACKET_WRITES),
        wireshark="infiniband.reth.dmalen",
    )

    summary = template("va={va:#x} r_key={r_key:#x} dma_length={dma_length}")


@header("atomiceth", "Atomic Extended Transport Header", size=28, safe=True, wireshark="infiniband.atomiceth")
class AtomicETH(Header):
    # Wireshark files these two under the RETH.
    va: int = field(
        Int64ub, "Virtual address", default=0, identifies=Memory(), hex=True, wireshark="infiniband.reth.va"
    )
    r_key: int = field(Int32ub, "Remote key", default=0, identifies=Key(), hex=True, wireshark="infiniband.reth.r_key")
    swap_add: int = field(
        Int64ub, "What to swap in, or to add", default=0, identifies=Content(), wireshark="infiniband.atomiceth.swapdt"
    )
    compare: int = field(
        Int64ub, "What to compare with", default=0, identifies=Content(), wireshark="infiniband.atomiceth.cmpdt"
    )

    summary = template("va={va:#x} r_key={r_key:#x} swap_add={swap_add} compare={compare}")


class AckKind(IntEnum):
    ACK = 0
    RNR_NAK = 1
    RESERVED = 2
    NAK = 3


class NakCode(IntEnum):
    PSN_SEQUENCE_ERROR = 0
    INVALID_REQUEST = 1
    REMOTE_ACCESS_ERROR = 2
    REMOTE_OPERATIONAL_ERROR = 3
    INVALID_RD_REQUEST = 4


NO_CREDIT_INFORMATION = 31

_NAK_REASONS = (
    "PSN sequence error",
    "invalid request",
    "remote access error",
    "remote operational error",
    "invalid RD request",
)


def _decode_table_entry(code: int) -> int:
    """Return an entry of the series that credit and RNR timer codes share: 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    return code if code < 2 else (2 + code % 2) << (code // 2 - 1)


def credit_count(code: int) -> int | None:
    """Return the number of receive buffers that an ACK's credit code announces, or None for no information."""
    return None if code == NO_CREDIT_INFORMATION else _decode_table_entry(code)


def rnr_wait_ns(code: int) -> int:
    """Return how long an RNR NAK's timer code asks the requester to wait, in nanoseconds. Code 0 is the longest."""
    return 10_000 * _decode_table_entry(code or 32)


def format_syndrome(kind: int, code: int) -> str:
    if kind == AckKind.ACK:
        count = credit_count(code)
        return "ACK, no credit information" if count is None else f"ACK, {count} credit{'s' * (count != 1)}"
    if kind == AckKind.RNR_NAK:
        return f"RNR NAK, wait {rnr_wait_ns(code) / 1e6:g} ms"
    if kind == AckKind.NAK:
        return f"NAK, {_NAK_REASONS[code] if code < len(_NAK_REASONS) else f'reserved code {code}'}"
    return "reserved"


_KIND = this.syndrome >> 5 & 3
_CODE = this.syndrome & 31


@cache
def _explain_syndrome(syndrome: int) -> str:
    aeth = AETH(syndrome)
    return format_syndrome(aeth.kind, aeth.code)


@header("aeth", "ACK Extended Transport Header", size=4, safe=True, wireshark="infiniband.aeth")
class AETH(Header):
    syndrome: int = field(
        Int8ub,
        "ACK, RNR NAK or NAK, and its code",
        default=NO_CREDIT_INFORMATION,
        hex=True,
        meaning=_explain_syndrome,
        wireshark="infiniband.aeth.syndrome:d",
    )
    msn: int = field(Int24ub, "Message sequence number", default=0, wireshark="infiniband.aeth.msn")

    kind = view(_KIND, 2, "ACK, RNR_NAK or NAK", enum=AckKind, wireshark="infiniband.aeth.syndrome.opcode")
    code = view(_CODE, 5, "The rest of the syndrome, whatever its kind")
    credit_code = view(
        _CODE, 5, "An ACK's credit code", when=_KIND == 0, wireshark="infiniband.aeth.syndrome.credit_count"
    )
    rnr_code = view(_CODE, 5, "An RNR NAK's timer code", when=_KIND == 1, wireshark="infiniband.aeth.syndrome.timer")
    nak_code = view(
        _CODE, 5, "A NAK's reason", when=_KIND == 3, enum=NakCode, wireshark="infiniband.aeth.syndrome.error_code"
    )
    reserved_bit = view(this.syndrome >> 7, 1, "The syndrome's top bit", wireshark="infiniband.aeth.syndrome.reserved")
    reserved_code = view(
        _CODE, 5, "The code of the reserved kind", when=_KIND == 2, wireshark="infiniband.aeth.syndrome.reserved_value"
    )

    summary = template("msn={msn} ({syndrome})", syndrome=_explain_syndrome)


@header("atomicacketh", "Atomic ACK Extended Transport Header", size=8, safe=True, wireshark="infiniband.atomicacketh")
class AtomicAckETH(Header):
    original_value: int = field(
        Int64ub,
        "What the address held before",
        default=0,
        identifies=Content(),
        wireshark="infiniband.atomicacketh.origremdt",
    )

    summary = template("original_value={original_value}")


@header("immdt", "Immediate Data", size=4, safe=True)
class ImmDt(Header):
    value: int = field(
        Int32ub, "Handed to the receiver", default=0, identifies=Content(), hex=True, wireshark="infiniband.immdt:08x"
    )

    summary = template("immediate={value:#x}")


@header("ieth", "Invalidate Extended Transport Header", size=4, safe=True)
class IETH(Header):
    r_key: int = field(
        Int32ub, "Remote key to invalidate", default=0, identifies=Key(), hex=True, wireshark="infiniband.ieth:08x"
    )

    summary = template("invalidate={r_key:#x}")


def _explain_selectivity(selectivity: int) -> str:
    return {0: "the RETH's range", 1: "the whole region"}.get(selectivity, "reserved")


def _explain_placement(placement: int) -> str:
    return " and ".join(name for mask, name in ((1, "global visibility"), (2, "persistence")) if placement & mask)


@header("feth", "Flush Extended Transport Header", size=4, safe=True, wireshark="infiniband.feth")
class FETH(Header):
    # The widths are Linux's. Wireshark has 27, 2 and 3 bits.
    reserved: int = field(BitsInteger(26), "Reserved", default=0, wireshark="infiniband.feth.reserved27")
    selectivity: int = field(
        BitsInteger(2), "What to flush", default=0, meaning=_explain_selectivity, wireshark="infiniband.feth.sel"
    )
    placement: int = field(
        Nibble, "How far to flush it", default=1, meaning=_explain_placement, wireshark="infiniband.feth.plt"
    )

    summary = template("selectivity={selectivity} placement={placement}")


@header("cnp", "Congestion Notification Packet", size=16, safe=True)
class CNP(Header):
    reserved: bytes = field(Bytes(16), "Reserved", default=bytes(16))

    summary = template("")
