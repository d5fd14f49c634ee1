"""A built packet's headers are those of its bytes."""

import pickle

import pytest

import ibwire
from ibwire import Packet
from ibwire.codec.registry import SPECS
from ibwire.craft import Connection, End, management
from ibwire.headers import BTH, GRE, LRH, RETH, TCP, UDP, Ethernet, IPv4, NodeInfo, Opcode

from support.packets import write_only

ADDRESSES = [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2"), (1, 2)]
BUILT = [
    *(Connection(End(a, 17), End(b, 18)).write(b"x", va=0, r_key=7)[0] for a, b in ADDRESSES),
    Connection(End("192.0.2.1", 17), End("192.0.2.2", 18), link="roce-v1", vlan=5).send(b"abc")[0],
    Ethernet() / IPv4(options=bytes(4)) / GRE(checksum_present=1, key=7) / write_only(),
    management.request(NodeInfo()),
]


@pytest.mark.parametrize("built", BUILT, ids=lambda packet: "/".join(type(each).__name__ for each in packet))
def test_equal_packets_have_equal_parts(built):
    decoded = ibwire.decode(bytes(built), built.link)
    assert [header.as_dict() for header in built] == [header.as_dict() for header in decoded]
    assert (built.headers, set(built), built.payload) == (decoded.headers, set(decoded), decoded.payload)
    assert list(map(bytes, built)) == list(map(bytes, decoded))


def test_computed_fields_can_be_read():
    assert (BUILT[0].bth.pad_count, BUILT[0]["reth.dma_length"], BUILT[0].udp.length) == (3, 1, 44)
    assert (BTH() / b"no ICRC can be computed").bth.pad_count == 1
    assert write_only(bytes(70_000), psn=9).bth.psn == 9


@pytest.mark.parametrize("spec", SPECS.values(), ids=lambda spec: spec.name)
def test_a_header_alone_equals_its_decoded_bytes(spec):
    header = spec.cls()
    decoded = ibwire.decode(bytes(header), spec.cls).headers[0]
    assert (decoded, hash(decoded)) == (header, hash(header))


def test_headers_with_other_bytes_differ():
    assert BTH() == BTH(pad_count=0) != BTH(pad_count=1)
    assert write_only(b"x").bth != write_only(b"xy").bth


@pytest.mark.parametrize("copy", [lambda packet: packet, lambda packet: pickle.loads(pickle.dumps(packet))])
def test_reused_headers_are_computed_again(copy):
    old, new = write_only(b"x"), write_only(b"much longer")
    assert old.bth.pad_count == 3
    old = copy(old)
    assert Packet(old.headers, new.payload) == old.replace(payload=new.payload) == new
    assert old.ethernet / old.ipv4 / old.udp / old.bth / old.reth / new.payload == new
    assert ibwire.decode(bytes(new)).replace(udp=old.udp, bth=old.bth) == new
    assert new.replace(bth=old.bth.replace(psn=6)) == write_only(new.payload, psn=6)
    assert (LRH() / BTH(Opcode.RC_RDMA_READ_REQUEST) / old.reth).reth == RETH(va=old.reth.va, r_key=old.reth.r_key)


def test_a_decoded_header_can_be_stacked_twice():
    once = ibwire.decode(bytes(write_only())).ipv4 / UDP() / b"x"
    assert once.ipv4 / TCP() == write_only().ipv4 / TCP() == IPv4() / TCP()
