"""The capsules of NVMe over Fabrics."""

import numpy as np

from ibwire.analysis.arrays import NONE, map_distinct
from ibwire.analysis.storage.capsules import UNNAMED, Fields, Kind, Operation, Protocol, Reading, Result, Role
from ibwire.headers.storage import nvme_codes
from ibwire.headers.storage.nvme import NVMeCompletion
from ibwire.headers.storage.nvme_codes import ADMIN_COMMANDS, FABRICS, IO_COMMANDS, FabricsType, Queue
from ibwire.table.columns import Ints

_ROLES = {"Connect": Role.CONNECTS, "Keep Alive": Role.KEEPS_ALIVE, "Async Event Request": Role.WAITS}
_UNSUPPORTED = ("Invalid Opcode", "Invalid Field", "Invalid Namespace or Format", "Invalid Log Page")
# Hosts take locks by Compare, and a target ends an Async Event as it shuts down.
_ROUTINE = ("Success", "Compare Failure")
_ENDS_WAIT = ("Abort Requested", "Aborted by SQ Deletion")
# A Fabrics command's type is above its opcode.
_TYPE_SHIFT = 8
# What a capsule shows of its queue. The greatest holds, and I/O queue n is `_IO + n`.
_ADMIN, _IO = 0, 1
_EVIDENCE = {None: NONE, Queue.ADMIN: _ADMIN, Queue.IO: _IO}


def _read_queue(fields: Fields) -> Ints | int:
    """Return what a command shows of its queue."""
    if "nvme_connect" in fields:
        qid = fields.get("nvme_connect.qid")
        return np.where(qid > 0, _IO + qid, _ADMIN)
    if "nvme_property" in fields:
        return _ADMIN
    if "nvme_rw" in fields or "nvme_io_dwords" in fields:
        return _IO
    opcode = fields.get("nvme_cmd.opcode")
    if "nvme_dwords" in fields:
        return np.where(np.isin(opcode, [*ADMIN_COMMANDS, *IO_COMMANDS]), _ADMIN, NONE)
    nsid = fields.get("nvme_namespace.nsid")
    queues, which = map_distinct(nvme_codes.infer_queue, opcode, *[nsid] * ("nvme_namespace" in fields))
    result: Ints = np.array([_EVIDENCE[each] for each in queues])[which]
    return result


def read(fields: Fields) -> Reading:
    if "nvme_cqe" in fields:
        tag, status_field, sqid = (fields.get(f"nvme_cqe.{name}") for name in ("cid", "status_field", "sqid"))
        # An SQID of 0 proves nothing, since a target may leave that field empty.
        queue = np.where(sqid > 0, _IO + sqid, NONE)
        return Reading({"kind": Kind.COMPLETION, "tag": tag, "result": status_field >> 1, "queue_id": queue})
    if "nvme_cmd" not in fields:
        return Reading({}, refusals=fields.explain("nvme_cm_rej.status"))
    size = fields.get("nvme_keyed_sgl.length", "nvme_sgl.length")
    columns: dict[str, Ints | int] = {
        "kind": Kind.COMMAND,
        "tag": fields.get("nvme_cmd.cid"),
        "operation": fields.get("nvme_cmd.opcode") | fields.get("nvme_fabrics.type") + 1 << _TYPE_SHIFT,
        "unit": fields.get("nvme_namespace.nsid"),
        "offset": fields.get("nvme_rw.slba"),
        "size": size,
        "inline": 0 if "nvme_keyed_sgl" in fields else size,
        "lacks_buffers": "nvme_keyed_sgl" not in fields and "nvme_sgl" not in fields,
        # A queue has one entry more than can be used.
        "credits": fields.get("nvme_connect.sq_size"),
        "queue_id": _read_queue(fields),
    }
    return Reading(columns, fields.list_buffers("nvme_keyed_sgl"))


def get_queue_number(evidence: int) -> int | None:
    """Return the number of a connection's queue from its greatest `queue_id`, if that gives it."""
    return 0 if evidence == _ADMIN else evidence - _IO if evidence > _IO else None


def describe_operation(code: int, evidence: int) -> Operation:
    above, opcode = divmod(code, 1 << _TYPE_SHIFT)
    queue = None if evidence == NONE else Queue.ADMIN if evidence == _ADMIN else Queue.IO
    name = nvme_codes.name_fabrics_command(above - 1) if opcode == FABRICS else nvme_codes.name_command(opcode, queue)
    role = Role.PROBES if queue == Queue.ADMIN else Role.ORDINARY if queue or opcode == FABRICS else Role.UNKNOWN
    # One that may be an Async Event Request may rightly never complete.
    return Operation(name, Protocol.NVME, _ROLES.get(name.partition(" or ")[0], role))


def describe_result(operation: Operation, code: int) -> Result:
    is_fabrics = operation.name.upper().replace(" ", "_") in FabricsType.__members__
    status = NVMeCompletion(status_field=code << 1).status
    name = nvme_codes.name_status(status, is_fabrics=None if operation.name == UNNAMED else is_fabrics)
    is_routine = operation.role in (Role.PROBES, Role.UNKNOWN) and name in _UNSUPPORTED
    is_routine |= operation.role in (Role.WAITS, Role.UNKNOWN) and name in _ENDS_WAIT
    return Result(name, not is_routine and name not in _ROUTINE)
