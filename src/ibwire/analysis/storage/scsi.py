"""The SCSI commands and responses of iSER and SRP."""

from typing import Any

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.storage.capsules import STATUS_BITS, Fields, Kind, Operation, Protocol, Reading, Result, Role
from ibwire.headers.storage import scsi
from ibwire.headers.storage.iser import ISCSIOpcode
from ibwire.headers.storage.scsi import SCSIOpcode, SCSIStatus, SenseKey
from ibwire.table.columns import Bools, Ints

_TASK_MANAGEMENT = 0x100
# What hosts ask to learn what a unit is and can do. 0x85 and 0xA1 pass ATA commands through.
_PROBE_NAMES = """TEST_UNIT_READY REQUEST_SENSE INQUIRY MODE_SENSE MODE_SENSE_10 LOG_SENSE READ_CAPACITY REPORT_LUNS
    SERVICE_ACTION_IN_16 MAINTENANCE_IN PERSISTENT_RESERVE_IN"""
_PROBES = (*(SCSIOpcode[each] for each in _PROBE_NAMES.split()), 0x85, 0xA1)
# Hosts take locks by COMPARE AND WRITE.
_ROUTINE_SENSE = (SenseKey.NO_SENSE, SenseKey.RECOVERED_ERROR, SenseKey.UNIT_ATTENTION, SenseKey.MISCOMPARE)
_SENSE_OF_PROBES = (SenseKey.ILLEGAL_REQUEST, SenseKey.NOT_READY)
# Above the status are the sense key, code and qualifier; and a bit for whether they are there, or are the transport's.
_HAS_SENSE, _IS_RESPONSE = 1 << 24, 1 << 25

_ISCSI_KINDS = {
    Kind.COMMAND: (ISCSIOpcode.SCSI_COMMAND, ISCSIOpcode.TASK_MANAGEMENT),
    Kind.COMPLETION: (ISCSIOpcode.SCSI_RESPONSE, ISCSIOpcode.TASK_MANAGEMENT_RESPONSE),
}
# RFC 7143, 11.13.5. Class 1 only redirects.
_FIRST_LOGIN_ERROR = 0x200
_LOGIN_ERRORS = {
    0x201: "authentication failed",
    0x202: "the initiator is not allowed",
    0x203: "the target was not found",
    0x204: "the target was removed",
    0x205: "unsupported version",
    0x206: "too many connections",
    0x207: "a parameter is missing",
    0x301: "the service is unavailable",
    0x302: "out of resources",
}


def _read_result(fields: Fields, status: Ints, response: Ints) -> Ints:
    """`response` is the transport's own code, which is 0 if the target carried the command out."""
    key, code, qualifier = (
        fields.get(f"scsi_sense.{name}", f"scsi_descriptor_sense.{name}") for name in ("key", "asc", "ascq")
    )
    sense = np.where(key == NONE, 0, _HAS_SENSE | key << 16 | code << 8 | qualifier)
    return np.where(response > 0, _IS_RESPONSE << STATUS_BITS | response, sense << STATUS_BITS | status)


def _describe_command(fields: Fields, lun: Ints, is_management: Bools | bool) -> dict[str, Ints | int]:
    operation = np.where(is_management, _TASK_MANAGEMENT, fields.get("scsi_cdb.opcode"))
    return {
        "operation": operation,
        "unit": np.where(lun << 16 == 0, lun >> 48 & 0x3FFF, NONE),
        "offset": fields.get("scsi_cdb.lba"),
    }


