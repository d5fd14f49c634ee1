"""Which link some pasted bytes come from, judged by which reading of them holds together."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.judge import problems
from ibwire.headers import FlowControl, Opcode

# The likeliest first, since it wins a tie.
_LINKS = ("ethernet", "infiniband", "ip", "grh", "linux-sll", "linux-sll2", "flow-control", "bth")


class Guess(NamedTuple):
    packet: DecodedPacket
    reason: str


def guess_link(data: bytes, udp_ports: Iterable[int] = ()) -> Guess:
    readings = [decode(data, link, udp_ports=udp_ports) for link in _LINKS]
    (_, reason), packet = max(((_evidence(packet), packet) for packet in readings), key=lambda pair: pair[0][0])
    return Guess(packet, reason)


def _evidence(packet: DecodedPacket) -> tuple[int, str]:
    stack, size = packet._stack, packet.captured_length
    for name in stack.crcs:
        if packet[f"{name}.status"] == "good":
            return 7, f"its {name.upper()} is good"
    if packet["ipv4.checksum_status"] == "good":
        return 6, "its IPv4 checksum is good"
    version = stack.placed[0].spec.fields.get("version") if stack.placed else None
    if version and packet.all(version.name)[0] != version.default:
        return -1, ""
    # The last CRC is often left off, or both.
    left_off = accumulate((seal.crc.size for seal in reversed(stack.crcs.values())), initial=0)
    if stack.bounds and packet.declared_length - size in left_off:
        # A GRH and an IPv6 header differ only in what they announce.
        return 4 + (packet.bth is not None), "its length field fits"
    # Two bits choose what follows an LRH, and the opcode what follows a BTH: neither is evidence.
    if len(packet.headers) + bool(packet._blocked and packet.headers) > 1 and packet.link not in ("infiniband", "bth"):
        return 3, f"its {packet.headers[0]._spec.cls.__name__} header announces a header that ibwire knows"
    is_well_formed = not packet._blocked and all(problem.severity == "info" for problem in problems(packet))
    if packet.link == "bth" and is_well_formed and isinstance(packet["bth.opcode"], Opcode):
        return 2, "it reads as a well-formed BTH; the ICRC cannot be checked without the headers before it"
    if FlowControl in packet and size - packet.declared_length in (0, 2):
        return 1, "it has the size of a link packet"
    return 0, "no reading of it holds together"
