"""A conformance suite for an RC responder. It runs under pytest, or alone."""

from ibwire.conformance.bench import Device
from ibwire.conformance.rules import RULES
from ibwire.conformance.runner import Result, Rule

__all__ = ["RULES", "Device", "Result", "Rule"]
