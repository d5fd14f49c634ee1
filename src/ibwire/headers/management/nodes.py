"""The SMP attributes that describe a node. The fields of most are a `part`, since an SA record has them too."""

from enum import IntEnum

from construct import Array, Bytes, Int64ub

from ibwire.declare import Header, header, part, text_of
from ibwire.headers.management.codes import GUID, SECRET, TIMEOUT, NodeType, format_lower_case
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row
from ibwire.units import counted


@part
class NodeDescriptionPart(Header):
    description: str = make_field_factory("infiniband.nodedescription.")(text_of(64), "The node's name", "nodestring")


@header("node_description", "NodeDescription", size=64, safe=True)
class NodeDescription(NodeDescriptionPart):
    def summary(self) -> str:
        return f'"{self.description}"'


_node = make_field_factory("infiniband.nodeinfo.")


@part
class NodeInfoPart(Header):
    base_version: int = _node(8, "Version of the MAD format", "baseversion")
    class_version: int = _node(8, "Version of the SMP format", "classversion")
    node_type: int = _node(8, "Adapter, switch or router", "nodetype", enum=NodeType)
    port_count: int = _node(8, "Physical ports", "numports")
    system_image_guid: int = _node(64, "Shared by the nodes of one system", "systemimageguid", **GUID)
    node_guid: int = _node(64, "The node", "nodeguid", **GUID)
    port_guid: int = _node(64, "This port; on a switch, port 0", "portguid", **GUID)
    partition_cap: int = _node(16, "Entries in the P_Key table", "partitioncap")
    device_id: int = _node(16, "The vendor's number for the device", "deviceid", hex=True)
    revision: int = _node(32, "The device's revision", "revision", hex=True)
    local_port: int = _node(8, "The port that the request came in by", "localportnum")
    vendor_id: int = _node(24, "The vendor's OUI", "vendorid", hex=True)

    def summary(self) -> str:
        return f"{format_lower_case(self.node_type)} {self.node_guid:#018x} port {self.local_port} of {self.port_count}"


@header("node_info", "NodeInfo", size=64, safe=True)
class NodeInfo(NodeInfoPart):
    reserved: bytes = reserved_bits(192)


_switch = make_field_factory("infiniband.switchinfo.")


@part
class SwitchInfoPart(Header):
    linear_cap: int = _switch(16, "Entries in the linear forwarding table", "linearfdbcap")
    random_cap: int = _switch(16, "Entries in the random forwarding table", "randomfdbcap")
    multicast_cap: int = _switch(16, "Entries in the multicast forwarding table", "multicastfdbcap")
    linear_top: int = _switch(16, "The highest LID that the linear table forwards", "linearfdbtop")
    default_port: int = _switch(8, "For LIDs that the random table lacks", "defaultport")
    default_multicast_primary_port: int = _switch(8, "For unknown groups", "defaultmulticastprimaryport")
    default_multicast_other_port: int = _switch(8, "The same, from that port", "defaultmulticastnotprimaryport")
    life_time: int = _switch(5, "The longest that a packet stays; above 19, for ever", "lifetimevalue", **TIMEOUT)
    port_state_change: int = _switch(1, "A port has gone up or down", "portstatechange")
    optimized_sl_to_vl: int = _switch(2, "One Set can program all ports", "optimizedsltovlmappingprogramming")
    lids_per_port: int = _switch(16, "For the random table", "lidsperport")
    partition_enforcement_cap: int = _switch(16, "P_Keys that a port can enforce", "partitionenforcementcap")
    can_enforce_inbound: int = _switch(1, "It can check P_Keys on the way in", "inboundenforcementcap")
    can_enforce_outbound: int = _switch(1, "It can check P_Keys on the way out", "outboundenforcementcap")
    can_filter_raw_inbound: int = _switch(1, "It can drop raw packets on the way in", "filterrawinboundcap")
    can_filter_raw_outbound: int = _switch(1, "It can drop raw packets on the way out", "filterrawoutboundcap")
    enhanced_port0: int = _switch(1, "Port 0 is a full port", "enhancedportzero")
    reserved_flags: int = reserved_bits(11)
    multicast_top: int = row(16, "The highest LID that the multicast table forwards")

    def summary(self) -> str:
        return f"forwards up to LID {self.linear_top}" + ", a port changed state" * self.port_state_change


@header("switch_info", "SwitchInfo", size=64, safe=True)
class SwitchInfo(SwitchInfoPart):
    reserved: bytes = reserved_bits(352)


@part
class GUIDInfoPart(Header):
    guids: tuple[int, ...] = make_field_factory("infiniband.switchinfo.")(
        Array(8, Int64ub), "A block of the port's GUIDs; 0 is unused", "guid", **GUID
    )

    def summary(self) -> str:
        return " ".join(f"{guid:#018x}" for guid in self.guids if guid) or "no GUIDs"


@header("guid_info", "GUIDInfo", size=64, safe=True)
class GUIDInfo(GUIDInfoPart):
    pass


class SMState(IntEnum):
    INACTIVE = 0
    DISCOVERING = 1
    STANDBY = 2
    MASTER = 3


_sm = make_field_factory("infiniband.sminfo.")


@part
class SMInfoPart(Header):
    guid: int = _sm(64, "The port that the manager runs on", "guid", **GUID)
    sm_key: int = _sm(64, "Shared by managers that trust each other", "sm_key", **SECRET)
    activity_count: int = _sm(32, "Rises while the manager is alive", "actcount", per_run=True)
    priority: int = _sm(4, "The highest becomes master", "priority")
    state: int = _sm(4, "Master, standby or on the way", "smstate", enum=SMState)

    def summary(self) -> str:
        return f"{format_lower_case(self.state)} {self.guid:#018x} priority {self.priority}"


@header("sm_info", "SMInfo", size=64, safe=True)
class SMInfo(SMInfoPart):
    reserved: bytes = reserved_bits(344)


@header("vendor_diag", "VendorDiag", size=64, safe=True)
class VendorDiag(Header):
    next_index: int = make_field_factory("infiniband.vendordiag.")(16, "The modifier for more; 0 if none", "nextindex")
    data: bytes = make_field_factory("infiniband.vendordiag.")(Bytes(62), "The vendor's own", "diagdata", quiet=True)

    def summary(self) -> str:
        return counted(len(self.data.rstrip(b"\0")), "byte")


@header("led_info", "LedInfo", size=64, safe=True)
class LedInfo(Header):
    is_lit: int = make_field_factory("infiniband.ledinfo.")(1, "The LED is on", "ledmask")
    reserved: int = reserved_bits(7)
    reserved2: bytes = reserved_bits(504)

    def summary(self) -> str:
        return "on" if self.is_lit else "off"
