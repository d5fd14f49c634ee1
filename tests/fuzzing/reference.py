"""The reference endpoint as a fuzz target, and three copies that each check memory wrongly."""

import ibwire
from ibwire.craft import Connection, End, Endpoint, MemoryRegion

expected_psn = 100


def receive(frame, size=0x2000, r_key=7):
    global expected_psn
    nic, host = End("192.0.2.2", 17), End("192.0.2.1", 3, psn=expected_psn)
    endpoint = Endpoint(nic, host, mtu=256)
    endpoint.reg_mr(MemoryRegion(0x1003, r_key, bytearray(size)))
    endpoint.post_recv(256)
    endpoint.receive(frame)
    # The ACK of a duplicate has the last PSN that was executed.
    acks = endpoint.receive(Connection(host, nic).send()[0].replace({"bth.psn": expected_psn - 1}))
    if not acks or acks[0].bth.psn < expected_psn:
        raise ValueError(endpoint.error or "dropped")
    expected_psn = acks[0].bth.psn + 1


def any_key(frame):
    receive(frame, r_key=ibwire.decode(frame)["reth.r_key"] or 0)


def too_long(frame):
    receive(frame, 1 << 20)


def too_short(frame):
    receive(frame, 0x1FFF)
