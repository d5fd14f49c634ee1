"""What is kept of each packet to sort it into a flow, and to check its per-run values."""

from typing import Literal, get_args

import numpy as np

from ibwire.analysis.arrays import mix
from ibwire.analysis.diff.addressing import hash_addressing
from ibwire.analysis.diff.packets import ABSENT, PacketColumns, read_or_absent
from ibwire.headers import Opcode, Service
from ibwire.headers.operations import OPERATIONS, find_service
from ibwire.table.columns import Array
from ibwire.table.table import get_integers, has_field

Role = Literal["request", "response", "datagram", "cnp", "management", "other"]

ROLES: tuple[Role, ...] = get_args(Role)
KEYED_HEADERS = ("reth", "atomiceth", "ieth")
_RESPONSE, _DATAGRAM, _MANAGEMENT, _OTHER = map(ROLES.index, ("response", "datagram", "management", "other"))
_IS_LATER_READ_RESPONSE = np.isin(
    np.arange(256), [opcode for opcode in Opcode if opcode.name.endswith(("RESPONSE_MIDDLE", "RESPONSE_LAST"))]
)


def read_flow_columns(packets: PacketColumns) -> dict[str, Array]:
    """Return these columns, in which a missing number is `ABSENT`:

    - `role`: an index into `ROLES`. `addressing`: a hash of that and the packet's `Addressing`.
    - `is_handshake`: it is a CM REQ or REP.
    - `psn`, `msn`. `repeats_psn`: it is a response with the PSN of a request packet.
    - `has_low_msn`: the capture may hold every message that its MSN counts.
    - `keyed_header`: an index into `KEYED_HEADERS`. `r_key`, `va`: that header's fields, or 0.
    """
    table = packets.table
    opcode = get_integers(table, "bth.opcode")
    roles = np.full(256, _OTHER, np.int8)
    for each in np.flatnonzero(np.bincount(opcode)).tolist():
        roles[each] = ROLES.index(_classify_opcode(each))
    role = np.where(has_field(table, "bth"), roles[opcode], _OTHER)
    role[(role == _DATAGRAM) & (get_integers(table, "bth.dest_qp") <= 1)] = _MANAGEMENT
    msn = np.where(role == _RESPONSE, read_or_absent(table, "aeth.msn"), ABSENT)
    # QP0 and QP1 serve every program on a host, so their PSNs say nothing about this one.
    psn = np.where((role == _MANAGEMENT) | (role == _OTHER), ABSENT, get_integers(table, "bth.psn"))
    keyed_header, r_key, va = (np.zeros(len(table), kind) for kind in (np.int8, np.uint32, np.uint64))
    keyed_header[:] = ABSENT
    for number, name in reversed(list(enumerate(KEYED_HEADERS))):
        if len(rows := np.flatnonzero(has_field(table, name))):
            keyed_header[rows], r_key[rows] = number, get_integers(table, f"{name}.r_key")[rows]
            va[rows] = 0 if name == "ieth" else get_integers(table, f"{name}.va")[rows]
    return {
        "role": role,
        "addressing": mix(hash_addressing(packets), role),
        "is_handshake": (role == _MANAGEMENT) & (has_field(table, "cm_req") | has_field(table, "cm_rep")),
        "psn": psn.astype(np.int32),
        "msn": msn.astype(np.int32),
        "repeats_psn": (role == _RESPONSE) & ~_IS_LATER_READ_RESPONSE[opcode],
        "has_low_msn": msn <= table.batch.first_number + table.rows,
        "keyed_header": keyed_header,
        "r_key": r_key,
        "va": va,
    }


def _classify_opcode(opcode: int) -> Role:
    service = find_service(opcode)
    if service == Service.UD:
        return "datagram"
    if service == Service.CNP:
        return "cnp"
    return "response" if opcode in OPERATIONS and OPERATIONS[opcode].response else "request"
