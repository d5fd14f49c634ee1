"""The rules for a responder. Each sends packets, and the bench checks the responses, memory and completions."""

from importlib import import_module

from ibwire.conformance.rules.common import RULES

__all__ = ["RULES"]

# A module adds its rules as it is imported, so they run in this order.
for _topic in ("operations", "sequence", "refusals", "widths"):
    import_module(f"{__name__}.{_topic}")
