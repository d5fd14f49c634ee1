"""Packet-level models of flow control, congestion control and a gateway, which write the capture that a tap would.

From the bottom up: `simulation` (clock), `network` (links and switches), `flow_control`, `packets` and `rc` (RDMA
hosts), `dcqcn` and `crp` (congestion control), and `scenarios`, which connects them. Times are integer picoseconds
unless a name ends in `_ns`, sizes are bytes, and rates are bits per second.

Only the `simulate` command and the `headers` plugin are public.
"""
