"""LLDP, and the settings of lossless Ethernet that DCBX announces in it. Each TLV is a header."""

from collections.abc import Sequence
from typing import Any

from construct import Array, Bytes, Int8ub, Nibble, this

from ibwire.codec.fields import NonIdentifying
from ibwire.declare import Header, Host, header, list_view, part, text_of
from ibwire.headers.flow_control import PRIORITIES, SHORTEST_FRAME, explain_priorities, list_priorities
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

_lldp = make_field_factory("lldp.", "d")
_ORGANISATION = 127
_IEEE_802_1 = 0x0080C2


def _type_field(number: int) -> Any:
    return _lldp(7, "What kind of TLV", "tlv.type", default=number)


def _length_field(size: int | None) -> Any:
    return _lldp(9, "Bytes after this field", "tlv.len", default=size)


@header("lldp", "Link Layer Discovery Protocol", size=0, safe=True)
class LLDP(Header):
    def _summary_with(self, following: Sequence[Header]) -> str:
        return ", ".join(filter(None, (each.summary() for each in following))) or "no TLVs"


def _format_identifier(data: bytes, *, is_mac: bool) -> str:
    is_text = not is_mac and data.isascii() and data.decode().isprintable()
    return data.decode() if is_text else data.hex(":")


@header("lldp_chassis", "LLDP chassis", size=3, safe=True)
class LLDPChassis(Header):
    type: int = _type_field(1)
    length: int | None = _length_field(None)
    subtype: int = _lldp(8, "4 a MAC address, 5 a network address; most others are names", "chassis.subtype", default=4)
    id: bytes = row(Bytes(this.length - 1), "The sender", default=bytes(6), identifies=Host())

    def summary(self) -> str:
        return f"chassis {_format_identifier(self.id, is_mac=self.subtype == 4)}"


@header("lldp_port", "LLDP port", size=3, safe=True)
class LLDPPort(Header):
    type: int = _type_field(2)
    length: int | None = _length_field(None)
    subtype: int = _lldp(8, "3 a MAC address, 4 a network address; most others are names", "port.subtype", default=3)
    id: bytes = row(Bytes(this.length - 1), "The port that it sends from", default=bytes(6), identifies=Host())

    def summary(self) -> str:
        return f"port {_format_identifier(self.id, is_mac=self.subtype == 3)}"


@header("lldp_ttl", "LLDP time to live", size=4, safe=True)
class LLDPTimeToLive(Header):
    type: int = _type_field(3)
    length: int = _length_field(2)
    seconds: int = _lldp(16, "How long this holds; 0 withdraws it", "time_to_live", default=120)

    def summary(self) -> str:
        return "" if self.seconds else "shutting down"


@header("lldp_system", "LLDP system name", size=2, safe=True)
class LLDPSystemName(Header):
    type: int = _type_field(5)
    length: int | None = _length_field(None)
    system_name: str = _lldp(text_of(this.length), "The sender's name", "tlv.system.name")

    def summary(self) -> str:
        return f'"{self.system_name}"'


@header("lldp_tlv", "LLDP TLV that ibwire does not decode", size=2, safe=True, repeats=True)
class LLDPOther(Header):
    type: int = _type_field(_ORGANISATION)
    length: int | None = _length_field(None)
    data: bytes = row(Bytes(this.length), "Not decoded")

    def summary(self) -> str:
        return ""


@header("lldp_end", "End of LLDP", size=2, safe=True, closed=True, _min_frame=SHORTEST_FRAME)
class LLDPEnd(Header):
    type: int = _type_field(0)
    length: int = _length_field(0)

    def summary(self) -> str:
        return ""


def _subtype_field(number: int) -> Any:
    return row(8, "Which of its TLVs", default=number, hex=True)


@part
class _DCBX(Header):
    type: int = _type_field(_ORGANISATION)
    length: int | None = _length_field(25)
    oui: int = row(24, "Whose TLV it is: IEEE 802.1", default=_IEEE_802_1, hex=True)
    subtype: int = _subtype_field(0x09)


def _willing_field() -> Any:
    return _lldp(1, "It will take its peer's settings", "dcbx.ieee.willing")


_ALGORITHMS = {0: "strict", 1: "credit shaper", 2: "ETS", 255: "vendor"}


