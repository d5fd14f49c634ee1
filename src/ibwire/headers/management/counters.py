"""The performance management attributes: port counters and samples."""

from construct import Array, Int16ub, Int32ub

from ibwire.declare import Header, header
from ibwire.headers.management.codes import explain_codes
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

ALL_PORTS = 255
# The counters of both attributes that stay 0 on a healthy port; the last is a sign of congestion, not an error.
HEALTH_COUNTERS = (
    "symbol_errors",
    "link_recoveries",
    "link_downs",
    "receive_errors",
    "remote_physical_errors",
    "switch_relay_errors",
    "transmit_discards",
    "transmit_constraint_errors",
    "receive_constraint_errors",
    "link_integrity_errors",
    "buffer_overruns",
    "vl15_drops",
    "qp1_drops",
    "transmit_wait",
)


def _format_counters(counters: "PortCounters | PortCountersExtended") -> str:
    trouble = [f"{name}={count}" for name in HEALTH_COUNTERS if (count := getattr(counters, name))]
    traffic = f"sent {4 * counters.transmit_data:,} bytes, received {4 * counters.receive_data:,}"
    return " ".join([*trouble, traffic])


_basic = make_field_factory("infiniband.portcounters.", "d")


@header("port_counters", "PortCounters", size=44, safe=True, wireshark="infiniband.portcounters")
class PortCounters(Header):
    """A port's error and traffic counters. Each stops at its largest value."""

    reserved: int = reserved_bits(8)
    port: int = _basic(8, "Which port; 255 for the sum of all", "portselect:#04x")
    counter_select: int = _basic(16, "A bit for each counter that a Set clears", "counterselect:#06x", hex=True)
    symbol_errors: int = _basic(16, "Errors on the lanes", "symbolerrorcounter")
    link_recoveries: int = _basic(8, "Times that the link retrained and recovered", "linkerrorrecoverycounter")
    link_downs: int = _basic(8, "Times that the link failed to recover, and went down", "linkdownedcounter")
    receive_errors: int = _basic(16, "Packets that came damaged", "portrcverrors")
    remote_physical_errors: int = _basic(16, "Packets that came marked as bad", "portrcvremotephysicalerrors")
    switch_relay_errors: int = _basic(16, "Packets that could not be forwarded", "portrcvswitchrelayerrors")
    transmit_discards: int = _basic(16, "Packets dropped because the port was down or congested", "portxmitdiscards")
    transmit_constraint_errors: int = _basic(8, "Packets that partitions kept in", "portxmitconstrainterrors")
    receive_constraint_errors: int = _basic(8, "Packets that partitions kept out", "portrcvconstrainterrors")
    counter_select2: int = row(8, "More bits of `counter_select`", hex=True)
    link_integrity_errors: int = _basic(
        4, "Times that physical errors passed their threshold", "locallinkintegrityerrors"
    )
    buffer_overruns: int = _basic(4, "Times that overruns passed their threshold", "excessivebufferoverrunerrors")
    qp1_drops: int = row(16, "General MADs dropped for lack of room")
    vl15_drops: int = _basic(16, "SMPs dropped for lack of room", "vl15dropped")
    transmit_data: int = _basic(32, "Data sent, in 4-byte words", "portxmitdata")
    receive_data: int = _basic(32, "Data received, in 4-byte words", "portrcvdata")
    transmit_packets: int = _basic(32, "Packets sent", "portxmitpkts")
    receive_packets: int = _basic(32, "Packets received", "portrcvpkts")
    transmit_wait: int = row(32, "Ticks in which it had data and could not send")

    def summary(self) -> str:
        return _format_counters(self)


_extended = make_field_factory("infiniband.portcounters_ext.", "d")


def _extended_counter(name: str, wireshark: str = "") -> int:
    return _extended(64, PortCounters._spec.fields[name].doc, wireshark, quiet=not wireshark)  # type: ignore[no-any-return]


