"""What the tracker takes from a frame. The same arithmetic serves one packet, and whole columns in `columns`.

A record has the `engine.FIELDS`:

- `src`, `dst`: host keys. A host has one key under its IPv4 address and its mapped GID, and on InfiniBand under its
  LID and its GID.
- `key`: a hash of those and the QP; `scope`: the VLANs and the VNI, or for LIDs the interface.
- `number`: the RETH's length, the AETH's MSN or the DETH's source QP.
- `size`: of the payload on the wire. `icrc`, `header_crc`: as computed, of the packet and up to the end of its BTH.
- `dscp`, `priority`, `immediate`: -1 if there is none. Any other field that the frame lacks is 0.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack
from ibwire.headers import ECN
from ibwire.headers.crcs import ICRC
from ibwire.transport import opcodes
from ibwire.transport.engine import Packet

# A LID and an IPv4 address fit in a key. A GID is hashed into what is left below these flags.
LID_KEY, IPV4_KEY = 1 << 62, 1 << 61
_MASK, _ODD = (1 << 63) - 1, 0x1E3779B97F4A7C15
_FIRST_MULTICAST_LID, _MAPPED_PREFIX = 0xC000, 0xFFFF
_NATIVE_SCOPE, _VNI_SCOPE = 1 << 62, 1 << 61

# Each is the first of its fields that the packet has, up to its extension headers.
_SOURCES = {
    "qp": "bth.dest_qp",
    "psn": "bth.psn",
    "opcode": "bth.opcode",
    "p_key": "bth.p_key",
    "syndrome": "aeth.syndrome",
    "number": "reth.dma_length aeth.msn deth.src_qp",
    "va": "reth.va atomiceth.va",
    "r_key": "reth.r_key atomiceth.r_key",
    "immediate": "immdt.value",
    "ip_id": "ipv4.id",
    "src_port": "udp.src_port",
    "priority": "lrh.sl vlan.pcp",
    "ttl": "ipv4.ttl ipv6.hop_limit grh.hop_limit",
}
_OTHER_SOURCES = {"ack_req": "bth.ack_req", "fecn": "bth.fecn", "mac": "ethernet.dst"}


class Layout(NamedTuple):
    """Where the fields of a record lie in the frames of one stack."""

    fields: dict[str, BitRange]
    traffic_class: BitRange | None
    # Of the source and of the destination. An address is one 32-bit word, or four.
    lids: list[BitRange]
    addresses: list[list[BitRange]]
    vlans: list[BitRange]
    vni: BitRange | None
    flags: int
    # Where the BTH ends.
    size: int


def mix(*values: Any) -> Any:
    """Return a 63-bit hash of some integers, or of each row of some int64 arrays."""
    state = 0
    for value in values:
        state = (state ^ value) * _ODD & _MASK
        state ^= state >> 29
    return state


def compute_key(src: Any, dst: Any, qp: Any, src_qp: Any) -> Any:
    """Return the key of a flow. `src_qp` is -1 but for a datagram."""
    return mix(src, dst, qp << 25 | src_qp + 1)


def is_other_tenant(scope: int, other: int) -> bool:
    """Return whether two scopes are two VLANs or two VNIs, which one packet has only on the two sides of a router."""
    is_same_kind = scope & _VNI_SCOPE == other & _VNI_SCOPE and not scope & _NATIVE_SCOPE
    return scope != other and bool(scope and other) and is_same_kind


def describe_scope(scope: int) -> dict[str, Any]:
    """Return the innermost `vlan`, the `vni` and the `interface` that a scope stands for."""
    if scope & _NATIVE_SCOPE:
        return {"vlan": None, "vni": None, "interface": scope ^ _NATIVE_SCOPE}
    return {
        "vlan": scope & 0xFFF or None,
        "vni": scope >> 24 & 0xFFFFFF if scope & _VNI_SCOPE else None,
        "interface": None,
    }


@registry.clear_on_change
@lru_cache(maxsize=1024)
def find_layout(stack: Stack) -> Layout | None:
    """Return the layout of a stack that has a BTH and addresses."""
    if not any(placed.spec.ends for placed in stack.transport_headers):
        return None
    # Not the headers of a tunnel around the packet, nor those of IPoIB inside it.
    start = first = stack.placed.index(stack.transport_headers[0])
    while start and stack.placed[start - 1].spec.name == "vlan":
        start -= 1
    vlans = [each.bits(each.spec.fields["id"]) for each in stack.placed[start:first]]
    own = {
        each.spec.name: each for each in stack.placed[max(0, start - 1) : len(stack.placed) - len(stack.upper_headers)]
    }
    vnis = [each.bits(each.spec.fields["vni"]) for each in stack.placed[:start] if "vni" in each.spec.fields]

    def find(names: str) -> BitRange | None:
        places = (each.partition(".") for each in names.split())
        return next(
            (own[header].bits(own[header].spec.fields[name]) for header, _, name in places if header in own), None
        )

    fields = {name: bits for name, sources in (_SOURCES | _OTHER_SOURCES).items() if (bits := find(sources))}
    network = next((own[name] for name in ("grh", "ipv6", "ipv4") if name in own), None)
    ends = [network.bits(network.spec.fields[name]) for name in network.spec.ends or ()] if network else []
    addresses = [[BitRange(at, at + 4, 0, 0xFFFFFFFF) for at in range(bits.start, bits.stop, 4)] for bits in ends]
    traffic_class = find("grh.traffic_class")
    if network and not traffic_class:
        # The DSCP and the two bits of ECN after it.
        dscp, ecn = (network.bits(network.spec.fields[name]) for name in ("dscp", "ecn"))
        traffic_class = BitRange(dscp.start, ecn.stop, ecn.shift, 0xFF)
    lids = [bits for name in ("lrh.slid", "lrh.dlid") if (bits := find(name))]
    flags = opcodes.OVER_UDP * ("udp" in own) | opcodes.HAS_GRH * ("grh" in own)
    return Layout(
        fields,
        traffic_class,
        lids,
        addresses,
        vlans,
        vnis[-1] if vnis else None,
        flags,
        stack.transport_headers[-1].stop,
    )


def read_fields(layout: Layout, read: Callable[[BitRange], Any], interface: Any) -> dict[str, Any]:
    """Return the fields that are in the headers. `read` gives a field of one frame, or of many as int64."""
    values = dict.fromkeys([*_SOURCES, *_OTHER_SOURCES], 0) | {"immediate": -1, "priority": -1, "dscp": -1, "mac": 1}
    fields: dict[str, Any] = values | {name: read(bits) for name, bits in layout.fields.items()}
    flags = layout.flags | opcodes.ACK_REQ * fields.pop("ack_req") | opcodes.MARKED * fields.pop("fecn")
    flags = flags | opcodes.ZERO_MAC * (fields.pop("mac") == 0)
    if layout.traffic_class:
        fields["dscp"], ecn = divmod(read(layout.traffic_class), 4)
        flags = flags | opcodes.ECN_CAPABLE * (ecn != ECN.NOT_ECT.value) | opcodes.MARKED * (ecn == ECN.CE.value)
    words = [[read(bits) for bits in address] for address in layout.addresses]
    ends, scope = list(map(compute_host_key, words)), 0
    for bits in layout.vlans:
        scope = (scope << 12 | read(bits)) & 0xFFFFFF
    if layout.vni:
        scope = scope | read(layout.vni) << 24 | _VNI_SCOPE
    if layout.lids:
        lids = [read(bits) for bits in layout.lids]
        # Past a router, a LID is the router's; and one multicast LID serves several groups.
        is_local: Any = True
        if words:
            is_local = (words[0][0] == words[1][0]) & (words[0][1] == words[1][1]) & (lids[1] < _FIRST_MULTICAST_LID)
        ends = [_select(is_local, lid | LID_KEY, gid) for lid, gid in zip(lids, ends or [0, 0], strict=True)]
        scope = _select(is_local, interface | _NATIVE_SCOPE, 0)
    return fields | {"flags": flags, "src": ends[0], "dst": ends[1], "scope": scope, "interface": interface}


def compute_host_key(words: list[Any]) -> Any:
    """Return the key of an address, given as 32-bit words."""
    if len(words) == 1:
        return words[0] | IPV4_KEY
    is_mapped = (words[0] | words[1] == 0) & (words[2] == _MAPPED_PREFIX)
    return _select(is_mapped, words[3] | IPV4_KEY, mix(*words) % IPV4_KEY)


def _select(condition: Any, one: Any, other: Any) -> Any:
    return other + (one - other) * condition


def read_packet(packet: DecodedPacket, frame: int, time_ns: int, interface: int = 0) -> Packet | None:
    """Return the record of one packet, or None if the tracker does not follow it."""
    data, stack = bytes(packet), packet._stack
    if not (layout := find_layout(stack)):
        return None
    fields = read_fields(layout, lambda bits: bits.read(data), interface)
    opcode, stop, verdict = fields["opcode"], packet.stop, packet.icrc
    flags = opcodes.OPCODE_FLAGS[opcode]
    is_cut = packet._truncated_header is not None and len(data) < layout.size + opcodes.EXTENSION_SIZES[opcode]
    # Without its DETH a datagram has no sender.
    if not flags or (is_cut and flags & opcodes.IS_DATAGRAM):
        return None
    flags |= fields.pop("flags") | opcodes.SYNDROME_FLAGS[fields["syndrome"]] | opcodes.NO_EXTENSION * is_cut
    flags |= {"good": opcodes.GOOD_ICRC, "bad": opcodes.BAD_ICRC}.get(verdict.status, 0)
    flags |= opcodes.TRIMMED * bool(stop and stop.limit != "snaplen" and verdict.status != "good")
    size = max(0, packet._measure_extents().payload_end - layout.size - opcodes.EXTENSION_SIZES[opcode])
    src_qp = fields["number"] if flags & opcodes.IS_DATAGRAM else -1
    return Packet(
        **fields | {"va": fields["va"] - (fields["va"] >> 63 << 64)},
        frame=frame,
        time=time_ns,
        key=compute_key(fields["src"], fields["dst"], fields["qp"], src_qp),
        flags=flags,
        size=size * opcodes.HAS_PAYLOAD[opcode],
        icrc=verdict.expected or 0,
        header_crc=stack.crcs[ICRC.name].compute(data, layout.size),
    )
