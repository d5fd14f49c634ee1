"""`--anonymize`. A new packet is all zeros, and only what is declared safe, or mapped, is put into it."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

from ibwire.codec.checksums import ChecksumSeal, CrcSeal
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field
from ibwire.codec.forms import Numbers, Unsigned
from ibwire.codec.graph import LINKS
from ibwire.codec.patcher import resealed
from ibwire.codec.places import Bits, Placed
from ibwire.codec.privacy import HardwareAddress, Host, Key, Label, Memory, Nobody, ServiceId, Subnet, TransactionId
from ibwire.codec.registry import SPECS
from ibwire.codec.roles import Checksum
from ibwire.codec.spec import Spec
from ibwire.codec.stack import Stack
from ibwire.craft.pseudonyms import Pseudonyms
from ibwire.headers import VLAN, VXLAN, Ethernet, Geneve, ManagementClass, Method
from ibwire.headers.crcs import ICRC
from ibwire.headers.ethernet import EtherType
from ibwire.headers.icrc_errors import is_local_damage
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.common import ACTIVE
from ibwire.headers.management.notices import DETAILS

# How wrong a bad CRC or checksum becomes. The true difference may be a checksum of what was removed.
_BLURRED = 0x5A5A
_ATTRIBUTES = {cls._spec for each in CLASSES.values() for cls in (*each.attributes.values(), *DETAILS)}
# The fields of its attribute that a Get does use.
_SELECTORS = {ManagementClass.PERFORMANCE: ("port", "counter_select")}


class _Joined(NamedTuple):
    """One number that lies in several fields, the most significant first."""

    parts: list[Bits]

    def read(self, data: bytes) -> int:
        value = 0
        for part in self.parts:
            value = value << part.mask.bit_length() | part.read(data)
        return value

    def write(self, data: bytearray, value: int) -> None:
        for part in reversed(self.parts):
            part.write(data, value & part.mask)
            value >>= part.mask.bit_length()


class _Plan(NamedTuple):
    # The bits of the headers that are kept, as one number.
    kept: int
    mapped: list[tuple[Bits | _Joined, Callable[[int], int]]]


class Anonymiser:
    def __init__(self, key: bytes, *, map_vlans: bool = False) -> None:
        """`map_vlans` is for frames from the gateway, whose VLAN IDs are made from P_Keys."""
        self._map_vlans = map_vlans
        self._names = Pseudonyms(key)
        self._plan = lru_cache(maxsize=1024)(self._make_plan)

    def __call__(self, packet: DecodedPacket) -> DecodedPacket:
        data, size = bytes(packet), packet._stack.size
        kept, mapped = self._plan(packet._stack)
        new = bytearray((int.from_bytes(data[:size]) & kept).to_bytes(size).ljust(len(data), b"\0"))
        for bits, mapping in mapped:
            bits.write(new, mapping(bits.read(data)))
        if is_not_rdma(packet):
            start = packet._stack.carriers[-1].start
            new[start:size] = bytes(size - start)
        for bits in chain(_stale(packet), _unproven_tunnel(packet)):
            bits.write(new, 0)
        for seal in packet._stack.sums:
            # Not the checksum itself, which sums what was removed: only that there is one.
            new[seal.at + 1] = bool(seal.found(data))
        if packet._blocked and packet._with_bytes(bytes(new)).stop != packet.stop:
            # As zeros, a header that does not fit would read as a shorter one, as another, or as none.
            for bits in _telling(packet, packet._blocked.spec):
                bits.write(new, bits.read(data))

        def miss(seal: ChecksumSeal | CrcSeal, error: int) -> int:
            is_harmless = isinstance(seal, CrcSeal) and seal.crc is ICRC and is_local_damage(packet, error)
            return error if is_harmless else _BLURRED

        return packet._with_bytes(resealed(packet, new, miss))

    def _make_plan(self, stack: Stack) -> _Plan:
        kept = 0
        mapped: list[tuple[Bits | _Joined, Callable[[int], int]]] = []
        for placed in stack.placed:
            members = placed.spec.fields.values()
            if parts := [placed.bits(member) for member in members if isinstance(member.identifies, ServiceId)]:
                mapped.append((_Joined(parts), self._names.service_id))
            for member in members:
                bits = placed.bits(member)
                width = member.form.width if isinstance(member.form, Numbers) else bits.mask.bit_length()
                if mapping := self._mapping(member, width):
                    mapped += [(item, mapping) for item in bits.items(width)]
                elif _is_safe(placed, member):
                    kept |= bits.mask << bits.shift + 8 * (stack.size - bits.stop)
        return _Plan(kept, mapped)

    def _mapping(self, member: Field, bits: int) -> Callable[[int], int] | None:
        if self._map_vlans and member is VLAN._spec.fields["id"]:
            return self._names.vlan
        match member.identifies if bits else None:
            case HardwareAddress():
                return partial(self._names.hardware_address, bits=bits)
            case Host():
                return lambda address: self._names.host(address, bits)
            case TransactionId():
                return self._names.transaction_id
            case Subnet():
                return self._names.subnet
            case Label():
                return partial(self._names.label, bits=bits)
            case Memory():
                return partial(self._names.memory, bits=bits)
            case Key() as kind:
                return lambda value: self._names.key(value, bits, kind)
        return None


def is_not_rdma(packet: DecodedPacket) -> bool:
    """Return whether the BTH is likely other data sent to RoCE's port, which must not be kept as a QPN and a PSN."""
    # One reserved field alone proves nothing: adaptive routing sets a bit in the second.
    bth = packet.bth
    return bool(bth and (bth.version or (bth.reserved and bth.reserved2))) and packet.icrc.status != "good"


