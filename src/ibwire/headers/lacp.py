"""LACP, by which two ends agree on a link aggregation group."""

from construct import Bytes

from ibwire.declare import MAC, Header, header, like
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

_STATES = ("active", "fast", "aggregates", "in sync", "collecting", "distributing", "defaulted", "expired")
_lacp = make_field_factory("lacp.", "d")


def _explain_state(state: int) -> str:
    return ", ".join(name for bit, name in enumerate(_STATES) if state >> bit & 1)


@header("lacp", "Link Aggregation Control Protocol", size=110, safe=True, closed=True)
class LACP(Header):
    """An LACPDU. The actor is the sender, and the partner is what the sender knows of the other end."""

    subtype: int = make_field_factory("slow.")(8, "1 among the slow protocols", "subtype", default=1)
    version: int = _lacp(8, "Version", "version:#04x", default=1)

    actor_tlv: int = row(16, "The type and length of what follows", default=0x0114, hex=True)
    actor_system_priority: int = _lacp(16, "The lower end decides", "actor.sys_priority", default=0x8000)
    actor_system: str = _lacp(MAC, "The system", "actor.sysid", default="02:00:00:00:00:01")
    actor_key: int = _lacp(16, "Ports with one key may aggregate", "actor.key")
    actor_port_priority: int = _lacp(16, "The lowest ports are chosen first", "actor.port_priority", default=0x8000)
    actor_port: int = _lacp(16, "The port", "actor.port")
    actor_state: int = _lacp(8, "Flags", "actor.state:#04x", hex=True, meaning=_explain_state)
    reserved: int = reserved_bits(24)

    partner_tlv: int = like(actor_tlv, default=0x0214)
    partner_system_priority: int = like(actor_system_priority, wireshark="lacp.partner.sys_priority")
    partner_system: str = like(actor_system, wireshark="lacp.partner.sysid", default="02:00:00:00:00:02")
    partner_key: int = like(actor_key, wireshark="lacp.partner.key")
    partner_port_priority: int = like(actor_port_priority, wireshark="lacp.partner.port_priority")
    partner_port: int = like(actor_port, wireshark="lacp.partner.port")
    partner_state: int = like(actor_state, wireshark="lacp.partner.state")
    reserved2: int = like(reserved)

    collector_tlv: int = like(actor_tlv, default=0x0310)
    max_delay: int = _lacp(16, "The longest that it holds a frame, in tens of µs", "collector.max_delay")
    reserved3: bytes = row(Bytes(64), "Reserved, with the terminator among it")

    def summary(self) -> str:
        actor = f"{self.actor_system} port {self.actor_port} key {self.actor_key}"
        state = _explain_state(self.actor_state) or "passive"
        return f"{actor} ({state}), partner {self.partner_system} port {self.partner_port}"
