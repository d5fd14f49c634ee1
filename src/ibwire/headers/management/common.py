"""The header that every MAD starts with, and the headers of its classes."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, ClassVar

from construct import Array, Bytes, Int8ub, this

from ibwire.codec.fields import TransactionId, UsualValue, octets_view
from ibwire.declare import IPV6, Header, NextHeader, header, view
from ibwire.headers.management.codes import (
    P_KEY,
    PER_RUN_ID,
    Q_KEY,
    SECRET,
    TIMEOUT,
    ManagementClass,
    Method,
    explain_flags,
)
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row
from ibwire.values import PERMISSIVE_LID

MAD_SIZE = 256
MAX_HOPS = 63

_mad = make_field_factory("infiniband.mad.")
_STATUS_WORD = this.returning << 15 | this.status


def _directed_view(expression: Any, bits: int, doc: str, wireshark: str) -> Any:
    """Declare a value that a MAD has only if it is a directed SMP."""
    is_directed = this.management_class == ManagementClass.SUBNET_DIRECTED.value
    return view(expression, bits, doc, when=is_directed, hex=True, wireshark=f"infiniband.smpdirected.{wireshark}")


@header("mad", "Management Datagram", size=24, safe=True, _fills=MAD_SIZE, wireshark="infiniband.mad")
class MAD(Header):
    """The common MAD header. Stacking fills in its class and attribute, and zeros fill the MAD to 256 bytes."""

    # The `summary` module sets this, since the wording depends on every attribute.
    _format: ClassVar[Callable[["MAD", Sequence[Header]], str]]

    base_version: int = _mad(8, "Version of this format", "baseversion", default=1)
    management_class: int | None = _mad(
        8, "Which manager it is for", "mgmtclass", default=None, role=NextHeader(0), enum=ManagementClass, hex=True
    )
    class_version: int | None = _mad(8, "Version of the class", "classversion", default=None, role=UsualValue(1))
    method: int | None = _mad(
        8, "The top bit marks a response", "method", default=None, role=UsualValue(Method.GET), enum=Method, hex=True
    )
    returning: int = row(1, "A directed SMP is on its way back; else the status's top bit", quiet=True)
    status: int = row(15, "0 if all is well; the high byte is the class's own", hex=True)
    hop_pointer: int = row(8, "How far a directed SMP has come; else the class's own", quiet=True)
    hop_count: int = row(8, "The length of a directed SMP's path; else the class's own", quiet=True)
    transaction_id: int = _mad(
        64, "Ties a response to its request", "transactionid", **PER_RUN_ID, identifies=TransactionId()
    )
    attribute_id: int | None = _mad(
        16, "What it is about, within the class", "attributeid", default=None, role=NextHeader(0), hex=True
    )
    reserved: int = reserved_bits(16)
    attribute_modifier: int = _mad(32, "Which port or block, by attribute", "attributemodifier", hex=True)

    is_response = view(this.method >> 7, 1, "The method's top bit")
    status_word = view(_STATUS_WORD, 16, "With the direction bit", hex=True, wireshark="infiniband.mad.status")
    class_specific = view(
        this.hop_pointer << 8 | this.hop_count,
        16,
        "Bytes 6 and 7 as one number",
        hex=True,
        wireshark="infiniband.mad.classspecific",
    )
    directed_status = _directed_view(_STATUS_WORD, 16, "`status_word`, only in a directed SMP", "smpstatus")
    directed_hop_pointer = _directed_view(this.hop_pointer, 8, "`hop_pointer`, only in a directed SMP", "hoppointer")
    directed_hop_count = _directed_view(this.hop_count, 8, "`hop_count`, only in a directed SMP", "hopcount")

    def summary(self) -> str:
        return self._summary_with(())

    def _summary_with(self, following: Sequence[Header]) -> str:
        return MAD._format(self, following)


@header("smp", "Subnet Management Packet, routed by LID", size=40, safe=True, wireshark="infiniband.smplid")
class SMP(Header):
    m_key: int = make_field_factory("infiniband.smplid.")(64, "Management key", "mkey", **SECRET)
    reserved: bytes = reserved_bits(256)


_directed = make_field_factory("infiniband.smpdirected.")


@header("directed_smp", "Subnet Management Packet, directed", size=40, safe=True, wireshark="infiniband.smpdirected")
class DirectedSMP(Header):
    """The header of a directed-route SMP. A `DirectedPath` follows the attribute."""

    m_key: int = make_field_factory("infiniband.smplid.")(64, "Management key", "mkey", **SECRET)
    slid: int = _directed(16, "Source, if it starts out routed by LID", "drslid", default=PERMISSIVE_LID, hex=True)
    dlid: int = _directed(16, "Destination, if it ends routed by LID", "drdlid", default=PERMISSIVE_LID, hex=True)
    reserved: bytes = reserved_bits(224)


@header("smp_data", "SMP attribute that ibwire does not know", size=64)
class SMPData(Header):
    data: bytes = row(Bytes(64), "Not decoded", quiet=True)

    def summary(self) -> str:
        return ""


_PATH = Array(MAX_HOPS + 1, Int8ub)


@header("directed_path", "Directed route", size=128, safe=True)
class DirectedPath(Header):
    """The two port lists of a directed-route SMP. Entries 1 to `mad.hop_count` of each are valid."""

    initial_path: tuple[int, ...] = row(_PATH, "The port by which it leaves each node")
    return_path: tuple[int, ...] = row(_PATH, "The port by which it entered each node")

    initial_path_bytes = octets_view(
        this.initial_path, _PATH, "The initial path as bytes", wireshark="infiniband.smpdirected.initialpath"
    )
    return_path_bytes = octets_view(
        this.return_path, _PATH, "The return path as bytes", wireshark="infiniband.smpdirected.returnpath"
    )


class RMPPType(IntEnum):
    NONE = 0
    DATA = 1
    ACK = 2
    STOP = 3
    ABORT = 4


RMPP_ACTIVE, RMPP_FIRST, RMPP_LAST = 1, 2, 4
_rmpp = make_field_factory("infiniband.rmpp.")
_IS_UNUSED, _IS_DATA, _IS_ACK = (this.type == each.value for each in (RMPPType.NONE, RMPPType.DATA, RMPPType.ACK))


def _rmpp_view(word: Any, when: Any, doc: str, wireshark: str) -> Any:
    """Declare what one of the last two words means in some types of packet."""
    return view(word, 32, doc, when=when, wireshark=f"infiniband.rmpp.{wireshark}:#010x")


@header("rmpp", "Reliable Multi-Packet Protocol", size=12, safe=True, wireshark="infiniband.rmpp")
class RMPP(Header):
    """The header that splits a long response over several MADs. It is unused unless its `active` flag is set."""

    version: int = _rmpp(8, "1 while active", "rmppversion")
    type: int = _rmpp(8, "Data, or an answer to data", "rmpptype", enum=RMPPType)
    response_time: int = row(5, "How long to wait for an ACK; 31 if unsaid")
    flags: int = row(
        3,
        "1 active, 2 first, 4 last",
        meaning=explain_flags({RMPP_ACTIVE: "active", RMPP_FIRST: "first", RMPP_LAST: "last"}),
    )
    status: int = _rmpp(8, "Why it stops or aborts", "rmppstatus")
    segment: int = row(32, "Its number, from 1; in an ACK, the last received")
    length: int = row(32, "Bytes after this header, in all (first) or here (last); in an ACK, the window's end")

    data1 = _rmpp_view(this.segment, _IS_UNUSED, "`segment`, if the type is NONE", "data1")
    data2 = _rmpp_view(this.length, _IS_UNUSED, "`length`, if the type is NONE", "data2")
    segment_number = _rmpp_view(this.segment, _IS_DATA | _IS_ACK, "`segment`, in data or an ACK", "segmentnumber")
    payload_length = _rmpp_view(this.length, _IS_DATA, "`length`, in data", "payloadlength")
    window_end = _rmpp_view(this.length, _IS_ACK, "`length`, in an ACK", "newwindowlast")


_sa = make_field_factory("infiniband.sa.")


# Wireshark gives the whole header this name, though it has no such LID.
@header("sa", "Subnet Administration", size=20, safe=True, wireshark="infiniband.sa.drdlid")
class SA(Header):
    sm_key: int = _sa(64, "Marks a trusted request", "smkey", **SECRET)
    attribute_offset: int | None = _sa(
        16, "From one record to the next, in 8-byte units", "attributeoffset", default=None, role=UsualValue(0)
    )
    reserved: int = reserved_bits(16)
    component_mask: int = _sa(64, "A bit for each field that the query fills in", "componentmask", hex=True)


@header("performance", "Performance Management", size=40, safe=True)
class Performance(Header):
    reserved: bytes = reserved_bits(320)


@header("vendor_mad", "Vendor class", size=4, safe=True)
class VendorMAD(Header):
    reserved: int = reserved_bits(8)
    oui: int = row(24, "The vendor", hex=True)


_class = make_field_factory("infiniband.classportinfo.")


@header("class_port_info", "ClassPortInfo", size=72, safe=True, wireshark="infiniband.classportinfo")
class ClassPortInfo(Header):
    base_version: int = _class(8, "Version of the MAD format", "baseversion")
    class_version: int = _class(8, "Highest version of the class", "classversion")
    capability_mask: int = _class(16, "What the agent can do", "capabilitymask", hex=True)
    capability_mask2: int = _class(27, "More capabilities", "capabilitymask2", hex=True)
    response_time: int = _class(5, "The longest that it takes to answer", "resptimevalue", **TIMEOUT)
    redirect_gid: str = _class(IPV6, "Where to send requests instead", "redirectgid", quiet=True)
    redirect_traffic_class: int = _class(8, "Traffic class for redirected requests", "redirecttc", quiet=True)
    redirect_sl: int = _class(4, "Service level for redirected requests", "redirectsl", quiet=True)
    redirect_flow_label: int = _class(20, "Flow label for redirected requests", "redirectfl", quiet=True)
    redirect_lid: int = _class(16, "LID for redirected requests", "redirectlid", quiet=True)
    redirect_p_key: int = _class(16, "P_Key for redirected requests", "redirectpkey", quiet=True, **P_KEY)
    reserved: int = _class(8, "Reserved", "reserved")
    redirect_qp: int = _class(24, "QP for redirected requests", "redirectqp", quiet=True, hex=True)
    redirect_q_key: int = _class(32, "Q_Key for redirected requests", "redirectqkey", quiet=True, **Q_KEY)
    trap_gid: str = _class(IPV6, "Where traps go", "trapgid", quiet=True)
    trap_traffic_class: int = _class(8, "Traffic class of traps", "traptc", quiet=True)
    trap_sl: int = _class(4, "Service level of traps", "trapsl", quiet=True)
    trap_flow_label: int = _class(20, "Flow label of traps", "trapfl", quiet=True)
    trap_lid: int = _class(16, "LID that traps go to", "traplid", quiet=True)
    trap_p_key: int = _class(16, "P_Key of traps", "trappkey", quiet=True, **P_KEY)
    trap_hop_limit: int = _class(8, "Hop limit of traps", "reserved", quiet=True)
    trap_qp: int = _class(24, "QP that traps go to", "trapqp", quiet=True, hex=True)
    trap_q_key: int = _class(32, "Q_Key of traps", "trapqkey", quiet=True, **Q_KEY)

    def summary(self) -> str:
        return f"version {self.class_version} capabilities {self.capability_mask:#06x}"
