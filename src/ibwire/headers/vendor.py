"""Opcodes of your own."""

from ibwire.codec import registry
from ibwire.declare import Header, bind
from ibwire.headers.operations import OPERATIONS, Operation, Payload, label
from ibwire.headers.transport import BTH


def define_opcode(number: int, name: str, *chain: type[Header]) -> int:
    """Give an unassigned opcode a name, and the headers that follow its BTH. Returns the number."""
    opcode = BTH._spec.fields["opcode"]
    if opcode.raw(number) in OPERATIONS:
        raise TypeError(f"opcode {number:#04x} is taken: it is {label(number)}")
    if not (name.isascii() and name.isidentifier()) or name.upper() in map(str.upper, opcode.names):
        raise TypeError(f"{name!r} cannot name an opcode: it must be a new identifier, such as ACME_PROBE")
    # With no chain, this only names an opcode that may be bound already.
    if chain or not any(edge.when.get("opcode") == number for edge in BTH._spec.edges):
        bind(BTH, *chain, opcode=number)
    OPERATIONS[number] = Operation(name, chain, Payload.ANY)
    opcode.added_names[name] = number
    registry.changed()
    return number
