"""scapy field classes for each type of header field, and for the pad and the CRC that follow a payload."""

from functools import partial
from typing import Any

from scapy import fields
from scapy.packet import Packet
from scapy.volatile import RandBin, VolatileValue

from ibwire.codec.fields import Field, NamedValue, PadCount
from ibwire.codec.forms import IPV4, IPV6, MAC, Form, LittleEndian, Octets, Unsigned, UnsignedArray, WireText
from ibwire.codec.spec import Crc, Spec
from ibwire.errors import EncodeError

PAD = "pad"

_ADDRESS_FIELDS: dict[Form, type[Any]] = {
    MAC.form: fields.MACField,
    IPV4.form: fields.IPField,
    IPV6.form: fields.IP6Field,
}


def get_field_name(entry: NamedValue) -> str:
    """Return a field's name in scapy. It gets a trailing underscore if scapy's `Packet` already uses the name."""
    return entry.attribute + "_" * hasattr(Packet, entry.attribute)


def make_fields(spec: Spec) -> list[Any]:
    result = [_make_field(spec, declared) for declared in spec.fields.values()]
    if spec.with_role(PadCount):
        result.append(_PadField(PAD, None))
    if spec.crc:
        result.append(_CrcField(spec.crc))
    return result


def _make_field(spec: Spec, declared: Field) -> Any:
    name, form, extent = get_field_name(declared), declared.form, declared.extent
    field: Any
    match form:
        case Unsigned():
            field = _IntegerField(declared)
        case UnsignedArray():
            field = _ArrayField(declared, form)
        case Octets():
            field = _BytesField(declared, spec)
        case WireText():
            field = _TextField(declared, spec)
        case _:
            field = _ADDRESS_FIELDS[form](name, declared.default)
    if extent and form.bits:
        return fields.ConditionalField(field, partial(_is_present, spec.fields[extent.sizer], spec))
    return field


def compute_size_field(sizer: Field, spec: Spec, layer: Packet) -> int:
    """Return the value of a field that sizes others: as given, as the next layer implies, or from their lengths."""
    for given in (layer.getfieldval(get_field_name(sizer)), layer.overloaded_fields.get(get_field_name(sizer))):
        if given is not None:
            return int(given)
    for declared in spec.tail:
        extent, value = declared.extent, layer.getfieldval(get_field_name(declared))
        if extent and extent.sizer == sizer.attribute and value is not None:
            size = declared.form.bits // 8 if declared.form.bits else len(value)
            count, remainder = divmod(size - extent.base, extent.unit)
            if remainder or count >> (sizer.form.bits or 0):
                raise EncodeError(f"{sizer.name} cannot describe {size} bytes of {declared.name}")
            return count
    return 0


def _is_present(flag: Field, spec: Spec, layer: Packet) -> bool:
    return compute_size_field(flag, spec, layer) > 0


class _IntegerField(fields.BitField):
    """An integer field that raises for a value that does not fit, which scapy would silently wrap."""

    __slots__ = ["declared"]

    def __init__(self, declared: Field) -> None:
        self.declared = declared
        # To scapy, a negative size means little-endian.
        sign = -1 if isinstance(declared.form, LittleEndian) else 1
        super().__init__(get_field_name(declared), declared.default, sign * (declared.form.bits or 0))

    @property
    def s2i(self) -> dict[str, int]:
        return self.declared.names

    @property
    def i2s(self) -> dict[int, str]:
        return {number: name for name, number in reversed(self.s2i.items())}

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        if isinstance(x, list):
            return [self.any2i(pkt, each) for each in x]
        return self.declared.raw(x) if isinstance(x, int | str) else x

    def i2m(self, pkt: Packet | None, x: Any) -> int:
        return self.declared.raw(x._fix() if isinstance(x, VolatileValue) else x or 0)  # type: ignore[no-any-return]

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        if not isinstance(x, int):
            return repr(x)
        if name := self.i2s.get(x):
            return name
        text, meaning = self.declared.text(x), self.declared.explain(x)
        return f"{text} ({meaning})" if meaning else text


