"""The calls and replies of NFS over RPC-over-RDMA."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from itertools import accumulate

import numpy as np

from ibwire.analysis.arrays import NONE
from ibwire.analysis.storage.capsules import STATUS_BITS, Fields, Kind, Operation, Protocol, Reading, Result, Role
from ibwire.codec.spec import BitRange, PlacedHeader
from ibwire.headers.storage import nfs, nfs_codes, rpc
from ibwire.headers.storage.common import name_code
from ibwire.headers.storage.nfs_codes import OPERATIONS, PROCEDURES
from ibwire.table.columns import Ints
from ibwire.table.frame_bytes import FrameBytes
from ibwire.table.kinds import Kind as FrameKind
from ibwire.table.kinds import ends_in_reth

# A COMPOUND is named after its first operation that does more than prepare for another, or fetch attributes for it.
_PREPARING = [
    OPERATIONS[each] for each in ("SEQUENCE", "PUTFH", "PUTROOTFH", "PUTPUBFH", "SAVEFH", "RESTOREFH", "GETFH")
]
_MOVING = ("READ", "WRITE", "COMMIT", "READ_PLUS")
# What applications cause all day, and what clients retry or work round of their own accord.
_ROUTINE = """OK NOENT EXIST NOTEMPTY NOTDIR ISDIR XDEV NAMETOOLONG NOXATTR NOTSUPP ATTRNOTSUPP SAME NOT_SAME DENIED
    SHARE_DENIED SYMLINK DELAY GRACE WRONGSEC MOVED MINOR_VERS_MISMATCH OLD_STATEID COMPLETE_ALREADY LAYOUTTRYLATER
    LAYOUTUNAVAILABLE NOMATCHING_LAYOUT""".split()  # noqa: SIM905
# These too, but for moving data.
_REFUSING = ("PERM", "ACCESS", "PROG_UNAVAIL", "PROG_MISMATCH")
# An operation's code is its program, its version and its procedure; or for NFSv4, `_IS_V4` and its opcode.
_IS_V4, _CODE_BASE = 1 << 62, 1 << 12

_BODY = [each._spec for each in (rpc.RPC, rpc.RPCReply, rpc.RPCVerifier, rpc.RPCAccepted, nfs.NFSReply)]


class _Layer(IntEnum):
    """Whose status a result is. It is above the status."""

    NFS, ACCEPTED, DENIED, TRANSPORT = range(4)


def read(fields: Fields) -> Reading:
    if "rpcordma" not in fields:
        return Reading({})
    has_lists = "rpcordma_no_reply" in fields or "rpcordma_reply_chunk" in fields
    # With NOMSG, a call is in a read chunk and a reply in the reply chunk.
    is_nomsg = fields.get("rpcordma.type") == rpc.RPCOverRDMAType.NOMSG
    is_call = (fields.get("rpc.type") == rpc.CALL) | ("rpcordma_read" in fields)
    is_reply = (fields.get("rpc.type") == rpc.REPLY) | (is_nomsg & has_lists) | ("rpcordma_error" in fields)
    operation = _read_operation(fields)
    size = fields.get("nfs3_range.count", "nfs4_data.length", "nfs4_data_length.length", "nfs4_range.count")
    is_commit = (operation == _pack_operation(rpc.NFS_PROGRAM, 3, PROCEDURES["COMMIT"])) | (
        operation == _IS_V4 | OPERATIONS["COMMIT"]
    )
    size = np.where(is_commit, NONE, size)
    columns: dict[str, Ints | int] = {
        "kind": np.select([is_call, is_reply], [Kind.COMMAND, Kind.COMPLETION], NONE),
        "tag": fields.get("rpcordma.xid"),
        "operation": operation,
        "offset": fields.get("nfs3_range.offset", "nfs4_write.offset", "nfs4_range.offset"),
        "size": size,
        "inline": np.minimum(size, 0) if "rpcordma_read" in fields or "rpcordma_write" in fields else size,
        "lacks_buffers": not has_lists or ("rpcordma_reply_chunk" in fields and "rpcordma_reply" not in fields),
        "result": _read_result(fields),
        "credits": np.where(is_call, NONE, fields.get("rpcordma.credits")),
    }
    return Reading(columns, fields.list_buffers("rpcordma_read", "rpcordma_write", "rpcordma_reply"))


def _pack_operation(program: Ints | int, version: Ints | int, procedure: Ints | int) -> Ints:
    result: Ints = (program * _CODE_BASE + np.minimum(version, _CODE_BASE - 1)) * _CODE_BASE + np.minimum(
        procedure, _CODE_BASE - 1
    )
    return result


def _read_operation(fields: Fields) -> Ints:
    if "rpc_call" not in fields:
        return fields.get()
    procedure = _pack_operation(
        *(fields.get(f"rpc_call.{name}") for name in ("program", "program_version", "procedure"))
    )
    if not (steps := fields.list_all("nfs4_op.opcode")):
        return procedure
    weights = np.select([np.isin(steps, _PREPARING), np.equal(steps, OPERATIONS["GETATTR"])], [0, 1], 2)
    is_known = (weights.max(axis=0) == 2) | (fields.get("nfs4_call.count") == len(steps))
    return np.where(
        is_known, _IS_V4 | np.take_along_axis(np.array(steps), weights.argmax(axis=0)[None], 0)[0], procedure
    )


def _read_result(fields: Fields) -> Ints:
    for layer, name in ((_Layer.TRANSPORT, "rpcordma_error.code"), (_Layer.DENIED, "rpc_denied.state")):
        for code in fields.list_all(name):
            return layer << STATUS_BITS | code
    state = fields.get("rpc_accepted.state")
    # The reply to NULL has no status.
    status = np.where(fields.ends_with("rpc_accepted"), 0, fields.get("nfs_reply.status", "nfs4_reply.status"))
    return np.select([state == NONE, state > 0], [NONE, _Layer.ACCEPTED << STATUS_BITS | state], status)


@cache
def place_body(start: int) -> list[PlacedHeader]:
    """Return the headers of a reply with no verifier, as it would start a WRITE's payload."""
    starts = accumulate((each.size for each in _BODY), initial=start)
    return [
        PlacedHeader(spec, at, (0, 0) * (spec is rpc.RPCVerifier._spec))
        for spec, at in zip(_BODY, starts, strict=False)
    ]


