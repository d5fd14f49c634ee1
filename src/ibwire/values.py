"""InfiniBand's addresses, keys and link rates, as small immutable values. A bad one raises ValueError.

LIDs, GUIDs and P_Keys are ints, so they can be given for any header field.
"""

import operator
import re
import socket
import struct
from dataclasses import dataclass, field
from enum import Enum
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import ClassVar, Literal, Self

__all__ = ["GID", "GUID", "LID", "Grade", "LinkAddress", "LinkRate", "PKey"]

MULTICAST_LIDS = range(0xC000, 0xFFFF)
PERMISSIVE_LID = 0xFFFF
_FULL_MEMBER = 0x8000


def _check_unsigned(value: int, bits: int, what: str) -> int:
    """Return the value as a plain int, or raise ValueError if it does not fit in `bits` bits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{what} is a whole number, not {value!r}") from None
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{what} is from 0 to {(1 << bits) - 1:#x}, not {number:#x}")
    return number


def _parse_bytes(value: str | bytes, size: int, what: str) -> bytes:
    """Return exactly `size` bytes, given as bytes or as hex digits with optional separators."""
    if isinstance(value, str):
        digits = re.sub(r"[\s:.-]", "", value)
        if "::" not in value and re.fullmatch(f"[0-9a-fA-F]{{{2 * size}}}", digits):
            return bytes.fromhex(digits)
    elif isinstance(value, bytes | bytearray | memoryview) and len(value) == size:
        return bytes(value)
    raise ValueError(f"{value!r} is not {what}, which has {size} bytes")


class _Number(int):
    """An unsigned int of a fixed width, which can be parsed from text."""

    __slots__ = ()
    _bits: ClassVar[int]
    _noun: ClassVar[str]

    def __new__(cls, value: int | str) -> Self:
        number = cls._parse(value) if isinstance(value, str) else value
        return super().__new__(cls, _check_unsigned(number, cls._bits, cls._noun))

    @classmethod
    def _parse(cls, text: str) -> int:
        try:
            return int(text, 0)
        except ValueError:
            raise ValueError(f"{text!r} is not {cls._noun}; write it in decimal, or in hex after 0x") from None

    def __str__(self) -> str:
        return f"0x{self:0{self._bits // 4}x}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self})"


class LID(_Number):
    """A local identifier: a port's 16-bit address within its subnet. A port with an LMC of n has 2**n of them."""

    __slots__ = ()
    _bits, _noun = 16, "a LID"

    def __str__(self) -> str:
        return f"{self:d}" if self < MULTICAST_LIDS.start else super().__str__()

    @property
    def kind(self) -> Literal["reserved", "unicast", "multicast", "permissive"]:
        if self < MULTICAST_LIDS.start:
            return "unicast" if self else "reserved"
        return "permissive" if self == PERMISSIVE_LID else "multicast"

    def path_bits(self, lmc: int) -> int:
        """Return the low `lmc` bits, which select one of the port's LIDs. Only a unicast LID has path bits."""
        lmc = _check_unsigned(lmc, 3, "an LMC")
        if lmc and self.kind != "unicast":
            raise ValueError(f"LID {self} is {self.kind}, and an LMC applies only to unicast LIDs")
        return self & ((1 << lmc) - 1)

    def base(self, lmc: int) -> "LID":
        """Return the base LID of the port that has this LID."""
        return LID(self - self.path_bits(lmc))

    def lids(self, lmc: int) -> range:
        """Return every LID of the port that has this LID."""
        base = self.base(lmc)
        return range(base, base + (1 << lmc))


class GUID(_Number):
    """The 64-bit globally unique identifier of a node, a port or a system. Text is always read as hex."""

    __slots__ = ()
    _bits, _noun = 64, "a GUID"

    @classmethod
    def _parse(cls, text: str) -> int:
        bare = "".join(text.split()).lower()
        if re.fullmatch(r"0x[0-9a-f]{1,16}|[0-9a-f]{16}|[0-9a-f]{2}([:-][0-9a-f]{2}){7}", bare):
            return int(re.sub("[:-]", "", bare), 16)
        if re.fullmatch(r"[0-9a-f]{1,4}(:[0-9a-f]{1,4}){3}", bare):
            # Copied from the end of a GID, the groups have lost their leading zeros.
            return int("".join(group.zfill(4) for group in bare.split(":")), 16)
        raise ValueError(f"{text!r} is not a GUID; write it like 0x0002c90300001234 or 0002:c903:0000:1234")

    @classmethod
    def from_mac(cls, mac: str | bytes) -> Self:
        """Return the modified EUI-64 that RoCE derives from a MAC: ff:fe in the middle, the local bit inverted."""
        raw = _parse_bytes(mac, 6, "a MAC address")
        return cls(int.from_bytes(bytes([raw[0] ^ 0x02]) + raw[1:3] + b"\xff\xfe" + raw[3:]))

    @property
    def oui(self) -> int:
        """The top 24 bits, which identify the vendor."""
        return self >> 40


