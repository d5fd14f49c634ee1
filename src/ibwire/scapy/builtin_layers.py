"""The headers for which scapy has built-in layers, and how those layers bind to the generated ones."""

from typing import Any

from scapy.layers import inet, inet6, l2, vxlan
from scapy.packet import Packet

from ibwire import headers
from ibwire.codec.fields import Field, NextHeader, TailSize
from ibwire.codec.spec import Spec

# scapy's layers that cover exactly the bytes of one of our headers.
BUILTIN_LAYERS: dict[Spec, type[Packet]] = {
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
_SPEC_BY_CLASS: dict[type, Spec] = {builtin: spec for spec, builtin in BUILTIN_LAYERS.items()}

# scapy splits these into layers differently, or has them only once a contrib module is loaded.
_INEXACT_BUILTINS = (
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
# Every header that is left to scapy's own layers when scapy dissects.
BUILTIN_SPECS = frozenset([*BUILTIN_LAYERS, *(cls._spec for cls in _INEXACT_BUILTINS)])


def get_layer_spec(layer: Packet | None) -> Spec | None:
    """Return the spec of the header that a generated or built-in layer represents, if any."""
    cls = type(layer)
    return getattr(cls, "_spec", None) or next(filter(None, map(_SPEC_BY_CLASS.get, cls.__mro__)), None)


def get_binding_values(parent: Spec, following: Spec) -> dict[Field, int]:
    """Return the field values by which `parent` selects `following`. As in the codec, an opcode is never implied."""
    edges = parent.edges_to(following)
    # If several header chains start with `following`, the choice must wait until the rest is stacked.
    when = edges[0].when if edges and all(edge.chain == edges[0].chain for edge in edges) else {}
    values = {parent.fields[name]: int(value) for name, value in when.items()}
    return {
        declared: value
        for declared, value in values.items()
        if isinstance(declared.role, NextHeader) or (isinstance(declared.role, TailSize) and value)
    }


def build_overload_fields(following: Spec) -> dict[type[Packet], dict[str, Any]]:
    """Return a layer's `overload_fields`: the values that stacking it sets in each built-in layer below."""
    found = {}
    for parent, builtin in BUILTIN_LAYERS.items():
        if values := get_binding_values(parent, following):
            if builtin is inet.UDP:
                # scapy's default is 53, which makes every other tool take the packet for DNS.
                source = parent.fields["src_port"]
                values[source] = source.default
            found[builtin] = {_find_builtin_field_name(builtin, declared): value for declared, value in values.items()}
    return found


def _find_builtin_field_name(builtin: type[Packet], declared: Field) -> str:
    """Return the name of the built-in layer's field at the same bit offset as one of ours."""
    offset = 0.0
    for field in builtin.fields_desc:
        if offset == declared.offset:
            return field.name
        offset += 8 * field.sz
    raise LookupError(f"scapy's {builtin.__name__} has no field in the place of {declared.name}")


def dissect_builtin(spec: Spec, header: bytes) -> Packet | None:
    """Return a header as scapy's built-in layer, or None if there is none that rebuilds the same bytes."""
    if spec not in BUILTIN_LAYERS:
        return None
    try:
        layer = BUILTIN_LAYERS[spec](header)
        trial = layer.copy()
        trial.clear_cache()
        return layer if get_layer_spec(layer) is spec and trial.self_build() == header else None
    except Exception:  # scapy's dissectors raise anything
        return None
