"""The closed set of forms that a field can take, and how a construct is recognised as one.

A header stores each field *raw*, as an int or as bytes. A form converts between that and the value that
users see. Every tool derived from the registry handles these forms and no others.
"""

import operator
import re
import socket
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import construct

AnyConstruct: TypeAlias = "construct.Construct[Any, Any]"


class Form:
    """A kind of value. `bits` is None where the size varies."""

    bits: int | None

    def raw(self, value: Any) -> Any:
        """`value` as a header stores it. Raises TypeError or ValueError if it does not fit."""
        return value

    def value(self, raw: Any) -> Any:
        return raw

    def text(self, value: Any) -> str:
        return str(value)


@dataclass(frozen=True)
class Unsigned(Form):
    bits: int

    def raw(self, value: Any) -> int:
        number = int(operator.index(value))
        if number >> self.bits:
            raise ValueError
        return number

    def __str__(self) -> str:
        return f"uint{self.bits}"


@dataclass(frozen=True)
class Octets(Form):
    bits: int | None = None

    def raw(self, value: Any) -> bytes:
        data = bytes(memoryview(value))
        if self.bits not in (None, 8 * len(data)):
            raise ValueError
        return data

    def text(self, value: bytes) -> str:
        return value.hex()

    def __str__(self) -> str:
        return "bytes" if self.bits is None else f"bytes[{self.bits // 8}]"


@dataclass(frozen=True)
class Numbers(Form):
    """A fixed array of whole-byte integers, seen as a tuple."""

    bits: int
    count: int
    code: str

    def raw(self, value: Iterable[int]) -> bytes:
        try:
            return struct.pack(f">{self.count}{self.code}", *value)
        except struct.error:
            raise ValueError from None

    def value(self, raw: bytes) -> tuple[int, ...]:
        return struct.unpack(f">{self.count}{self.code}", raw)

    def text(self, value: tuple[int, ...]) -> str:
        return " ".join(map(str, value))

    def __str__(self) -> str:
        return f"uint{self.bits // self.count}[{self.count}]"


class Address(Form):
    """Seen as text; also given as bytes or as an `ipaddress` object."""

    bits: int

    def raw(self, value: Any) -> bytes:
        if isinstance(value, str):
            return self.parse(value)
        return Octets(self.bits).raw(getattr(value, "packed", value))

    def parse(self, text: str) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True)
class MacAddress(Address):
    bits: int = 48

    def parse(self, text: str) -> bytes:
        if not re.fullmatch(r"(\w\w[:-]){5}\w\w|(\w{4}\.){2}\w{4}", text):
            raise ValueError
        return bytes.fromhex(re.sub("[:.-]", "", text))

    def value(self, raw: bytes) -> str:
        return raw.hex(":")

    def __str__(self) -> str:
        return "MAC address"


@dataclass(frozen=True)
class IpAddress(Address):
    bits: int
    family: socket.AddressFamily

    def parse(self, text: str) -> bytes:
        try:
            return socket.inet_pton(self.family, text)
        except OSError:
            raise ValueError from None

    def value(self, raw: bytes) -> str:
        return socket.inet_ntop(self.family, raw)

    def __str__(self) -> str:
        return "IPv4 address" if self.family == socket.AF_INET else "IPv6 address"


@dataclass(frozen=True)
class Text(Form):
    """Not on the wire: what ibwire says about a packet, such as a CRC's status."""

    bits: None = None

    def __str__(self) -> str:
        return "text"


@dataclass(frozen=True)
class Nanoseconds(Unsigned):
    """Not on the wire: a time. Unlike other numbers it is signed, as times are in NumPy and Polars."""

    bits: int = 64

    def __str__(self) -> str:
        return "int64"


@dataclass(frozen=True)
class Seconds(Form):
    """Not on the wire: a time as a Decimal with nine places, since a float would lose nanoseconds."""

    bits: None = None

    def text(self, value: Any) -> str:
        return f"{value:.9f}"

    def __str__(self) -> str:
        return "seconds"


class AddressAdapter(construct.Adapter):  # type: ignore[type-arg]  # generic only in the stubs
    """The construct for an address."""

    def __init__(self, form: Address) -> None:
        super().__init__(construct.Bytes(form.bits // 8))
        self.form = form

    def _decode(self, obj: bytes, context: Any, path: str) -> Any:
        return self.form.value(obj)

    def _encode(self, obj: Any, context: Any, path: str) -> bytes:
        return self.form.raw(obj)


MAC = AddressAdapter(MacAddress())
IPV4 = AddressAdapter(IpAddress(32, socket.AF_INET))
IPV6 = AddressAdapter(IpAddress(128, socket.AF_INET6))


@dataclass(frozen=True)
class Extent:
    """A size in bytes that an earlier field of the header sets: `unit * sizer + base`."""

    sizer: str
    unit: int
    base: int = 0

    def size(self, count: int) -> int:
        return self.unit * count + self.base


def recognise(con: AnyConstruct) -> tuple[Form, Extent | None]:
    """The form of a construct, and what sizes it if that is another field."""
    match con:
        case AddressAdapter(form=form):
            return form, None
        case construct.BitsInteger(length=int(bits), signed=False, swapped=False):
            return Unsigned(bits), None
        case construct.BytesInteger(length=int(size), signed=False, swapped=False):
            return Unsigned(8 * size), None
        case construct.FormatField(fmtstr=">B" | ">H" | ">L" | ">Q"):
            return Unsigned(8 * con.sizeof()), None
        case construct.Bytes(length=int(size)):
            return Octets(8 * size), None
        case construct.Bytes(length=length) if len(mentioned(length)) == 1 and callable(length):
            (sizer,) = mentioned(length)
            base, one, two = (length(construct.Container({sizer: count})) for count in range(3))  # type: ignore[arg-type]
            if two - one == one - base > 0:
                return Octets(), Extent(sizer, one - base, base)
        case construct.Array(count=int(count), subcon=construct.FormatField(fmtstr=">B" | ">H" | ">L" | ">Q")):
            return Numbers(8 * con.sizeof(), count, con.subcon.fmtstr[1]), None  # type: ignore[attr-defined]
        case construct.IfThenElse(condfunc=construct.Path() as flag, elsesubcon=construct.Pass):
            optional, extent = recognise(con.thensubcon)
            if extent is None and optional.bits and optional.bits % 8 == 0:
                return optional, Extent(mentioned(flag)[0], unit=optional.bits // 8)
    raise TypeError(
        f"{con} cannot be a field: use an unsigned big-endian integer, Bytes, Array of integers, MAC, IPV4, "
        "IPV6, Bytes(this.count * a + b) or If(this.flag, ...)"
    )


def mentioned(expression: object) -> tuple[str, ...]:
    """The fields that a `this` expression reads."""
    return tuple(dict.fromkeys(re.findall(r"this\['(\w+)'\]", repr(expression))))
