"""The sizes that bound the memory of `analyze`."""

from typing import NamedTuple

from ibwire.transport import engine


class Limits(NamedTuple):
    """How much `analyze` holds or works on at once. Tests pass small values, to reach what large captures reach."""

    tracker: engine.Limits = engine.Limits()
    # Past so many bursts, and six for each flow, those that are close together are kept as one.
    bursts: int = 1 << 18
    # Of storage, so many messages or I/Os are worked on at once, and four times as many may await their completion.
    storage_rows: int = 1 << 16
    # With several taps, in packets: how many are sorted into buckets at once, are held in memory, and are loaded
    # together. More than `undivided` between two hosts are divided by connection.
    sorted_at_once: int = 1 << 16
    in_memory: int = 1 << 19
    loaded_together: int = 1 << 18
    undivided: int = 1 << 20
    # Credit is worked out for this many packets at a time, looking ahead so far, whatever the size of a batch.
    credit_step: int = 1 << 16
    credit_lookahead: int = 1 << 14
    # How many are followed. The finding link.too_many reports a capture that has more.
    lanes: int = 1024
    pause_queues: int = 4096
    dcbx_senders: int = 4096


DEFAULT_LIMITS = Limits()
