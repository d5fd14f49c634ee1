"""Bytes to packets and back. No I/O."""

import ibwire.headers  # noqa: F401  # fills the registry
