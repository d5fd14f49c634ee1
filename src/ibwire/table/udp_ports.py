"""Recognises RoCE v2 on other UDP ports in a whole table. See `codec.udp_ports`."""

import numpy as np

from ibwire.headers.crcs import ICRC
from ibwire.headers.udp_ports import add_bth, looks_like_bth
from ibwire.table.checksums import compute_crcs, declared_ends, read_crcs
from ibwire.table.columns import Array
from ibwire.table.groups import Group
from ibwire.table.table import Table


def prove_roce_ports(table: Table) -> set[int]:
    """Return the destination ports of the undecoded UDP datagrams that end in a good ICRC."""
    ports: set[int] = set()
    for group in table.groups:
        if group.blocked or not (stack := add_bth(group.stack)):
            continue
        frames = group.frames
        at = declared_ends(frames, stack.bounds[-1]) - ICRC.size
        if len(rows := np.flatnonzero((stack.size <= at) & (at + ICRC.size <= frames.sizes))):
            starts, stops = frames.starts[rows], (frames.starts + at)[rows]
            expected = compute_crcs(frames.batch, stack.crcs[ICRC.name], starts, stops)
            proofs = rows[read_crcs(frames.batch, ICRC, stops) == expected]
            ports.update(np.unique(frames.read(stack.bits("udp.dst_port"))[proofs]).tolist())
    return ports


def find_possible_roce(group: Group) -> Array:
    """Return the batch rows of the undecoded UDP datagrams that start like a BTH."""
    frames, stack = group.frames, add_bth(group.stack)
    if group.blocked or not stack:
        return frames.rows[:0]
    rows: Array = frames.rows[(stack.size <= frames.sizes) & looks_like_bth(stack, frames.read)]
    return rows
