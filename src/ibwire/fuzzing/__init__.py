"""Packets for testing, drawn from the registry. Needs the `fuzz` extra."""

from ibwire.fuzzing.strategies import any_headers, rdma_packets, valid_headers

__all__ = ["any_headers", "rdma_packets", "valid_headers"]
