"""Flow control on the wire: InfiniBand's link packet, and Ethernet's PAUSE and PFC frames."""

from enum import IntEnum
from typing import Any

from construct import Array, BitsInteger, Int8ub, Int16ub, Nibble, this

from ibwire.codec.templates import template
from ibwire.declare import Header, field, header, view
from ibwire.headers.crcs import LPCRC

PRIORITIES = range(8)
PAUSE_OPCODE = 0x0001
PFC_OPCODE = 0x0101
MAC_CONTROL_ADDRESS = "01:80:c2:00:00:01"
SHORTEST_FRAME = 60


class LinkOp(IntEnum):
    NORMAL = 0
    INIT = 1


@header("flow_control", "Flow control packet", size=4, safe=True, _crc=LPCRC, closed=True, wireshark="infiniband_link")
class FlowControl(Header):
    op: int = field(Nibble, "INIT while the port initialises", default=0, enum=LinkOp, wireshark="infiniband_link.op")
    fctbs: int = field(
        BitsInteger(12),
        "64-byte blocks that this port has sent, modulo 4096",
        default=0,
        wireshark="infiniband_link.fctbs",
    )
    vl: int = field(Nibble, "Virtual lane", default=0, wireshark="infiniband_link.vl")
    fccl: int = field(
        BitsInteger(12),
        "Blocks up to which its peer may send, modulo 4096",
        default=0,
        wireshark="infiniband_link.fccl",
    )

    summary = template(
        "vl={vl} fctbs={fctbs} fccl={fccl}{op}",
        op=lambda op: {LinkOp.NORMAL: "", LinkOp.INIT: " init"}.get(op, f" op={op}"),
    )


def _opcode_field(default: int) -> Any:
    return field(Int16ub, "MAC control opcode", default=default, hex=True, wireshark="macc.opcode")


def _format_quanta(quanta: int) -> str:
    return f"pause {quanta} quanta" if quanta else "resume"


@header("pause", "802.3x PAUSE", size=4, safe=True, closed=True, _min_frame=SHORTEST_FRAME, wireshark="macc")
class Pause(Header):
    opcode: int = _opcode_field(PAUSE_OPCODE)
    quanta: int = field(Int16ub, "In 512 bit times; 0 resumes", default=0, wireshark="macc.pause_time")

    def summary(self) -> str:
        return _format_quanta(self.quanta)


def list_priorities(mask: int) -> list[int]:
    """Return the priorities whose bits are set in a PFC enable mask."""
    return [priority for priority in PRIORITIES if mask >> priority & 1]


def explain_priorities(mask: int) -> str:
    return ", ".join(f"priority {priority}" for priority in list_priorities(mask))


def _quanta_view(priority: int) -> Any:
    doc = f"The quanta of priority {priority}"
    return view(this.quanta[priority], 16, doc, wireshark=f"macc.cbfc.pause_time.c{priority}")  # type: ignore[index]


@header("pfc", "Priority Flow Control", size=20, safe=True, closed=True, _min_frame=SHORTEST_FRAME, wireshark="macc")
class PFC(Header):
    opcode: int = _opcode_field(PFC_OPCODE)
    reserved: int = field(Int8ub, "Reserved", default=0)
    enable: int = field(
        Int8ub,
        "A bit for each priority whose quanta count",
        default=0,
        hex=True,
        meaning=explain_priorities,
        wireshark="macc.cbfc.enbv:#06x",
    )
    quanta: tuple[int, ...] = field(
        Array(len(PRIORITIES), Int16ub), "By priority, in 512 bit times; 0 resumes", default=(0,) * len(PRIORITIES)
    )

    quanta0, quanta1, quanta2, quanta3, quanta4, quanta5, quanta6, quanta7 = map(_quanta_view, PRIORITIES)

    @property
    def pauses(self) -> dict[int, int]:
        """The pause time in quanta of each priority that this frame enables."""
        return {priority: self.quanta[priority] for priority in list_priorities(self.enable)}

    def summary(self) -> str:
        each = (f"priority {priority} {_format_quanta(quanta)}" for priority, quanta in self.pauses.items())
        return ", ".join(each) or "no priority enabled"