@header("port_counters_extended", "PortCountersExtended", size=184, safe=True, wireshark="infiniband.portcounters_ext")
class PortCountersExtended(Header):
    """A port's 64-bit counters. Only newer ports have those from `symbol_errors` on."""

    reserved: int = reserved_bits(8)
    port: int = _extended(8, "Which port; 255 for the sum of all", "portselect:#04x")
    counter_select: int = _extended(16, "A bit for each counter that a Set clears", "counterselect:#06x", hex=True)
    counter_select2: int = row(32, "More bits of `counter_select`", hex=True)
    transmit_data: int = _extended_counter("transmit_data", "portxmitdata")
    receive_data: int = _extended_counter("receive_data", "portrcvdata")
    transmit_packets: int = _extended_counter("transmit_packets", "portxmitpkts")
    receive_packets: int = _extended_counter("receive_packets", "portrcvpkts")
    unicast_transmit_packets: int = _extended(64, "Unicast packets sent", "portunicastxmitpkts")
    unicast_receive_packets: int = _extended(64, "Unicast packets received", "portunicastrcvpkts")
    multicast_transmit_packets: int = _extended(64, "Multicast packets sent", "portmulticastxmitpkts")
    multicast_receive_packets: int = _extended(64, "Multicast packets received", "portmulticastrcvpkts")
    symbol_errors: int = _extended_counter("symbol_errors")
    link_recoveries: int = _extended_counter("link_recoveries")
    link_downs: int = _extended_counter("link_downs")
    receive_errors: int = _extended_counter("receive_errors")
    remote_physical_errors: int = _extended_counter("remote_physical_errors")
    switch_relay_errors: int = _extended_counter("switch_relay_errors")
    transmit_discards: int = _extended_counter("transmit_discards")
    transmit_constraint_errors: int = _extended_counter("transmit_constraint_errors")
    receive_constraint_errors: int = _extended_counter("receive_constraint_errors")
    link_integrity_errors: int = _extended_counter("link_integrity_errors")
    buffer_overruns: int = _extended_counter("buffer_overruns")
    vl15_drops: int = _extended_counter("vl15_drops")
    transmit_wait: int = _extended_counter("transmit_wait")
    qp1_drops: int = _extended_counter("qp1_drops")

    def summary(self) -> str:
        return _format_counters(self)


_SAMPLING = explain_codes({0: "done", 1: "about to start", 2: "under way"})


@header("port_samples_control", "PortSamplesControl", size=80, safe=True)
class PortSamplesControl(Header):
    opcode: int = row(8, "Which opcodes to count", hex=True)
    port: int = row(8, "Which port; 255 for all")
    tick: int = row(8, "The unit of time, in clock cycles less one")
    reserved: int = reserved_bits(5)
    counter_width: int = row(3, "16 bits, and 4 more for each step")
    reserved2: int = reserved_bits(2)
    counter_mask0: int = row(3, "What the first counter can count")
    counter_masks1to9: int = row(27, "The same for the next nine, 3 bits each", hex=True)
    reserved3: int = reserved_bits(1)
    counter_masks10to14: int = row(15, "The same for the last five", hex=True)
    mechanisms: int = row(8, "Samples that can run at once, less one")
    reserved4: int = reserved_bits(6)
    status: int = row(2, "How far the sample is", meaning=_SAMPLING)
    option_mask: int = row(64, "The optional quantities that it can count", hex=True)
    vendor_mask: int = row(64, "The vendor's quantities that it can count", hex=True)
    start: int = row(32, "Ticks until the sample starts")
    interval: int = row(32, "Ticks that it lasts")
    tag: int = row(16, "Chosen by whoever asked", hex=True)
    counter_selects: tuple[int, ...] = row(Array(15, Int16ub), "What each counter counts", hex=True)
    reserved5: int = reserved_bits(32)
    samples_only_option_mask: int = row(64, "The optional quantities that only a sample can count", hex=True)

    def summary(self) -> str:
        return f"tag {self.tag:#x} for {self.interval} ticks"


@header("port_samples_result", "PortSamplesResult", size=64, safe=True)
class PortSamplesResult(Header):
    tag: int = row(16, "The tag of the PortSamplesControl", hex=True)
    reserved: int = reserved_bits(14)
    status: int = row(2, "How far the sample is", meaning=_SAMPLING)
    counters: tuple[int, ...] = row(Array(15, Int32ub), "What each counter counted")

    def summary(self) -> str:
        return f"tag {self.tag:#x} {_SAMPLING(self.status)}".rstrip()
