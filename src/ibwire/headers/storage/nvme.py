"""NVMe over Fabrics on RDMA. It is little-endian. A command is four headers, of which the third is its SGL."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from construct import Bytes, this

from ibwire.codec.spec import Heuristic
from ibwire.declare import Header, Identifier, bind, text_of, view
from ibwire.headers.management.connection import CMReject, CMReply, RejectReason
from ibwire.headers.management.private_data import CMIPv4, CMIPv6
from ibwire.headers.shorthand import reserved_bits, row
from ibwire.headers.storage.common import (
    ADDRESS,
    R_KEY,
    TAG,
    StorageHeader,
    bind_sends,
    bit_view,
    decimal,
    format_buffer,
    hexadecimal,
    if_fields,
    join_summaries,
    little,
    make_declarer,
)

COMMAND_SIZE = 64
FABRICS = 0x7F
_ALL_NAMESPACES = 0xFFFFFFFF
_KEYED, _OFFSET = 4, 1


class FabricsType(IntEnum):
    PROPERTY_SET = 0
    CONNECT = 1
    PROPERTY_GET = 4
    AUTHENTICATION_SEND = 5
    AUTHENTICATION_RECEIVE = 6
    DISCONNECT = 8


ADMIN_COMMANDS = {
    0x02: "Get Log Page",
    0x06: "Identify",
    0x08: "Abort",
    0x09: "Set Features",
    0x0A: "Get Features",
    0x0C: "Async Event Request",
    0x0D: "Namespace Management",
    0x10: "Firmware Commit",
    0x11: "Firmware Image Download",
    0x14: "Device Self-test",
    0x15: "Namespace Attachment",
    0x18: "Keep Alive",
    0x21: "Discovery Information Management",
    0x80: "Format NVM",
    0x81: "Security Send",
    0x82: "Security Receive",
    0x84: "Sanitize",
}
IO_COMMANDS = {
    0x00: "Flush",
    0x01: "Write",
    0x02: "Read",
    0x04: "Write Uncorrectable",
    0x05: "Compare",
    0x08: "Write Zeroes",
    0x09: "Dataset Management",
    0x0C: "Verify",
    0x0D: "Reservation Register",
    0x0E: "Reservation Report",
    0x11: "Reservation Acquire",
    0x15: "Reservation Release",
    0x19: "Copy",
    0x79: "Zone Management Send",
    0x7A: "Zone Management Receive",
    0x7D: "Zone Append",
}
# The I/O commands that name a range of blocks.
_BLOCK_COMMANDS = (0x01, 0x02, 0x04, 0x05, 0x08, 0x0C, 0x7D)

# By the status code's type and the code.
_STATUSES = {
    0x000: "Success",
    0x001: "Invalid Opcode",
    0x002: "Invalid Field",
    0x003: "Command ID Conflict",
    0x004: "Data Transfer Error",
    0x005: "Aborted by Power Loss",
    0x006: "Internal Error",
    0x007: "Abort Requested",
    0x008: "Aborted by SQ Deletion",
    0x009: "Aborted by Failed Fused Command",
    0x00A: "Aborted by Missing Fused Command",
    0x00B: "Invalid Namespace or Format",
    0x00C: "Command Sequence Error",
    0x00F: "Invalid SGL Length",
    0x011: "Invalid SGL Type",
    0x016: "Invalid SGL Offset",
    0x018: "Inconsistent Host Identifier",
    0x019: "Keep Alive Timer Expired",
    0x01A: "Invalid Keep Alive Timeout",
    0x020: "Namespace Write Protected",
    0x021: "Command Interrupted",
    0x022: "Transient Transport Error",
    0x080: "LBA Out of Range",
    0x081: "Capacity Exceeded",
    0x082: "Namespace Not Ready",
    0x083: "Reservation Conflict",
    0x105: "Async Event Limit Exceeded",
    0x109: "Invalid Log Page",
    0x10A: "Invalid Format",
    0x280: "Write Fault",
    0x281: "Unrecovered Read Error",
    0x282: "Guard Check Error",
    0x283: "Application Tag Check Error",
    0x284: "Reference Tag Check Error",
    0x285: "Compare Failure",
    0x286: "Access Denied",
    0x287: "Unwritten Block",
    0x300: "Internal Path Error",
    0x301: "ANA Persistent Loss",
    0x302: "ANA Inaccessible",
    0x303: "ANA Transition",
    0x360: "Controller Path Error",
    0x370: "Host Path Error",
    0x371: "Aborted by Host",
}
# The same codes mean one thing for a Fabrics command, and another for an I/O command.
_FABRICS_STATUSES = {
    0x180: "Incompatible Format",
    0x181: "Controller Busy",
    0x182: "Connect Invalid Parameters",
    0x183: "Connect Restart Discovery",
    0x184: "Connect Invalid Host",
    0x190: "Discover Restart",
    0x191: "Authentication Required",
}
_IO_STATUSES = {0x180: "Conflicting Attributes", 0x181: "Invalid Protection Information", 0x182: "Read-only Range"}
_REJECT_STATUSES = {
    1: "invalid private data length",
    2: "invalid record format",
    3: "invalid queue ID",
    4: "invalid host send queue size",
    5: "invalid host receive queue size",
    6: "no resources",
    7: "invalid IRD",
    8: "invalid ORD",
    9: "invalid controller ID",
}


def name_command(opcode: int, *, is_admin: bool, fabrics_type: int | None = None) -> str:
    """Return a command's name. An opcode that only the other kind of queue has is named as there."""
    if opcode == FABRICS:
        known = fabrics_type in FabricsType._value2member_map_
        return FabricsType(fabrics_type or 0).name.replace("_", " ").title() if known else "Fabrics"
    first, second = (ADMIN_COMMANDS, IO_COMMANDS) if is_admin else (IO_COMMANDS, ADMIN_COMMANDS)
    return first.get(opcode) or second.get(opcode) or f"opcode {opcode:#04x}"


