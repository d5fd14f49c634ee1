"""The SA's own records: paths, links, multicast groups and services. Each is padded to a multiple of 8 bytes."""

from typing import Any

from construct import Array, Bytes, Int8ub, Int16ub, Int32ub, Int64ub, this

from ibwire.codec.fields import Subnet, octets_view
from ibwire.declare import IPV6, Content, Header, header, part, text_of
from ibwire.headers.management.codes import (
    GUID,
    MTU,
    MTU_BYTES,
    P_KEY,
    Q_KEY,
    RATE,
    RATES,
    SERVICE_ID,
    TIMEOUT,
    NodeType,
    Selector,
    explain_flags,
    format_lower_case,
)
from ibwire.headers.shorthand import make_field_factory, reserved_bits, row

_NO_GID = "::"


def _format_port(gid: str, lid: int) -> str:
    """Return a port's GID and LID as text, or "any" for a query that gives neither."""
    return " ".join([gid] * (gid != _NO_GID) + [f"LID {lid}"] * bool(lid)) or "any"


def _format_path_parameters(mtu: int, rate: int, sl: int) -> str:
    return f" MTU {MTU_BYTES.get(mtu, '?')} {RATES.get(rate, '?')} Gb/s SL {sl}" if mtu or rate else ""


_path = make_field_factory("infiniband.pathrecord.")


@header("path_record", "PathRecord", size=64, safe=True, repeats=True)
class PathRecord(Header):
    service_id: int = row(64, "The service that the path is for", **SERVICE_ID)
    dgid: str = _path(IPV6, "Destination GID", "dgid")
    sgid: str = _path(IPV6, "Source GID", "sgid")
    dlid: int = _path(16, "Destination LID", "dlid")
    slid: int = _path(16, "Source LID", "slid")
    raw_traffic: int = _path(1, "For raw packets", "rawtraffic")
    reserved: int = reserved_bits(3)
    flow_label: int = _path(20, "For the GRH", "flowlabel", hex=True)
    hop_limit: int = _path(8, "For the GRH", "hoplimit")
    traffic_class: int = _path(8, "For the GRH", "tclass")
    reversible: int = _path(1, "It works both ways", "reversible")
    path_count: int = _path(7, "The most paths that a query wants", "numbpath")
    p_key: int = _path(16, "Partition key", "p_key", **P_KEY)
    qos_class: int = row(12, "Asks for a quality of service")
    sl: int = _path(4, "Service level", "sl:#06x")
    mtu_selector: int = _path(2, "How to read the MTU", "mtuselector", enum=Selector)
    mtu: int = _path(6, "The path's MTU", "mtu", **MTU)
    rate_selector: int = _path(2, "How to read the rate", "rateselector", enum=Selector)
    rate: int = _path(6, "The path's rate", "rate", **RATE)
    lifetime_selector: int = _path(2, "How to read the lifetime", "packetlifetimeselector", enum=Selector)
    lifetime: int = _path(6, "The longest that a packet takes", "packetlifetime", **TIMEOUT)
    preference: int = _path(8, "0 is best", "preference")
    reserved2: int = reserved_bits(48)

    def summary(self) -> str:
        ends = f"{_format_port(self.sgid, self.slid)} → {_format_port(self.dgid, self.dlid)}"
        return ends + _format_path_parameters(self.mtu, self.rate, self.sl)


_multi = make_field_factory("infiniband.multipathrecord.")


