"""The packet dissector and wire-format codec for InfiniBand and RoCE."""
