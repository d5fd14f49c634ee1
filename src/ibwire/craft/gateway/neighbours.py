"""The link addresses inside ARP and neighbour discovery, which must be of the kind of link that they travel on."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.craft.gateway.dropped import DroppedError
from ibwire.headers import ARP, ICMPv6, IPv6, IPv6Extension, LinkAddressOption, NeighborDiscovery
from ibwire.headers.ethernet import EtherType
from ibwire.headers.host import (
    ETHERNET_HARDWARE,
    INFINIBAND_HARDWARE,
    LINK_ADDRESS_SIZE,
    NEIGHBOR_ADVERTISEMENT,
    NEIGHBOR_SOLICITATION,
)

MAC_SIZE = 6
_HARDWARE = {MAC_SIZE: ETHERNET_HARDWARE, LINK_ADDRESS_SIZE: INFINIBAND_HARDWARE}
# What goes before an address to fill its option to a multiple of 8 bytes (RFC 4391, section 9.3).
_FILL = {MAC_SIZE: b"", LINK_ADDRESS_SIZE: bytes(2)}
_ADDRESS_SIZES = {len(fill) + size: size for size, fill in _FILL.items()}
_SENDER_OPTION, _TARGET_OPTION = 1, 2

_ROUTER_SOLICITATION, _ROUTER_ADVERTISEMENT, _REDIRECT = 133, 134, 137
# The bytes between the ICMPv6 header and the options (RFC 4861, section 4).
_BODY_SIZES = {
    _ROUTER_SOLICITATION: 4,
    _ROUTER_ADVERTISEMENT: 12,
    NEIGHBOR_SOLICITATION: NeighborDiscovery._spec.size,
    NEIGHBOR_ADVERTISEMENT: NeighborDiscovery._spec.size,
    _REDIRECT: 36,
}


class Mention(NamedTuple):
    """A link address in a datagram. The "other" is the next hop in a redirect."""

    whose: Literal["sender", "target", "other"]
    address: bytes


# Gives the address of the new kind, or None if there is none to give.
Rename = Callable[[Mention], bytes | None]


def is_discovery(datagram: DecodedPacket) -> bool:
    """Whether it is ARP or neighbour discovery."""
    return isinstance(datagram.headers[0], ARP) or _icmpv6(datagram) is not None


def mentions(datagram: DecodedPacket) -> list[Mention]:
    if isinstance(arp := datagram.headers[0], ARP):
        return _in_arp(arp)
    return [mention for _, mention in _options(datagram) if mention] if _icmpv6(datagram) else []


def readdressed(datagram: DecodedPacket, rename: Rename, size: int) -> DecodedPacket:
    """ARP or neighbour discovery with addresses of this size. One with no new name becomes zeros, or is left out."""
    if isinstance(arp := datagram.headers[0], ARP):
        sender, target = _in_arp(arp)
        known = rename(target) if any(target.address) else None
        new = arp.replace(
            hardware_type=_HARDWARE[size],
            hardware_size=size,
            sender_hardware=rename(sender) or bytes(size),
            target_hardware=known or bytes(size),
        )
        return decode(bytes(new), datagram.link)
    options = list(_options(datagram))
    old = bytes(datagram)
    data = bytearray(old[: len(old) - sum(len(bytes(option)) for option, _ in options)])
    for option, mention in options:
        if not mention:
            data += bytes(option)
        elif address := rename(mention):
            data += bytes(LinkAddressOption(type=option.type, address=_FILL[size] + address))
    ip, seal = datagram._stack.placed[0], datagram._stack.checksums[ICMPv6._spec.name]
    ip.bits(ip.spec.fields["payload_length"]).write(data, len(data) - ip.stop)
    seal.miss(data, b"", seal.residue(old))
    return decode(data, datagram.link)


def _in_arp(arp: ARP) -> list[Mention]:
    if (arp.protocol_type, arp.protocol_size) != (EtherType.IPV4, 4) or arp.hardware_size not in _HARDWARE:
        raise DroppedError("malformed")
    is_announcement = arp.target_hardware == arp.sender_hardware
    return [
        Mention("sender", arp.sender_hardware),
        Mention("sender" if is_announcement else "target", arp.target_hardware),
    ]


def _icmpv6(datagram: DecodedPacket) -> ICMPv6 | None:
    """The header of neighbour discovery on this link, not in a tunnel."""
    if not isinstance(datagram.headers[0], IPv6):
        return None
    carried = next((each for each in datagram.headers[1:] if not isinstance(each, IPv6Extension)), None)
    return carried if isinstance(carried, ICMPv6) and carried.type in _BODY_SIZES else None


def _options(datagram: DecodedPacket) -> Iterator[tuple[LinkAddressOption, Mention | None]]:
    """Options of every type have the shape of the one for a link address."""
    data, icmp = bytes(datagram), _icmpv6(datagram)
    assert icmp
    if len(data) < datagram.wire_length:
        raise DroppedError("cut")
    at = datagram._stack.placed[datagram.headers.index(icmp)].stop + _BODY_SIZES[icmp.type]
    while at != len(data):
        option = decode(data[at:], LinkAddressOption._spec.name).link_address_option
        if not option or not option.length:
            raise DroppedError("malformed")
        size = _ADDRESS_SIZES.get(len(option.address))
        if size and option.type in (_SENDER_OPTION, _TARGET_OPTION):
            # The target of an advertisement is whoever sends it.
            is_other = icmp.type == _REDIRECT and option.type == _TARGET_OPTION
            yield option, Mention("other" if is_other else "sender", option.address[-size:])
        else:
            yield option, None
        at += len(bytes(option))
