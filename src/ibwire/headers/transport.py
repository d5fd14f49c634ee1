"""The Base Transport Header, which every RDMA packet has, and `define_opcode` for opcodes of your own."""

from collections.abc import Sequence
from functools import cache

from construct import Bit, BitsInteger, Int8ub, Int16ub, Int24ub, Nibble, this

from ibwire.codec import registry
from ibwire.codec.fields import PadCount
from ibwire.codec.registry import clear_on_change
from ibwire.codec.spec import Edge
from ibwire.codec.templates import template
from ibwire.declare import Header, Key, bind, field, header, view
from ibwire.headers.crcs import ICRC
from ibwire.headers.opcodes import Opcode, Service
from ibwire.headers.operations import (
    OPERATIONS,
    STANDARD_OPERATIONS,
    OpcodeInfo,
    format_opcode,
    get_service,
    set_meaning,
)

MULTICAST_QP = 0xFFFFFF
DEFAULT_PARTITION = 0x7FFF
P_KEYS = Key(has_flag=True, common=(0, DEFAULT_PARTITION))

_format_opcode = clear_on_change(cache(format_opcode))


def _explain_qp(qp: int) -> str:
    return {0: "subnet management", 1: "general services", MULTICAST_QP: "multicast"}.get(qp, "")


def explain_p_key(p_key: int) -> str:
    full, partition = divmod(p_key, 0x8000)
    name = {0: "invalid partition", DEFAULT_PARTITION: "default partition"}.get(partition, f"partition {partition:#x}")
    return f"{name}, {'full' if full else 'limited'} member"


def list_opcode_edges() -> list[Edge]:
    """Return the BTH's edges to extension headers, which depend on the opcode and not on the link."""
    return [edge for edge in BTH._spec.edges if not edge.after]


@header("bth", "Base Transport Header", size=12, safe=True, _crc=ICRC, wireshark="infiniband infiniband.bth")
class BTH(Header):
    opcode: int = field(
        Int8ub,
        "Service and operation",
        default=Opcode.RC_SEND_ONLY,
        enum=Opcode,
        meaning=_format_opcode,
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
        meaning=explain_p_key,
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
        meaning=_explain_qp,
        wireshark="infiniband.bth.destqp",
    )
    ack_req: int = field(Bit, "Asks for an acknowledgement", default=0, wireshark="infiniband.bth.a")
    reserved2: int = field(BitsInteger(7), "Reserved", default=0, wireshark="infiniband.bth.reserved7")
    psn: int = field(Int24ub, "Packet sequence number", default=0, per_run=True, wireshark="infiniband.bth.psn")

    service = view(get_service(this.opcode), 3, "The opcode's service; DC reads as RD", enum=Service)  # type: ignore[arg-type]

    summary = template(
        "{opcode} qp={dest_qp:#x} psn={psn}{ack_req:flag}{solicited:flag}{fecn:flag}{becn:flag}", opcode=_format_opcode
    )


def define_opcode(
    number: int, name: str, *chain: type[Header], like: int | str | None = None, replace: bool = False
) -> int:
    """Give an opcode a name, and the headers that follow its BTH. Returns the number.

    It has the meaning of the standard opcode `like`: its service, operation, place in a message and payload sizes,
    and its headers unless you give some. `replace` redefines an opcode that is taken, even a standard one.
    """
    opcode = BTH._spec.fields["opcode"]
    if opcode.raw(number) in OPERATIONS and not replace:
        raise TypeError(f"opcode {number:#04x} is taken: it is {format_opcode(number)}. replace=True redefines it")
    others = [other.upper() for other, value in opcode.names.items() if value != number]
    if not (name.isascii() and name.isidentifier()) or name.upper() in others:
        raise TypeError(f"{name!r} cannot name an opcode: it must be a new identifier, such as ACME_PROBE")
    info = OpcodeInfo(name, headers=chain) if like is None else _copy_meaning(opcode.raw(like), name, chain)
    if replace:
        _unbind_opcode(number)
    # With no headers, this only names an opcode that may be bound already.
    if info.headers or not any(edge.when.get("opcode") == number for edge in BTH._spec.edges):
        bind(BTH, *info.headers, opcode=number)
    set_meaning(number, info)
    opcode.added_names[name] = number
    registry.notify_change()
    return number


def _copy_meaning(like: int, name: str, chain: Sequence[type[Header]]) -> OpcodeInfo:
    if not (info := STANDARD_OPERATIONS.get(like)):
        raise TypeError(f"`like` must be a standard opcode, and {like:#04x} is not")
    needed = [*info.prefix, *info.headers]
    if missing := [cls.__name__ for cls in needed if chain and cls not in chain]:
        raise TypeError(f"an opcode like {Opcode(like).name} needs {' and '.join(missing)} among its headers")
    return info._replace(label=name, prefix=(), headers=chain or needed, is_verified=False, is_standard=False)


def _unbind_opcode(number: int) -> None:
    for edge in [edge for edge in BTH._spec.edges if edge.when.get("opcode") == number]:
        BTH._spec.edges.remove(edge)
        for spec in edge.chain:
            spec.incoming.remove((BTH._spec, edge))
