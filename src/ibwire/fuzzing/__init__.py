"""Generators of test packets: well formed, or wrong in one named way.

The strategies need hypothesis, from the `fuzz` extra. `ibwire fuzz` does not.
"""

from typing import TYPE_CHECKING, Any

from ibwire.fuzzing.cases import Case

if TYPE_CHECKING:
    from ibwire.fuzzing.strategies import (
        any_headers,
        conversations,
        flow_control_packets,
        management_packets,
        mutated_conversations,
        mutated_packets,
        rdma_packets,
        valid_headers,
    )

__all__ = [
    "Case",
    "any_headers",
    "conversations",
    "flow_control_packets",
    "management_packets",
    "mutated_conversations",
    "mutated_packets",
    "rdma_packets",
    "valid_headers",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'ibwire.fuzzing' has no attribute {name!r}")
        from ibwire.fuzzing import strategies

        return getattr(strategies, name)
