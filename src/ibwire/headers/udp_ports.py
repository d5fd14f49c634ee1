"""Recognises RoCE v2 on a UDP port other than 4791, by its ICRC."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.spec import BitRange
from ibwire.codec.stack import Stack
from ibwire.headers import BTH, UDP
from ibwire.headers.crcs import ICRC
from ibwire.headers.transport import DEFAULT_PARTITION


@lru_cache(maxsize=4096)
def add_bth(stack: Stack) -> Stack | None:
    """Return the stack with a BTH after it, if it ends in a UDP header whose payload was not decoded."""
    return stack.add_header(BTH._spec) if stack.placed and stack.placed[-1].spec.cls is UDP and not stack.crcs else None


def looks_like_bth(stack: Stack, read: Callable[[BitRange], Any]) -> Any:
    """Return whether the BTH has version 0 and the default P_Key. `read` gives a field of one frame, or of many."""
    version, p_key = read(stack.bits("bth.version")), read(stack.bits("bth.p_key"))
    return (version == 0) & (p_key & DEFAULT_PARTITION == DEFAULT_PARTITION)


def detect_roce_port(packet: DecodedPacket) -> int | None:
    """Return the destination port of an undecoded UDP datagram that ends in a good ICRC."""
    if not (stack := add_bth(packet._stack)):
        return None
    data = bytes(packet)
    at = stack.length_fields[-1].end(data) - ICRC.size
    is_good = stack.size <= at <= len(data) - ICRC.size and stack.crcs[ICRC.name].verdict(data, at).status == "good"
    return stack.bits("udp.dst_port").read(data) if is_good else None


def may_be_roce(packet: DecodedPacket) -> bool:
    """Return whether this is an undecoded UDP datagram that starts like a BTH."""
    stack, data = add_bth(packet._stack), bytes(packet)
    return bool(stack and stack.size <= len(data) and looks_like_bth(stack, lambda bits: bits.read(data)))
