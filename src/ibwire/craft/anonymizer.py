"""Anonymization of packets, for `ibwire rewrite --anonymize`.

The new packet starts as all zeros. Fields declared safe are copied in, and addresses and keys get pseudonyms.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from hashlib import blake2b, shake_256
from itertools import chain
from typing import Any, NamedTuple

from ibwire.codec.checksums import ChecksumPlan, CrcPlan
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import (
    Checksum,
    Field,
    HardwareAddress,
    Host,
    HostName,
    Identifier,
    Identity,
    Key,
    Memory,
    NonIdentifying,
    Padding,
    ServiceId,
    Subnet,
    TransactionId,
)
from ibwire.codec.forms import Unsigned, UnsignedArray
from ibwire.codec.graph import LINKS
from ibwire.codec.patcher import update_checksums
from ibwire.codec.registry import SPECS, clear_on_change
from ibwire.codec.spec import BitRange, PlacedHeader, Spec
from ibwire.codec.stack import Stack
from ibwire.headers import MAD, VLAN, VXLAN, Ethernet, EtherType, Geneve, ManagementClass, Method
from ibwire.headers.crcs import ICRC
from ibwire.headers.icrc_errors import is_local_damage
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.common import RMPP_ACTIVE
from ibwire.headers.management.connection import is_well_known
from ibwire.headers.management.notices import TRAP_DETAILS

# A bad CRC or checksum is made wrong by this much, since its real error may be a checksum of the removed data.
FAKE_CHECKSUM_ERROR = 0x5A5A
_MAD_ATTRIBUTE_SPECS = {
    cls._spec for each in MAD_CLASSES.values() for cls in (*each.attributes.values(), *TRAP_DETAILS)
}
_FIELDS_USED_BY_GET = {ManagementClass.PERFORMANCE: ("port", "counter_select")}

_FEISTEL_ROUNDS = 10
_PAGE_SIZE = 4096
REGION_BITS = 40
_IEEE_RESERVED_MACS = 0x0180C2000000  # the first of sixteen, which include those of PAUSE and LLDP
_MAC_GROUP_BIT, _MAC_LOCAL_BIT = 1 << 40, 1 << 41
_IPV4_MAPPED_PREFIX = 0xFFFF
_LINK_LOCAL_PREFIX = 0xFE80 << 48
# The width of an IPoIB link address, without and with the padding of neighbour discovery.
_LINK_ADDRESS_BITS = (160, 176)
_VLAN_BITS = 12
_RESERVED_VLANS = (0, 0xFFF)
_IPOIB_SIGNATURES = (0x401B, 0x601B)


class _SplitNumber(NamedTuple):
    """One number that is stored in several fields, the most significant first."""

    parts: list[BitRange]

    def read(self, data: bytes) -> int:
        value = 0
        for part in self.parts:
            value = value << part.mask.bit_length() | part.read(data)
        return value

    def write(self, data: bytearray, value: int) -> None:
        for part in reversed(self.parts):
            part.write(data, value & part.mask)
            value >>= part.mask.bit_length()


class MappedField(NamedTuple):
    """Where a value is stored, the function that gives its pseudonym, and what it reveals."""

    bits: BitRange | _SplitNumber
    map_value: Callable[[int], int]
    identifies: Identity | None


# Yields the fields of a packet to zero, which depend on its values.
_Rule = Callable[[DecodedPacket], Iterator[BitRange]]


class _Plan(NamedTuple):
    """How to anonymize the packets that have one stack of headers."""

    # The header bits to copy.
    keep_mask: int
    mapped_fields: list[MappedField]
    rules: set[_Rule]


class Anonymizer:
    """A callable that returns an anonymized copy of a packet. The same key gives the same pseudonyms."""

    def __init__(self, key: bytes, *, map_vlans: bool = False) -> None:
        """Set `map_vlans` for frames from the gateway, whose VLAN IDs are derived from P_Keys."""
        self._map_vlans = map_vlans
        self.pseudonyms = Pseudonyms(key)
        self.get_plan = lru_cache(maxsize=1024)(self._make_plan)
        self._get_mapping = cache(self._choose_mapping)

    def __call__(self, packet: DecodedPacket) -> DecodedPacket:
        data, size = bytes(packet), packet._stack.size
        keep_mask, mapped_fields, rules = self.get_plan(packet._stack)
        new = bytearray((int.from_bytes(data[:size]) & keep_mask).to_bytes(size).ljust(len(data), b"\0"))
        for bits, map_value, _ in mapped_fields:
            bits.write(new, map_value(bits.read(data)))
        if is_not_rdma(packet):
            start = packet._stack.transport_headers[-1].start
            new[start:size] = bytes(size - start)
        for bits in chain.from_iterable(rule(packet) for rule in rules):
            bits.write(new, 0)
        for checksum in packet._stack.checksum_plans:
            # Keep only whether there is a checksum: its value depends on the removed data.
            new[checksum.at + 1] = bool(checksum.read_stored(data))
        if packet._truncated_header and packet._with_bytes(bytes(new)).stop != packet.stop:
            # If it were all zeros, a truncated header would decode as a shorter one, as another, or as none.
            for bits in _find_type_and_size_fields(packet, packet._truncated_header.spec):
                bits.write(new, bits.read(data))

        def hide_error(checksum: ChecksumPlan | CrcPlan, error: int) -> int:
            return error if may_keep_error(checksum) and is_local_damage(packet, error) else FAKE_CHECKSUM_ERROR

        return packet._with_bytes(update_checksums(packet, new, hide_error))

    def _make_plan(self, stack: Stack) -> _Plan:
        keep_mask = 0
        mapped_fields: list[MappedField] = []
        for header in stack.placed:
            fields = header.spec.fields.values()
            if parts := [header.bits(field) for field in fields if isinstance(field.identifies, ServiceId)]:
                mapped_fields.append(MappedField(_SplitNumber(parts), self.pseudonyms.map_service_id, ServiceId()))
            for field in fields:
                bits = header.bits(field)
                width = field.form.width if isinstance(field.form, UnsignedArray) else bits.mask.bit_length()
                if map_value := self._get_mapping(field, width):
                    mapped_fields += [MappedField(item, map_value, field.identifies) for item in bits.items(width)]
                elif _is_safe_to_keep(header, field):
                    keep_mask |= bits.mask << bits.shift + 8 * (stack.size - bits.stop)
        return _Plan(keep_mask, mapped_fields, {_RULES[spec.cls] for spec in stack.innermost if spec.cls in _RULES})

    def _choose_mapping(self, field: Field, bits: int) -> Callable[[int], int] | None:
        if self._map_vlans and field is VLAN._spec.fields["id"]:
            return self.pseudonyms.map_vlan
        match field.identifies if bits else None:
            case HardwareAddress():
                return partial(self.pseudonyms.map_hardware_address, bits=bits)
            case Host():
                return lambda address: self.pseudonyms.map_address(address, bits)
            case TransactionId():
                return self.pseudonyms.map_transaction_id
            case Subnet():
                return self.pseudonyms.map_subnet_prefix
            case HostName():
                return partial(self.pseudonyms.map_name, bits=bits)
            case Identifier():
                return partial(self.pseudonyms.map_identifier, bits=bits)
            case Memory():
                return partial(self.pseudonyms.memory, bits=bits)
            case Key() as key_type:
                return lambda value: self.pseudonyms.key(value, bits, key_type)
        return None


def is_not_rdma(packet: DecodedPacket) -> bool:
    """Return whether the BTH is likely other data sent to RoCE's port, which must not be kept as a QPN and a PSN."""
    bth = packet.bth
    return bool(bth and is_unlike_bth(partial(getattr, bth))) and packet.icrc.status != "good"


