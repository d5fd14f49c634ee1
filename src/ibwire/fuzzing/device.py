"""The device that cases are aimed at: its fixed fields, its MTU and its next PSN; and what it must accept or refuse."""

from collections.abc import Collection, Iterable
from typing import Literal

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header, Packet
from ibwire.craft.editing import parse_assignment
from ibwire.errors import EncodeError
from ibwire.fuzzing.cases import REPLAYED, UNMUTATED, Case
from ibwire.headers import BTH
from ibwire.headers.operations import OPERATIONS, list_extension_headers
from ibwire.headers.rules import validate
from ibwire.transport.psn_and_opcodes import PSN_MODULUS, count_packets

# These change at most what a receiver must ignore. It may refuse what other mutators make, such as eight VLAN tags.
_HARMLESS_MUTATORS = (UNMUTATED, REPLAYED, "pad-bytes", "reserved-bits")
USUAL_MTU = 1024
_MAX_MESSAGE_BYTES = 1 << 31
_ATOMIC_SIZE = 8
_OPTIONS_BY_FIELD = {"bth.opcode": "--opcode", "bth.psn": "--psn"}


class Device:
    """`assignments` are FIELD=VALUE. With no `mtu`, any will do. With no `psn`, PSNs are arbitrary."""

    def __init__(
        self, assignments: Iterable[str], mtu: int | None, psn: int | None, *, takes_conversations: bool
    ) -> None:
        # A mutated conversation leaves the next PSN unknown, so each is for a new QP.
        self._takes_conversations = takes_conversations
        self.fields = {}
        for name, value in map(parse_assignment, assignments):
            field, *others = registry.lookup(name)
            if not isinstance(field, Field) or field.role or field.extent or others:
                raise EncodeError(f"{name} cannot be fixed: name one field that is not computed, such as bth.dest_qp")
            if option := _OPTIONS_BY_FIELD.get(field.name):
                raise EncodeError(f"give {name} with {option}")
            self.fields[field.name] = field.value(field.raw(value))
        # A READ takes a PSN for each packet of its response, so PSNs need an MTU.
        self.mtu = mtu or (None if psn is None else USUAL_MTU)
        self.first_psn = self.psn = psn

    @property
    def is_specific(self) -> bool:
        return bool(self.fields) or self.psn is not None

    def takes(self, headers: Collection[type[Header]]) -> bool:
        """Return whether a packet with these headers has every fixed field, besides those that depend on the opcode."""
        optional = {BTH, *(cls for opcode in OPERATIONS for cls in list_extension_headers(opcode))}
        return all(registry.SPECS[name.partition(".")[0]].cls in {*headers, *optional} for name in self.fields)

    def aim(self, packet: Packet, psn_offset: int = 0) -> Packet:
        """Return a well-formed packet with the fixed fields that it has, and the device's next PSN."""
        present = {header._spec.name for header in packet.headers}
        values = self.fields | ({} if self.psn is None else {"bth.psn": (self.psn + psn_offset) % PSN_MODULUS})
        changes = {name: value for name, value in values.items() if name.partition(".")[0] in present}
        return packet.replace(changes) if changes else packet

    def keeps_aim(self, case: Case) -> bool:
        """Return whether a mutated case is still for this device, and leaves its next PSN certain."""
        if not self._has_fixed_fields(case.packet):
            return False
        return self.psn is None or (self.expect(case) is not None and case.packet["bth.psn"] in (None, self.psn))

    def _has_fixed_fields(self, packet: Packet) -> bool:
        return all(packet[name] in (None, value) for name, value in self.fields.items())

    def expect(self, case: Case) -> Literal["accept", "refuse"] | None:
        """Return what the device must do with a packet, or None if it may do either."""
        packet = case.packet
        assert isinstance(packet, DecodedPacket)
        if self.find_error(packet):
            return "refuse"
        is_plain = packet["bth.opcode"] in OPERATIONS and not validate(packet) and case.mutator in _HARMLESS_MUTATORS
        return "accept" if is_plain and self._has_fixed_fields(packet) and not _is_invalid_request(packet) else None

    def find_error(self, packet: DecodedPacket) -> str | None:
        """Return the code of a finding for which a packet must be refused. A cut packet, or one past the MTU, must."""
        problems = validate(packet)
        errors = [each.code for each in problems if each.severity == "error"]
        errors += [f"{name}.bad" for name in packet._stack.crcs if packet[f"{name}.status"] == "bad"]
        errors += [each.code for each in problems if each.code in ("capture.cut", "length.long")]
        size, info = packet._transport_payload_length(), OPERATIONS.get(packet["bth.opcode"])
        if self.mtu and info and size is not None and not problems and not info.payload.allows(size, self.mtu):
            errors.append("payload.size")
        return errors[0] if errors else None

    def receive(self, case: Case) -> None:
        """Move on to the next PSN, if this is a request that the device must accept."""
        if self.psn is not None and self.mtu and not self._takes_conversations and self.expect(case) == "accept":
            info = OPERATIONS[case.packet.bth.opcode]
            is_read = info.operation == "READ" and not info.response
            count = count_packets(case.packet.reth.dma_length, self.mtu) if is_read else 1
            self.psn = (self.psn + count) % PSN_MODULUS

    def reset(self) -> None:
        self.psn = self.first_psn


def _is_invalid_request(packet: DecodedPacket) -> bool:
    """Return whether a well-formed packet asks for too long a message or an unaligned atomic."""
    is_atomic = packet.atomiceth or OPERATIONS[packet.bth.opcode].operation == "ATOMIC_WRITE"
    is_unaligned = is_atomic and (packet.atomiceth or packet.reth).va % _ATOMIC_SIZE
    return bool(is_unaligned or (packet["reth.dma_length"] or 0) > _MAX_MESSAGE_BYTES)