def name_status(status: int, opcode: int | None = None) -> str:
    """Return the name of a completion's `status`. Some have one only if the command's opcode is known."""
    specific = {} if opcode is None else _FABRICS_STATUSES if opcode == FABRICS else _IO_STATUSES
    return _STATUSES.get(status) or specific.get(status) or f"status {status:#05x}"


def explain_reject_status(status: int) -> str:
    return _REJECT_STATUSES.get(status, f"status {status}")


def names_one_namespace(nsid: int) -> bool:
    """Return whether an I/O command could have this NSID. Most admin commands that share its opcode have not."""
    return nsid not in (0, _ALL_NAMESPACES)


_header = make_declarer("nvme")


@_header("nvme_cmd", "NVMe command", size=4, wireshark="nvme nvme-rdma")
class NVMeCommand(StorageHeader):
    opcode: int = hexadecimal(8, "What to do; 0x7F is a Fabrics command", "nvme.cmd.opc", hex=True)
    psdt: int = hexadecimal(2, "1 or 2: the data is described by an SGL", "nvme.cmd.psdt", default=1)
    reserved: int = reserved_bits(4)
    fused: int = hexadecimal(2, "First or second of a fused pair", "nvme.cmd.fuse_op", quiet=True)
    cid: int = hexadecimal(little(16), "Command ID", "nvme.cmd.cid", **TAG)

    fabrics_cid = view(
        this.cid, 16, "A Fabrics command's ID", when=this.opcode == FABRICS, hex=True, wireshark="nvme.fabrics.cmd.cid"
    )

    def _summary_with(self, following: Sequence[Header]) -> str:
        match following:
            case [NVMeFabrics() as fabrics, *_]:
                name = name_command(self.opcode, is_admin=False, fabrics_type=fabrics.type)
            case [NVMeNamespace() as namespace, *_]:
                name = name_command(self.opcode, is_admin=not names_one_namespace(namespace.nsid))
            case _:
                name = f"opcode {self.opcode:#04x}"
        # The SGL says less than the header after it.
        ordered = [*following[:1], *following[2:3], *following[1:2], *following[3:]]
        return f"NVMe {name} cid={self.cid:#x} {join_summaries(ordered)}".rstrip()


