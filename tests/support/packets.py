"""Ways to make and compare packets that several tests share."""

from ibwire import Packet
from ibwire.headers import BTH, RETH, UDP, Ethernet, IPv4, Opcode


def roce(opcode=Opcode.RC_SEND_ONLY, **bth):
    return Ethernet() / IPv4() / UDP() / BTH(opcode=opcode, **bth)


def write_only(payload=b"hello", **bth):
    return roce(Opcode.RC_RDMA_WRITE_ONLY, **{"dest_qp": 17, "psn": 5, **bth}) / RETH(va=0x1000, r_key=7) / payload


def rebuilt(packet):
    """A packet made from nothing but the public values of a decoded one."""
    headers = [type(header)(**header.as_dict()) for header in packet.headers]
    verdicts = {name: getattr(packet, name) for name in ("icrc", "vcrc", "lpcrc")}
    crcs = {name: b"" if found.value is None else found.value for name, found in verdicts.items() if found}
    return Packet(headers, packet.payload, pad=packet.pad, trailer=packet.trailer, **crcs)


def flipped(data, bit):
    """Bit 0 is the most significant of the first byte."""
    changed = bytearray(data)
    changed[bit // 8] ^= 0x80 >> bit % 8
    return bytes(changed)
