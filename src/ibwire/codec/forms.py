"""The types (forms) that a field can have, and how each is inferred from a `construct` object.

A header stores each field *raw*, as an int or as bytes. A form converts between that and the value that
users see. Every tool derived from the registry handles these forms and no others.
"""

import operator
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias

import construct

AnyConstruct: TypeAlias = "construct.Construct[Any, Any]"

_DECIMALS = tuple(map(str, range(256)))


class Form:
    """The type of a field's value. `bits` is None where the size varies."""

    bits: int | None

    def raw(self, value: Any) -> Any:
        """Return `value` as a header stores it. Raises TypeError or ValueError if it does not fit."""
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


class LittleEndian(Unsigned):
    """An integer of whole bytes, whose least significant byte comes first on the wire."""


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
class UnsignedArray(Form):
    """An array of integers of `width` bits each, read as a tuple. Only a view's size varies."""

    bits: int | None
    width: int

    def raw(self, value: Iterable[int]) -> bytes:
        whole, bits, item = 0, 0, Unsigned(self.width)
        for number in value:
            whole, bits = whole << self.width | item.raw(number), bits + self.width
        if bits != self.bits:
            raise ValueError
        return whole.to_bytes(bits // 8)

    def value(self, raw: bytes) -> tuple[int, ...]:
        if self.width == 8:
            return tuple(raw)
        whole, mask = int.from_bytes(raw), (1 << self.width) - 1
        return tuple(whole >> shift & mask for shift in range(8 * len(raw) - self.width, -1, -self.width))

    def __str__(self) -> str:
        return f"uint{self.width}[{self.bits // self.width if self.bits else ''}]"


class Address(Form):
    """A network address. It is read as text, and may also be given as bytes or as an `ipaddress` object."""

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
        if self.bits == 128:
            return socket.inet_ntop(self.family, raw)
        # Three times faster than `inet_ntop`.
        a, b, c, d = raw
        return f"{_DECIMALS[a]}.{_DECIMALS[b]}.{_DECIMALS[c]}.{_DECIMALS[d]}"

    def __str__(self) -> str:
        return "IPv4 address" if self.family == socket.AF_INET else "IPv6 address"


@dataclass(frozen=True)
class Text(Form):
    """Text that ibwire generates, such as a CRC's status."""

    bits: int | None = None

    def __str__(self) -> str:
        return "text"


@dataclass(frozen=True)
class Level(Text):
    """One of a few words that compare by their `order`, the lowest first."""

    order: tuple[str, ...] = ()


class _LossyText(str):
    """A string that decoding could not make from all of its bytes. It keeps them, so that no bit is lost."""

    raw: bytes


class WireText(Text):
    """Text in a header: UTF-8 up to the first NUL. A byte that is not UTF-8 reads as an escape."""

    def raw(self, value: Any) -> bytes:
        data = value.raw if isinstance(value, _LossyText) else value.encode() if isinstance(value, str) else value
        return Octets(self.bits).raw(Octets().raw(data).ljust((self.bits or 0) // 8, b"\0"))

    def value(self, raw: bytes) -> str:
        text = raw.partition(b"\0")[0].decode(errors="backslashreplace")
        if text.encode() == (raw.rstrip(b"\0") if self.bits else raw):
            return text
        lossy = _LossyText(text)
        lossy.raw = raw
        return lossy

    def __str__(self) -> str:
        return "text" if self.bits is None else f"text[{self.bits // 8}]"


@dataclass(frozen=True)
class Nanoseconds(Unsigned):
    """A time in nanoseconds. Unlike other numbers it is signed, as times are in NumPy and Polars."""

    bits: int = 64

    def __str__(self) -> str:
        return "int64"


@dataclass(frozen=True)
class Seconds(Form):
    """A time in seconds, as a Decimal with nine places, since a float would lose nanoseconds."""

    bits: None = None

    def text(self, value: Any) -> str:
        return f"{value:.9f}"

    def __str__(self) -> str:
        return "seconds"


@dataclass(frozen=True)
class AbsoluteTime(Form):
    """A date and a time of day, as text in the local zone."""

    bits: None = None

    def __str__(self) -> str:
        return "date and time"


class _Adapter(construct.Adapter):  # type: ignore[type-arg]  # generic only in the stubs
    """A `construct` adapter for a form that the library lacks."""

    def __init__(self, form: Form, size: Any = None) -> None:
        super().__init__(construct.Bytes(form.bits // 8 if form.bits else size))
        self.form = form

    def _decode(self, obj: bytes, context: Any, path: str) -> Any:
        return self.form.value(obj)

    def _encode(self, obj: Any, context: Any, path: str) -> bytes:
        data: bytes = self.form.raw(obj)
        return data


MAC = _Adapter(MacAddress())
IPV4 = _Adapter(IpAddress(32, socket.AF_INET))
IPV6 = _Adapter(IpAddress(128, socket.AF_INET6))


def text_of(size: Any) -> AnyConstruct:
    """Return the construct for text in `size` bytes: a number, or an expression as for `Bytes`."""
    return _Adapter(WireText(8 * size if isinstance(size, int) else None), size)


@dataclass(frozen=True)
class VariableSize:
    """A size in bytes that an earlier field of the header sets: `unit * sizer + base`, modulo any `modulus`."""

    sizer: str
    unit: int
    base: int = 0
    modulus: int = 0

    def size(self, count: int) -> int:
        size = self.unit * count + self.base
        return size % self.modulus if self.modulus else size


@lru_cache(maxsize=256)
def infer_form(con: AnyConstruct) -> tuple[Form, VariableSize | None]:
    """Return the form of a construct, and its variable size if another field sets that."""
    match con:
        case _Adapter(form=form):
            return form, infer_form(con.subcon)[1]
        case construct.BitsInteger(length=int(bits), signed=False, swapped=False):
            return Unsigned(bits), None
        case construct.BytesInteger(length=int(size), signed=False, swapped=False):
            return Unsigned(8 * size), None
        case construct.FormatField(fmtstr=">B" | ">H" | ">L" | ">Q"):
            return Unsigned(8 * con.sizeof()), None
        case (
            construct.BytesInteger(length=int(), signed=False, swapped=True)
            | construct.FormatField(fmtstr="<B" | "<H" | "<L" | "<Q")
        ):
            return LittleEndian(8 * con.sizeof()), None
        case construct.Bytes(length=int(size)):
            return Octets(8 * size), None
        case construct.Bytes(length=length) if len(list_referenced_fields(length)) == 1 and callable(length):
            (sizer,) = list_referenced_fields(length)
            base, one, two = (length(construct.Container({sizer: count})) for count in range(3))  # type: ignore[arg-type]
            if two - one == one - base > 0:
                return Octets(), VariableSize(sizer, one - base, base)
            if one > 0 and repr(length) == repr(-construct.this[sizer] % (one + 1)):
                return Octets(), VariableSize(sizer, -1, modulus=one + 1)
        case construct.Array(count=int(count)) if type(item := infer_form(con.subcon)[0]) is Unsigned:
            return UnsignedArray(count * item.bits, item.bits), None
        case construct.IfThenElse(condfunc=construct.Path() as flag, elsesubcon=construct.Pass):
            optional, extent = infer_form(con.thensubcon)
            if extent is None and optional.bits and optional.bits % 8 == 0:
                return optional, VariableSize(list_referenced_fields(flag)[0], unit=optional.bits // 8)
    raise TypeError(
        f"{con} cannot be a field: use an unsigned integer, Bytes, Array of big-endian integers, MAC, IPV4, "
        "IPV6, text_of(size), Bytes(this.count * a + b), Bytes(-this.count % n) or If(this.flag, ...)"
    )


def list_referenced_fields(expression: object) -> tuple[str, ...]:
    """Return the names of the fields that a `this` expression reads."""
    return tuple(dict.fromkeys(re.findall(r"this\['(\w+)'\]", repr(expression))))
