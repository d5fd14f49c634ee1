"""Traps and reports (a Notice, then details by trap number), and InformInfo, which subscribes to them."""

from typing import Any

from construct import Array, Bytes, Int8ub, this

from ibwire.codec.fields import Key, octets_view
from ibwire.declare import IPV6, Header, NextHeader, header, part, view
from ibwire.headers.management.codes import (
    GUID,
    P_KEY,
    SECRET,
    TIMEOUT,
    Method,
    NodeType,
    explain_codes,
    format_camel_case,
)
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

TRAPS = {
    64: "a port is in service",
    65: "a port is out of service",
    66: "a multicast group was made",
    67: "a multicast group was deleted",
    128: "a link changed state",
    129: "too many link integrity errors",
    130: "too many buffer overruns",
    131: "no flow control update in time",
    144: "a port changed",
    145: "the system image GUID changed",
    256: "wrong M_Key",
    257: "wrong P_Key",
    258: "wrong Q_Key",
    259: "wrong P_Key at a switch",
}
_TYPES = {0: "fatal", 1: "urgent", 2: "security", 3: "subnet management", 4: "information", 0x7F: "empty"}
_PRODUCERS = {**{each.value: each.name.lower() for each in NodeType}, 4: "class manager"}

_notice, _trap = make_field_factory("infiniband.notice."), make_field_factory("infiniband.trap.")


@header("notice", "Notice", size=10, safe=True)
class Notice(Header):
    is_generic: int = _notice(1, "0 if it is a vendor's own", "isgeneric", default=1)
    type: int = _notice(7, "Severity", "type", meaning=explain_codes(_TYPES))
    producer: int = _notice(
        24, "The kind of node; or the vendor", "producertypevendorid", meaning=explain_codes(_PRODUCERS)
    )
    trap_number: int | None = _notice(
        16,
        "What happened; or the vendor's device",
        "trapnumberdeviceid",
        default=None,
        role=NextHeader(0),
        meaning=explain_codes(TRAPS),
    )
    issuer_lid: int = _notice(16, "The port that issued the notice", "issuerlid")
    toggle: int = _notice(1, "Flips when a queued notice is cleared", "noticetoggle")
    count: int = _notice(15, "Notices in the queue", "noticecount")

    def summary(self) -> str:
        if not self.is_generic:
            return f"of vendor {self.producer:#08x} from LID {self.issuer_lid}"
        meaning = TRAPS.get(self.trap_number or 0)
        return f"trap {self.trap_number} from LID {self.issuer_lid}" + f", {meaning}" * bool(meaning)


@header("trap_gid", "Details of traps 64 to 67", size=54, safe=True)
class TrapGID(Header):
    reserved: int = reserved_bits(48)
    gid: str = _trap(IPV6, "The port or the group", "gidaddr")
    reserved2: bytes = reserved_bits(256)

    def summary(self) -> str:
        return f"({self.gid})"


@header("trap_link", "Details of trap 128", size=54, safe=True)
class TrapLink(Header):
    lid: int = _trap(16, "The switch; it does not say which port", "lidaddr")
    reserved: bytes = reserved_bits(416)

    def summary(self) -> str:
        return f"(switch LID {self.lid})"


@part
class _PortLID(Header):
    reserved: int = reserved_bits(16)
    lid: int = _trap(16, "Where it happened", "lidaddr")

    def summary(self) -> str:
        return f"(LID {self.lid})"


@header("trap_port", "Details of traps 129 to 131", size=54, safe=True)
class TrapPort(_PortLID):
    port: int = _trap(8, "Which port", "portno")
    reserved2: bytes = reserved_bits(392)

    def summary(self) -> str:
        return f"(LID {self.lid} port {self.port})"


def _change_flag(bit: int, doc: str, wireshark: str) -> Any:
    return view(this.change_flags >> bit & 1, 1, doc, wireshark=f"infiniband.trap.{wireshark}:#04x")


@header("trap_change", "Details of trap 144", size=54, safe=True)
class TrapChange(_PortLID):
    reserved2: int = reserved_bits(15)
    other_changes: int = _trap(1, "`change_flags` says what else changed", "otherlocalchanges")
    capability_mask: int = _trap(32, "The port's capabilities now", "capabilitymask", hex=True)
    change_flags: int = row(16, "1 the node's description, 2 enabled widths, 4 enabled speeds", hex=True)
    capability_mask2: int = row(16, "More of its capabilities", hex=True)
    reserved3: bytes = reserved_bits(320)

    description_changed = _change_flag(0, "The node's description changed", "nodedescriptionchange")
    widths_changed = _change_flag(1, "The enabled widths changed", "linkwidthenabledchange")
    speeds_changed = _change_flag(2, "The enabled speeds changed", "linkspeecenabledchange")


@header("trap_system_image", "Details of trap 145", size=54, safe=True)
class TrapSystemImage(_PortLID):
    reserved2: int = reserved_bits(16)
    system_image_guid: int = _trap(64, "The new system image GUID", "systemimageguid", **GUID)
    reserved3: bytes = reserved_bits(320)


_RETURN_PATH = Array(30, Int8ub)


