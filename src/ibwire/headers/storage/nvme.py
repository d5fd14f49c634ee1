"""NVMe over Fabrics on RDMA. It is little-endian. A command is four headers, of which the third is its SGL.

The fourth shows the kind of queue, which decides what the opcode means. Where that is not known, it stays payload.
"""

from collections.abc import Callable, Sequence
from typing import Any

from construct import Bytes, this

from ibwire.codec.spec import Heuristic
from ibwire.declare import Header, Identifier, bind, part, text_of, view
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
from ibwire.headers.storage.nvme_codes import (
    ADMIN_COMMANDS,
    BLOCK_COMMANDS,
    FABRICS,
    GET_LOG_PAGE,
    FabricsType,
    Queue,
    explain_reject_status,
    infer_queue,
    name_command,
    name_fabrics_command,
    name_status,
    names_one_namespace,
)

COMMAND_SIZE = 64
_KEYED, _OFFSET = 4, 1
# Of the count of dwords in a Get Log Page, from the end of its SGL.
_NUMD_OFFSET = 2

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
                name = name_fabrics_command(fabrics.type)
            case _:
                name = name_command(self.opcode, find_queue([self, *following]))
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


@_header("nvme_rw", "NVMe block range", size=24, _protocol=Queue.IO.value)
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


@part
class _Dwords(StorageHeader):
    dword10: int = _dword(10)
    dword11: int = _dword(11)
    dword12: int = _dword(12)
    dword13: int = _dword(13)
    dword14: int = _dword(14)
    dword15: int = _dword(15)

    def summary(self) -> str:
        return f"dword10={self.dword10:#x}" * bool(self.dword10)


@_header("nvme_dwords", "NVMe command dwords", size=24, _protocol=Queue.ADMIN.value)
class NVMeDwords(_Dwords):
    """The end of an admin command, or of one that ibwire does not know."""


@_header("nvme_io_dwords", "NVMe I/O command dwords", size=24, _protocol=Queue.IO.value)
class NVMeIODwords(_Dwords):
    """The end of an I/O command that names no range of blocks."""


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


def _explain_status_field(status_field: int) -> str:
    completion = NVMeCompletion(status_field=status_field)
    return name_status(completion.status) + ", do not retry" * bool(completion.do_not_retry)


@_header("nvme_cqe", "NVMe completion", size=16, wireshark="nvme nvme-rdma")
class NVMeCompletion(StorageHeader):
    result: int = row(little(64), "Its meaning depends on the command", hex=True)
    sq_head: int = hexadecimal(little(16), "How far the target has read the queue", "nvme.cqe.sqhd")
    sqid: int = hexadecimal(little(16), "The queue; 0 is the admin queue", "nvme.cqe.sqid")
    cid: int = hexadecimal(little(16), "The command's ID", "nvme.cqe.cid", **TAG)
    status_field: int = hexadecimal(
        little(16),
        "The status, its flags and the phase bit",
        "nvme.cqe.status",
        hex=True,
        meaning=_explain_status_field,
    )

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


def find_queue(headers: Sequence[Header]) -> Queue | None:
    """Return the kind of queue that the headers of a command or of a queue request show, if they show one."""
    match headers:
        case [NVMeCMRequest(qid=qid)] | [_, _, _, NVMeConnect(qid=qid), *_]:
            return Queue.IO if qid else Queue.ADMIN
        case [*_, NVMeReadWrite() | NVMeIODwords()]:
            return Queue.IO
        case [*_, NVMeProperty()] | [_, NVMeNamespace(), _, NVMeDwords()]:
            return Queue.ADMIN
        case [NVMeCommand(opcode=opcode), NVMeNamespace(nsid=nsid), *_]:
            return infer_queue(opcode, nsid)
        case [NVMeCommand(opcode=opcode)]:
            return infer_queue(opcode)
    return None


