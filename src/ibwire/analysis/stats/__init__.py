"""`stats`: rates, marks, CNPs, pauses and resends, by host, pair, connection, DSCP or UDP port.

It is a second pass. `frames` reduces each table to a few columns, `hosts` numbers its addresses, `totals` adds the
columns up by interval, and `pauses` times the pause frames. `tshark` has the tables of `dissect -z`.
"""

from typing import Literal

By = Literal["host", "pair", "connection", "dscp", "udp-port", "total"]


def list_fields(by: str) -> list[str]:
    """Return the analysis fields that it reads."""
    return ["rdma.retransmission", *["rdma.connection"] * (by == "connection")]