def locate_body_type(kind: FrameKind) -> BitRange | None:
    """Return where a WRITE has RPC's message type, if it carries a reply. Nearly all other traffic fails on this."""
    message = place_body(kind.stack.size)[0]
    return message.bits(message.spec.fields["type"]) if ends_in_reth(kind) else None


def find_bodies(frames: FrameBytes, headers: Sequence[PlacedHeader]) -> Ints:
    """Return the replies that start as an accepted one does. Only the XID of the call with that buffer confirms it."""
    (_, reply, verifier, *_), at = headers, np.arange(len(frames))
    for header, name in ((reply, "denied"), (verifier, "flavor"), (verifier, "length")):
        at = at[frames.take(at).read(header.bits(header.spec.fields[name])) == 0] if len(at) else at
    return at


def read_body(fields: Fields) -> Reading:
    return Reading({"kind": Kind.BODY, "tag": fields.get("rpc.xid"), "result": _read_result(fields)})


def describe_operation(code: int) -> Operation:
    above, procedure = divmod(code, _CODE_BASE)
    name = (
        nfs_codes.name_operation(code ^ _IS_V4)
        if code & _IS_V4
        else nfs_codes.name_procedure(*divmod(above, _CODE_BASE), procedure)
    )
    return Operation(name, Protocol.NFS, Role.ORDINARY if name in _MOVING else Role.PROBES)


def describe_result(operation: Operation, code: int) -> Result:
    layer, status = divmod(code, 1 << STATUS_BITS)
    names = {
        _Layer.ACCEPTED: rpc.AcceptState,
        _Layer.DENIED: rpc.RejectState,
        _Layer.TRANSPORT: rpc.RPCOverRDMAErrorCode,
    }
    name = name_code(names[_Layer(layer)], status, "RPC error") if layer else nfs_codes.name_status(status)
    return Result(name, name not in _ROUTINE and (name not in _REFUSING or operation.role == Role.ORDINARY))
