"""The rules that Soft-RoCE fails. docs/reference/endpoint.md explains each."""

import zlib

from ibwire import Packet
from ibwire.headers import BTH, FETH, RETH

# Run a second time, with the ICRC that Linux wants.
FLUSH_RULES = ("flush.range", "duplicate.flush")
# These rules use many queue pairs, and a replay has one for each rule.
UNRECORDED = "bits."
WITH_LINUX_ICRC = " with Linux's ICRC"


def is_at_least(kernel: str, *version: int) -> bool:
    return tuple(map(int, kernel.split(".")[:2])) >= version


def list_deviations(kernel: str) -> set[str]:
    always = {"duplicate.read_empty", "invalid.opcode", "invalid.send_too_long"}
    if is_at_least(kernel, 6, 2):
        return always | {*FLUSH_RULES, f"duplicate.flush{WITH_LINUX_ICRC}"}
    return always | {"invalid.short_first", "invalid.over_mtu"}


def use_linux_icrc(packet: Packet) -> Packet:
    """Return the packet, but a FLUSH with an ICRC that runs over its transport headers a second time."""
    if not packet.feth:
        return packet
    headers = b"".join(bytes(packet[cls]) for cls in (BTH, FETH, RETH))
    icrc = zlib.crc32(headers, int.from_bytes(bytes(packet)[-4:], "little"))
    return packet.replace(icrc=icrc.to_bytes(4, "little"))
