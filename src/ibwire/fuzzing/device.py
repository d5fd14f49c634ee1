"""The device that cases are aimed at: its fixed fields, memory, MTU and next PSN; and what it must accept or refuse."""

from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.fields import Field
from ibwire.codec.packet import Header, Packet
from ibwire.craft.connection import ATOMIC_BYTES, MAX_MESSAGE_BYTES
from ibwire.craft.editing import parse_assignment
from ibwire.errors import EncodeError
from ibwire.fuzzing import memory
from ibwire.fuzzing.cases import REPLAYED, UNMUTATED, Case, Choices
from ibwire.fuzzing.memory import Region
from ibwire.headers import BTH
from ibwire.headers.operations import OPERATIONS, list_extension_headers
from ibwire.headers.rules import validate
from ibwire.transport.psn_and_opcodes import PSN_MODULUS, SUPPORTED_SERVICES, count_packets

# These change at most what a receiver must ignore. It may refuse what other mutators make, such as eight VLAN tags.
_HARMLESS_MUTATORS = (UNMUTATED, REPLAYED, "pad-bytes", "reserved-bits")
USUAL_MTU = 1024
# A longer READ would keep a simulation busy with its response.
_MAX_READ_MTUS = 16
_MEMORY_FIELDS = ("reth.va", "reth.r_key", "atomiceth.va", "atomiceth.r_key")
# A port, or a router before it, drops a packet for an arbitrary value in one of these.
_DELIVERY_FIELDS = (
    *("ethernet.dst", "ethernet.src", "vlan.id", "lrh.dlid", "lrh.slid", "lrh.vl", "lrh.sl"),
    *("ipv4.dst", "ipv4.src", "ipv4.ttl", "ipv6.dst", "ipv6.src", "ipv6.hop_limit"),
    *("grh.dgid", "grh.sgid", "grh.hop_limit", "udp.src_port", "bth.p_key"),
)
_OPTIONS_BY_FIELD = {"bth.opcode": "--opcode", "bth.psn": "--psn"}


class Device:
    """`assignments` are FIELD=VALUE. With no `mtu`, any will do. With no `psn`, PSNs are arbitrary."""

    def __init__(
        self,
        assignments: Iterable[str],
        mtu: int | None,
        psn: int | None,
        regions: Sequence[Region],
        *,
        takes_conversations: bool,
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
            if regions and field.name in _MEMORY_FIELDS:
                raise EncodeError(f"--region gives {name}; leave out one or the other")
            self.fields[field.name] = field.value(field.raw(value))
        # A READ takes a PSN for each packet of its response, so PSNs need an MTU.
        self.mtu = mtu or (None if psn is None else USUAL_MTU)
        self.first_psn = self.psn = psn
        self.regions = regions
        # Whether a request for memory was aimed with no region to put it in.
        self.lacks_region = False

    @property
    def is_specific(self) -> bool:
        return bool(self.fields or self.regions) or self.psn is not None

    def takes(self, headers: Collection[type[Header]]) -> bool:
        """Return whether a packet with these headers has every fixed field, besides those that depend on the opcode."""
        optional = {BTH, *(cls for opcode in OPERATIONS for cls in list_extension_headers(opcode))}
        return all(registry.SPECS[name.partition(".")[0]].cls in {*headers, *optional} for name in self.fields)

    def make_deliverable(self, packet: Packet) -> Packet:
        """Return a generated packet with the default in each field that decides whether it reaches a device."""
        if not self.is_specific:
            return packet
        fields = (registry.lookup(name)[0] for name in _DELIVERY_FIELDS if name in packet)
        defaults = {field.name: field.default for field in fields if isinstance(field, Field)}
        if packet.bth.dest_qp == 0 and "bth.dest_qp" not in self.fields:
            defaults.pop("lrh.vl", None)  # QP 0 has a lane of its own
        return packet.replace(defaults)

    def _list_regions(self, packet: Packet) -> Sequence[Region]:
        """Return the regions that were given. A fixed address and key stand for a region of one MTU."""
        name = "reth" if packet.reth else "atomiceth"
        va, r_key = self.fields.get(f"{name}.va"), self.fields.get(f"{name}.r_key")
        return self.regions if va is None or r_key is None else [Region(va, self.mtu or USUAL_MTU, r_key)]

    def _place(self, packet: Packet, choices: Choices) -> Packet:
        if not self.is_specific or not (packet.reth or packet.atomiceth):
            return packet
        if not (regions := self._list_regions(packet)):
            self.lacks_region = True
            return packet
        region = choices.pick("region", regions)
        if not self._takes_conversations:  # whose PSNs depend on its lengths
            packet = memory.limit_length(packet, min(region.size, _MAX_READ_MTUS * (self.mtu or USUAL_MTU)))
        return memory.place(packet, region)

    def aim(self, packet: Packet, choices: Choices, psn_offset: int = 0) -> Packet:
        """Return a well-formed packet with the fixed fields that it has, the device's memory, and its next PSN."""
        packet = self._place(packet, choices)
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
        is_good = is_plain and self._has_fixed_fields(packet) and not _is_invalid_request(packet)
        return "accept" if is_good and self._suits_any_state(packet) else None

    def _suits_any_state(self, packet: Packet) -> bool:
        """Return whether a well-formed packet needs no memory, key or earlier packet that the device may lack."""
        if self.psn is not None and not is_whole_request(packet.bth.opcode):
            return False
        return not self.is_specific or (not packet.ieth and memory.is_allowed(packet, self._list_regions(packet)))

    def denies_access(self, packet: Packet) -> bool:
        """Return whether regions were given, and a packet names memory outside them."""
        return bool(self.regions) and not memory.is_allowed(packet, self.regions)

    def find_error(self, packet: DecodedPacket) -> str | None:
        """Return the code of a finding for which a packet must be refused. A cut packet, or one past the MTU, must."""
        problems = validate(packet)
        errors = [each.code for each in problems if each.severity == "error"]
        errors += [f"{name}.bad" for name in packet._stack.crcs if packet[f"{name}.status"] == "bad"]
        errors += [each.code for each in problems if each.code in ("capture.cut", "length.long")]
        size, info = packet._transport_payload_length(), OPERATIONS.get(packet["bth.opcode"])
        if self.mtu and info and size is not None and not problems and not info.payload.allows(size, self.mtu):
            errors.append("payload.size")
        if not problems and self.denies_access(packet):
            errors.append("nak.remote_access")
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


def is_whole_request(opcode: int) -> bool:
    """Return whether a packet is a request that may follow any other such packet, and takes a PSN."""
    info = OPERATIONS.get(opcode)
    return bool(info and info.service in SUPPORTED_SERVICES and info.starts and info.ends and not info.response)


def _is_invalid_request(packet: DecodedPacket) -> bool:
    """Return whether a well-formed packet asks for too long a message or an unaligned atomic."""
    is_unaligned = memory.is_atomic(packet) and (packet.atomiceth or packet.reth).va % ATOMIC_BYTES
    return bool(is_unaligned or (packet["reth.dma_length"] or 0) > MAX_MESSAGE_BYTES)