@header("multi_path_record", "MultiPathRecord", size=24, safe=True)
class MultiPathRecord(Header):
    """A query for paths between several ports. A `MultiPathGID` follows for each source, then each destination."""

    raw_traffic: int = _multi(1, "For raw packets", "rawtraffic")
    reserved: int = reserved_bits(3)
    flow_label: int = _multi(20, "For the GRH", "flowlabel", hex=True)
    hop_limit: int = _multi(8, "For the GRH", "hoplimit")
    traffic_class: int = _multi(8, "For the GRH", "tclass")
    reversible: int = _multi(1, "They must work both ways", "reversible")
    path_count: int = _multi(7, "The most paths that it wants", "numbpath")
    p_key: int = _multi(16, "Partition key", "p_key", **P_KEY)
    qos_class: int = row(12, "Asks for a quality of service")
    sl: int = _multi(4, "Service level", "sl")
    mtu_selector: int = _multi(2, "How to read the MTU", "mtuselector", enum=Selector)
    mtu: int = _multi(6, "The paths' MTU", "mtu", **MTU)
    rate_selector: int = _multi(2, "How to read the rate", "rateselector", enum=Selector)
    rate: int = _multi(6, "The paths' rate", "rate", **RATE)
    lifetime_selector: int = _multi(2, "How to read the lifetime", "packetlifetimeselector", enum=Selector)
    lifetime: int = _multi(6, "The longest that a packet may take", "packetlifetime", **TIMEOUT)
    service_id_high: int = row(8, "The top byte of the service", **SERVICE_ID)
    independence: int = _multi(2, "1 asks for paths that share as little as may be", "independenceselector")
    gid_scope: int = _multi(6, "Which of a port's GIDs are meant", "gidscope")
    sgid_count: int = _multi(8, "Sources", "sgidcount")
    dgid_count: int = _multi(8, "Destinations", "dgidcount")
    service_id_low: int = row(56, "The rest of the service", **SERVICE_ID)

    def summary(self) -> str:
        return f"from {self.sgid_count} to {self.dgid_count} of"


@header("multi_path_gid", "An end in a MultiPathRecord", size=16, safe=True, repeats=True)
class MultiPathGID(Header):
    gid: str = _multi(IPV6, "A source or a destination", "sdgid")

    def summary(self) -> str:
        return self.gid


_trace = make_field_factory("infiniband.tracerecord.")


@header("trace_record", "TraceRecord", size=48, safe=True, repeats=True)
class TraceRecord(Header):
    gid_prefix: int = _trace(64, "The subnet", "gidprefix", hex=True, identifies=Subnet())
    id_generation: int = _trace(16, "Changes when the IDs below do", "idgeneration")
    reserved: int = reserved_bits(8)
    node_type: int = _trace(8, "Adapter, switch or router", "nodetype", enum=NodeType)
    node_id: int = _trace(64, "A node on the path", "nodeid", **GUID)
    chassis_id: int = _trace(64, "Its system", "chassisid", **GUID)
    entry_port_id: int = _trace(64, "The way in", "entryportid", **GUID)
    exit_port_id: int = _trace(64, "The way out", "exitportid", **GUID)
    entry_port: int = _trace(8, "The number of the way in", "entryport")
    exit_port: int = _trace(8, "The number of the way out", "exitport")
    reserved2: int = reserved_bits(16)

    def summary(self) -> str:
        return f"{format_lower_case(self.node_type)} {self.node_id:#018x} port {self.entry_port} to {self.exit_port}"


_link = make_field_factory("infiniband.linkrecord.")


@header("link_record", "LinkRecord", size=8, safe=True, repeats=True)
class LinkRecord(Header):
    from_lid: int = _link(16, "One end", "fromlid")
    from_port: int = _link(8, "Its port", "fromport")
    to_port: int = _link(8, "The other end's port", "toport")
    to_lid: int = _link(16, "The other end", "tolid")
    reserved: int = reserved_bits(16)

    def summary(self) -> str:
        return f"LID {self.from_lid} port {self.from_port}" + f" → LID {self.to_lid} port {self.to_port}" * bool(
            self.to_lid
        )


_member = make_field_factory("infiniband.mcmemberrecord.")
_JOIN_STATES = explain_flags({1: "full member", 2: "non-member", 4: "send-only non-member", 8: "send-only full member"})


