"""In-place edits for `ibwire rewrite`: setting fields, repairing checksums, and updating the capture record."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ibwire.capture.frames import Frame
from ibwire.capture.record import CRC_ERROR, FCS_LENGTH, HAS_FCS, Record
from ibwire.codec import registry
from ibwire.codec.checksums import FCS_SIZE, ChecksumPlan, CrcPlan, update_fcs
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field, NamedValue
from ibwire.codec.forms import Octets, Unsigned, UnsignedArray
from ibwire.codec.patcher import AdjustError, has_good_fcs, keep_fcs, update_checksums
from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack
from ibwire.errors import EncodeError
from ibwire.values import GUID

_TAIL_PARTS = {"payload.data": "payload", "pad.data": "pad", "trailer.data": "trailer"}
# The flags of a record that an anonymised capture keeps.
FLAGS_TO_PUBLISH = CRC_ERROR


class FieldSetter:
    """A callable that applies `FIELD=VALUE` assignments to a packet. In a tunnel, it sets the innermost field."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._values = dict(map(parse_assignment, texts))
        # The fields that no packet has had so far.
        self.unused = set(self._values)
        self.get_plan = lru_cache(maxsize=1024)(self._make_plan)

    def __call__(self, packet: DecodedPacket) -> DecodedPacket:
        changes, writes = self.get_plan(packet._stack)
        if not changes:
            return packet
        if writes is None:
            edited = packet.replace(changes)
            assert isinstance(edited, DecodedPacket)
            return edited
        data = bytearray(bytes(packet))
        for bits, value in writes:
            bits.write(data, value)
        return _replace_bytes(packet, bytes(data))

    def _make_plan(self, stack: Stack) -> tuple[dict[str, Any], tuple[tuple[BitRange, int], ...] | None]:
        """Return the assignments that apply to these headers, and the same as bit writes if those are enough."""
        changes, writes, is_in_place = {}, [], True
        for name, value in self._values.items():
            matches = registry.lookup(name)
            if part := _find_tail_part(name):
                if part in stack.crcs or name in _TAIL_PARTS:
                    changes[part], is_in_place = value, False
                    self.unused.discard(name)
                continue
            for header in reversed(stack.placed):
                if fields := [field for field in header.spec.fields.values() if field in matches]:
                    changes[name] = value
                    self.unused.discard(name)
                    is_in_place = is_in_place and not any(field.role or field.extent for field in fields)
                    writes += [(header.bits(field), _to_int(field.raw(value) or 0)) for field in fields]
                    break
        return changes, tuple(writes) if is_in_place else None


def repair_checksums(packet: DecodedPacket) -> DecodedPacket:
    """Return the packet with every verifiable CRC and checksum made correct."""
    data = bytes(packet)

    def clear_error(checksum: ChecksumPlan | CrcPlan, error: int) -> int:
        return error if isinstance(checksum, ChecksumPlan) and checksum.verdict(data).status == "unchecked" else 0

    return _replace_bytes(packet, data, clear_error)


def _replace_bytes(old: DecodedPacket, new: bytes, map_error: AdjustError | None = None) -> DecodedPacket:
    """Return the packet with these bytes, after updating its checksums, its CRCs and each good FCS."""

    def refresh(data: bytes) -> bytes:
        return update_checksums(old, bytearray(data), map_error)

    return old._with_bytes(keep_fcs(old, refresh(new), lambda position: old._stack.placed[position].start, refresh))


def _to_int(raw: int | bytes) -> int:
    return int.from_bytes(raw) if isinstance(raw, bytes) else raw


def _find_tail_part(name: str) -> str | None:
    """Return the `Packet.replace` keyword for a payload, pad, trailer or CRC field, or None for a header field."""
    group, _, attribute = name.partition(".")
    return group if group in registry.CRCS and attribute == "value" else _TAIL_PARTS.get(name)


def parse_assignment(text: str) -> tuple[str, Any]:
    name, equals, word = (part.strip() for part in text.partition("="))
    if not equals:
        raise EncodeError(f"{text!r} is not FIELD=VALUE, as in bth.psn=5")
    matches = registry.lookup(name)
    entry = matches[0]
    if not isinstance(entry, NamedValue) or not (isinstance(entry, Field) or _find_tail_part(name)):
        raise EncodeError(f"{name} cannot be set: name a field that is on the wire, a CRC's value, or payload.data")
    if word.lower() == "auto" and (entry.may_be_none if isinstance(entry, Field) else name != "payload.data"):
        return name, None
    try:
        value = _parse_value(entry, word.strip("\"'"))
        if not isinstance(entry, Field):
            entry.form.raw(value)
    except ValueError:
        hint = f"; `ibwire fields {entry.name}` lists its names" if entry.names else ""
        raise EncodeError(f"{name} must be {entry.form}, not {word!r}{hint}") from None
    for field in matches:
        if isinstance(field, Field):
            field.raw(value)
    return name, value


def _parse_value(entry: NamedValue, word: str) -> Any:
    match entry.form:
        case Unsigned(bits=64) if ":" in word:
            return int(GUID(word))
        case Unsigned():
            names = {name.upper(): number for name, number in entry.names.items()}
            return names[word.upper()] if word.upper() in names else int(word, 0)
        case Octets():
            return bytes.fromhex(word.removeprefix("0x").replace(":", ""))
        case UnsignedArray():
            return tuple(int(each, 0) for each in word.replace(",", " ").split())
    return word


class RecordBuilder:
    """A builder of capture records for rewritten packets. If a bad FCS or VCRC is removed, it flags a CRC error."""

    def __init__(self, *, repairs: bool) -> None:
        self._repair = repairs
        # Interfaces on which a good FCS was seen, for files that do not declare that they store one.
        self._interfaces_with_fcs: set[int] = set()

    def build(self, frame: Frame, packet: DecodedPacket) -> Record:
        number, time_ns, old, _, link, interface, comment, drops, flags = frame._record
        data = bytes(packet)
        if self._ends_in_fcs(frame):
            # The anonymiser zeroes the FCS, and a change of link drops it.
            if packet.link != link or len(packet.trailer) != len(frame.packet.trailer) or not any(packet.trailer):
                flags = flags & ~FCS_LENGTH | CRC_ERROR * (update_fcs(old) != old)
            elif self._repair:
                data = update_fcs(data)
        if packet.link != link and (vcrc := frame.packet.vcrc) and vcrc.status == "bad":
            flags |= CRC_ERROR
        if self._repair:
            flags &= ~CRC_ERROR
        return Record(number, time_ns, data, packet.wire_length, packet.link, interface, comment, drops, flags)

    def _ends_in_fcs(self, frame: Frame) -> bool:
        _, _, data, wire_length, link, interface, _, _, flags = frame._record
        if link != "ethernet" or len(data) != wire_length:
            return False
        if flags & FCS_LENGTH == HAS_FCS:
            return True
        if len(trailer := frame.packet.trailer) < FCS_SIZE or not any(trailer):
            return False
        if has_good_fcs(frame.packet):
            self._interfaces_with_fcs.add(interface)
        return interface in self._interfaces_with_fcs


def strip_record(record: Record) -> Record:
    """Return the record without its comment and drop count, and with no flag but that of a CRC error."""
    return record._replace(comment=None, drops=0, flags=record.flags & FLAGS_TO_PUBLISH)
