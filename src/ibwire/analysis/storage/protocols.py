"""Takes the capsules of any storage protocol from a table, and names their operations and results."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ibwire.analysis.arrays import NONE, Columns, take_rows
from ibwire.analysis.storage import nfs, nvme, scsi
from ibwire.analysis.storage.capsules import (
    BUFFER_COLUMNS,
    CAPSULE_COLUMNS,
    UNNAMED,
    Capsules,
    Fields,
    Kind,
    Operation,
    Protocol,
    Reading,
    Refusal,
    Result,
    Role,
)
from ibwire.analysis.storage.spool import sort_rows
from ibwire.headers.storage.rpc import REPLY
from ibwire.table.columns import Ints, Records
from ibwire.table.frame_bytes import FrameBytes
from ibwire.table.groups import FrameGroup
from ibwire.table.table import Table

TITLES = {Protocol.NVME: "NVMe", Protocol.NFS: "NFS", Protocol.ISER: "iSER", Protocol.SRP: "SRP"}
_READERS = {
    Protocol.NVME: nvme.read,
    Protocol.NFS: nfs.read,
    Protocol.ISER: scsi.read_iser,
    Protocol.SRP: scsi.read_srp,
}


def extract_capsules(table: Table, records: Records) -> Capsules | None:
    """Return what the storage headers of a table say, if it has any. Any thread may call it."""
    capsules, buffers, refusals = list[Columns](), list[Columns](), list[Refusal]()
    for protocol, packets, reading in _read_groups(table):
        frames = table.batch.first_number + packets.rows
        columns: dict[str, Ints | int] = {"frame": frames, "protocol": protocol, **reading.columns}
        own = {name: np.broadcast_to(columns.get(name, NONE), len(frames)) for name in CAPSULE_COLUMNS}
        capsules.append(own if (is_read := own["kind"] != NONE).all() else take_rows(own, np.flatnonzero(is_read)))
        for each in reading.buffers:
            offered = np.flatnonzero((own["kind"] == Kind.COMMAND) & (each[-1] > 0))
            buffers.append(take_rows(dict(zip(BUFFER_COLUMNS, (frames, *each), strict=True)), offered))
        for at, reason in enumerate(reading.refusals):
            record = records[records["frame"].searchsorted(frames[at])]
            refusal = Refusal(int(frames[at]), protocol, reason, int(record["dst"]), int(record["src"]))
            refusals += [refusal] * bool(reason)
    return (
        Capsules(sort_rows(CAPSULE_COLUMNS, capsules), sort_rows(BUFFER_COLUMNS, buffers), sorted(refusals))
        if capsules
        else None
    )


def _read_groups(table: Table) -> Iterator[tuple[Protocol, FrameBytes, Reading]]:
    for group in (each for each in table.groups if each.stack.placed):
        headers = group.stack.upper_headers
        if name := next((each.spec.protocol for each in headers if each.spec.protocol), None):
            protocol = Protocol[name.upper()]
            yield protocol, group.frames, _READERS[protocol](Fields(group.frames, headers, partial(_find_ends, group)))
    if len(table) and len(rows := np.flatnonzero(table.dissections.read(nfs.locate_body_type) == REPLY)):
        for group in table.dissections.take(rows).groups:
            yield from _read_bodies(group)


def _read_bodies(group: FrameGroup) -> Iterator[tuple[Protocol, FrameBytes, Reading]]:
    headers = nfs.place_body(group.stack.size)
    if len(at := nfs.find_bodies(group.frames, headers)):
        ends = _find_ends(group)[at]
        is_whole = (ends >= headers[-2].stop) & (np.minimum(ends, headers[-1].stop) <= group.frames.sizes[at])
        if is_whole.any():
            frames = group.frames.take(at[is_whole])
            yield Protocol.NFS, frames, nfs.read_body(Fields(frames, headers, lambda: ends[is_whole]))


def _find_ends(group: FrameGroup) -> Ints:
    return group.extents.payload_end


def describe_operation(number: int, code: int, queue_id: int) -> Operation:
    """Return what a capsule's `protocol` and `operation` stand for, on a connection with this greatest `queue_id`."""
    match protocol := Protocol(number):
        case _ if code == NONE:
            return Operation(UNNAMED, protocol, Role.UNKNOWN)
        case Protocol.NVME:
            return nvme.describe_operation(code, queue_id)
        case Protocol.NFS:
            return nfs.describe_operation(code)
    return scsi.describe_operation(protocol, code)


def describe_result(operation: Operation, code: int) -> Result:
    """Return the name of a capsule's `result`, and whether that is neither success nor routine."""
    if code == NONE:
        return Result("unknown", None)
    by_protocol = {Protocol.NVME: nvme.describe_result, Protocol.NFS: nfs.describe_result}
    describe = by_protocol.get(operation.protocol, scsi.describe_result)
    result = describe(operation, code)
    # What is routine for a probe is a failure for a read.
    if operation.role == Role.UNKNOWN and not result.is_failure:
        return result._replace(is_failure=None) if describe(operation._replace(role=Role.ORDINARY), code)[1] else result
    return result
