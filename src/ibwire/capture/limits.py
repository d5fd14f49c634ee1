"""Limits on the sizes and counts in a capture file. docs/reference/limits.md lists them for users."""

from typing import NamedTuple

MAX_RECORD_SIZE = 1 << 20  # twice the largest packet that Linux builds, with BIG TCP
MAX_BLOCK_SIZE = 16 << 20
MAX_INTERFACES = 1 << 16
MAX_METADATA_SIZE = 16 << 20
MAX_FOUND_PORTS = 64  # RoCE ports besides 4791 that are detected in one file
PORT_LOOKAHEAD_FRAMES = 256  # read ahead for a good ICRC, when a packet to another UDP port has none
MAX_RECOGNIZED = 1 << 17  # QPs whose storage protocol is remembered
RECOGNITION_MESSAGES = 32  # of one QP, among which its protocol must show
RECOGNITION_FRAMES = 1_000_000  # read ahead for the message that confirms an earlier one
MAX_COMPRESSION_LAYERS = 4
MAX_DECOMPRESSION_WINDOW = 256 << 20  # `xz -9` needs 65 MiB, `zstd --ultra -22` 128 MiB
MAX_WRITTEN_PACKET_SIZE = 256 << 10  # Wireshark and tcpdump refuse a file with a larger one

# Of live capture. Only tcpdump can count its drops while it runs, so it comes first.
SNIFFERS = ("tcpdump", "dumpcap")
DEFAULT_BUFFER_MIB = 128


class BatchLimits(NamedTuple):
    """The sizes that decide where a capture is cut into batches."""

    buffer_size: int = 8 << 20
    max_frames: int = 32 << 10
    # A run of fewer pcapng blocks is quicker to parse one by one than to set up a batch for.
    min_run: int = 1024


BATCH_LIMITS = BatchLimits()
