"""The SMP attributes for tables: P_Keys, SL to VL, VL arbitration and forwarding. One SMP holds one block."""

from construct import Array, Int8ub, Int16ub, Int32ub, Nibble, this

from ibwire.codec.fields import octets_view
from ibwire.declare import Header, header, list_view, part
from ibwire.headers.management.codes import format_runs
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row
from ibwire.headers.transport import P_KEYS
from ibwire.units import counted

NO_ROUTE = 255
LIDS_PER_BLOCK = 64
_P_KEY_BLOCK = Array(32, Int16ub)


@part
class PKeyTablePart(Header):
    p_keys: tuple[int, ...] = row(
        _P_KEY_BLOCK, "A block of the port's P_Keys", hex=True, identifies=P_KEYS, per_run=False
    )

    full_member = list_view(
        this.p_keys,
        "Each key's top bit",
        stride=2,
        offset=0,
        bits=1,
        wireshark="infiniband.p_keytable.membershiptype:#04x",
    )
    partition = list_view(
        this.p_keys,
        "The rest of each key",
        stride=2,
        offset=1,
        bits=15,
        hex=True,
        wireshark="infiniband.p_keytable.p_keybase",
    )
    p_key_bytes = octets_view(
        this.p_keys, _P_KEY_BLOCK, "The keys as bytes", wireshark="infiniband.p_keytable.p_keytableblock"
    )

    def summary(self) -> str:
        return (
            " ".join(f"{key:#06x}" for key, valid in zip(self.p_keys, self.partition, strict=True) if valid)
            or "no keys"
        )


@header("p_key_table", "P_KeyTable", size=64, safe=True)
class PKeyTable(PKeyTablePart):
    pass


@part
class SLToVLPart(Header):
    vls: tuple[int, ...] = row(Array(16, Nibble), "The virtual lane of each service level; 15 drops it")

    def summary(self) -> str:
        return f"VLs {format_runs(self.vls)}"


@header("sl_to_vl", "SLtoVLMappingTable", size=64, safe=True)
class SLToVL(SLToVLPart):
    reserved: bytes = reserved_bits(448)


@part
class VLArbitrationPart(Header):
    entries: tuple[int, ...] = row(
        Array(32, Int16ub), "Turns on the link: a VL in the high byte, a weight in the low", hex=True
    )

    vl = list_view(
        this.entries,
        "Whose turn each is",
        stride=2,
        offset=4,
        bits=4,
        wireshark="infiniband.vlarbitrationtable.vl:#04x",
    )
    weight = list_view(
        this.entries,
        "64-byte blocks in each turn",
        stride=2,
        offset=8,
        bits=8,
        wireshark="infiniband.vlarbitrationtable.weight:#04x",
    )

    def summary(self) -> str:
        return (
            " ".join(f"VL{vl}:{weight}" for vl, weight in zip(self.vl, self.weight, strict=True) if weight)
            or "no weights"
        )


@header("vl_arbitration", "VLArbitrationTable", size=64, safe=True)
class VLArbitration(VLArbitrationPart):
    pass


@part
class LinearForwardingPart(Header):
    ports: tuple[int, ...] = make_field_factory("infiniband.linearforwardingtable.")(
        Array(LIDS_PER_BLOCK, Int8ub), "The way out for LID 64 x block + index; 255 if there is none", "port"
    )

    def summary(self) -> str:
        return counted(len(self.ports) - self.ports.count(NO_ROUTE), "route")


@header("linear_forwarding", "LinearForwardingTable", size=64, safe=True)
class LinearForwarding(LinearForwardingPart):
    pass


_RANDOM = "infiniband.randomforwardingtable"


@header("random_forwarding", "RandomForwardingTable", size=64, safe=True)
class RandomForwarding(Header):
    entries: tuple[int, ...] = row(Array(16, Int32ub), "Routes, in any order", hex=True)

    lid = list_view(this.entries, "Each route's base LID", stride=4, offset=0, bits=16, wireshark=f"{_RANDOM}.lid:#06x")
    valid = list_view(
        this.entries, "Whether each is in use", stride=4, offset=16, bits=1, wireshark=f"{_RANDOM}.valid:#04x"
    )
    lmc = list_view(this.entries, "Each route's LMC", stride=4, offset=17, bits=3, wireshark=f"{_RANDOM}.lmc:#04x")
    port = list_view(
        this.entries, "Each route's way out", stride=4, offset=24, bits=8, wireshark=f"{_RANDOM}.port:#04x"
    )

    def summary(self) -> str:
        return counted(sum(self.valid), "route")


@part
class MulticastForwardingPart(Header):
    port_masks: tuple[int, ...] = make_field_factory("infiniband.multicastforwardingtable.")(
        Array(32, Int16ub), "For LID 0xC000 + 32 x block + index, a bit for each of 16 ports", "portmask", hex=True
    )

    def summary(self) -> str:
        return counted(sum(map(bool, self.port_masks)), "group")


@header("multicast_forwarding", "MulticastForwardingTable", size=64, safe=True)
class MulticastForwarding(MulticastForwardingPart):
    pass
