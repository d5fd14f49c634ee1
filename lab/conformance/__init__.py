"""The conformance suite and the reference endpoint, against Soft-RoCE."""
