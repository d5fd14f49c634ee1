"""Mixed traffic whose connections come and go: `python benchmarks/churn.py PACKETS` writes a pcap to standard output.

One round of `traffic.mixed` is repeated, later each time and with other QP numbers, which is quick enough for a pipe.
So 2,000 connections stop wherever they are, and as many begin.
"""

import sys
from itertools import islice
from zlib import crc32

import numpy as np
import traffic

ROUND = 500_000
_RECORD_SIZE, _ICRC_SIZE = 16, 4
# From the start of an untagged frame to the first byte of its destination QP, which `mixed` leaves 0.
_QP_OFFSET = 14 + 20 + 8 + 5


def write(packets: int) -> None:
    frames = [frame for _, frame in islice(traffic.mixed(), min(ROUND, packets))]
    sizes = np.array(list(map(len, frames)))
    ends = np.cumsum(sizes + _RECORD_SIZE)
    data = np.frombuffer(
        bytearray().join(traffic.RECORD.pack(0, 0, len(each), len(each)) + each for each in frames), "u1"
    )
    qps = ends - sizes + _QP_OFFSET + 4 * (data[ends - sizes + 12] == 0x81)
    stamps, icrcs = (ends - sizes - _RECORD_SIZE)[:, None] + np.arange(8), ends[:, None] + np.arange(-_ICRC_SIZE, 0)
    rests, which = np.unique(ends - _ICRC_SIZE - qps - 1, return_inverse=True)
    sys.stdout.buffer.write(traffic.FILE_HEADER)
    for number, done in enumerate(range(0, packets, ROUND)):
        # A CRC is linear: a changed byte changes it by an amount that depends only on how many bytes follow.
        change = (number ^ max(number - 1, 0)) % 256
        changes = [crc32(bytes([change]) + bytes(rest)) ^ crc32(bytes(1 + rest)) for rest in rests.tolist()]
        data[qps] ^= change
        data[icrcs] ^= np.array(changes, "<u4")[which, None].view("u1")
        times = traffic.START_NS + traffic.GAP_NS * (done + np.arange(len(frames)))
        data[stamps] = np.stack(np.divmod(times, 10**9), axis=1).astype("<u4").view("u1")
        sys.stdout.buffer.write(data[: ends[min(packets - done, ROUND) - 1]])


if __name__ == "__main__":
    write(int(sys.argv[1]))
