"""A scapy field for each form of the registry, and those for the pad and the CRC that follow a payload."""

from functools import partial
from typing import Any

from scapy import fields
from scapy.packet import Packet
from scapy.volatile import RandBin, VolatileValue

from ibwire.codec.crcs import Crc
from ibwire.codec.fields import Entry, Field
from ibwire.codec.forms import IPV4, IPV6, MAC, Characters, Form, Numbers, Octets, Unsigned
from ibwire.codec.roles import PadCount
from ibwire.codec.spec import Spec
from ibwire.errors import EncodeError

PAD = "pad"

_ADDRESSES: dict[Form, type[Any]] = {MAC.form: fields.MACField, IPV4.form: fields.IPField, IPV6.form: fields.IP6Field}


def name_of(entry: Entry) -> str:
    """A name that scapy's `Packet` has taken for itself gets an underscore."""
    return entry.attribute + "_" * hasattr(Packet, entry.attribute)


def fields_of(spec: Spec) -> list[Any]:
    made = [_field(spec, member) for member in spec.fields.values()]
    if spec.with_role(PadCount):
        made.append(_Pad(PAD, None))
    if spec.crc:
        made.append(_Crc(spec.crc))
    return made


def _field(spec: Spec, member: Field) -> Any:
    name, form, extent = name_of(member), member.form, member.extent
    field: Any
    match form:
        case Unsigned():
            field = _Integer(member)
        case Numbers():
            field = _Array(member, form)
        case Octets():
            field = _Bytes(member, spec)
        case Characters():
            field = _Text(member, spec)
        case _:
            field = _ADDRESSES[form](name, member.default)
    if extent and form.bits:
        return fields.ConditionalField(field, partial(_is_present, spec.fields[extent.sizer], spec))
    return field


def count_of(sizer: Field, spec: Spec, layer: Packet) -> int:
    """A sizer's value: as given, as the next layer implies, or else as the fields that it sizes need."""
    for given in (layer.getfieldval(name_of(sizer)), layer.overloaded_fields.get(name_of(sizer))):
        if given is not None:
            return int(given)
    for member in spec.tail:
        extent, value = member.extent, layer.getfieldval(name_of(member))
        if extent and extent.sizer == sizer.attribute and value is not None:
            size = member.form.bits // 8 if member.form.bits else len(value)
            count, odd = divmod(size - extent.base, extent.unit)
            if odd or count >> (sizer.form.bits or 0):
                raise EncodeError(f"{sizer.name} cannot describe {size} bytes of {member.name}")
            return count
    return 0


def _is_present(flag: Field, spec: Spec, layer: Packet) -> bool:
    return count_of(flag, spec, layer) > 0


class _Integer(fields.BitField):
    """Refuses a value that does not fit, where scapy would wrap it without a word."""

    __slots__ = ["member"]

    def __init__(self, member: Field) -> None:
        self.member = member
        super().__init__(name_of(member), member.default, member.form.bits or 0)

    @property
    def s2i(self) -> dict[str, int]:
        return self.member.names

    @property
    def i2s(self) -> dict[int, str]:
        return {number: name for name, number in reversed(self.s2i.items())}

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        if isinstance(x, list):
            return [self.any2i(pkt, each) for each in x]
        return self.member.raw(x) if isinstance(x, int | str) else x

    def i2m(self, pkt: Packet | None, x: Any) -> int:
        return self.member.raw(x._fix() if isinstance(x, VolatileValue) else x or 0)  # type: ignore[no-any-return]

    def i2repr(self, pkt: Packet | None, x: Any) -> str:
        if not isinstance(x, int):
            return repr(x)
        if name := self.i2s.get(x):
            return name
        text, meaning = self.member.text(x), self.member.explain(x)
        return f"{text} ({meaning})" if meaning else text


class _Bytes(fields.StrField):
    __slots__ = ["member", "spec"]

    def __init__(self, member: Field, spec: Spec) -> None:
        self.member, self.spec = member, spec
        super().__init__(name_of(member), member.default)

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        size = (self.member.form.bits or 0) // 8
        if (extent := self.member.extent) and not size:
            size = max(0, extent.size(count_of(self.spec.fields[extent.sizer], self.spec, pkt)))
        return s[size:], s[:size]

    def i2m(self, pkt: Packet | None, x: Any) -> bytes:
        data = bytes((self.member.form.bits or 0) // 8) if x is None else super().i2m(pkt, x)
        return self.member.raw(data)  # type: ignore[no-any-return]

    def randval(self) -> Any:
        """As long as the default, since not every size has a count."""
        return RandBin(len(self.default)) if self.default else None


class _Text(_Bytes):
    """Bytes, as scapy's strings are, without the NULs that fill a fixed size."""

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, bytes]:
        rest, text = super().getfield(pkt, s)
        return rest, text.rstrip(b"\0") if self.member.form.bits else text

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return self.member.raw(x).rstrip(b"\0" if self.member.form.bits else b"") if isinstance(x, str) else x

    def randval(self) -> Any:
        return RandBin((self.member.form.bits or 64) // 8)


class _RandomArray(VolatileValue[list[int]]):
    def __init__(self, form: Numbers) -> None:
        self.form = form

    def _fix(self) -> list[int]:
        return list(self.form.value(RandBin((self.form.bits or 0) // 8)._fix()))


class _Array(fields.Field[Any, Any]):
    __slots__ = ["form", "member"]
    islist = 1

    def __init__(self, member: Field, form: Numbers) -> None:
        self.member, self.form = member, form
        super().__init__(name_of(member), member.default, f"{(form.bits or 0) // 8}s")
        # scapy treats a default that is a list as given, and `fuzz` would pass it by.
        self.default = member.default

    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return list(self.form.value(self.member.raw(x))) if isinstance(x, list | tuple) else x

    def i2m(self, pkt: Packet | None, x: Any) -> Any:
        return self.member.raw(x._fix() if isinstance(x, VolatileValue) else x)

    def m2i(self, pkt: Packet | None, x: bytes) -> list[int]:
        return list(self.form.value(x))

    def randval(self) -> Any:
        return _RandomArray(self.form)


class AfterPayload(fields.Field[Any, Any]):
    """Has no bytes in the header: its layer writes and reads it behind the payload."""

    def addfield(self, pkt: Packet, s: bytes, val: Any) -> bytes:
        return s

    def getfield(self, pkt: Packet, s: bytes) -> tuple[bytes, Any]:
        return s, None


class _Pad(AfterPayload):
    def any2i(self, pkt: Packet | None, x: Any) -> Any:
        return x.encode() if isinstance(x, str) else x


class _Crc(AfterPayload):
    """A number, with its bytes in wire order as Wireshark shows it; or the bytes to put in its place."""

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