@header("trap_m_key", "Details of trap 256", size=54, safe=True)
class TrapMKey(Header):
    reserved: int = reserved_bits(16)
    lid: int = _trap(16, "Where the refused SMP came from", "lidaddr")
    directed_slid: int = _trap(16, "Its directed route's source", "drslid")
    method: int = _trap(8, "Its method", "method", enum=Method, hex=True)
    reserved2: int = reserved_bits(8)
    attribute_id: int = _trap(16, "Its attribute", "attributeid", hex=True)
    attribute_modifier: int = _trap(32, "Its modifier", "attributemodifier", hex=True)
    m_key: int = _trap(64, "Its key", "mkey", **SECRET)
    reserved3: int = reserved_bits(8)
    is_directed: int = _trap(1, "It came by a directed route", "drnotice")
    is_truncated: int = _trap(1, "The path is too long to be given whole", "drpathtruncated")
    hop_count: int = _trap(6, "The length of that path", "drhopcount")
    return_path: tuple[int, ...] = row(_RETURN_PATH, "The way back to its sender")

    return_path_bytes = octets_view(
        this.return_path, _RETURN_PATH, "That path as bytes", wireshark="infiniband.trap.drnoticereturnpath"
    )

    def summary(self) -> str:
        return f"({format_camel_case(self.method)} of attribute {self.attribute_id:#06x} by LID {self.lid})"


@part
class _PacketLIDs(Header):
    slid: int = _trap(16, "The refused packet's source", "lidaddr1")
    dlid: int = _trap(16, "Its destination", "lidaddr2")


@part
class _PacketQPs(Header):
    sl: int = _trap(4, "Its service level", "sl")
    reserved_sl: int = reserved_bits(4)
    src_qp: int = _trap(24, "Its source QP", "qp1", hex=True)
    reserved_qp: int = reserved_bits(8)
    dest_qp: int = _trap(24, "Its destination QP", "qp2", hex=True)
    sgid: str = _trap(IPV6, "Its source GID", "gidaddr1")
    dgid: str = _trap(IPV6, "Its destination GID", "gidaddr2")


@part
class _Reserved(Header):
    reserved: int = reserved_bits(16)


@part
class _AnyKey(Header):
    key: int = _trap(32, "Its P_Key or Q_Key", "key", hex=True, identifies=Key())


@header("trap_key", "Details of traps 257 and 258", size=54, safe=True)
class TrapKey(_Reserved, _PacketLIDs, _AnyKey, _PacketQPs):
    reserved2: int = reserved_bits(32)

    def summary(self) -> str:
        return f"({self.key:#x} from LID {self.slid} to LID {self.dlid})"


@part
class _ValidMask(Header):
    valid: int = row(16, "A bit for each field that is filled in", hex=True)


@part
class _PKey(Header):
    p_key: int = row(16, "Its P_Key", **P_KEY)


@header("trap_switch_key", "Details of trap 259", size=54, safe=True)
class TrapSwitchKey(_ValidMask, _PacketLIDs, _PKey, _PacketQPs):
    lid: int = row(16, "The switch")
    port: int = row(8, "Its port")
    reserved: int = reserved_bits(24)

    def summary(self) -> str:
        return f"({self.p_key:#06x} from LID {self.slid} to LID {self.dlid} at LID {self.lid} port {self.port})"


@header("trap_data", "Details that ibwire does not know", size=54)
class TrapData(Header):
    data: bytes = row(Bytes(54), "Not decoded", quiet=True)

    def summary(self) -> str:
        return ""


TRAP_DETAILS: dict[type[Header], range] = {
    TrapGID: range(64, 68),
    TrapLink: range(128, 129),
    TrapPort: range(129, 132),
    TrapChange: range(144, 145),
    TrapSystemImage: range(145, 146),
    TrapMKey: range(256, 257),
    TrapKey: range(257, 259),
    TrapSwitchKey: range(259, 260),
}


@header("notice_issuer", "Issuer of a reported Notice", size=16, safe=True)
class NoticeIssuer(Header):
    """The issuer's GID, which ends a Notice that the SA reports. An SMP has no room for it."""

    gid: str = row(IPV6, "The port that issued the notice")

    def summary(self) -> str:
        return ""


_inform = make_field_factory("infiniband.informinfo.")


@part
class InformInfoPart(Header):
    gid: str = _inform(IPV6, "The port or group to report on; 0 to go by LID", "gid")
    first_lid: int = _inform(16, "From this LID; 0xFFFF for all", "lidrangebegin")
    last_lid: int = _inform(16, "Up to this LID", "lidrangeend")
    reserved: int = reserved_bits(16)
    is_generic: int = _inform(8, "0 for a vendor's own notices", "isgeneric")
    subscribe: int = _inform(8, "0 to unsubscribe", "subscribe")
    type: int = _inform(16, "Severity; 0xFFFF for all", "type", meaning=explain_codes(_TYPES))
    trap_number: int = _inform(16, "Which trap; 0xFFFF for all", "trapnumberdeviceid", meaning=explain_codes(TRAPS))
    qpn: int = _inform(24, "Where reports go", "qpn", hex=True)
    reserved2: int = reserved_bits(3)
    response_time: int = _inform(5, "The longest that the subscriber takes to answer", "resptimevalue", **TIMEOUT)
    reserved3: int = reserved_bits(8)
    producer: int = _inform(
        24, "From which kind of node; all ones for all", "producertypevendorid", meaning=explain_codes(_PRODUCERS)
    )

    def summary(self) -> str:
        traps = "all traps" if self.trap_number == 0xFFFF else f"trap {self.trap_number}"
        return f"{'subscribe to' if self.subscribe else 'unsubscribe from'} {traps}"


@header("inform_info", "InformInfo", size=36, safe=True)
class InformInfo(InformInfoPart):
    pass