class PKey(_Number):
    """A partition key: 15 bits of partition, under a bit that is set for a full member."""

    __slots__ = ()
    _bits, _noun = 16, "a P_Key"

    @property
    def partition(self) -> int:
        return self & ~_FULL_MEMBER

    @property
    def is_full(self) -> bool:
        return bool(self & _FULL_MEMBER)

    @property
    def is_valid(self) -> bool:
        """False for partition 0, which marks an empty entry in a P_Key table."""
        return self.partition != 0

    def full(self) -> "PKey":
        """Return the full-member key of the same partition."""
        return PKey(self | _FULL_MEMBER)

    def matches(self, other: int) -> bool:
        """Return whether the two keys may communicate: they share a partition, and at least one is a full member."""
        key = PKey(other)
        return self.is_valid and self.partition == key.partition and (self.is_full or key.is_full)


_LINK_LOCAL_PREFIX = 0xFE80 << 48
_LINK_LOCAL_SCOPE = 2
_IPV4_MAPPED = bytes(10) + b"\xff\xff"
_IPV4_BROADCAST = IPv4Address("255.255.255.255")

# An IPoIB group: 0xff, flags and scope, a signature that gives the IP version, the P_Key and the group's ID.
_IPOIB_MGID = struct.Struct(">BBHH10s")
_TRANSIENT = 0x10
_SIGNATURES = {4: 0x401B, 6: 0x601B}
_IP_VERSIONS = {signature: version for version, signature in _SIGNATURES.items()}
_GROUP_ID_BITS = {4: 28, 6: 80}

_IP = str | bytes | IPv4Address | IPv6Address


@dataclass(frozen=True, order=True, slots=True, init=False, repr=False)
class GID:
    """A 128-bit global identifier, from 16 bytes or from text: IPv6 notation, or 16 pairs of hex digits."""

    packed: bytes

    def __init__(self, value: "str | bytes | IPv6Address | GID") -> None:
        raw = value.packed if isinstance(value, GID | IPv6Address) else value
        if isinstance(raw, str):
            text = raw.strip()
            try:
                raw = IPv6Address(text).packed
            except ValueError:
                raw = text.removeprefix("0x")
        object.__setattr__(self, "packed", _parse_bytes(raw, 16, "a GID"))

    @classmethod
    def from_guid(cls, guid: int | str, prefix: int = _LINK_LOCAL_PREFIX) -> Self:
        """Return a port's GID from its GUID and the 64-bit subnet prefix, which is fe80:: by default."""
        return cls(_check_unsigned(prefix, 64, "a subnet prefix").to_bytes(8) + GUID(guid).to_bytes(8))

    @classmethod
    def from_ip(cls, address: _IP) -> Self:
        """Return the RoCE v2 GID of an IP address: IPv6 unchanged, and IPv4 mapped into ::ffff:0:0/96."""
        ip = _parse_ip(address)
        return cls(ip.packed if ip.version == 6 else _IPV4_MAPPED + ip.packed)

    @classmethod
    def ipoib_broadcast(cls, p_key: int = 0xFFFF, scope: int = _LINK_LOCAL_SCOPE) -> Self:
        """Return the broadcast group that every IPoIB interface of a partition joins (RFC 4391)."""
        return cls.ipoib_group(_IPV4_BROADCAST, p_key, scope)

    @classmethod
    def ipoib_group(cls, address: _IP, p_key: int = 0xFFFF, scope: int = _LINK_LOCAL_SCOPE) -> Self:
        """Return the IPoIB multicast GID of an IP multicast address (RFC 4391).

        `scope` is that of the broadcast group, not of the address.
        """
        ip = _parse_ip(address)
        if ip.is_multicast:
            group = int(ip) % (1 << _GROUP_ID_BITS[ip.version])
        elif ip == _IPV4_BROADCAST:
            group = int(ip)
        else:
            raise ValueError(f"{ip} is not a multicast address")
        flags = _TRANSIENT | _check_unsigned(scope, 4, "a scope")
        return cls(_IPOIB_MGID.pack(0xFF, flags, _SIGNATURES[ip.version], PKey(p_key).full(), group.to_bytes(10)))

    def __str__(self) -> str:
        return socket.inet_ntop(socket.AF_INET6, self.packed)

    def __repr__(self) -> str:
        return f"GID('{self}')"

    @property
    def prefix(self) -> int:
        return int.from_bytes(self.packed[:8])

    @property
    def guid(self) -> GUID:
        return GUID(int.from_bytes(self.packed[8:]))

    @property
    def ip(self) -> IPv4Address | IPv6Address:
        """The GID as an IP address: the inverse of `from_ip`."""
        address = IPv6Address(self.packed)
        return address.ipv4_mapped or address

    @property
    def is_multicast(self) -> bool:
        """Whether the GID starts with 0xff. For RoCE v2's IPv4 groups, use `ip.is_multicast`."""
        return self.packed[0] == 0xFF

    @property
    def scope(self) -> int | None:
        """How far a multicast GID reaches: 2 is the subnet, 5 the site, 8 the organisation, 14 everywhere."""
        return self.packed[1] & 0x0F if self.is_multicast else None

    @property
    def ipoib_version(self) -> int | None:
        """The IP version, 4 or 6, of an IPoIB multicast GID; None for any other GID."""
        _, _, signature, _, _ = _IPOIB_MGID.unpack(self.packed)
        return _IP_VERSIONS.get(signature) if self.is_multicast else None

    @property
    def ipoib_p_key(self) -> PKey | None:
        """The P_Key in an IPoIB multicast GID; None for any other GID."""
        _, _, _, p_key, _ = _IPOIB_MGID.unpack(self.packed)
        return PKey(p_key) if self.ipoib_version else None


