"""The sizes that bound the memory of `analyze`."""

from typing import NamedTuple


class Limits(NamedTuple):
    """How much `analyze` holds or works on at once. Tests pass small values, to reach what large captures reach."""

    # In packets: how many are sorted into buckets at once, are held in memory, and are loaded together.
    sorted_at_once: int = 1 << 16
    in_memory: int = 1 << 19
    loaded_together: int = 1 << 18
    # Whole connections are examined together up to about this many packets, whose arrays then stay in the cache.
    examined_together: int = 1 << 17
    # More packets than this between two hosts are divided by connection, by pairing a sample of them. The sample
    # aims at `division_sample` packets from the flows' starts, and as many from after jumps of the PSN.
    undivided: int = 1 << 21
    division_sample: int = 1 << 19
    # Credit is worked out for this many packets at a time, looking ahead so far, whatever the size of a batch.
    credit_step: int = 1 << 16
    credit_lookahead: int = 1 << 14
    # How many are followed. The finding link.too_many reports a capture that has more.
    lanes: int = 1024
    pause_queues: int = 4096
    dcbx_senders: int = 4096


DEFAULT_LIMITS = Limits()
