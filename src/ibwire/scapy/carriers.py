"""The headers for which scapy has layers of its own, and how those stand in for the generated ones."""

from typing import Any

from scapy.layers import inet, inet6, l2, vxlan
from scapy.packet import Packet

from ibwire import headers
from ibwire.codec.fields import Field
from ibwire.codec.roles import NextHeader, Sizer
from ibwire.codec.spec import Spec

# scapy's layers that cover exactly the bytes of one of our headers.
TWINS: dict[Spec, type[Packet]] = {
    headers.Ethernet._spec: l2.Ether,
    headers.VLAN._spec: l2.Dot1Q,
    headers.LinuxSLL._spec: l2.CookedLinux,
    headers.LinuxSLL2._spec: l2.CookedLinuxV2,
    headers.ARP._spec: l2.ARP,
    headers.GRE._spec: l2.GRE,
    headers.IPv4._spec: inet.IP,
    headers.UDP._spec: inet.UDP,
    headers.TCP._spec: inet.TCP,
    headers.IPv6._spec: inet6.IPv6,
    headers.VXLAN._spec: vxlan.VXLAN,
}
_SPECS: dict[type, Spec] = {twin: spec for spec, twin in TWINS.items()}

# scapy divides these otherwise, or has them only once a module of its contrib is loaded.
_COUSINS = (
    headers.ICMP,
    headers.ICMPv6,
    headers.NeighborDiscovery,
    headers.RouterSolicitation,
    headers.LinkAddressOption,
    headers.IPv6Extension,
    headers.Geneve,
    headers.ERSPAN1,
    headers.ERSPAN2,
    headers.ERSPAN3,
)
CARRIERS = frozenset([*TWINS, *(cls._spec for cls in _COUSINS)])


def spec_of(layer: Packet | None) -> Spec | None:
    """The header that a generated layer or a twin stands for."""
    cls = type(layer)
    return getattr(cls, "_spec", None) or next((_SPECS[base] for base in cls.__mro__ if base in _SPECS), None)


def announcement(parent: Spec, following: Spec) -> dict[Field, int]:
    """The values by which `parent` says that `following` comes next. As in the codec, an opcode is never implied."""
    edges = parent.edges_to(following)
    # Which of several chains it is shows only when the rest is stacked.
    when = edges[0].when if edges and all(edge.chain == edges[0].chain for edge in edges) else {}
    values = {parent.fields[name]: int(value) for name, value in when.items()}
    return {
        member: value
        for member, value in values.items()
        if isinstance(member.role, NextHeader) or (isinstance(member.role, Sizer) and value)
    }


def overloads(following: Spec) -> dict[type[Packet], dict[str, Any]]:
    """What stacking a layer on each twin sets in that twin."""
    found = {}
    for parent, twin in TWINS.items():
        if values := announcement(parent, following):
            if twin is inet.UDP:
                # scapy's default is 53, which makes every other tool take the packet for DNS.
                source = parent.fields["src_port"]
                values[source] = source.default
            found[twin] = {_name_in(twin, member): value for member, value in values.items()}
    return found


def _name_in(twin: type[Packet], member: Field) -> str:
    """What scapy calls the field in this place."""
    offset = 0.0
    for field in twin.fields_desc:
        if offset == member.offset:
            return field.name
        offset += 8 * field.sz
    raise LookupError(f"scapy's {twin.__name__} has no field in the place of {member.name}")


def twin_from(spec: Spec, header: bytes) -> Packet | None:
    """scapy's own layer for a header, unless there is none whose fields can hold these bytes."""
    if spec not in TWINS:
        return None
    try:
        layer = TWINS[spec](header)
        trial = layer.copy()
        trial.clear_cache()
        return layer if spec_of(layer) is spec and trial.self_build() == header else None
    except Exception:  # scapy's dissectors raise anything
        return None