def _unproven_tunnel(packet: DecodedPacket) -> Iterator[Bits]:
    """Yield the fields of a VXLAN or Geneve header that no known EtherType follows: it may be any data on that port."""
    stack = packet._stack
    last = tuple(placed.spec.cls for placed in stack.placed[-2:])
    if last[-1:] == (VXLAN,):
        names = ["vxlan.flags", "vxlan.vni"]
    elif packet._blocked:
        return
    elif last == (VXLAN, Ethernet) and not isinstance(packet.ethernet.ethertype, EtherType):
        names = ["vxlan.flags", "vxlan.vni", "ethernet.ethertype"]
    elif last[-1:] == (Geneve,) and not isinstance(packet.geneve.protocol, EtherType):
        names = ["geneve.vni", "geneve.protocol"]
    else:
        return
    yield from map(stack.bits, names)


def _stale(packet: DecodedPacket) -> Iterator[Bits]:
    """Yield what a MAD does not use. Tools reuse their buffers, so it may hold anything, under any field's name."""
    if not (mad := packet.mad):
        return
    stack = packet._stack
    if packet.rmpp and not packet.rmpp.flags & ACTIVE:
        yield from map(stack.bits, ("rmpp.segment", "rmpp.length"))
    if packet.directed_path:
        for name in ("directed_path.initial_path", "directed_path.return_path"):
            yield from _past_last_hop(stack.bits(name), mad.hop_count)
    if trap := packet.trap_m_key:
        yield from _past_last_hop(stack.bits("trap_m_key.return_path"), trap.hop_count)
    # A query of the SA matches on its record, and a CM message is no query.
    is_read = (packet.sa or mad.management_class == ManagementClass.CM) and not packet.class_port_info
    if (mad.method == Method.GET or mad.status) and not is_read:
        for placed in stack.placed:
            if placed.spec in _ATTRIBUTES:
                used = {*_SELECTORS.get(mad.management_class, ()), *_steering(placed)}
                yield from (placed.bits(member) for name, member in placed.spec.fields.items() if name not in used)


def _past_last_hop(path: Bits, hop_count: int) -> Iterator[Bits]:
    if (start := path.start + hop_count + 1) < path.stop:
        yield Bits(start, path.stop, 0, (1 << 8 * (path.stop - start)) - 1)


def _is_safe(placed: Placed, member: Field) -> bool:
    if member.identifies or isinstance(member.role, Checksum):
        return isinstance(member.identifies, Nobody)
    if member.role or member.attribute in _steering(placed):
        return True
    return (
        placed.spec.safe and isinstance(member.form, Unsigned | Numbers) and not member.attribute.startswith("reserved")
    )


def _telling(packet: DecodedPacket, spec: Spec) -> Iterator[Bits]:
    """What the packet holds of the fields that say which header comes next, and how long that is."""
    data, stack = bytes(packet), packet._stack
    placed, end = Placed(spec, stack.size), min([len(data), *(bound.end(data) for bound in stack.bounds)])
    places = (placed.bits(spec.fields[name]) for name in (*spec.sizers, *_peeked(spec)))
    return (bits for bits in places if bits.stop <= end)


def _steering(placed: Placed) -> Iterator[str]:
    """The fields by which the parse graph finds this header, or the next."""
    for edge in placed.spec.edges:
        yield from edge.when
    yield from _peeked(placed.spec)


def _peeked(spec: Spec) -> Iterator[str]:
    edges = chain(*LINKS.values(), *(parent.edges for parent in SPECS.values()))
    return (name for edge in edges if edge.chain[:1] == (spec,) for name in edge.peek)