def _has_size(test: Callable[[int], bool]) -> list[Heuristic]:
    return [Heuristic(lambda _, start, end: test(end - start), reads_payload_end=True)]


for _name in ("nvme", *(each.value for each in Queue)):
    bind((CMIPv4, CMIPv6), NVMeCMRequest, _protocol=_name)
    bind(CMReply, NVMeCMReply, _protocol=_name)
    bind(CMReject, NVMeCMReject, reason=RejectReason.CONSUMER_REJECT, _protocol=_name)
    bind_sends(_name, NVMeCompletion, evidence=_has_size(NVMeCompletion._spec.size.__eq__))
    bind_sends(_name, NVMeCommand, evidence=_has_size(COMMAND_SIZE.__le__))

bind(NVMeCommand, NVMeFabrics, opcode=FABRICS)
bind(NVMeCommand, NVMeNamespace)
bind((NVMeFabrics, NVMeNamespace), NVMeKeyedSGL, peek={"type": _KEYED})
bind((NVMeFabrics, NVMeNamespace), NVMeSGL)
_SGLS = (NVMeKeyedSGL, NVMeSGL)
bind(_SGLS, NVMeConnect, after={"nvme_fabrics.type": FabricsType.CONNECT})
for _type in (FabricsType.PROPERTY_SET, FabricsType.PROPERTY_GET):
    bind(_SGLS, NVMeProperty, after={"nvme_fabrics.type": _type})
bind(NVMeConnect, NVMeConnectData, after={"nvme_sgl.subtype": _OFFSET, "nvme_sgl.offset": 0})

# Where the connection has told the queue.
_IS_BLOCK_COMMAND = if_fields(BLOCK_COMMANDS.__contains__, "nvme_cmd.opcode")
_IS_NOT_FABRICS = if_fields(FABRICS.__ne__, "nvme_cmd.opcode")
bind(_SGLS, NVMeDwords, evidence=[_IS_NOT_FABRICS], _protocol=Queue.ADMIN.value)
bind(_SGLS, NVMeReadWrite, evidence=[_IS_BLOCK_COMMAND], _protocol=Queue.IO.value)
bind(_SGLS, NVMeIODwords, evidence=[_IS_NOT_FABRICS], _protocol=Queue.IO.value)


def _bind_by_own_bytes(sgl: type[Header]) -> None:
    """Declare what follows this kind of SGL where only the command can tell its queue."""
    length_field = f"{sgl._spec.name}.length"

    def if_queue(*queues: Queue | None) -> Heuristic:
        fields = "nvme_cmd.opcode", "nvme_namespace.nsid", length_field
        return if_fields(lambda *values: infer_queue(*values) in queues, *fields)

    # A Get Log Page counts its dwords, less one, where a Read has its first block. That is compared a byte at a
    # time, since the decoder keeps a decision for each value that a heuristic reads.
    def if_count_has_byte(index: int) -> Heuristic:
        def test(data: bytes, start: int, _end: int, length: int) -> bool:
            return data[start + _NUMD_OFFSET + index] == (length // 4 - 1) >> 8 * index & 0xFF

        return Heuristic(test, [length_field], [_NUMD_OFFSET + index])

    is_log_or_read = if_fields(GET_LOG_PAGE.__eq__, "nvme_cmd.opcode")
    bind(sgl, evidence=[is_log_or_read, if_queue(None), *map(if_count_has_byte, range(4))])
    bind(sgl, NVMeReadWrite, evidence=[_IS_BLOCK_COMMAND, if_queue(Queue.IO, None)])
    bind(sgl, NVMeIODwords, evidence=[if_queue(Queue.IO)])
    bind(sgl, evidence=[if_fields(ADMIN_COMMANDS.__contains__, "nvme_cmd.opcode"), if_queue(None)])
    bind(sgl, NVMeDwords)


for _sgl in _SGLS:
    _bind_by_own_bytes(_sgl)