@_header("nvme_namespace", "NVMe namespace", size=20)
class NVMeNamespace(StorageHeader):
    nsid: int = hexadecimal(little(32), "Namespace ID", "nvme.cmd.nsid", default=1)
    reserved: int = reserved_bits(64)
    metadata: int = hexadecimal(little(64), "Metadata pointer", "nvme.cmd.mptr", quiet=True, **ADDRESS)

    def summary(self) -> str:
        return f"nsid={self.nsid}" * names_one_namespace(self.nsid)


@_header("nvme_fabrics", "NVMe Fabrics command", size=20, wireshark="nvme.fabrics.cmd")
class NVMeFabrics(StorageHeader):
    type: int = hexadecimal(8, "Which Fabrics command", "nvme.fabrics.cmd.fctype", enum=FabricsType)
    reserved: bytes = reserved_bits(152)


def _sgl_type(default: int) -> Any:
    return hexadecimal(4, "0 is a data block, and 4 a keyed one", "nvme.cmd.sgl.type", default=default)


def _sgl_subtype(default: int) -> Any:
    doc = "0 is an address, 1 an offset in the capsule, and 15 an address whose key is to be invalidated"
    return hexadecimal(4, doc, "nvme.cmd.sgl.subtype", default=default)


@_header("nvme_keyed_sgl", "NVMe keyed SGL", size=16)
class NVMeKeyedSGL(StorageHeader):
    address: int = hexadecimal(little(64), "The host's buffer", "nvme.cmd.sgl1.addr", **ADDRESS)
    length: int = decimal(little(24), "Its size in bytes", "nvme.cmd.sgl1.len")
    key: int = hexadecimal(little(32), "Its R_Key", "nvme.cmd.sgl1.key", **R_KEY)
    type: int = _sgl_type(_KEYED)
    subtype: int = _sgl_subtype(0)

    def summary(self) -> str:
        return format_buffer(self.address, self.key, self.length) * bool(self.length)


@_header("nvme_sgl", "NVMe SGL", size=16)
class NVMeSGL(StorageHeader):
    offset: int = hexadecimal(little(64), "Where the data starts, after the command", "nvme.cmd.sgl1.addr", **ADDRESS)
    length: int = decimal(little(32), "Bytes of data in the capsule", "nvme.cmd.sgl1.len")
    reserved: int = reserved_bits(24)
    type: int = _sgl_type(0)
    subtype: int = _sgl_subtype(_OFFSET)

    def summary(self) -> str:
        return f"in-capsule={self.length}" * bool(self.length)


@_header("nvme_rw", "NVMe block range", size=24)
class NVMeReadWrite(StorageHeader):
    slba: int = hexadecimal(little(64), "The first logical block", "nvme.cmd.slba")
    nlb: int = row(little(16), "The number of blocks, less one")
    control: int = row(little(16), "Protection, Force Unit Access and Limited Retry", hex=True, quiet=True)
    dataset: int = row(little(32), "Hints on how the data is used", hex=True, quiet=True)
    reference_tag: int = hexadecimal(little(32), "For protection information", "nvme.cmd.eilbrt", quiet=True)
    application_tag: int = row(little(16), "For protection information", hex=True, quiet=True)
    application_mask: int = row(little(16), "The bits of that tag that count", hex=True, quiet=True)

    blocks = view(this.nlb + 1, 17, "The number of blocks", wireshark="nvme.cmd.nlb")
    fua = bit_view(this.control, 14, 1, "Force Unit Access", "nvme.cmd.fua:#06x")

    def summary(self) -> str:
        return f"lba={self.slba} blocks={self.blocks}" + " fua" * bool(self.fua)


def _dword(number: int) -> Any:
    return hexadecimal(little(32), "Its meaning depends on the opcode", f"nvme.cmd.dword{number}", hex=True)


