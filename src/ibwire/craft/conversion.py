"""Decapsulation of tunnels, and conversion of packets between InfiniBand, RoCE v1 and RoCE v2."""

from ipaddress import IPv4Address, IPv4Network, IPv6Address

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.packet import Header, encode_headers
from ibwire.errors import EncodeError
from ibwire.headers import GRH, LRH, UDP, VLAN, Ethernet, IPv4, IPv6
from ibwire.headers.crcs import ICRC, VCRC
from ibwire.headers.routing import MANAGEMENT_VL
from ibwire.values import GID, MULTICAST_LIDS

TARGET_LINKS = ("native", "roce-v1", "roce-v2")

# A port that has only a LID gets an IP address (in the benchmarking range) and a MAC that end in the LID.
_LID_NETWORK = IPv4Network("198.18.0.0/16")
_LID_MAC_PREFIX = bytes.fromhex("02000000")
_NATIVE_LINKS = ("infiniband", "flow-control")
ASSIGNABLE_LIDS = range(0x100, MULTICAST_LIDS.start)


def decapsulate(packet: DecodedPacket) -> DecodedPacket:
    """Return the innermost frame of a tunnel. An inner IP packet with no Ethernet header keeps the outer one."""
    stack, data = packet._stack, bytes(packet)
    classes = [header.spec.cls for header in stack.placed]
    if packet._truncated_header and packet._truncated_header.spec.cls is Ethernet:
        classes.append(Ethernet)
    ips = [at for at, cls in enumerate(classes) if cls in (IPv4, IPv6)]
    if not ips or LRH in classes:
        return packet
    ethernets = [at for at, cls in enumerate(classes) if cls is Ethernet and at > ips[0]]
    # IP headers with no Ethernet header between them and the IP header before.
    bare_ips = [at for at in ips[1:] if not ethernets or any(ethernets[-1] < before < at for before in ips)]
    if not ethernets and not bare_ips:
        return packet
    inner = max(ethernets + bare_ips)
    start = stack.placed[inner].start if inner < len(stack.placed) else stack.size
    end = min(bound.end(data) for bound in stack.length_fields if bound.floor <= start)
    # If the mirror truncated the frame, the frame's own length fields give its original size.
    size = max(end, packet.declared_length if packet["erspan.truncated"] else 0) - start
    if not bare_ips:
        return packet._with_bytes(data[start:end], "ethernet", size)
    first_ip = min(at for at in ips if not ethernets or at > ethernets[-1])
    link_headers = packet.headers[ethernets[-1] if ethernets else 0 : first_ip]
    prefix = _pack_link_headers(link_headers, packet.headers[inner])
    return packet._with_bytes(prefix + data[start:end], "ethernet" if ethernets else packet.link, len(prefix) + size)


def _pack_link_headers(link_headers: tuple[Header, ...], network: Header) -> bytes:
    """Return the bytes of the link headers, with the protocol field of the last set for the `network` header."""
    if not link_headers:
        return b""
    *before, last = link_headers
    return b"".join(map(bytes, [*before, last.replace(**last._spec.edges_to(network._spec)[0].when)]))


