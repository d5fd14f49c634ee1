"""The SCSI RDMA Protocol. Wireshark has no dissector for it, and its `srp` is another protocol."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from construct import Bytes

from ibwire.declare import Header, Identifier, Key, bind
from ibwire.headers.management.connection import CMReject, CMReply, CMRequest, RejectReason, is_rdma_cm
from ibwire.headers.management.private_data import CMIPv4, CMIPv6
from ibwire.headers.shorthand import reserved_bits, row
from ibwire.headers.storage.common import (
    ADDRESS,
    R_KEY,
    TAG,
    StorageHeader,
    bind_sends,
    format_buffer,
    if_fields,
    join_summaries,
    make_declarer,
    name_code,
)
from ibwire.headers.storage.scsi import SCSICommand, SCSIStatus, bind_sense, format_lun, name_status


class SRPOpcode(IntEnum):
    LOGIN = 0x00
    TASK_MANAGEMENT = 0x01
    COMMAND = 0x02
    LOGIN_RESPONSE = 0xC0
    RESPONSE = 0xC1
    LOGIN_REJECT = 0xC2


class SRPFormat(IntEnum):
    NONE = 0
    DIRECT = 1
    INDIRECT = 2
    IMMEDIATE = 3


class TaskFunction(IntEnum):
    ABORT_TASK = 0x01
    ABORT_TASK_SET = 0x02
    CLEAR_TASK_SET = 0x04
    LUN_RESET = 0x08
    CLEAR_ACA = 0x40


_REJECT_REASONS = {
    0x10000: "unable to establish the channel",
    0x10001: "insufficient resources",
    0x10002: "the requested message size is too large",
    0x10003: "unable to associate the channel",
    0x10004: "unsupported descriptor format",
    0x10005: "multiple channels are not supported",
    0x10006: "channel limit reached",
}


# An initiator may use an address as a tag.
_TAG: dict[str, Any] = {**TAG, "identifies": Key()}


def explain_reject_reason(reason: int) -> str:
    return _REJECT_REASONS.get(reason, f"reason {reason:#x}")


def _opcode(default: SRPOpcode) -> Any:
    return row(8, "The kind of message", default=default, enum=SRPOpcode)


def _tag() -> Any:
    return row(64, "Ties a response to its request", **_TAG)


def _notification() -> Any:
    return row(8, "When to ask for a solicited event", quiet=True)


_header = make_declarer("srp")


@_header("srp_cmd", "SRP command", size=32)
class SRPCommand(StorageHeader):
    opcode: int = _opcode(SRPOpcode.COMMAND)
    notification: int = _notification()
    reserved: int = reserved_bits(24)
    out_format: int = row(4, "How the data of a write is described", enum=SRPFormat)
    in_format: int = row(4, "How the buffer of a read is described", enum=SRPFormat)
    out_count: int = row(8, "Descriptors in the command, of a write's indirect list")
    in_count: int = row(8, "The same, of a read's")
    tag: int = _tag()
    reserved2: int = reserved_bits(32)
    lun: int = row(64, "The logical unit", hex=True)
    reserved3: int = reserved_bits(8)
    task_attribute: int = row(8, "How it is queued", quiet=True)
    reserved4: int = reserved_bits(8)
    extra_cdb_words: int = row(6, "Words of CDB after its first 16 bytes", quiet=True)
    reserved5: int = reserved_bits(2)

    def _summary_with(self, following: Sequence[Header]) -> str:
        words = (
            join_summaries(following[:1]),
            f"tag={self.tag:#x}",
            format_lun(self.lun),
            join_summaries(following[1:2]),
        )
        return " ".join(filter(None, ["SRP", *words]))


@_header("srp_buffer", "SRP memory descriptor", size=16, repeats=True)
class SRPBuffer(StorageHeader):
    address: int = row(64, "The initiator's buffer", **ADDRESS)
    key: int = row(32, "Its R_Key", **R_KEY)
    length: int = row(32, "Its size in bytes")

    def summary(self) -> str:
        return format_buffer(self.address, self.key, self.length)


@_header("srp_indirect", "SRP indirect descriptor", size=20)
class SRPIndirect(StorageHeader):
    table_address: int = row(64, "Where the whole list of descriptors is", **ADDRESS)
    table_key: int = row(32, "Its R_Key", **R_KEY)
    table_length: int = row(32, "Its size in bytes")
    length: int = row(32, "Bytes in all the buffers")

    def summary(self) -> str:
        return f"buffers={self.table_length // SRPBuffer._spec.size} length={self.length}"


@_header("srp_immediate", "SRP immediate data", size=20)
class SRPImmediate(StorageHeader):
    length: int = row(32, "Bytes of data in the message")
    # Linux puts the data at byte 68, after room for a longer CDB, and does not clear that.
    reserved: bytes = row(Bytes(16), "Unused", quiet=True)

    def summary(self) -> str:
        return f"immediate={self.length}"


@_header("srp_task", "SRP task management", size=48)
class SRPTaskManagement(StorageHeader):
    opcode: int = _opcode(SRPOpcode.TASK_MANAGEMENT)
    notification: int = _notification()
    reserved: int = reserved_bits(48)
    tag: int = _tag()
    reserved2: int = reserved_bits(32)
    lun: int = row(64, "The logical unit", hex=True)
    reserved3: int = reserved_bits(16)
    function: int = row(8, "What to do", default=TaskFunction.ABORT_TASK, enum=TaskFunction)
    reserved4: int = reserved_bits(8)
    task_tag: int = row(64, "The command to abort", **_TAG)
    reserved5: int = reserved_bits(64)

    def summary(self) -> str:
        name = name_code(TaskFunction, self.function, "function")
        return f"SRP {name} tag={self.tag:#x} {format_lun(self.lun)} task={self.task_tag:#x}"


@_header("srp_rsp", "SRP response", size=36)
class SRPResponse(StorageHeader):
    opcode: int = _opcode(SRPOpcode.RESPONSE)
    notification: int = _notification()
    reserved: int = reserved_bits(16)
    credits: int = row(32, "How many more requests the initiator may send", default=1)
    tag: int = _tag()
    reserved2: int = reserved_bits(18)
    in_under: int = row(1, "Less was read than the buffer holds", quiet=True)
    in_over: int = row(1, "There was more to read", quiet=True)
    out_under: int = row(1, "Less was written than was given", quiet=True)
    out_over: int = row(1, "There was more to write", quiet=True)
    sense_valid: int = row(1, "Sense data follows")
    response_valid: int = row(1, "Response data follows, before any sense data")
    status: int = row(8, "The SCSI status", enum=SCSIStatus)
    out_residual: int = row(32, "The difference in bytes, for a write")
    in_residual: int = row(32, "The same, for a read")
    sense_length: int = row(32, "Bytes of sense data")
    response_length: int = row(32, "Bytes of response data")

    def summary(self) -> str:
        return f"SRP response tag={self.tag:#x} {name_status(self.status)}"


@_header("srp_rsp_data", "SRP response data", size=4)
class SRPResponseData(StorageHeader):
    reserved: int = reserved_bits(24)
    code: int = row(8, "0 if a task management function is complete")

    def summary(self) -> str:
        return f"code={self.code}"


def _port(whose: str) -> Any:
    return row(Bytes(16), f"The {whose}'s port ID", identifies=Identifier())


def _formats() -> Any:
    return row(16, "The descriptor formats: 2 is direct, and 4 indirect", default=6, hex=True)


def _login_flags() -> Any:
    return row(8, "Multiple channels, and immediate data", hex=True)


def _request_size() -> Any:
    return row(32, "The longest message from the initiator", default=260)


def _immediate_offset() -> Any:
    return row(16, "Where a command's immediate data starts")


class _Login(StorageHeader):
    def summary(self) -> str:
        return "SRP login"


@_header("srp_login", "SRP login", size=64)
class SRPLogin(_Login):
    opcode: int = _opcode(SRPOpcode.LOGIN)
    reserved: int = reserved_bits(56)
    tag: int = _tag()
    request_size: int = _request_size()
    reserved2: int = reserved_bits(32)
    formats: int = _formats()
    flags: int = _login_flags()
    reserved3: int = reserved_bits(8)
    immediate_offset: int = _immediate_offset()
    reserved4: int = reserved_bits(16)
    initiator: bytes = _port("initiator")
    target: bytes = _port("target")


@_header("srp_ip_login", "SRP login over RDMA-CM", size=50)
class SRPIPLogin(_Login):
    tag: int = _tag()
    formats: int = _formats()
    flags: int = _login_flags()
    opcode: int = _opcode(SRPOpcode.LOGIN)
    request_size: int = _request_size()
    initiator: bytes = _port("initiator")
    target: bytes = _port("target")
    immediate_offset: int = _immediate_offset()


@_header("srp_login_rsp", "SRP login response", size=27)
class SRPLoginResponse(StorageHeader):
    opcode: int = _opcode(SRPOpcode.LOGIN_RESPONSE)
    reserved: int = reserved_bits(24)
    credits: int = row(32, "How many requests the initiator may send")
    tag: int = _tag()
    request_size: int = _request_size()
    response_size: int = row(32, "The longest message from the target")
    formats: int = _formats()
    flags: int = _login_flags()

    def summary(self) -> str:
        return f"SRP credits={self.credits}"


@_header("srp_login_rej", "SRP login refusal", size=26)
class SRPLoginReject(StorageHeader):
    opcode: int = _opcode(SRPOpcode.LOGIN_REJECT)
    reserved: int = reserved_bits(24)
    reason: int = row(32, "Why", hex=True, meaning=explain_reject_reason)
    tag: int = _tag()
    reserved2: int = reserved_bits(64)
    formats: int = _formats()

    def summary(self) -> str:
        return f"(SRP: {explain_reject_reason(self.reason)})"


def _by_opcode(cls: type[Header]) -> dict[str, Any]:
    return {"peek": {"opcode": cls._spec.fields["opcode"].default}}


_HAS_NO_ADDRESSES = if_fields(lambda service_id: not is_rdma_cm(service_id), "cm_req.service_id")
bind(CMRequest, SRPLogin, evidence=[_HAS_NO_ADDRESSES], _protocol="srp", **_by_opcode(SRPLogin))
bind((CMIPv4, CMIPv6), SRPIPLogin, _protocol="srp", **_by_opcode(SRPIPLogin))
bind(CMReply, SRPLoginResponse, _protocol="srp", **_by_opcode(SRPLoginResponse))
bind(CMReject, SRPLoginReject, reason=RejectReason.CONSUMER_REJECT, _protocol="srp", **_by_opcode(SRPLoginReject))
bind_sends("srp", SRPCommand, **_by_opcode(SRPCommand))
for _message in (SRPResponse, SRPTaskManagement):
    bind_sends("srp", _message, **_by_opcode(_message))

# A write's descriptors come before a read's. Of a command that has both, only the first are decoded.
bind(SRPCommand, SCSICommand)
for _before in ({"srp_cmd.extra_cdb_words": 0}, {"srp_cmd.extra_cdb_words": 0, "srp_cmd.out_format": SRPFormat.NONE}):
    _way = "in" if "srp_cmd.out_format" in _before else "out"
    for _format, _descriptor in ((SRPFormat.DIRECT, SRPBuffer), (SRPFormat.INDIRECT, SRPIndirect)):
        bind(SCSICommand, _descriptor, after=_before | {f"srp_cmd.{_way}_format": _format})
    bind(
        SRPIndirect,
        SRPBuffer,
        after={f"srp_cmd.{_way}_format": SRPFormat.INDIRECT},
        _times=if_fields(int, f"srp_cmd.{_way}_count"),
    )
bind(SCSICommand, SRPImmediate, after={"srp_cmd.extra_cdb_words": 0, "srp_cmd.out_format": SRPFormat.IMMEDIATE})
bind(SRPResponse, SRPResponseData, response_valid=1)
bind_sense(SRPResponse, sense_valid=1)
bind_sense(SRPResponseData, after={"srp_rsp.sense_valid": 1, "srp_rsp.response_length": SRPResponseData._spec.size})
