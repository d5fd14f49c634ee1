"""The capsules of NVMe over Fabrics."""

from enum import IntEnum

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.storage.capsules import Fields, Kind, Operation, Protocol, Reading, Result, Role
from ibwire.headers.storage import nvme
from ibwire.headers.storage.nvme import FABRICS, FabricsType, NVMeCompletion
from ibwire.table.columns import Ints

_ROLES = {"Connect": Role.CONNECTS, "Keep Alive": Role.KEEPS_ALIVE, "Async Event Request": Role.WAITS}
_UNSUPPORTED = ("Invalid Opcode", "Invalid Field", "Invalid Namespace or Format", "Invalid Log Page")
# Hosts take locks by Compare, and a target ends an Async Event as it shuts down.
_ROUTINE = ("Success", "Compare Failure")
_ENDS_WAIT = ("Abort Requested", "Aborted by SQ Deletion")
# A Fabrics command's type is above its opcode.
_TYPE_SHIFT = 8


class _Queue(IntEnum):
    """The evidence of which queue a connection is, the weakest first. Queue n is `IO + n`.

    An SQID of 0 proves nothing, since a target may leave that field empty.
    """

    MAY_BE_ADMIN, MAY_BE_IO, ADMIN, IO = range(4)


def _judge_opcode(opcode: int) -> int:
    is_admin, is_io = opcode in nvme.ADMIN_COMMANDS, opcode in nvme.IO_COMMANDS
    return _Queue.MAY_BE_IO if is_admin and is_io else _Queue.ADMIN if is_admin else _Queue.IO if is_io else NONE


_QUEUE_BY_OPCODE = np.array(list(map(_judge_opcode, range(1 << _TYPE_SHIFT))))


def _rank(numbers: Ints, if_zero: _Queue) -> Ints:
    return np.where(numbers > 0, numbers + _Queue.IO.value, if_zero.value)


def read(fields: Fields) -> Reading:
    if "nvme_cqe" in fields:
        result, queue = (
            fields.get("nvme_cqe.status_field") >> 1,
            _rank(fields.get("nvme_cqe.sqid"), _Queue.MAY_BE_ADMIN),
        )
        return Reading(
            {"kind": Kind.COMPLETION, "tag": fields.get("nvme_cqe.cid"), "result": result, "queue_id": queue}
        )
    if "nvme_cmd" not in fields:
        return Reading(
            {},
            refusals=[
                nvme.explain_reject_status(each)
                for own in fields.list_all("nvme_cm_rej.status")
                for each in own.tolist()
            ],
        )
    opcode, unit = fields.get("nvme_cmd.opcode"), fields.get("nvme_namespace.nsid")
    queue = _QUEUE_BY_OPCODE[opcode]
    if "nvme_connect" in fields:
        queue = _rank(fields.get("nvme_connect.qid"), _Queue.ADMIN)
    elif "nvme_property" in fields:
        queue = np.full_like(queue, _Queue.ADMIN)
    elif "nvme_rw" not in fields:
        # The opcodes that both kinds of queue have say little, unless they come with a range of blocks.
        queue[queue == _Queue.MAY_BE_IO] = _Queue.MAY_BE_ADMIN
    size = fields.get("nvme_keyed_sgl.length", "nvme_sgl.length")
    columns: dict[str, Ints | int] = {
        "kind": Kind.COMMAND,
        "tag": fields.get("nvme_cmd.cid"),
        "operation": opcode | fields.get("nvme_fabrics.type") + 1 << _TYPE_SHIFT,
        "unit": unit,
        "offset": fields.get("nvme_rw.slba"),
        "size": size,
        "inline": 0 if "nvme_keyed_sgl" in fields else size,
        "lacks_buffers": "nvme_keyed_sgl" not in fields and "nvme_sgl" not in fields,
        # A queue has one entry more than can be used.
        "credits": fields.get("nvme_connect.sq_size"),
        "queue_id": queue,
    }
    return Reading(columns, fields.list_buffers("nvme_keyed_sgl"))


def find_queue(evidence: int) -> int | None:
    """Return the number of a connection's queue from its greatest `queue_id`, if that gives it."""
    is_admin = evidence in (_Queue.MAY_BE_ADMIN, _Queue.ADMIN)
    return 0 if is_admin else evidence - _Queue.IO if evidence > _Queue.IO else None


def describe_operation(code: int, evidence: int) -> Operation:
    (above, opcode), is_admin = divmod(code, 1 << _TYPE_SHIFT), find_queue(evidence) == 0
    name = nvme.name_command(opcode, is_admin=is_admin, fabrics_type=above - 1)
    return Operation(name, Protocol.NVME, _ROLES.get(name, Role.PROBES if is_admin else Role.ORDINARY))


def describe_result(operation: Operation, code: int) -> Result:
    is_fabrics = operation.name.upper().replace(" ", "_") in FabricsType.__members__
    opcode = None if operation.role == Role.UNKNOWN else FABRICS if is_fabrics else 0
    name = nvme.name_status(NVMeCompletion(status_field=code << 1).status, opcode)
    is_routine = operation.role in (Role.PROBES, Role.UNKNOWN) and name in _UNSUPPORTED
    is_routine |= operation.role in (Role.WAITS, Role.UNKNOWN) and name in _ENDS_WAIT
    return Result(name, not is_routine and name not in _ROUTINE)