def is_unlike_bth(read: Callable[[str], Any]) -> Any:
    """Return whether a BTH has values that no device sends. `read` gives a field of one BTH, or of many."""
    # One reserved field alone proves nothing: adaptive routing sets a bit in the second.
    return (read("version") != 0) | (read("reserved") != 0) & (read("reserved2") != 0)


def may_keep_error(checksum: ChecksumPlan | CrcPlan) -> bool:
    """Return whether some errors of this checksum can be shown to reveal nothing."""
    return isinstance(checksum, CrcPlan) and checksum.crc is ICRC


def _find_doubtful_tunnel_fields(packet: DecodedPacket) -> Iterator[BitRange]:
    """Yield the fields of a VXLAN or Geneve header that no known EtherType follows: it may be any data on that port."""
    last = tuple(header.spec.cls for header in packet._stack.placed[-2:])
    if last[-1:] == (VXLAN,):
        names = ["vxlan.flags", "vxlan.vni"]
    elif packet._truncated_header:
        return
    elif last == (VXLAN, Ethernet) and not isinstance(packet.ethernet.ethertype, EtherType):
        names = ["vxlan.flags", "vxlan.vni", "ethernet.ethertype"]
    elif last[-1:] == (Geneve,) and not isinstance(packet.geneve.protocol, EtherType):
        names = ["geneve.vni", "geneve.protocol"]
    else:
        return
    yield from map(packet._stack.bits, names)


