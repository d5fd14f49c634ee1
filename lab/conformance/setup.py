"""How one of the guest's queue pairs was set up. The tests read this from beside the recording."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ibwire import Packet
from ibwire.conformance import Device
from ibwire.craft import Access, End, MemoryRegion
from lab.conformance.deviations import is_at_least
from lab.scenario import GUEST_ADDRESS, GUEST_MAC, HOST

# The guest's own requests soon cross the wrap.
GUEST_PSN = 0xFFFFF0


class Setup(NamedTuple):
    kernel: str
    mtu: int
    host_qpn: int
    host_psn: int
    qpn: int
    max_rd_atomic: int
    min_rnr_timer: int
    region_size: int
    # The address and key of an open region, a read-only one, and a memory window.
    regions: list[int]

    def describe(self, exchange: Callable[[list[Packet]], list[Packet]], **functions: Any) -> Device:
        rights = {}, {"access": Access.REMOTE_READ}, {"access": Access.REMOTE_WRITE, "can_invalidate": True}
        regions = [
            MemoryRegion(va, r_key, bytearray(self.region_size), **options)
            for va, r_key, options in zip(self.regions[::2], self.regions[1::2], rights, strict=True)
        ]
        operations = ["SEND", "WRITE", "READ", "COMPARE_SWAP", "FETCH_ADD", "IMMEDIATE"]
        if is_at_least(self.kernel, 6, 2):
            operations += ["ATOMIC_WRITE", "FLUSH"]
        return Device(
            exchange,
            End(GUEST_ADDRESS, self.qpn, psn=GUEST_PSN, mac=GUEST_MAC),
            replace(HOST, qpn=self.host_qpn, psn=self.host_psn),
            regions,
            mtu=self.mtu,
            operations=operations,
            max_rd_atomic=self.max_rd_atomic,
            min_rnr_timer=self.min_rnr_timer,
            **functions,
        )