def read_iser(fields: Fields) -> Reading:
    if "iscsi" not in fields:
        return Reading({})
    opcode, size = fields.get("iscsi.opcode"), fields.get("iscsi_cmd.length")
    is_management = opcode == ISCSIOpcode.TASK_MANAGEMENT
    # A response frees a place, so a window of one was shut until then.
    window = fields.get("iscsi_response.max_cmd_sn") - fields.get("iscsi_response.exp_cmd_sn") + 1 & 0xFFFFFFFF
    columns: dict[str, Ints | int] = {
        **_describe_command(fields, fields.get("iscsi.lun"), is_management),
        "kind": np.select([np.isin(opcode, each) for each in _ISCSI_KINDS.values()], list(_ISCSI_KINDS), Kind.OTHER),
        "tag": fields.get("iscsi.task_tag"),
        "size": size,
        "inline": np.where(
            fields.get("iser.write_valid") | fields.get("iser.read_valid"), fields.get("iscsi.data_length"), size
        ),
        "lacks_buffers": (size == NONE) & ~is_management,
        "result": _read_result(fields, fields.get("iscsi.detail"), fields.get("iscsi.response")),
        "credits": np.where((window <= 1) & ("iscsi_response" in fields), 0, NONE),
    }
    buffers = [
        (fields.get(f"iser.{way}_stag"), fields.get(f"iser.{way}_address"), size * fields.get(f"iser.{way}_valid"))
        for way in ("read", "write")
    ]
    statuses = (fields.get("iscsi_response.word1") >> 16) * (opcode == ISCSIOpcode.LOGIN_RESPONSE)
    is_refused = (statuses >= _FIRST_LOGIN_ERROR).any()
    return Reading(columns, buffers, list(map(_explain_login, statuses.tolist())) if is_refused else ())


def _explain_login(status: int) -> str:
    return _LOGIN_ERRORS.get(status, f"login status {status:#06x}") * (status >= _FIRST_LOGIN_ERROR)


def read_srp(fields: Fields) -> Reading:
    if "srp_rsp" in fields:
        result = _read_result(fields, fields.get("srp_rsp.status"), fields.get("srp_rsp_data.code"))
        return Reading({"kind": Kind.COMPLETION, "tag": fields.get("srp_rsp.tag"), "result": result})
    if "srp_login_rsp" in fields:
        # One is kept for task management.
        return Reading({"kind": Kind.OTHER, "credits": fields.get("srp_login_rsp.credits") - 1})
    if "srp_cmd" not in fields and "srp_task" not in fields:
        return Reading({}, refusals=fields.explain("srp_login_rej.reason"))
    buffers, inline = fields.list_buffers("srp_buffer"), fields.get("srp_immediate.length", default=0)
    has_data = fields.get("srp_cmd.out_format", default=0) | fields.get("srp_cmd.in_format", default=0) != 0
    size = fields.get("srp_indirect.length", "srp_buffer.length", "srp_immediate.length", default=NONE * has_data)
    columns: dict[str, Any] = {
        **_describe_command(fields, fields.get("srp_cmd.lun", "srp_task.lun"), "srp_task" in fields),
        "kind": Kind.COMMAND,
        "tag": fields.get("srp_cmd.tag", "srp_task.tag"),
        "size": size,
        "inline": np.minimum(inline, size),
        "lacks_buffers": inline + sum(length for *_, length in buffers) != size,
    }
    return Reading(columns, buffers)


def describe_operation(protocol: Protocol, code: int) -> Operation:
    name = "TASK_MANAGEMENT" if code == _TASK_MANAGEMENT else scsi.name_opcode(code)
    return Operation(name, protocol, Role.PROBES if code in _PROBES else Role.ORDINARY)


def describe_result(operation: Operation, code: int) -> Result:
    sense, status = divmod(code, 1 << STATUS_BITS)
    if sense & _IS_RESPONSE:
        return Result(f"response code {status:#x}", is_failure=True)
    name, may_probe = scsi.name_status(status), operation.role in (Role.PROBES, Role.UNKNOWN)
    if status != SCSIStatus.CHECK_CONDITION:
        return Result(name, status not in (SCSIStatus.GOOD, SCSIStatus.CONDITION_MET))
    if not sense & _HAS_SENSE:
        return Result(name, None if may_probe else True)
    _, key, asc, ascq = sense.to_bytes(4)
    is_routine = key in _ROUTINE_SENSE or (may_probe and key in _SENSE_OF_PROBES)
    return Result(f"{name}: {scsi.explain_sense(key, asc, ascq)}", not is_routine)