def _find_unused_mad_fields(packet: DecodedPacket) -> Iterator[BitRange]:
    """Yield the fields that a MAD does not use. Tools reuse their buffers, so these may hold any earlier data."""
    mad, stack = packet.mad, packet._stack
    if packet.rmpp and not packet.rmpp.flags & RMPP_ACTIVE:
        yield from map(stack.bits, ("rmpp.segment", "rmpp.length"))
    if packet.directed_path:
        for name in ("directed_path.initial_path", "directed_path.return_path"):
            yield from _find_unused_hops(stack.bits(name), mad.hop_count)
    if trap := packet.trap_m_key:
        yield from _find_unused_hops(stack.bits("trap_m_key.return_path"), trap.hop_count)
    # An SA query matches on its record, and a CM message is not a query.
    uses_attribute = (packet.sa or mad.management_class == ManagementClass.CM) and not packet.class_port_info
    if (mad.method == Method.GET or mad.status) and not uses_attribute:
        for header in stack.placed:
            if header.spec in _MAD_ATTRIBUTE_SPECS:
                used = {*_FIELDS_USED_BY_GET.get(mad.management_class, ()), *_list_dispatch_fields(header)}
                yield from (header.bits(field) for name, field in header.spec.fields.items() if name not in used)


def _find_unused_hops(path: BitRange, hop_count: int) -> Iterator[BitRange]:
    if (start := path.start + hop_count + 1) < path.stop:
        yield BitRange(start, path.stop, 0, (1 << 8 * (path.stop - start)) - 1)


# By the header that brings them. `table_anonymizer` leaves the packets that have a rule to this module.
_RULES: dict[type, _Rule] = {
    MAD: _find_unused_mad_fields,
    VXLAN: _find_doubtful_tunnel_fields,
    Geneve: _find_doubtful_tunnel_fields,
}


def _is_safe_to_keep(header: PlacedHeader, field: Field) -> bool:
    if field.identifies or isinstance(field.role, Checksum | Padding):
        return isinstance(field.identifies, NonIdentifying)
    if field.role or field.attribute in _list_dispatch_fields(header):
        return True
    is_numeric = isinstance(field.form, Unsigned | UnsignedArray)
    return header.spec.safe and is_numeric and not field.attribute.startswith("reserved")


def _find_type_and_size_fields(packet: DecodedPacket, truncated: Spec) -> Iterator[BitRange]:
    """Yield the captured fields of a truncated header that give its type and its size."""
    data, stack = bytes(packet), packet._stack
    header, end = (
        PlacedHeader(truncated, stack.size),
        min([len(data), *(bound.end(data) for bound in stack.length_fields)]),
    )
    fields = (
        header.bits(truncated.fields[name]) for name in (*truncated.size_fields, *_list_lookahead_fields(truncated))
    )
    return (bits for bits in fields if bits.stop <= end)