@header("mc_member_record", "MCMemberRecord", size=56, safe=True, repeats=True)
class MCMemberRecord(Header):
    mgid: str = _member(IPV6, "The group", "mgid")
    port_gid: str = _member(IPV6, "The member", "portgid")
    q_key: int = _member(32, "The group's Q_Key", "q_key", **Q_KEY)
    mlid: int = _member(16, "The group's LID", "mlid", hex=True)
    mtu_selector: int = _member(2, "How to read the MTU", "mtuselector", enum=Selector)
    mtu: int = _member(6, "The group's MTU", "mtu", **MTU)
    traffic_class: int = _member(8, "For the GRH", "tclass")
    p_key: int = _member(16, "Partition key", "p_key", **P_KEY)
    rate_selector: int = _member(2, "How to read the rate", "rateselector", enum=Selector)
    rate: int = _member(6, "The group's rate", "rate", **RATE)
    lifetime_selector: int = _member(2, "How to read the lifetime", "packetlifetimeselector", enum=Selector)
    lifetime: int = _member(6, "The longest that a packet takes", "packetlifetime", **TIMEOUT)
    sl: int = _member(4, "Service level", "sl")
    flow_label: int = _member(20, "For the GRH", "flowlabel", hex=True)
    hop_limit: int = _member(8, "For the GRH", "hoplimit")
    scope: int = _member(4, "How far the group reaches; 2 is the subnet", "scope")
    join_state: int = _member(4, "How the port joins", "joinstate", meaning=_JOIN_STATES)
    proxy_join: int = _member(1, "Another port joins for it", "proxyjoin")
    reserved: int = reserved_bits(55)

    def summary(self) -> str:
        member = f", {self.port_gid} as {_JOIN_STATES(self.join_state)}" if self.join_state else ""
        return (
            f"group {_format_port(self.mgid, self.mlid)}{_format_path_parameters(self.mtu, self.rate, self.sl)}{member}"
        )


@part
class _Service(Header):
    # Wireshark files a ServiceRecord's fields under the LinkRecord.
    service_id: int = _link(64, "What a CM REQ asks for", "serviceid", **SERVICE_ID)
    gid: str = _link(IPV6, "The port that offers it", "servicegid")
    p_key: int = _link(16, "Partition key", "servicep_key", **P_KEY)
    reserved: int = reserved_bits(16)
    lease: int = _link(32, "Seconds that the record lasts; all ones for ever", "servicelease")


_NAME = text_of(64)


def _service_key(wireshark: str) -> Any:
    return row(Bytes(16), "Lets its holder change the record", wireshark, identifies=Content(), quiet=True)


@header("service_record", "ServiceRecord", size=176, safe=True, repeats=True)
class ServiceRecord(_Service):
    key: bytes = _service_key("infiniband.linkrecord.servicekey")
    service_name: str = row(_NAME, "The service's name")
    data8: tuple[int, ...] = row(Array(16, Int8ub), "The service's own", identifies=Content(), quiet=True)
    data16: tuple[int, ...] = row(Array(8, Int16ub), "The service's own", identifies=Content(), quiet=True)
    data32: tuple[int, ...] = row(Array(4, Int32ub), "The service's own", identifies=Content(), quiet=True)
    data64: tuple[int, ...] = row(Array(2, Int64ub), "The service's own", identifies=Content(), quiet=True)

    service_name_bytes = octets_view(
        this.service_name, _NAME, "The name as bytes", wireshark="infiniband.linkrecord.servicename"
    )

    def summary(self) -> str:
        return f'"{self.service_name}" {self.service_id:#018x} at {self.gid}'


@header("service_association_record", "ServiceAssociationRecord", size=80, safe=True, repeats=True)
class ServiceAssociationRecord(Header):
    key: bytes = _service_key("infiniband.serviceassociationrecord.servicekey")
    service_name: str = row(_NAME, "The service's name", "infiniband.serviceassociationrecord.servicename")

    def summary(self) -> str:
        return f'"{self.service_name}"'
