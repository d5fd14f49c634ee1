"""Taking a packet out of a tunnel, and moving its transport onto another kind of link."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.encoder import assemble
from ibwire.codec.packet import Header
from ibwire.errors import EncodeError
from ibwire.headers import GRH, LRH, UDP, VLAN, Ethernet, IPv4, IPv6
from ibwire.headers.crcs import ICRC, VCRC
from ibwire.headers.routing import MANAGEMENT_VL
from ibwire.values import GID

TARGETS = ("native", "roce-v1", "roce-v2")

# A port that has only a LID gets it as the low half of an address in the benchmarking range, and of a MAC.
_LID_NETWORK = IPv4Network("198.18.0.0/16")
LID_MAC = bytes.fromhex("02000000")
_NATIVE_LINKS = ("infiniband", "flow-control")
ASSIGNED_LIDS = range(0x100, 0xC000)
MULTICAST_LIDS = range(0xC000, 0xFFFF)


def unwrap(packet: DecodedPacket) -> DecodedPacket:
    """The innermost frame of a tunnel. A tunnel of bare IP leaves its link's header in place."""
    stack, data = packet._stack, bytes(packet)
    classes = [placed.spec.cls for placed in stack.placed]
    if packet._blocked and packet._blocked.spec.cls is Ethernet:
        classes.append(Ethernet)
    networks = [at for at, cls in enumerate(classes) if cls in (IPv4, IPv6)]
    if not networks or LRH in classes:
        return packet
    frames = [at for at, cls in enumerate(classes) if cls is Ethernet and at > networks[0]]
    # Bare IP is IP with no frame between it and the IP before.
    bare = [at for at in networks[1:] if not frames or any(frames[-1] < before < at for before in networks)]
    if not frames and not bare:
        return packet
    inner = max(frames + bare)
    start = stack.placed[inner].start if inner < len(stack.placed) else stack.size
    end = min(bound.end(data) for bound in stack.bounds if bound.floor <= start)
    # A mirror that says that it cut the frame leaves the frame's own lengths to say how long it was.
    size = max(end, packet.declared_length if packet["erspan.truncated"] else 0) - start
    if not bare:
        return packet._with_bytes(data[start:end], "ethernet", size)
    link_headers = packet.headers[
        frames[-1] if frames else 0 : min(at for at in networks if not frames or at > frames[-1])
    ]
    prefix = _announcing(link_headers, packet.headers[inner])
    return packet._with_bytes(prefix + data[start:end], "ethernet" if frames else packet.link, len(prefix) + size)


def _announcing(link_headers: tuple[Header, ...], network: Header) -> bytes:
    if not link_headers:
        return b""
    *before, last = link_headers
    return b"".join(map(bytes, [*before, last.replace(**last._spec.edges_to(network._spec)[0].when)]))


