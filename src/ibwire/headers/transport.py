"""The Base Transport Header, which every RDMA packet has."""

from functools import cache

from construct import Bit, BitsInteger, Int8ub, Int16ub, Int24ub, Nibble, this

from ibwire.codec.registry import derived
from ibwire.codec.roles import PadCount
from ibwire.codec.spec import Edge
from ibwire.declare import Header, Key, field, header, view
from ibwire.headers.crcs import ICRC
from ibwire.headers.opcodes import Opcode, Service
from ibwire.headers.operations import label, service_of

MULTICAST_QP = 0xFFFFFF
_DEFAULT_PARTITION = 0x7FFF
P_KEYS = Key(has_flag=True, common=(0, _DEFAULT_PARTITION))

_label = derived(cache(label))


def _qp_meaning(qp: int) -> str:
    return {0: "subnet management", 1: "general services", MULTICAST_QP: "multicast"}.get(qp, "")


def p_key_meaning(p_key: int) -> str:
    full, partition = divmod(p_key, 0x8000)
    name = {0: "invalid partition", _DEFAULT_PARTITION: "default partition"}.get(partition, f"partition {partition:#x}")
    return f"{name}, {'full' if full else 'limited'} member"


def announced_edges() -> list[Edge]:
    """The edges to extension headers, which the opcode calls for whatever the link."""
    return [edge for edge in BTH._spec.edges if not edge.after]


@header("bth", "Base Transport Header", size=12, safe=True, _crc=ICRC, wireshark="infiniband infiniband.bth")
class BTH(Header):
    opcode: int = field(
        Int8ub,
        "Service and operation",
        default=Opcode.RC_SEND_ONLY,
        enum=Opcode,
        meaning=_label,
        wireshark="infiniband.bth.opcode",
    )
    solicited: int = field(Bit, "Asks for a solicited event", default=0, wireshark="infiniband.bth.se")
    mig_req: int = field(Bit, "Path migration state", default=0, wireshark="infiniband.bth.m")
    pad_count: int | None = field(
        BitsInteger(2), "Pad bytes after the payload", default=None, role=PadCount(4), wireshark="infiniband.bth.padcnt"
    )
    version: int = field(Nibble, "Transport version", default=0, wireshark="infiniband.bth.tver")
    p_key: int = field(
        Int16ub,
        "Partition key",
        default=0xFFFF,
        identifies=P_KEYS,
        per_run=False,
        hex=True,
        meaning=p_key_meaning,
        wireshark="infiniband.bth.p_key:d",
    )
    fecn: int = field(Bit, "Forward congestion notification", default=0, variant=True)
    becn: int = field(Bit, "Backward congestion notification", default=0, variant=True)
    reserved: int = field(BitsInteger(6), "Reserved", default=0, variant=True)
    dest_qp: int = field(
        Int24ub,
        "Destination queue pair",
        default=2,
        per_run=True,
        hex=True,
        meaning=_qp_meaning,
        wireshark="infiniband.bth.destqp",
    )
    ack_req: int = field(Bit, "Asks for an acknowledgement", default=0, wireshark="infiniband.bth.a")
    reserved2: int = field(BitsInteger(7), "Reserved", default=0, wireshark="infiniband.bth.reserved7")
    psn: int = field(Int24ub, "Packet sequence number", default=0, per_run=True, wireshark="infiniband.bth.psn")

    service = view(service_of(this.opcode), 3, "The opcode's service; DC reads as RD", enum=Service)  # type: ignore[arg-type]

    def summary(self) -> str:
        text = f"{_label(self.opcode)} qp={hex(self.dest_qp)} psn={self.psn}"
        if self.ack_req or self.solicited or self.fecn or self.becn:
            text += (
                " ack_req" * self.ack_req + " solicited" * self.solicited + " fecn" * self.fecn + " becn" * self.becn
            )
        return text