@_header("nvme_dwords", "NVMe command dwords", size=24)
class NVMeDwords(StorageHeader):
    dword10: int = _dword(10)
    dword11: int = _dword(11)
    dword12: int = _dword(12)
    dword13: int = _dword(13)
    dword14: int = _dword(14)
    dword15: int = _dword(15)

    def summary(self) -> str:
        return f"dword10={self.dword10:#x}" * bool(self.dword10)


@_header("nvme_connect", "NVMe Connect", size=24)
class NVMeConnect(StorageHeader):
    format: int = decimal(little(16), "Record format", "nvme.fabrics.cmd.connect.recfmt")
    qid: int = decimal(little(16), "The queue; 0 is the admin queue", "nvme.fabrics.cmd.connect.qid")
    sq_size: int = decimal(little(16), "Its entries, less one", "nvme.fabrics.cmd.connect.sqsize")
    attributes: int = hexadecimal(8, "Priority and flow control", "nvme.fabrics.cmd.connect.cattr", hex=True)
    reserved: int = reserved_bits(8)
    keep_alive_ms: int = decimal(little(32), "Keep-alive timeout", "nvme.fabrics.cmd.connect.kato")
    reserved2: bytes = reserved_bits(96)

    def summary(self) -> str:
        return f"qid={self.qid} entries={self.sq_size + 1}"


_DATA = "nvme.fabrics.cmd.connect.data"


# The last 256 bytes are reserved, and are left out so that this fits in a first packet of 1,024 bytes.
@_header("nvme_connect_data", "NVMe Connect data", size=768)
class NVMeConnectData(StorageHeader):
    host_id: bytes = hexadecimal(Bytes(16), "The host's UUID", f"{_DATA}.hostid", identifies=Identifier())
    controller: int = hexadecimal(little(16), "Controller ID; 0xFFFF is any", f"{_DATA}.cntrlid", hex=True)
    reserved: bytes = row(Bytes(238), "Reserved", quiet=True)
    subsystem_nqn: str = hexadecimal(text_of(256), "The subsystem's name", f"{_DATA}.subnqn")
    host_nqn: str = hexadecimal(text_of(256), "The host's name", f"{_DATA}.hostnqn")

    def summary(self) -> str:
        return f"to {self.subsystem_nqn}"


@_header("nvme_property", "NVMe property", size=24)
class NVMeProperty(StorageHeader):
    attributes: int = hexadecimal(8, "0 for 4 bytes, and 1 for 8", "nvme.fabrics.cmd.prop_get_set.attrib")
    reserved: int = reserved_bits(24)
    offset: int = hexadecimal(little(32), "Which register", "nvme.fabrics.cmd.prop_get_set.offset", hex=True)
    value: int = row(little(64), "What to set it to", hex=True)
    reserved2: int = reserved_bits(64)

    def summary(self) -> str:
        return f"offset={self.offset:#x}" + f" value={self.value:#x}" * bool(self.value)


@_header("nvme_cqe", "NVMe completion", size=16, wireshark="nvme nvme-rdma")
class NVMeCompletion(StorageHeader):
    result: int = row(little(64), "Its meaning depends on the command", hex=True)
    sq_head: int = hexadecimal(little(16), "How far the target has read the queue", "nvme.cqe.sqhd")
    sqid: int = hexadecimal(little(16), "The queue; 0 is the admin queue", "nvme.cqe.sqid")
    cid: int = hexadecimal(little(16), "The command's ID", "nvme.cqe.cid", **TAG)
    status_field: int = hexadecimal(little(16), "The status, its flags and the phase bit", "nvme.cqe.status", hex=True)

    status = bit_view(this.status_field, 1, 11, "The code with its type above it; 0 is success", hex=True)
    code = bit_view(this.status_field, 1, 8, "Status code", "nvme.cqe.status.sc:#06x", hex=True)
    code_type = bit_view(this.status_field, 9, 3, "Status code type", "nvme.cqe.status.sct:#06x")
    retry_delay = bit_view(this.status_field, 12, 2, "Which delay to wait before a retry", "nvme.cqe.status.crd:#06x")
    more = bit_view(this.status_field, 14, 1, "The error log has more", "nvme.cqe.status.m")
    do_not_retry = bit_view(this.status_field, 15, 1, "A retry would fail too", "nvme.cqe.status.dnr")

    def summary(self) -> str:
        return f"NVMe completion cid={self.cid:#x} sqid={self.sqid} {name_status(self.status)}" + (
            " dnr" * bool(self.do_not_retry)
        )