@dataclass(frozen=True, slots=True, init=False, repr=False)
class LinkAddress:
    """IPoIB's 20-byte hardware address. The flags say which modes it offers, and play no part in equality."""

    flags: int = field(compare=False)
    qpn: int
    gid: GID

    def __init__(self, *, qpn: int, gid: GID | str | bytes, flags: int = 0) -> None:
        object.__setattr__(self, "flags", _check_unsigned(flags, 8, "a link address's flag byte"))
        object.__setattr__(self, "qpn", _check_unsigned(qpn, 24, "a QPN"))
        object.__setattr__(self, "gid", GID(gid))

    @classmethod
    def parse(cls, value: str | bytes) -> Self:
        """Parse a link address from its 20 bytes, or from hex as `ip link` prints it."""
        raw = _parse_bytes(value, 20, "an IPoIB link address")
        return cls(flags=raw[0], qpn=int.from_bytes(raw[1:4]), gid=raw[4:])

    @property
    def packed(self) -> bytes:
        return bytes([self.flags]) + self.qpn.to_bytes(3) + self.gid.packed

    def __str__(self) -> str:
        return self.packed.hex(":")

    def __repr__(self) -> str:
        return f"LinkAddress(qpn={self.qpn:#08x}, gid='{self.gid}', flags={self.flags:#04x})"


def _parse_ip(address: _IP) -> IPv4Address | IPv6Address:
    return ip_address(address.strip() if isinstance(address, str) else address)


_WIDTHS = (1, 2, 4, 8, 12)

# The share of a lane's bits that is data.
_8B_10B = (8, 10)
_64B_66B = (64, 66)  # Where these grades use FEC, its parity fits in what transcoding the blocks saves.
_RS_544_514 = (256 * 514, 257 * 544)  # 256b/257b blocks in Reed-Solomon codewords.


class Grade(Enum):
    """The speed of one InfiniBand lane, from SDR to XDR. Rates are bits per second in one direction."""

    SDR = 2_500_000_000, _8B_10B
    DDR = 5_000_000_000, _8B_10B
    QDR = 10_000_000_000, _8B_10B
    FDR10 = 10_312_500_000, _64B_66B
    FDR = 14_062_500_000, _64B_66B
    EDR = 25_781_250_000, _64B_66B
    HDR = 53_125_000_000, _RS_544_514
    NDR = 106_250_000_000, _RS_544_514
    XDR = 212_500_000_000, _RS_544_514

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Grade.{self.name}"

    @property
    def signalling_rate(self) -> int:
        """A lane's raw bits per second. From HDR on a symbol carries two bits, so this is twice the baud rate."""
        return self.value[0]

    @property
    def data_rate(self) -> int:
        """A lane's bits per second after line coding and FEC, rounded down."""
        rate, (data, coded) = self.value
        return rate * data // coded


@dataclass(frozen=True, slots=True)
class LinkRate:
    """A link's width in lanes and their grade. Rates are bits per second in one direction."""

    width: int
    grade: Grade

    def __post_init__(self) -> None:
        if not isinstance(self.width, int) or self.width not in _WIDTHS:
            raise ValueError(f"a link has 1, 2, 4, 8 or 12 lanes, not {self.width!r}")
        if not isinstance(self.grade, Grade):
            raise ValueError(f"a link's grade is a Grade, such as Grade.EDR, not {self.grade!r}")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse "4xEDR", as ibnetdiscover writes it, or "4X EDR"."""
        match = re.fullmatch(r"([0-9]{1,2}) ?X ?(\w+)", text.strip().upper())
        if not match or match[2] not in Grade.__members__:
            grades = ", ".join(Grade.__members__)
            raise ValueError(f"{text!r} is not a link rate; write it like 4xEDR, with one of {grades}")
        return cls(int(match[1]), Grade[match[2]])

    def __str__(self) -> str:
        return f"{self.width}x{self.grade}"

    @property
    def signalling_rate(self) -> int:
        return self.width * self.grade.signalling_rate

    @property
    def data_rate(self) -> int:
        return self.width * self.grade.data_rate

    def wire_time_ns(self, packet_bytes: int) -> float:
        """Return the nanoseconds needed to send a packet, given its size from the LRH through the VCRC.

        Line coding and FEC are counted. Start and end delimiters, padding to the link's width, idles and link
        packets are not, so packets sent back to back are a little further apart than this.
        """
        if packet_bytes < 0:
            raise ValueError(f"a packet cannot have {packet_bytes} bytes")
        return packet_bytes * 8 * 10**9 / self.data_rate