class Conversion:
    """Puts new headers before the BTH. All from the BTH through the pad stays, and so does the ICRC's verdict."""

    def __init__(self, target: str) -> None:
        self._target = target
        self._lids: dict[range, dict[IPv6Address, int]] = {}

    def __call__(self, packet: DecodedPacket) -> DecodedPacket | None:
        to_native = self._target == "native"
        stack, bth = packet._stack, packet.bth
        if not bth or _kind_of(packet) == self._target:
            return packet if to_native == (packet.link in _NATIVE_LINKS) else None
        data, extents, start = bytes(packet), packet._measured(), stack.crcs[ICRC.name].stop
        end = extents.declared_end - sum(seal.crc.size for seal in stack.crcs.values())
        # Of a cut packet, all that is known to be inside it.
        kept = data[start : min(end, *(bound.end(data) for bound in stack.bounds))]
        errors: dict[int | str, int] = {
            name: (found.value or 0) ^ found.expected
            for name in (ICRC.name, VCRC.name)
            if (found := getattr(packet, name)) and found.expected is not None
        }
        headers = [*(self._native(packet) if to_native else self._roce(packet)), bth]
        whole = assemble(headers, kept.ljust(end - start, b"\0"), {"pad": b""}, errors)
        size = len(whole) if ICRC.name in errors else sum(len(bytes(header)) for header in headers) + len(kept)
        return decode(whole[:size], "infiniband" if to_native else "ethernet", wire_length=len(whole))

    def _native(self, packet: DecodedPacket) -> list[Header]:
        grh = _as_grh(packet)
        gids = [IPv6Address(grh.sgid), IPv6Address(grh.dgid)]
        macs = (packet.ethernet.src, packet.ethernet.dst) if packet.ethernet else ("", "")
        slid, dlid = map(self._lid, gids, macs)
        lrh = LRH(vl=0 if packet.bth.dest_qp else MANAGEMENT_VL, slid=slid, dlid=dlid)
        return [lrh] if gids == [_gid_of(slid), _gid_of(dlid)] else [lrh, grh]

    def _lid(self, gid: IPv6Address, mac: str) -> int:
        octets = bytes.fromhex(mac.replace(":", ""))
        if octets.startswith(LID_MAC):
            return int.from_bytes(octets.removeprefix(LID_MAC))
        pool = MULTICAST_LIDS if group_mac(gid) else ASSIGNED_LIDS
        assigned = self._lids.setdefault(pool, {})
        if gid not in assigned:
            if len(assigned) == len(pool):
                raise EncodeError("the capture has more addresses than a subnet has LIDs")
            assigned[gid] = pool[len(assigned)]
        return assigned[gid]

    def _roce(self, packet: DecodedPacket) -> list[Header]:
        grh, link = _as_grh(packet), list(_link_headers(packet))
        if packet.lrh and (group := group_mac(grh.dgid)):
            link[0] = link[0].replace(dst=group)
        if self._target == "roce-v1":
            return [*link, grh]
        source, destination = (IPv6Address(gid).ipv4_mapped for gid in (grh.sgid, grh.dgid))
        marks = {"dscp": grh.dscp, "ecn": grh.ecn}
        ip: Header = IPv6(src=grh.sgid, dst=grh.dgid, flow_label=grh.flow_label, hop_limit=grh.hop_limit, **marks)
        if source and destination:
            ip = IPv4(src=str(source), dst=str(destination), ttl=grh.hop_limit, **marks)
        return [*link, ip, UDP(checksum=0)]


def _kind_of(packet: DecodedPacket) -> str:
    native, roce_v1, roce_v2 = TARGETS
    return native if packet.lrh else roce_v2 if packet._stack.carriers[-2].spec.cls is UDP else roce_v1


def group_mac(address: str | IPv6Address) -> str | None:
    """Where Ethernet sends a multicast address (RFC 1112 and RFC 2464); None for any other."""
    ip = GID.from_ip(address).ip
    if not ip.is_multicast:
        return None
    mac = 0x01005E << 24 | int(ip) % 2**23 if ip.version == 4 else 0x3333 << 32 | int(ip) % 2**32
    return mac.to_bytes(6).hex(":")


def _gid_of(lid: int) -> IPv6Address:
    return _mapped(_LID_NETWORK[lid])


def _mapped(address: IPv4Address | str) -> IPv6Address:
    return IPv6Address(f"::ffff:{address}")


def _as_grh(packet: DecodedPacket) -> GRH:
    """The network header under the BTH, whatever it was."""
    under = packet.headers[: packet.headers.index(packet.bth)]
    match next(header for header in reversed(under) if isinstance(header, LRH | GRH | IPv4 | IPv6)):
        case GRH() as grh:
            return grh.replace(payload_length=None)
        case IPv4() as ip:
            return GRH(
                sgid=str(_mapped(ip.src)), dgid=str(_mapped(ip.dst)), traffic_class=ip.traffic_class, hop_limit=ip.ttl
            )
        case IPv6() as ip:
            return GRH(
                sgid=ip.src,
                dgid=ip.dst,
                traffic_class=ip.traffic_class,
                flow_label=ip.flow_label,
                hop_limit=ip.hop_limit,
            )
        case lrh:
            return GRH(sgid=str(_gid_of(lrh.slid)), dgid=str(_gid_of(lrh.dlid)))


def _link_headers(packet: DecodedPacket) -> Iterable[Header]:
    """The innermost Ethernet header and its tags, or one made from the LIDs."""
    if lrh := packet.lrh:
        return [
            Ethernet(
                **{end: (LID_MAC + lid.to_bytes(2)).hex(":") for end, lid in (("src", lrh.slid), ("dst", lrh.dlid))}
            )
        ]
    link: list[Header] = [Ethernet()]
    for header in packet.headers:
        if isinstance(header, Ethernet | VLAN):
            link = [header] if isinstance(header, Ethernet) else [*link, header]
    return [*link[:-1], link[-1].replace(ethertype=None)]