@_header("nvme_cm_req", "NVMe queue request", size=10, wireshark="nvme-rdma")
class NVMeCMRequest(StorageHeader):
    format: int = decimal(little(16), "Record format", "nvme-rdma.cm.req.recfmt")
    qid: int = decimal(little(16), "The queue; 0 is the admin queue", "nvme-rdma.cm.req.qid")
    receive_size: int = decimal(little(16), "Entries in the host's receive queue", "nvme-rdma.cm.req.hrqsize")
    send_size: int = decimal(little(16), "Entries in its send queue, less one", "nvme-rdma.cm.req.hsqsize")
    controller: int = hexadecimal(little(16), "Controller ID, for an I/O queue", "nvme-rdma.cm.req.cntlid", hex=True)

    def summary(self) -> str:
        return f"NVMe qid={self.qid} entries={self.send_size + 1}"


@_header("nvme_cm_rep", "NVMe queue reply", size=4, wireshark="nvme-rdma")
class NVMeCMReply(StorageHeader):
    format: int = decimal(little(16), "Record format", "nvme-rdma.cm.rsp.recfmt")
    receive_size: int = decimal(little(16), "Entries in the controller's receive queue", "nvme-rdma.cm.rsp.crqsize")

    def summary(self) -> str:
        return f"NVMe entries={self.receive_size}"


@_header("nvme_cm_rej", "NVMe queue refusal", size=4, wireshark="nvme-rdma")
class NVMeCMReject(StorageHeader):
    format: int = decimal(little(16), "Record format", "nvme-rdma.cm.rej.recfmt")
    status: int = hexadecimal(little(16), "Why", "nvme-rdma.cm.rej.status", meaning=explain_reject_status)

    def summary(self) -> str:
        return f"(NVMe: {explain_reject_status(self.status)})"


def _has_size(test: Any) -> list[Heuristic]:
    return [Heuristic(lambda _, start, end: test(end - start), reads_payload_end=True)]


bind((CMIPv4, CMIPv6), NVMeCMRequest, _protocol="nvme")
bind(CMReply, NVMeCMReply, _protocol="nvme")
bind(CMReject, NVMeCMReject, reason=RejectReason.CONSUMER_REJECT, _protocol="nvme")
bind_sends("nvme", NVMeCompletion, evidence=_has_size(NVMeCompletion._spec.size.__eq__))
bind_sends("nvme", NVMeCommand, evidence=_has_size(COMMAND_SIZE.__le__))

bind(NVMeCommand, NVMeFabrics, opcode=FABRICS)
bind(NVMeCommand, NVMeNamespace)
bind((NVMeFabrics, NVMeNamespace), NVMeKeyedSGL, peek={"type": _KEYED})
bind((NVMeFabrics, NVMeNamespace), NVMeSGL)
_SGLS = (NVMeKeyedSGL, NVMeSGL)
bind(_SGLS, NVMeConnect, after={"nvme_fabrics.type": FabricsType.CONNECT})
for _type in (FabricsType.PROPERTY_SET, FabricsType.PROPERTY_GET):
    bind(_SGLS, NVMeProperty, after={"nvme_fabrics.type": _type})
_IS_BLOCK_COMMAND = if_fields(_BLOCK_COMMANDS.__contains__, "nvme_cmd.opcode")
bind(_SGLS, NVMeReadWrite, evidence=[_IS_BLOCK_COMMAND, if_fields(names_one_namespace, "nvme_namespace.nsid")])
bind(_SGLS, NVMeDwords)
bind(NVMeConnect, NVMeConnectData, after={"nvme_sgl.subtype": _OFFSET, "nvme_sgl.offset": 0})
