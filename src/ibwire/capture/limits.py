"""How much a capture may ask for. docs/limits.md states each of these."""

MAX_RECORD_SIZE = 1 << 20  # twice the largest packet that Linux builds, with BIG TCP
MAX_BLOCK_SIZE = 16 << 20
MAX_INTERFACES = 1 << 16
MAX_METADATA_SIZE = 16 << 20
MAX_FOUND_PORTS = 64  # UDP ports besides 4791 on which one file is found to have RoCE
MAX_COMPRESSION_LAYERS = 4
MAX_DECOMPRESSION_WINDOW = 256 << 20  # `xz -9` needs 65 MiB, `zstd --ultra -22` 128 MiB
MAX_WRITTEN_PACKET_SIZE = 256 << 10  # Wireshark and tcpdump refuse a file with a larger one
