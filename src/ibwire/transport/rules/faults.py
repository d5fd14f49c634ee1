"""What a rule returns of a packet that breaks it, and the facts by which the catalogue words that."""

from functools import cache
from typing import Any, NamedTuple

from ibwire.findings.catalogue import list_entries
from ibwire.headers.operations import format_opcode
from ibwire.transport.engine import Packet
from ibwire.transport.events import Violation
from ibwire.transport.psn_and_opcodes import PSN_MODULUS


class Fault(NamedTuple):
    """A code and a variant of the catalogue, with the packet that shows the fault and the values that disagree."""

    code: str
    variant: str
    other: Packet | None = None
    found: int = 0
    expected: int = 0

    @property
    def number(self) -> int:
        return list_faults().index((self.code, self.variant))

    def make_event(self, flow: int, packet: Packet) -> Violation:
        other = (self.other.frame, self.other.opcode, self.other.psn % PSN_MODULUS) if self.other else (-1, -1, -1)
        own = packet.frame, packet.opcode, packet.psn % PSN_MODULUS
        return Violation(flow, self.number, *own, *other, self.found, self.expected)


@cache
def list_faults() -> list[tuple[str, str]]:
    """Return every code and variant. An event holds only numbers, so it has a fault's place in this list."""
    rules = (entry for entry in list_entries().values() if entry.subject == "rules")
    return [(entry.code, variant) for entry in rules for variant in entry.messages]


def list_facts(event: Violation) -> dict[str, Any]:
    """Return the `variant` of a violation, and the facts of its message but for the two ends."""
    code, variant = list_faults()[event.fault]
    facts = {
        "variant": variant,
        "psn": event.psn,
        "opcode": format_opcode(event.opcode),
        "own_frame": event.frame,
        "found": event.found % 2**64,
        "expected": event.expected % 2**64,
        "other_frame": event.other_frame if event.other_frame >= 0 else None,
    }
    if event.other_frame >= 0:
        facts |= {"other_opcode": format_opcode(event.other_opcode), "other_psn": event.other_psn}
    if code in ("rule.accepted", "rule.refused") or variant == "reset":
        facts["broken_rule"] = list_faults()[event.found][0]
    return facts
