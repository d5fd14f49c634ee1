"""The reference endpoint as a device for the conformance suite."""

from copy import deepcopy

from ibwire.conformance import Device
from ibwire.craft import Access, End, Endpoint, MemoryRegion

OPERATIONS = ["SEND", "WRITE", "READ", "COMPARE_SWAP", "FETCH_ADD", "IMMEDIATE", "ATOMIC_WRITE", "FLUSH"]


def connect_endpoint(psn, *, make=Endpoint, addresses=("192.0.2.2", "192.0.2.1"), mtu=256, **link):
    end, tester = End(addresses[0], 0x11), End(addresses[1], 0x99, psn=psn)
    endpoint = make(end, tester, mtu=mtu, min_rnr_timer=5, **link)
    regions = [
        MemoryRegion(0x7F00_0000_1000, 0x1234, bytearray(4 * mtu + 64)),
        MemoryRegion(0x2000_0000, 0x2234, bytearray(64), access=Access.REMOTE_READ),
        MemoryRegion(0x3000_0000, 0x3234, bytearray(64), access=Access.REMOTE_WRITE, can_invalidate=True),
    ]
    own = [endpoint.reg_mr(region) for region in deepcopy(regions)]
    return Device(
        lambda packets: [response for packet in packets for response in endpoint.receive(packet)],
        end,
        tester,
        regions,
        mtu=mtu,
        operations=OPERATIONS,
        max_rd_atomic=4,
        min_rnr_timer=5,
        post_recv=endpoint.post_recv,
        poll=endpoint.poll,
        read_memory=lambda va, length: next(each for each in own if each._contains(va, length)).read(va, length),
        **link,
    )
