"""Where the tracker's fields lie in a stack of headers, and the record of one packet. `columns` does whole tables."""

from array import array
from functools import lru_cache
from typing import Any

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.spec import BitRange, PlacedHeader
from ibwire.codec.stack import Stack
from ibwire.headers.crcs import ICRC
from ibwire.transport import opcodes
from ibwire.transport.engine import Packet
from ibwire.transport.gather import FIELDS, Address, Bits, Key, Layout, gather

# In place of the length of a frame that has all its headers.
UNCUT = 1 << 32

# Each is the first of its fields that the packet has, up to its extension headers.
_SOURCES = {
    "slid": "lrh.slid",
    "dlid": "lrh.dlid",
    "mac": "ethernet.dst",
    "priority": "lrh.sl vlan.pcp",
    "dscp": "ipv4.dscp ipv6.dscp",
    "ecn": "ipv4.ecn ipv6.ecn",
    "ttl": "ipv4.ttl ipv6.hop_limit grh.hop_limit",
    "ip_id": "ipv4.id",
    "src_port": "udp.src_port",
    "opcode": "bth.opcode",
    "solicited": "bth.solicited",
    "p_key": "bth.p_key",
    "fecn": "bth.fecn",
    "qp": "bth.dest_qp",
    "ack_req": "bth.ack_req",
    "psn": "bth.psn",
    # A request has no syndrome, and every version is below the syndromes of the NAKs.
    "syndrome": "aeth.syndrome bth.version",
    "number": "reth.dma_length aeth.msn deth.src_qp",
    "va": "reth.va atomiceth.va atomicacketh.original_value",
    "r_key": "reth.r_key atomiceth.r_key",
    "immediate": "immdt.value",
}
_DEFAULTS = {"priority": -1, "dscp": -1, "mac": 1}


def is_other_tenant(scope: int, other: int) -> bool:
    """Return whether two scopes are two VLANs or two VNIs, which one packet has only on the two sides of a router."""
    is_same_kind = scope & Key.VNI == other & Key.VNI and not scope & Key.NATIVE
    return scope != other and bool(scope and other) and is_same_kind


def describe_scope(scope: int) -> dict[str, Any]:
    """Return the innermost `vlan`, the `vni` and the `interface` that a scope stands for."""
    if scope & Key.NATIVE:
        return {"vlan": None, "vni": None, "interface": scope ^ Key.NATIVE}
    return {
        "vlan": scope & 0xFFF or None,
        "vni": scope >> 24 & 0xFFFFFF if scope & Key.VNI else None,
        "interface": None,
    }


def compute_host_key(address: bytes) -> int:
    """Return the key of an IP address or a GID."""
    return Address(0, len(address)).read_key(address, 0)


@registry.clear_on_change
@lru_cache(maxsize=1024)
def locate_fields(stack: Stack) -> dict[str, BitRange]:
    """Return where a stack has each of `_SOURCES`."""
    own, places = _list_own_headers(stack), {}
    for name, sources in _SOURCES.items():
        for header, _, member in (each.partition(".") for each in reversed(sources.split())):
            if header in own:
                places[name] = own[header].bits(own[header].spec.fields[member])
    if grh := own.get("grh"):
        traffic_class = grh.bits(grh.spec.fields["traffic_class"])
        places["dscp"] = traffic_class._replace(shift=traffic_class.shift + 2, mask=0x3F)
        places["ecn"] = traffic_class._replace(mask=3)
    return places


def _find_vlans(stack: Stack) -> slice:
    """Return the places in a stack of the VLAN tags just before its transport's headers."""
    start = stop = stack.placed.index(stack.transport_headers[0])
    while start and stack.placed[start - 1].spec.name == "vlan":
        start -= 1
    return slice(start, stop)


def _list_own_headers(stack: Stack) -> dict[str, PlacedHeader]:
    # Not the headers of a tunnel around an RDMA packet, nor those of IPoIB inside it.
    start = max(0, _find_vlans(stack).start - 1) if stack.transport_headers else 0
    return {each.spec.name: each for each in stack.placed[start : len(stack.placed) - len(stack.upper_headers)]}


@registry.clear_on_change
@lru_cache(maxsize=1024)
def find_layout(stack: Stack) -> Layout | None:
    """Return the layout of a stack that has a BTH and addresses."""
    if not any(placed.spec.ends for placed in stack.transport_headers):
        return None
    own, tags = _list_own_headers(stack), _find_vlans(stack)
    vlans = [None, None, *(each.bits(each.spec.fields["id"]) for each in stack.placed[tags])]
    outer = stack.placed[: tags.start]
    vnis = [None, *(each.bits(each.spec.fields["vni"]) for each in outer if "vni" in each.spec.fields)]
    places = {name: locate_fields(stack).get(name) for name in _SOURCES}
    places |= {"outer_vlan": vlans[-2], "vlan": vlans[-1], "vni": vnis[-1]}
    network = next((own[name] for name in ("grh", "ipv6", "ipv4") if name in own), None)
    ends = (
        [network.bits(network.spec.fields[name])[:2] for name in network.spec.ends or ()] if network else [(0, 0)] * 2
    )
    return Layout(
        opcodes.OVER_UDP * ("udp" in own) | opcodes.HAS_GRH * ("grh" in own) | opcodes.HAS_IMMEDIATE * ("immdt" in own),
        stack.transport_headers[-1].stop,
        max(bits.stop for bits in places.values() if bits),
        Address(*ends[0]),
        Address(*ends[1]),
        **{name: Bits(*bits) if bits else Bits(default=_DEFAULTS.get(name, 0)) for name, bits in places.items()},
    )


def read_packet(packet: DecodedPacket, frame: int, time_ns: int, interface: int = 0) -> Packet | None:
    """Return the record of one packet, or None if the tracker does not follow it."""
    data, stack = bytes(packet), packet._stack
    if not (layout := find_layout(stack)):
        return None
    stop, verdict = packet.stop, packet.icrc
    flags = opcodes.ICRC_FLAGS.get(verdict.status, 0)
    flags |= opcodes.TRIMMED * bool(stop and stop.limit != "snaplen" and verdict.status != "good")
    sizes = len(data) if packet._truncated_header else UNCUT, packet._measure_extents().payload_end
    crcs = verdict.expected or 0, stack.crcs[ICRC.name].compute(data, layout.size)
    given, record = array("q", [0, *sizes, flags, frame, time_ns, interface, *crcs]), array("q", [0] * len(FIELDS))
    gather([layout], array("q", [0]), data, _reshape(given, len(given), 1), _reshape(record, 1, len(record)))
    fields: dict[str, Any] = dict(zip(FIELDS, record, strict=True))
    return Packet(**fields) if fields["flags"] else None


def _reshape(values: "array[int]", *shape: int) -> memoryview:
    return memoryview(values).cast("B").cast("q", shape)
