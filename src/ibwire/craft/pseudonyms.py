"""Keyed, consistent stand-ins for addresses and keys. Without the key they cannot be turned back."""

from collections.abc import Callable
from functools import lru_cache
from hashlib import blake2b

from ibwire.codec.privacy import Key
from ibwire.headers.management.connection import is_well_known

_ROUNDS = 10
_PAGE = 4096
_REGION_BITS = 40
_IEEE_RESERVED = 0x0180C2000000  # sixteen addresses, among them those of PAUSE and LLDP
_MAC_GROUP, _MAC_LOCAL = 1 << 40, 1 << 41
_IPV4_MAPPED = 0xFFFF
_LINK_LOCAL = 0xFE80 << 48
# An IPoIB link address, alone and as neighbour discovery pads it.
_LINK_ADDRESS_BITS = (160, 176)
_VLAN_BITS = 12
_RESERVED_VLANS = (0, 0xFFF)
_IPOIB_SIGNATURES = (0x401B, 0x601B)


class Pseudonyms:
    def __init__(self, key: bytes) -> None:
        self._key = blake2b(key, person=b"ibwire").digest()
        self._shift = lru_cache(maxsize=1024)(self._region_shift)
        self.host = lru_cache(maxsize=1 << 16)(self._host)
        self.vlan = lru_cache(maxsize=1 << _VLAN_BITS)(self._vlan)
        self.key = lru_cache(maxsize=1 << 16)(self._secret)

    def memory(self, address: int, bits: int) -> int:
        """Distances and alignment stay within a region. Guessing an address gives away its region alone."""
        return address and (address + self._shift(address >> _REGION_BITS)) % (1 << bits)

    def subnet(self, prefix: int) -> int:
        """All but the default become unique local addresses, in fd00::/8."""
        return prefix if prefix in (0, _LINK_LOCAL) else 0xFD << 56 | self._hash("prefix", prefix, 56)

    def hardware_address(self, address: int, bits: int) -> int:
        """Map an address as `host` does, but keep the flags and QPN of an IPoIB link address."""
        flags_and_qpn = address & 0xFFFFFFFF << 128 if bits in _LINK_ADDRESS_BITS else 0
        return flags_and_qpn | self.host(address, bits)

    def service_id(self, service_id: int) -> int:
        """Keep a well-known service ID. Map any other as a GUID, since an SRP target uses its own."""
        return service_id if is_well_known(service_id) else self.host(service_id, 64)

    def transaction_id(self, transaction_id: int) -> int:
        """Map each half by itself: Linux overwrites the high one, so a response may match only in the low one."""
        high, low = (half and self._permuted("transaction", half, 32, bool) for half in divmod(transaction_id, 1 << 32))
        return high << 32 | low

    def label(self, text: int, bits: int) -> int:
        """`node-` and hex digits, in as many bytes as the name had room for. What follows a NUL does not count."""
        size = bits // 8
        if not (name := text.to_bytes(size).partition(b"\0")[0]):
            return 0
        new = f"node-{self._hash('label', int.from_bytes(name), 48):012x}".encode()
        return int.from_bytes(new[-size:].ljust(size, b"\0"))

    def _region_shift(self, region: int) -> int:
        # The high bit keeps the result from looking real.
        return (self._hash("memory", region, 62) | 1 << 62) // _PAGE * _PAGE

    def _secret(self, value: int, bits: int, kind: Key) -> int:
        bits -= kind.has_flag
        flag, rest = divmod(value, 1 << bits)
        return (
            value
            if rest in kind.common
            else flag << bits | self._permuted("key", rest, bits, lambda other: other not in kind.common)
        )

    def _host(self, address: int, bits: int) -> int:
        """No address and the broadcast address stay. One of a size that we do not know becomes zero."""
        if address in (0, (1 << bits) - 1):
            return address
        if bits in _LINK_ADDRESS_BITS:
            return self.host(address % (1 << 128), 128)
        mapping = {32: self._ipv4, 48: self._mac, 64: self._guid, 128: self._ipv6}.get(bits)
        return mapping(address) if mapping else 0

    def _vlan(self, vlan: int) -> int:
        if vlan in _RESERVED_VLANS:
            return vlan
        return self._permuted("vlan", vlan, _VLAN_BITS, lambda other: other not in _RESERVED_VLANS)

    def _mac(self, address: int) -> int:
        if address >> 4 == _IEEE_RESERVED >> 4:
            return address
        return self._hash("mac", address, 48) & ~_MAC_GROUP | address & _MAC_GROUP | _MAC_LOCAL

    def _ipv4(self, address: int) -> int:
        def kind(each: int) -> tuple[bool, bool, bool]:
            first = each >> 24
            return 224 <= first < 240, first in (0, 127) or first >= 240, each in (0, 0xFFFFFFFF)

        return self._permuted("ipv4", address, 32, lambda other: kind(other) == kind(address))

    def _ipv6(self, address: int) -> int:
        """A prefix and a GUID are mapped apart, so that ports of one subnet stay in one."""
        if address >> 32 == _IPV4_MAPPED:
            return _IPV4_MAPPED << 32 | self.host(address & 0xFFFFFFFF, 32)
        if address >> 120 == 0xFF:
            # The signature of IPoIB's groups says nothing of anyone.
            hidden = 96 if address >> 96 & 0xFFFF in _IPOIB_SIGNATURES else 112
            return address >> hidden << hidden | self._hash("group", address, hidden)
        prefix, guid = divmod(address, 1 << 64)
        return self.subnet(prefix) << 64 | self.host(guid, 64)

    def _guid(self, guid: int) -> int:
        return self._hash("guid", guid, 64)

    def _hash(self, purpose: str, value: int, bits: int) -> int:
        digest = blake2b(f"{purpose} {value}".encode(), key=self._key, digest_size=16).digest()
        return int.from_bytes(digest) % (1 << bits)

    def _permuted(self, purpose: str, value: int, bits: int, is_allowed: Callable[[int], bool]) -> int:
        """For values so short that hashes would collide: a Feistel network, repeated until its result is allowed."""
        while True:
            for number in range(_ROUNDS):
                low_bits = (bits + number % 2) // 2
                high, low = divmod(value, 1 << low_bits)
                value = low << bits - low_bits | high ^ self._hash(f"{purpose} {bits} {number}", low, bits - low_bits)
            if is_allowed(value):
                return value
