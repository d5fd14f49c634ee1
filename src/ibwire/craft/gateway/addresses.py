"""Addresses for a capture that gives none for the other side. Whatever is handed out once stays."""

from collections.abc import Hashable

from ibwire.craft.conversion import ASSIGNED_LIDS, LID_MAC, MULTICAST_LIDS
from ibwire.craft.gateway.forwarding import DEFAULT_P_KEY
from ibwire.errors import EncodeError
from ibwire.values import GID, GUID, LID, LinkAddress, PKey

# Hosts with neither a MAC nor a LID are numbered after this.
_NUMBERED_MAC = 0x02_00_01_00_00_00
_QPN = 0x48
_VLANS = range(1, 4095)


class _Pool:
    """Gives each owner a number of its own: the one that it wishes for, if that is free."""

    def __init__(self, numbers: range, shortage: str) -> None:
        self._spare, self._shortage = iter(numbers), shortage
        self._given: dict[Hashable, int] = {}
        self._taken: set[int] = set()

    def number(self, owner: Hashable, wish: int | None = None) -> int:
        if owner not in self._given:
            while wish is None or wish in self._taken:
                if (wish := next(self._spare, None)) is None:
                    raise EncodeError(f"the capture has more {self._shortage}")
            self._given[owner] = wish
            self._taken.add(wish)
        return self._given[owner]


class Addresses:
    """Every host is known by a MAC, from which its InfiniBand addresses follow."""

    def __init__(self) -> None:
        self._by_gid: dict[GID, bytes] = {}
        self._by_ip: dict[str, bytes] = {}
        self._with_gid: set[bytes] = set()
        self._numbered = 0
        self._lids = _Pool(ASSIGNED_LIDS, "hosts than a subnet has LIDs")
        self._groups = _Pool(MULTICAST_LIDS, "groups than a subnet has LIDs")
        self._vlans = _Pool(_VLANS[::-1], "partitions than there are VLANs")
        self.group_lid(GID.ipoib_broadcast())

    def learn(self, mac: bytes, gid: GID | None = None, ip: str | None = None) -> bytes:
        if gid:
            self._by_gid[gid] = mac
            self._with_gid.add(mac)
        if ip:
            self._by_ip[ip] = mac
        return mac

    def mac(self, gid: GID | None, ip: str | None) -> bytes:
        """Of a host of which one or both are known. An IP address that moves to a new GID is on a new host."""
        mac = self._by_gid.get(gid) if gid else None
        if not mac and ip in self._by_ip and not (gid and self._by_ip[ip] in self._with_gid):
            mac = self._by_ip[ip]
        if not mac:
            self._numbered += 1
            mac = (_NUMBERED_MAC + self._numbered).to_bytes(6)
        return self.learn(mac, gid, ip)

    def has_host(self, ip: str) -> bool:
        return ip in self._by_ip

    def lid(self, mac: bytes) -> int:
        own = LID(int.from_bytes(mac.removeprefix(LID_MAC))) if mac.startswith(LID_MAC) else None
        return self._lids.number(mac, own if own and own.kind == "unicast" else None)

    def group_lid(self, gid: GID) -> int:
        return self._groups.number(gid)

    def vlan(self, p_key: int) -> int | None:
        partition = PKey(p_key).partition
        if partition == PKey(DEFAULT_P_KEY).partition:
            return None
        return self._vlans.number(partition, partition if partition in _VLANS else None)


def mac_of(lid: int) -> bytes:
    return LID_MAC + lid.to_bytes(2)


def link_address_of(mac: bytes) -> LinkAddress:
    return LinkAddress(qpn=_QPN, gid=GID.from_guid(GUID.from_mac(mac)))


def p_key_of(vlan: int | None) -> int:
    return PKey(vlan).full() if vlan else DEFAULT_P_KEY