class _BytesField(fields.StrField):
    __slots__ = ["declared", "spec"]

    def __init__(self, declared: Field, spec: Spec) -> None:
        self.declared, self.spec = declared, spec
        super().__init__(get_field_name(declared), declared.default)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        size = self._find_size(pkt)
        return s[size:], s[:size]

    def _find_size(self, pkt: Packet | None) -> int:
        size = (self.declared.form.bits or 0) // 8
        if (extent := self.declared.extent) and not size and pkt is not None:
            size = max(0, extent.size(compute_size_field(self.spec.fields[extent.sizer], self.spec, pkt)))
        return size

    def i2m(self, pkt: Packet | None, x: Any) -> bytes:
        data = bytes(self._find_size(pkt)) if x is None else super().i2m(pkt, x)
        return self.declared.raw(data)  # type: ignore[no-any-return]

    def randval(self) -> Any:
        """Return random bytes of the default's length, since the size field cannot express every length."""
        size, extent = len(self.default or b""), self.declared.extent
        # A header that is only a length and its bytes would have nothing to vary.
        if not size and extent and not self.declared.role and len(self.spec.fixed) == 1:
            size = extent.size(4)
        return RandBin(size) if size else None


class _TextField(_BytesField):
    """A text field. Its value is bytes, as in scapy, without the NULs that pad it to a fixed size."""

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        rest, text = super().getfield(pkt, s)
        return rest, text.rstrip(b"\0") if self.declared.form.bits else text

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return self.declared.raw(x).rstrip(b"\0" if self.declared.form.bits else b"") if isinstance(x, str) else x

    def randval(self) -> Any:
        return RandBin((self.declared.form.bits or 64) // 8)


class _RandomArray(VolatileValue[list[int]]):
    def __init__(self, form: UnsignedArray) -> None:
        self.form = form

    def _fix(self) -> list[int]:
        return list(self.form.value(RandBin((self.form.bits or 0) // 8)._fix()))


class _ArrayField(fields.Field[Any, Any]):
    __slots__ = ["declared", "form"]
    islist = 1

    def __init__(self, declared: Field, form: UnsignedArray) -> None:
        self.declared, self.form = declared, form
        super().__init__(get_field_name(declared), declared.default, f"{(form.bits or 0) // 8}s")
        # scapy treats a default that is a list as given, and `fuzz` would skip it.
        self.default = declared.default

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return list(self.form.value(self.declared.raw(x))) if isinstance(x, list | tuple) else x

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return self.declared.raw(x._fix() if isinstance(x, VolatileValue) else x)

    def m2i(self, pkt: Packet | None, x: bytes) -> list[int]:
        return list(self.form.value(x))

    def randval(self) -> Any:
        return _RandomArray(self.form)


class TrailerField(fields.Field[Any, Any]):
    """A field that follows the payload. It has no bytes in the header; its layer reads and writes it."""

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        return s, None


class _PadField(TrailerField):
    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return x.encode() if isinstance(x, str) else x


class _CrcField(TrailerField):
    """A CRC field: a number in wire byte order, as Wireshark shows it, or raw bytes to write in its place."""

    __slots__ = ["crc"]

    def __init__(self, crc: Crc) -> None:
        self.crc = crc
        super().__init__(crc.name, None, f"{crc.size}s")

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        if isinstance(x, int) and x >> 8 * self.crc.size:
            raise EncodeError(f"{self.name} must be bytes or a {8 * self.crc.size}-bit number, not {x!r}")
        return x

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        if not isinstance(x, int):
            return repr(x)
        text = f"{x:#0{2 + 2 * self.crc.size}x}"
        try:
            return f"{text} ({getattr(pkt, f'{self.name}_status')})" if pkt else text
        except EncodeError:  # a packet that cannot be built can still be shown
            return text
