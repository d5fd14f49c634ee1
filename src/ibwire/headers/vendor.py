"""Opcodes of your own."""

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
    OPERATIONS[number] = Operation(name, chain, Payload.ANY)
    opcode.added_names[name] = number
    bind(BTH, *chain, opcode=number)
    return number
