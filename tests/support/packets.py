"""Packet builders that several tests share."""

from random import Random

from ibwire import Packet, decode
from ibwire.codec.forms import Unsigned, WireText
from ibwire.craft import management
from ibwire.headers import (
    BTH,
    RETH,
    UDP,
    CMIPv4,
    CMIPv6,
    CMRequest,
    Ethernet,
    IPv4,
    ManagementClass,
    Method,
    MultiPathGID,
    MultiPathRecord,
    Notice,
    Opcode,
)
from ibwire.headers.management.attributes import MAD_CLASSES
from ibwire.headers.management.notices import TRAP_DETAILS


def roce(opcode=Opcode.RC_SEND_ONLY, **bth):
    return Ethernet() / IPv4() / UDP() / BTH(opcode=opcode, **bth)


def write_only(payload=b"hello", **bth):
    return roce(Opcode.RC_RDMA_WRITE_ONLY, **{"dest_qp": 17, "psn": 5, **bth}) / RETH(va=0x1000, r_key=7) / payload


def received(packet):
    return decode(bytes(packet), packet.link)


def rebuilt(packet):
    """Return a packet rebuilt from only the public values of a decoded one."""
    headers = [type(header)(**header.as_dict()) for header in packet.headers]
    verdicts = {name: getattr(packet, name) for name in ("icrc", "vcrc", "lpcrc")}
    crcs = {name: b"" if found.value is None else found.value for name, found in verdicts.items() if found}
    return Packet(headers, packet.payload, pad=packet.pad, trailer=packet.trailer, **crcs)


def flipped(data, bit):
    """Return the bytes with one bit flipped. Bit 0 is the most significant bit of the first byte."""
    changed = bytearray(data)
    changed[bit // 8] ^= 0x80 >> bit % 8
    return bytes(changed)


def distinct(cls, **fixed):
    """Return a header with a different value in each field, so that swapped fields are noticed."""
    values = {}
    for field in cls._spec.fixed:
        if field.default is not None and not field.attribute.startswith(("version", "reserved")):
            bits = Random(field.name).getrandbits(field.form.bits)
            if isinstance(field.form, WireText):
                values[field.attribute] = field.name
            else:
                is_number = isinstance(field.form, Unsigned)
                values[field.attribute] = bits if is_number else field.value(bits.to_bytes(field.form.bits // 8))
    return cls(**values | fixed)


def management_of_every_kind():
    """Yield a MAD for each attribute of each class, with distinct values in its fields."""
    bodies = {
        Notice: [
            distinct(Notice, is_generic=1, trap_number=traps[0]) / distinct(cls) for cls, traps in TRAP_DETAILS.items()
        ],
        CMRequest: [
            distinct(CMRequest, service_id=0x0106_1C06) / distinct(cls, ip_version=version)
            for cls, version in ((CMIPv4, 4), (CMIPv6, 6))
        ],
        MultiPathRecord: [
            distinct(MultiPathRecord, sgid_count=1, dgid_count=1) / distinct(MultiPathGID) / MultiPathGID()
        ],
    }
    for number, each in MAD_CLASSES.items():
        for cls in each.attributes.values():
            for body in bodies.get(cls) or [distinct(cls)]:
                method = None if number == ManagementClass.CM else Method.GET_RESP
                yield management.request(body, method, management_class=number, transaction_id=7, attribute_modifier=1)