@part
class _TrafficClasses(Header):
    traffic_classes: tuple[int, ...] = row(Array(len(PRIORITIES), Nibble), "The class of each priority")
    bandwidth: tuple[int, ...] = row(Array(8, Int8ub), "The share of each class, in percent")
    algorithms: tuple[int, ...] = row(
        Array(8, Int8ub),
        "How each class is served",
        meaning=lambda each: ", ".join(dict.fromkeys(f"{code} {_ALGORITHMS.get(code, 'reserved')}" for code in each)),
    )

    def summary(self) -> str:
        return f"classes {','.join(map(str, self.traffic_classes))} shares {','.join(map(str, self.bandwidth))}"


@part
class _ETSFlags(Header):
    willing: int = _willing_field()
    credit_shaper: int = _lldp(1, "It has the credit-based shaper", "dcbx.ieee.ets.cbs")
    reserved: int = reserved_bits(3)
    max_classes: int = _lldp(3, "Traffic classes that it has; 0 means 8", "dcbx.ieee.ets.maxtcs")


@header("dcbx_ets", "DCBX ETS configuration", size=27, safe=True)
class ETSConfiguration(_DCBX, _ETSFlags, _TrafficClasses):
    def summary(self) -> str:
        return f"ETS {super().summary()}{' (willing)' * self.willing}"


@part
class _ReservedByte(Header):
    reserved: int = reserved_bits(8)


@header("dcbx_ets_recommendation", "DCBX ETS recommendation", size=27, safe=True)
class ETSRecommendation(_DCBX, _ReservedByte, _TrafficClasses):
    subtype: int = _subtype_field(0x0A)

    def summary(self) -> str:
        return f"recommends {super().summary()}"


@header("dcbx_pfc", "DCBX PFC configuration", size=8, safe=True)
class PFCConfiguration(_DCBX):
    length: int = _length_field(6)
    subtype: int = _subtype_field(0x0B)
    willing: int = _willing_field()
    macsec_bypass: int = _lldp(1, "It can bypass MACsec", "dcbx.ieee.pfc.mbc")
    reserved: int = reserved_bits(2)
    capacity: int = _lldp(4, "Classes that can have PFC at once", "dcbx.ieee.pfc.numtcs", default=8)
    enable: int = row(8, "A bit for each lossless priority", hex=True, meaning=explain_priorities)

    def summary(self) -> str:
        lossless = ",".join(map(str, list_priorities(self.enable)))
        return (f"PFC on {lossless}" if lossless else "PFC off") + " (willing)" * self.willing


_SELECTORS = {1: "EtherType {:#06x}", 2: "TCP port {}", 3: "UDP port {}", 4: "port {}", 5: "DSCP {}"}
_ENTRIES_SHOWN = 4


@header("dcbx_app", "DCBX application priority", size=7, safe=True)
class ApplicationPriority(_DCBX, _ReservedByte):
    length: int | None = _length_field(None)
    subtype: int = _subtype_field(0x0C)
    table: bytes = row(Bytes(this.length - 5), "Entries of 3 bytes", identifies=NonIdentifying())

    priority = list_view(
        this.table, "Each entry's priority", stride=3, offset=0, bits=3, wireshark="lldp.dcbx.ieee.app.prio"
    )
    selector = list_view(
        this.table, "1 EtherType, 2 TCP port, 3 UDP port, 4 either, 5 DSCP", stride=3, offset=5, bits=3
    )
    protocol = list_view(this.table, "The EtherType, port or DSCP", stride=3, offset=8, bits=16)

    def summary(self) -> str:
        entries = [
            f"{_SELECTORS.get(selector, '{}').format(protocol)} at priority {priority}"
            for priority, selector, protocol in zip(self.priority, self.selector, self.protocol, strict=True)
        ]
        more = len(entries) - _ENTRIES_SHOWN
        return ", ".join(entries[:_ENTRIES_SHOWN] + [f"{more} more"] * (more > 0))


STANDARD_TLVS = (LLDPEnd, LLDPChassis, LLDPPort, LLDPTimeToLive, LLDPSystemName)
DCBX_TLVS = (ETSConfiguration, ETSRecommendation, PFCConfiguration, ApplicationPriority)
