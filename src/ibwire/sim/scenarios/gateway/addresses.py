"""The gateway's address plan, and how GIDs are spread over ports and hosts over GIDs.

Appliances, adapters and hosts are numbered from 1, and GIDs and partitions from 0.
"""

import zlib
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address
from typing import NamedTuple

from ibwire.headers.management.tables import LIDS_PER_BLOCK
from ibwire.sim.headers import GID_COUNT, NO_OWNER
from ibwire.values import GID, GUID, MULTICAST_LIDS, LinkAddress, PKey

ADAPTER_COUNT, MAX_APPLIANCES, MAX_HOSTS, MAX_P_KEYS = 8, 4, 200, 20

SM_LID, SWITCH_LID = 1, 2
# The gateway's LIDs fill one block of the switch's forwarding table.
GATEWAY_LFT_BLOCK = 2
_FIRST_HOST_LID, _FIRST_MULTICAST_LID = 256, MULTICAST_LIDS.start
_FIRST_QPN = 0x100

SERVER_IP, SERVER_MAC = "203.0.113.1", "02:00:00:00:00:01"
SWITCH_MAC = "02:00:00:00:00:02"
# The whole domain is one system to LACP, and has one address on its LAG.
DOMAIN_MAC = "02:00:00:00:00:03"

# The choices of --spread.
HOST_HASHES: dict[str, Callable[[bytes], int]] = {"hash": zlib.crc32, "modulo": lambda address: address[-1]}


def _make_guid(family: int, number: int) -> GUID:
    """Return a locally administered GUID, which names no vendor."""
    return GUID(0x02 << 56 | family << 16 | number)


def make_system_guid(appliance: int) -> GUID:
    return _make_guid(1, appliance)


class Endpoint(NamedTuple):
    """The GID and LID of a port or a virtual function."""

    gid: GID
    lid: int


# A virtual function keeps its GID and LID when it moves to another adapter.
VIRTUAL_FUNCTIONS = [
    Endpoint(GID.from_guid(_make_guid(2, n)), GATEWAY_LFT_BLOCK * LIDS_PER_BLOCK + n) for n in range(GID_COUNT)
]
FUNCTION_BY_LID = {each.lid: number for number, each in enumerate(VIRTUAL_FUNCTIONS)}
FUNCTION_BY_GUID = {each.gid.guid: number for number, each in enumerate(VIRTUAL_FUNCTIONS)}


def make_host_endpoint(host: int) -> Endpoint:
    return Endpoint(GID.from_guid(_make_guid(3, host)), _FIRST_HOST_LID + host)


class AdapterID(NamedTuple):
    """The number of an appliance, and of an adapter within it."""

    appliance: int
    adapter: int

    @property
    def lid(self) -> int:
        """The LID of the adapter's InfiniBand port, which also identifies the adapter in keepalives and to LACP."""
        return self.appliance << 4 | self.adapter

    def __str__(self) -> str:
        return f"gw{self.appliance}/ib{self.adapter}"


def make_management_mac(appliance: int) -> str:
    return f"02:00:00:00:01:{appliance:02x}"


def make_management_ip(appliance: int | None) -> str:
    """Return an appliance's management address, or the broadcast address for None."""
    return f"198.51.100.{appliance or 255}"


class Partition(NamedTuple):
    """A P_Key and its IPv4 subnet, a /24."""

    number: int
    p_key: PKey

    def make_ip(self, last_byte: int) -> str:
        return f"10.0.{self.number}.{last_byte}"

    def contains(self, ip: str) -> bool:
        return self.make_ip(int(ip.rpartition(".")[2])) == ip

    @property
    def subnet(self) -> str:
        return f"{self.make_ip(0)}/24"

    @property
    def gateway_ip(self) -> str:
        return self.make_ip(254)

    def make_appliance_ip(self, appliance: int) -> str:
        return self.make_ip(240 + appliance)

    @property
    def multicast_lid(self) -> int:
        return _FIRST_MULTICAST_LID + self.number

    def make_link_address(self, endpoint: Endpoint) -> LinkAddress:
        return LinkAddress(qpn=_FIRST_QPN + self.number, gid=endpoint.gid)


def choose_function(spread: str, ip: str, count: int) -> int:
    """Return the index of the virtual function, out of `count`, that serves the host at `ip`."""
    return HOST_HASHES[spread](IPv4Address(ip).packed) % count


def rebalance_gids(owners: Sequence[int], ports: Sequence[int]) -> tuple[int, ...]:
    """Return each GID's new owner, moving the fewest GIDs that leave the ports' counts at most one apart."""
    if not ports:
        return (NO_OWNER,) * GID_COUNT
    port_gids: dict[int, list[int]] = {port: [] for port in ports}
    for gid in sorted(range(GID_COUNT), key=lambda gid: owners[gid] not in port_gids):
        port_gids.get(owners[gid], min(port_gids.values(), key=len)).append(gid)
    while len(fullest := max(port_gids.values(), key=len)) > len(emptiest := min(port_gids.values(), key=len)) + 1:
        emptiest.append(fullest.pop())
    new_owners = {gid: port for port, gids in port_gids.items() for gid in gids}
    return tuple(new_owners[gid] for gid in range(GID_COUNT))