class LinkConverter:
    """A callable that moves a packet to the `target` link by replacing the headers before its BTH.

    The bytes from the BTH through the pad are kept, and a bad ICRC stays bad. A packet with no BTH gives None, unless
    the target link can carry it unchanged.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._lids: dict[range, dict[IPv6Address, int]] = {}

    def __call__(self, packet: DecodedPacket) -> DecodedPacket | None:
        to_native = self._target == "native"
        stack, bth = packet._stack, packet.bth
        if not bth or _identify_link(packet) == self._target:
            return packet if to_native == (packet.link in _NATIVE_LINKS) else None
        data, extents, start = bytes(packet), packet._measure_extents(), stack.crcs[ICRC.name].stop
        end = extents.declared_end - sum(each.crc.size for each in stack.crcs.values())
        # From a truncated packet, keep only the bytes that every length field covers.
        kept = data[start : min(end, *(bound.end(data) for bound in stack.length_fields))]
        errors: dict[int | str, int] = {
            name: (found.value or 0) ^ found.expected
            for name in (ICRC.name, VCRC.name)
            if (found := getattr(packet, name)) and found.expected is not None
        }
        headers = [*(self._build_native_headers(packet) if to_native else self._build_roce_headers(packet)), bth]
        whole = encode_headers(headers, kept.ljust(end - start, b"\0"), {"pad": b""}, errors)
        size = len(whole) if ICRC.name in errors else sum(len(bytes(header)) for header in headers) + len(kept)
        return decode(whole[:size], "infiniband" if to_native else "ethernet", wire_length=len(whole))

    def _build_native_headers(self, packet: DecodedPacket) -> list[Header]:
        grh = _convert_to_grh(packet)
        gids = [IPv6Address(grh.sgid), IPv6Address(grh.dgid)]
        macs = (packet.ethernet.src, packet.ethernet.dst) if packet.ethernet else ("", "")
        slid, dlid = map(self._assign_lid, gids, macs)
        lrh = LRH(vl=0 if packet.bth.dest_qp else MANAGEMENT_VL, slid=slid, dlid=dlid)
        return [lrh] if gids == [_derive_gid(slid), _derive_gid(dlid)] else [lrh, grh]

    def _assign_lid(self, gid: IPv6Address, mac: str) -> int:
        if (lid := decode_lid_mac(pack_mac(mac))) is not None:
            return lid
        pool = MULTICAST_LIDS if map_multicast_mac(gid) else ASSIGNABLE_LIDS
        assigned = self._lids.setdefault(pool, {})
        if gid not in assigned:
            if len(assigned) == len(pool):
                raise EncodeError("the capture has more addresses than a subnet has LIDs")
            assigned[gid] = pool[len(assigned)]
        return assigned[gid]

    def _build_roce_headers(self, packet: DecodedPacket) -> list[Header]:
        grh, link = _convert_to_grh(packet), _build_ethernet_headers(packet)
        if packet.lrh and (group := map_multicast_mac(grh.dgid)):
            link[0] = link[0].replace(dst=group)
        if self._target == "roce-v1":
            return [*link, grh]
        source, destination = (IPv6Address(gid).ipv4_mapped for gid in (grh.sgid, grh.dgid))
        marks = {"dscp": grh.dscp, "ecn": grh.ecn}
        ip: Header = IPv6(src=grh.sgid, dst=grh.dgid, flow_label=grh.flow_label, hop_limit=grh.hop_limit, **marks)
        if source and destination:
            ip = IPv4(src=str(source), dst=str(destination), ttl=grh.hop_limit, **marks)
        return [*link, ip, UDP(checksum=0)]


def _identify_link(packet: DecodedPacket) -> str:
    native, roce_v1, roce_v2 = TARGET_LINKS
    return native if packet.lrh else roce_v2 if packet._stack.transport_headers[-2].spec.cls is UDP else roce_v1


def map_multicast_mac(address: str | IPv6Address) -> str | None:
    """Return the MAC for a multicast IP address or GID (RFC 1112 and RFC 2464), or None for any other address."""
    ip = GID.from_ip(address).ip
    if not ip.is_multicast:
        return None
    mac = 0x01005E << 24 | int(ip) % 2**23 if ip.version == 4 else 0x3333 << 32 | int(ip) % 2**32
    return mac.to_bytes(6).hex(":")


def pack_mac(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def encode_lid_mac(lid: int) -> bytes:
    """Return the MAC that stands for a port that has only a LID."""
    return _LID_MAC_PREFIX + lid.to_bytes(2)


def decode_lid_mac(mac: bytes) -> int | None:
    """Return the LID in a MAC made by `encode_lid_mac`, or None for any other MAC."""
    return int.from_bytes(mac.removeprefix(_LID_MAC_PREFIX)) if mac.startswith(_LID_MAC_PREFIX) else None


def _derive_gid(lid: int) -> IPv6Address:
    return _to_ipv4_mapped(_LID_NETWORK[lid])


def _to_ipv4_mapped(address: IPv4Address | str) -> IPv6Address:
    return IPv6Address(f"::ffff:{address}")


def _convert_to_grh(packet: DecodedPacket) -> GRH:
    """Return a GRH equivalent to the last LRH, GRH or IP header before the BTH."""
    under = packet.headers[: packet.headers.index(packet.bth)]
    match next(header for header in reversed(under) if isinstance(header, LRH | GRH | IPv4 | IPv6)):
        case GRH() as grh:
            return grh.replace(payload_length=None)
        case IPv4() as ip:
            sgid, dgid = (str(_to_ipv4_mapped(address)) for address in (ip.src, ip.dst))
            return GRH(sgid=sgid, dgid=dgid, traffic_class=ip.traffic_class, hop_limit=ip.ttl)
        case IPv6() as ip:
            shared = {name: getattr(ip, name) for name in ("traffic_class", "flow_label", "hop_limit")}
            return GRH(sgid=ip.src, dgid=ip.dst, **shared)
        case lrh:
            return GRH(sgid=str(_derive_gid(lrh.slid)), dgid=str(_derive_gid(lrh.dlid)))


def _build_ethernet_headers(packet: DecodedPacket) -> list[Header]:
    """Return the innermost Ethernet header and its VLAN tags, or an Ethernet header derived from the LIDs."""
    if lrh := packet.lrh:
        return [Ethernet(src=encode_lid_mac(lrh.slid).hex(":"), dst=encode_lid_mac(lrh.dlid).hex(":"))]
    link: list[Header] = [Ethernet()]
    for header in packet.headers:
        if isinstance(header, Ethernet | VLAN):
            link = [header] if isinstance(header, Ethernet) else [*link, header]
    return [*link[:-1], link[-1].replace(ethertype=None)]
