"""IP over InfiniBand (RFC 4391 and RFC 4755), and how to tell it from any other SEND."""

from collections.abc import Sequence
from itertools import dropwhile

from construct import Bytes, Int8ub, Int16ub, Int24ub

from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.spec import Heuristic
from ibwire.declare import IPV6, Header, field, header
from ibwire.headers.ethernet import EtherType, ethertype_field, format_ethertype
from ibwire.headers.host import ARP, INFINIBAND_HARDWARE
from ibwire.headers.ip import IPv4, IPv6
from ibwire.values import LinkAddress


@header("ipoib", "IP over InfiniBand", size=4, safe=True)
class IPoIB(Header):
    ethertype: int | None = ethertype_field("ipoib.type")
    reserved: int = field(Int16ub, "Reserved", default=0, hex=True, wireshark="ipoib.reserved")

    def summary(self) -> str:
        return format_ethertype(self.ethertype)

    def _summary_with(self, following: Sequence[Header]) -> str:
        # The line has the addresses already, so describe the last header, or one that summarises those after it.
        inner = list(dropwhile(lambda each: not each._summarizes_following(), following)) or following[-1:]
        return f"{type(inner[0]).__name__} {inner[0]._summary_with(inner[1:])}" if inner else self.summary()


@header("ipoib_capture", "What Linux puts before IPoIB in a capture", size=40, safe=True)
class IPoIBCapture(Header):
    """The pseudo-header of link type 242. The registry of link types denies that it exists, but real files have it."""

    unused: bytes = field(Bytes(20), "Whatever the buffer held before", default=bytes(20), per_run=True, quiet=True)
    flags: int = field(Int8ub, "Of the destination's link address: 0x80 offers RC, 0x40 UC", default=0, hex=True)
    dest_qp: int = field(Int24ub, "Its QP", default=0, per_run=True, hex=True, wireshark="ipoib.daddr.qpn")
    dgid: str = field(IPV6, "Its GID", default="::", wireshark="ipoib.dgid")

    @property
    def destination(self) -> LinkAddress:
        return LinkAddress(qpn=self.dest_qp, gid=self.dgid, flags=self.flags)


_SIZE = IPoIB._spec.size
HEADERS_BY_ETHERTYPE: dict[int, type[Header]] = {EtherType.IPV4: IPv4, EtherType.IPV6: IPv6, EtherType.ARP: ARP}
_HEADER_BYTES = {ethertype: ethertype.to_bytes(2).ljust(_SIZE, b"\0") for ethertype in HEADERS_BY_ETHERTYPE}
# How many of each header's first bytes tell its version and its length.
_PREFIX_SIZES: dict[type[Header], int] = {IPv4: 4, IPv6: 6, ARP: 6}


def _read_declared_size(ethertype: int, data: bytes, start: int) -> int | None:
    """Return the declared size in bytes, IPoIB header included, if a packet of this EtherType starts here."""
    cls, inside = HEADERS_BY_ETHERTYPE[ethertype], start + _SIZE
    prefix = data[inside : inside + _PREFIX_SIZES[cls]]
    if data[start:inside] != _HEADER_BYTES[ethertype] or len(prefix) < _PREFIX_SIZES[cls]:
        return None
    match compile_unpacker(cls._spec)(prefix.ljust(cls._spec.size, b"\0"), 0):
        case IPv4(version=4, header_length=own, total_length=int(length)) if cls._spec.size <= own <= length:
            return _SIZE + length
        case IPv6(version=6, payload_length=int(length)):
            return _SIZE + cls._spec.size + length
        case ARP(protocol_type=EtherType.IPV4, protocol_size=4, hardware_size=int(size)) as arp:
            is_infiniband = arp.hardware_type == INFINIBAND_HARDWARE
            return _SIZE + cls._spec.size + 2 * (size + arp.protocol_size) if is_infiniband else None
    return None


def make_heuristics(ethertype: int, *, is_whole: bool) -> list[Heuristic]:
    """Return the tests for IPoIB in a SEND: the EtherType, two zeros, and a length that matches the message."""

    def match_byte(offset: int) -> Heuristic:
        return Heuristic(
            lambda data, start, _: data[start + offset] == _HEADER_BYTES[ethertype][offset], ahead=[offset]
        )

    def has_valid_length(data: bytes, start: int, end: int) -> bool:
        size = _read_declared_size(ethertype, data, start)
        return size is not None and (size == end - start if is_whole else size > end - start)

    # A byte at a time, since the walk remembers each value that it meets, and most payloads are random.
    return [
        *map(match_byte, range(_SIZE)),
        Heuristic(
            has_valid_length,
            ahead=range(_SIZE + _PREFIX_SIZES[HEADERS_BY_ETHERTYPE[ethertype]]),
            reads_payload_end=True,
        ),
    ]


def has_capture_header(data: bytes, start: int, _end: int) -> bool:
    """Return whether a frame of link type 242 starts with the 40-byte pseudo-header, not with its IPoIB header."""
    after = start + IPoIBCapture._spec.size
    if any(_read_declared_size(ethertype, data, after) for ethertype in HEADERS_BY_ETHERTYPE):
        return True
    return len(data) >= after and data[start : start + _SIZE] not in _HEADER_BYTES.values()