def _list_dispatch_fields(header: PlacedHeader) -> Iterator[str]:
    """Yield the names of the fields by which the decoder recognises this header or selects the next."""
    for edge in header.spec.edges:
        yield from edge.when
    yield from _list_lookahead_fields(header.spec)


@clear_on_change
@cache
def _list_lookahead_fields(spec: Spec) -> list[str]:
    """Return the names of a header's own fields that the decoder reads ahead to recognise it."""
    edges = chain(*LINKS.values(), *(parent.edges for parent in SPECS.values()))
    return [name for edge in edges if edge.chain[:1] == (spec,) for name in edge.peek]


def move_address(address: Any, offset: Any, bits: int) -> Any:
    """Return a virtual address, or an array of them, moved by its region's offset. Zero is kept."""
    return (address + offset) * (address != 0) & (1 << bits) - 1


@cache
def _list_feistel_rounds(purpose: str, bits: int) -> list[tuple[str, int]]:
    """Return the purpose of each round's hash, and how many low bits it takes."""
    return [(f"{purpose} {bits} {number}", (bits + number % 2) // 2) for number in range(_FEISTEL_ROUNDS)]


class Pseudonyms:
    """Consistent replacements for addresses and keys, which cannot be reversed without the secret key."""

    def __init__(self, key: bytes) -> None:
        self._hash_key = blake2b(key, person=b"ibwire").digest()
        # Hashing the key takes as long as hashing a value, so it is done once.
        self._get_hash_state = cache(self._start_hash)
        self.region_offset = lru_cache(maxsize=1024)(self._compute_region_offset)
        self.map_address = lru_cache(maxsize=1 << 16)(self._map_address)
        self.map_vlan = lru_cache(maxsize=1 << _VLAN_BITS)(self._map_vlan)
        self.key = lru_cache(maxsize=1 << 16)(self._map_key)

    def memory(self, address: int, bits: int) -> int:
        """Map a virtual address, keeping distances and page alignment within its 1 TiB region.

        Guessing one real address reveals only that region.
        """
        moved: int = move_address(address, self.region_offset(address >> REGION_BITS), bits)
        return moved

    def map_subnet_prefix(self, prefix: int) -> int:
        """Map a subnet prefix to a unique local one, in fd00::/8. Zero and the default prefix are kept."""
        return prefix if prefix in (0, _LINK_LOCAL_PREFIX) else 0xFD << 56 | self._hash("prefix", prefix, 56)

    def map_hardware_address(self, address: int, bits: int) -> int:
        """Map a MAC or an IPoIB link address, keeping the latter's flags and QPN."""
        flags_and_qpn = address & 0xFFFFFFFF << 128 if bits in _LINK_ADDRESS_BITS else 0
        return flags_and_qpn | self.map_address(address, bits)

    def map_service_id(self, service_id: int) -> int:
        """Map a service ID as a GUID, since an SRP target uses its own GUID. A well-known ID is kept."""
        return service_id if is_well_known(service_id) else self.map_address(service_id, 64)

    def map_transaction_id(self, transaction_id: int) -> int:
        """Map each half of a MAD's ID separately: Linux overwrites the high half, so only the low one may match."""
        high, low = (half and self._permute("transaction", half, 32, bool) for half in divmod(transaction_id, 1 << 32))
        return high << 32 | low

    def map_name(self, text: int, bits: int) -> int:
        """Map a name to `node-` and hex digits, fitted to the field's size. Bytes after a NUL are ignored."""
        size = bits // 8
        if not (name := text.to_bytes(size).partition(b"\0")[0]):
            return 0
        new = f"node-{self._hash('label', int.from_bytes(name), 48):012x}".encode()
        return int.from_bytes(new[-size:].ljust(size, b"\0"))

    def map_identifier(self, value: int, bits: int) -> int:
        """Map opaque bytes of any size, such as a file handle. Zero is kept."""
        return value and int.from_bytes(shake_256(self._hash_key + value.to_bytes(bits // 8)).digest(bits // 8))

    def _compute_region_offset(self, region: int) -> int:
        # The high bit keeps the result from looking like a real address.
        return (self._hash("memory", region, 62) | 1 << 62) // _PAGE_SIZE * _PAGE_SIZE

    def _map_key(self, value: int, bits: int, key_type: Key) -> int:
        """Map a key such as a P_Key or an R_Key, keeping its flag bit and its well-known values."""
        bits -= key_type.has_flag
        flag, rest = divmod(value, 1 << bits)
        if rest in key_type.common:
            return value
        return flag << bits | self._permute("key", rest, bits, lambda other: other not in key_type.common)

    def _map_address(self, address: int, bits: int) -> int:
        """Map an IP address, MAC, GUID or GID by its width. Zero and broadcast are kept; other widths become zero."""
        if address in (0, (1 << bits) - 1):
            return address
        if bits in _LINK_ADDRESS_BITS:
            return self.map_address(address % (1 << 128), 128)
        map_value = {32: self._map_ipv4, 48: self._map_mac, 64: self._map_guid, 128: self._map_ipv6}.get(bits)
        return map_value(address) if map_value else 0

    def _map_vlan(self, vlan: int) -> int:
        if vlan in _RESERVED_VLANS:
            return vlan
        return self._permute("vlan", vlan, _VLAN_BITS, lambda other: other not in _RESERVED_VLANS)

    def _map_mac(self, address: int) -> int:
        if address >> 4 == _IEEE_RESERVED_MACS >> 4:
            return address
        return self._hash("mac", address, 48) & ~_MAC_GROUP_BIT | address & _MAC_GROUP_BIT | _MAC_LOCAL_BIT

    def _map_ipv4(self, address: int) -> int:
        """Map an IPv4 address to another of its class: multicast, reserved or ordinary."""

        def classify(ip: int) -> tuple[bool, bool, bool]:
            first = ip >> 24
            return 224 <= first < 240, first in (0, 127) or first >= 240, ip in (0, 0xFFFFFFFF)

        return self._permute("ipv4", address, 32, lambda other: classify(other) == classify(address))

    def _map_ipv6(self, address: int) -> int:
        """Map the prefix and the GUID of a GID or IPv6 address separately, so that a subnet stays together."""
        if address >> 32 == _IPV4_MAPPED_PREFIX:
            return _IPV4_MAPPED_PREFIX << 32 | self.map_address(address & 0xFFFFFFFF, 32)
        if address >> 120 == 0xFF:
            # The signature of an IPoIB multicast group identifies nobody, so it is kept.
            hidden_bits = 96 if address >> 96 & 0xFFFF in _IPOIB_SIGNATURES else 112
            return address >> hidden_bits << hidden_bits | self._hash("group", address, hidden_bits)
        prefix, guid = divmod(address, 1 << 64)
        return self.map_subnet_prefix(prefix) << 64 | self.map_address(guid, 64)

    def _map_guid(self, guid: int) -> int:
        return self._hash("guid", guid, 64)

    def _hash(self, purpose: str, value: int, bits: int) -> int:
        state = self._get_hash_state(purpose).copy()
        state.update(b"%d" % value)
        return int.from_bytes(state.digest()) % (1 << bits)

    def _start_hash(self, purpose: str) -> blake2b:
        return blake2b(f"{purpose} ".encode(), key=self._hash_key, digest_size=16)

    def _permute(self, purpose: str, value: int, bits: int, is_allowed: Callable[[int], bool]) -> int:
        """Map a short value one to one, where hashes would collide: a Feistel network, repeated until `is_allowed`."""
        while True:
            for name, low_bits in _list_feistel_rounds(purpose, bits):
                high, low = divmod(value, 1 << low_bits)
                value = low << bits - low_bits | high ^ self._hash(name, low, bits - low_bits)
            if is_allowed(value):
                return value
