"""Recognises iWARP, which is not decoded, so that a report can say what it passed over."""

import numpy as np

from ibwire.headers import TCP
from ibwire.table.columns import Array
from ibwire.table.groups import Group

# RFC 5044, 7.1: how the request and the reply that open a connection begin.
_MPA_KEY = np.frombuffer(b"MPA ID Re", np.uint8)
_LENGTH_SIZE, _CRC_SIZE = 2, 4


def find_iwarp(group: Group) -> Array:
    """Return the batch rows of the TCP segments that are an MPA request or reply, or exactly one FPDU."""
    frames, stack = group.frames, group.stack
    if group.blocked or not stack.placed or stack.placed[-1].spec.cls is not TCP:
        return frames.rows[:0]
    start = frames.octets(stack.size, stack.size + len(_MPA_KEY))
    length, captured = group.extents.each(lambda each: each.payload_end) - stack.size, frames.sizes - stack.size
    is_setup = (start == _MPA_KEY).all(axis=1) & (np.minimum(length, captured) >= len(_MPA_KEY))
    high, low, ddp, rdmap = start[:, :4].astype(np.int64).T
    padded = (high << 8 | low) + _LENGTH_SIZE + 3 & ~3
    # DDP (RFC 5041) and RDMAP (RFC 5040) are both at version 1, with their reserved bits clear.
    is_fpdu = (padded + _CRC_SIZE == length) & (ddp & 0x3F == 0x01) & (rdmap & 0xF0 == 0x40) & (captured >= 4)
    rows: Array = frames.rows[is_setup | is_fpdu]
    return rows
