"""`--set field=value`, and `--repair`."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ibwire.codec import registry
from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Entry, Field
from ibwire.codec.forms import Numbers, Octets, Unsigned
from ibwire.codec.patcher import Miss, keep_fcs, resealed
from ibwire.codec.places import Bits
from ibwire.codec.stack import Stack
from ibwire.errors import EncodeError
from ibwire.values import GUID

_PARTS = {"payload.data": "payload", "pad.data": "pad", "trailer.data": "trailer"}


class Assignments:
    """Sets each field in the packets that have it: in a tunnel, the innermost."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._values = dict(map(_parse, texts))
        self.unused = set(self._values)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    def __call__(self, packet: DecodedPacket) -> DecodedPacket:
        changes, writes = self._plan(packet._stack)
        if not changes:
            return packet
        if writes is None:
            edited = packet.replace(changes)
            assert isinstance(edited, DecodedPacket)
            return edited
        data = bytearray(bytes(packet))
        for bits, value in writes:
            bits.write(data, value)
        return _reseal(packet, bytes(data))

    def _make_plan(self, stack: Stack) -> tuple[dict[str, Any], list[tuple[Bits, int]] | None]:
        """What to set in packets of this stack; and the same as bits to write, if that is all it takes."""
        changes, writes, is_plain = {}, [], True
        for name, value in self._values.items():
            named = registry.lookup(name)
            if part := _part(name):
                if part in stack.crcs or name in _PARTS:
                    changes[part], is_plain = value, False
                    self.unused.discard(name)
                continue
            for placed in reversed(stack.placed):
                if members := [member for member in placed.spec.fields.values() if member in named]:
                    changes[name] = value
                    self.unused.discard(name)
                    is_plain = is_plain and not any(member.role or member.extent for member in members)
                    writes += [(placed.bits(member), _number(member.raw(value) or 0)) for member in members]
                    break
        return changes, writes if is_plain else None


def repair(packet: DecodedPacket) -> DecodedPacket:
    """Make every CRC and checksum good that can be checked."""
    data = bytes(packet)

    def miss(seal: ChecksumSeal | CrcSeal, error: int) -> int:
        return error if isinstance(seal, ChecksumSeal) and seal.verdict(data).status == "unchecked" else 0

    return _reseal(packet, data, miss)


def _reseal(old: DecodedPacket, new: bytes, miss: Miss | None = None) -> DecodedPacket:
    """Return the packet with these bytes, after updating its checksums, its CRCs and each good FCS."""

    def reseal(data: bytes) -> bytes:
        return resealed(old, bytearray(data), miss)

    return old._with_bytes(keep_fcs(old, reseal(new), lambda position: old._stack.placed[position].start, reseal))


def _number(raw: int | bytes) -> int:
    return int.from_bytes(raw) if isinstance(raw, bytes) else raw


def _part(name: str) -> str | None:
    """What `Packet.replace` calls this, if it follows the headers."""
    group, _, attribute = name.partition(".")
    return group if group in registry.CRCS and attribute == "value" else _PARTS.get(name)


def _parse(text: str) -> tuple[str, Any]:
    name, equals, word = (part.strip() for part in text.partition("="))
    if not equals:
        raise EncodeError(f"{text!r} is not FIELD=VALUE, as in bth.psn=5")
    named = registry.lookup(name)
    entry = named[0]
    if not isinstance(entry, Entry) or not (isinstance(entry, Field) or _part(name)):
        raise EncodeError(f"{name} cannot be set: name a field that is on the wire, a CRC's value, or payload.data")
    if word.lower() == "auto" and (entry.may_be_none if isinstance(entry, Field) else name != "payload.data"):
        return name, None
    try:
        value = _value(entry, word.strip("\"'"))
        if not isinstance(entry, Field):
            entry.form.raw(value)
    except ValueError:
        hint = f"; `ibwire fields {entry.name}` lists its names" if entry.names else ""
        raise EncodeError(f"{name} must be {entry.form}, not {word!r}{hint}") from None
    for member in named:
        if isinstance(member, Field):
            member.raw(value)
    return name, value


def _value(entry: Entry, word: str) -> Any:
    match entry.form:
        case Unsigned(bits=64) if ":" in word:
            return int(GUID(word))
        case Unsigned():
            names = {name.upper(): number for name, number in entry.names.items()}
            return names[word.upper()] if word.upper() in names else int(word, 0)
        case Octets():
            return bytes.fromhex(word.removeprefix("0x").replace(":", ""))
        case Numbers():
            return tuple(int(each, 0) for each in word.replace(",", " ").split())
    return word
