"""iSER (RFC 7145), and the iSCSI PDUs that it carries (RFC 7143). The text of a login is payload."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from construct import this

from ibwire.declare import Header, bind, view
from ibwire.headers.management.connection import CMReply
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
    hexadecimal,
    if_fields,
    make_declarer,
    name_code,
)
from ibwire.headers.storage.scsi import SCSICommand, SCSIStatus, bind_sense, format_lun, name_status

_ISCSI_CONTROL = 1
# It is set in the opcodes of a target.
FROM_TARGET = 0x20


class ISCSIOpcode(IntEnum):
    NOP_OUT = 0x00
    SCSI_COMMAND = 0x01
    TASK_MANAGEMENT = 0x02
    LOGIN = 0x03
    TEXT = 0x04
    DATA_OUT = 0x05
    LOGOUT = 0x06
    SNACK = 0x10
    NOP_IN = 0x20
    SCSI_RESPONSE = 0x21
    TASK_MANAGEMENT_RESPONSE = 0x22
    LOGIN_RESPONSE = 0x23
    TEXT_RESPONSE = 0x24
    DATA_IN = 0x25
    LOGOUT_RESPONSE = 0x26
    R2T = 0x31
    ASYNC_MESSAGE = 0x32
    REJECT = 0x3F


_header = make_declarer("iser")


@_header("iser", "iSER", size=28)
class ISER(StorageHeader):
    opcode: int = hexadecimal(4, "1 carries an iSCSI PDU", "iser.flags.opcode", default=_ISCSI_CONTROL)
    write_valid: int = decimal(1, "The write key and address are given", "iser.flags.wsv")
    read_valid: int = decimal(1, "The read key and address are given", "iser.flags.rsv")
    reserved: int = reserved_bits(26)
    write_stag: int = hexadecimal(32, "The R_Key that the target READs a write from", "iser.write_stag", **R_KEY)
    write_address: int = hexadecimal(64, "Its address", "iser.write_base_offset", **ADDRESS)
    read_stag: int = hexadecimal(32, "The R_Key that the target WRITEs a read to", "iser.read_stag", **R_KEY)
    read_address: int = hexadecimal(64, "Its address", "iser.read_base_offset", **ADDRESS)

    flags = view(
        this.opcode << 4 | this.write_valid << 3 | this.read_valid << 2 | this.reserved >> 24,
        8,
        "The first byte",
        hex=True,
    )

    def _summary_with(self, following: Sequence[Header]) -> str:
        buffers = [(self.write_address, self.write_stag)] * self.write_valid
        buffers += [(self.read_address, self.read_stag)] * self.read_valid
        # A command's name is in its CDB, which comes last.
        first = sorted(following, key=lambda each: not isinstance(each, SCSICommand))
        words = ["iSER", *(each.summary() for each in first), *(f"va={va:#x} r_key={key:#x}" for va, key in buffers)]
        return " ".join(filter(None, words))


def _only_in(opcode: ISCSIOpcode) -> dict[str, Any]:
    return {"when": this.opcode == opcode.value}


@_header("iscsi", "iSCSI", size=20)
class ISCSI(StorageHeader):
    reserved: int = reserved_bits(1)
    immediate: int = row(1, "It is delivered out of turn")
    opcode: int = hexadecimal(6, "The kind of PDU", "iscsi.opcode", default=ISCSIOpcode.SCSI_COMMAND, enum=ISCSIOpcode)
    flags: int = row(8, "Their meaning depends on the opcode", default=0x80, hex=True)
    response: int = row(8, "Of a response: 0 if the target carried it out. Of a Reject: why")
    detail: int = row(8, "Of a SCSI Response: the status", hex=True)
    ahs_length: int = decimal(8, "Words of additional headers", "iscsi.totalahslength", quiet=True)
    data_length: int = decimal(24, "Bytes of data in this PDU", "iscsi.datasegmentlength")
    lun: int = row(64, "The logical unit. Of a login: the session's IDs", hex=True)
    task_tag: int = hexadecimal(32, "Initiator task tag", "iscsi.initiatortasktag", **TAG)

    reads = bit_view(this.flags, 6, 1, "The command reads", "iscsi.scsicommand.R", **_only_in(ISCSIOpcode.SCSI_COMMAND))
    writes = bit_view(this.flags, 5, 1, "It writes", "iscsi.scsicommand.W", **_only_in(ISCSIOpcode.SCSI_COMMAND))
    status = view(
        this.detail,
        8,
        "The SCSI status",
        enum=SCSIStatus,
        wireshark="iscsi.scsiresponse.status:#04x",
        **_only_in(ISCSIOpcode.SCSI_RESPONSE),
    )
    scsi_response = view(
        this.response,
        8,
        "0 if the target completed the command",
        wireshark="iscsi.scsiresponse.response:#04x",
        **_only_in(ISCSIOpcode.SCSI_RESPONSE),
    )

    def summary(self) -> str:
        tag = f"tag={self.task_tag:#x}"
        if self.opcode == ISCSIOpcode.SCSI_COMMAND:
            return f"{tag} {format_lun(self.lun)}" + f" immediate={self.data_length}" * bool(self.data_length)
        if self.opcode == ISCSIOpcode.SCSI_RESPONSE:
            return f"response {tag} {'target failure' if self.response else name_status(self.detail)}"
        return f"{name_code(ISCSIOpcode, self.opcode, 'opcode')} {tag}"


@_header("iscsi_cmd", "iSCSI command", size=12)
class ISCSICommand(StorageHeader):
    length: int = decimal(32, "Bytes to transfer", "iscsi.scsicommand.expecteddatatransferlength")
    cmd_sn: int = decimal(32, "Command sequence number", "iscsi.cmdsn")
    exp_stat_sn: int = decimal(32, "The next status that the initiator expects", "iscsi.expstatsn")

    def summary(self) -> str:
        return f"length={self.length}" * bool(self.length)


@_header("iscsi_request", "iSCSI request", size=28)
class ISCSIRequest(StorageHeader):
    argument: int = row(32, "A target's tag, the task to manage, or a connection ID", hex=True)
    cmd_sn: int = decimal(32, "Command sequence number", "iscsi.cmdsn")
    exp_stat_sn: int = decimal(32, "The next status that the initiator expects", "iscsi.expstatsn")
    word1: int = row(32, "Bytes 32 to 35 of the PDU", quiet=True)
    word2: int = row(32, "Of Data-Out: its sequence number", quiet=True)
    word3: int = row(32, "Of Data-Out: its offset in the buffer", quiet=True)
    reserved: int = reserved_bits(32)


@_header("iscsi_response", "iSCSI response", size=28)
class ISCSIResponse(StorageHeader):
    target_tag: int = row(32, "The target's tag, if it wants an answer", hex=True, quiet=True)
    stat_sn: int = decimal(32, "Status sequence number", "iscsi.statsn")
    exp_cmd_sn: int = decimal(32, "The next command that the target expects", "iscsi.expcmdsn")
    max_cmd_sn: int = decimal(32, "The last command that it has room for", "iscsi.maxcmdsn")
    word1: int = row(32, "Of a login: its status, in the upper half", hex=True, quiet=True)
    read_residual: int = row(32, "Of a bidirectional command: the bytes not read", quiet=True)
    residual: int = decimal(32, "The bytes not transferred", "iscsi.scsiresponse.residualcount")


@_header("iscsi_sense", "iSCSI sense length", size=2)
class ISCSISenseLength(StorageHeader):
    length: int = decimal(16, "Bytes of sense data", "iscsi.scsiresponse.senselength")


@_header("iser_cm", "iSER connection options", size=4)
class ISERCM(StorageHeader):
    no_zero_based: int = row(1, "It cannot use zero-based addresses")
    no_invalidate: int = row(1, "It cannot use Send with Invalidate")
    reserved: int = reserved_bits(30)

    def summary(self) -> str:
        return "iSER"


bind((CMIPv4, CMIPv6, CMReply), ISERCM, _protocol="iser")
bind_sends("iser", ISER, ISCSI, peek={"opcode": _ISCSI_CONTROL})
bind(ISCSI, ISCSICommand, SCSICommand, opcode=ISCSIOpcode.SCSI_COMMAND)
bind(ISCSI, ISCSIResponse, evidence=[if_fields(FROM_TARGET.__and__, "iscsi.opcode")])
bind(ISCSI, ISCSIRequest)
bind(
    ISCSIResponse,
    ISCSISenseLength,
    after={"iscsi.opcode": ISCSIOpcode.SCSI_RESPONSE, "iscsi.ahs_length": 0},
    evidence=[if_fields(bool, "iscsi.data_length")],
)
bind_sense(ISCSISenseLength)
