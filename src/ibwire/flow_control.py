"""The arithmetic of flow control: InfiniBand's credits, and Ethernet's pause quanta.

Credits are 64-byte blocks, counted for each data VL and direction in twelve bits that wrap.
"""

from collections.abc import Mapping

from ibwire.codec.packet import Packet
from ibwire.errors import EncodeError
from ibwire.headers import PFC, Ethernet, Pause
from ibwire.headers.flow_control import MAC_CONTROL_ADDRESS, PRIORITIES, FlowControl

__all__ = [
    "blocks",
    "blocks_sent",
    "credit_limit",
    "credit_on_hand",
    "may_send",
    "pause_frame",
    "pause_ns",
    "pause_quanta",
    "pfc_frame",
]

CREDIT_BLOCK_SIZE = 64
CREDIT_MODULUS = 1 << (FlowControl._spec.fields["fccl"].form.bits or 0)
# A receiver offers at most half the number space, so that a limit ahead is never taken for one behind.
MAX_CREDIT = CREDIT_MODULUS // 2
_QUANTUM_BITS = 512
_DEFAULT_SOURCE_MAC: str = Ethernet._spec.fields["src"].default


def blocks(size: int) -> int:
    """Return the credits, in 64-byte blocks, that a packet of `size` bytes costs. The size includes the VCRC."""
    return -(-size // CREDIT_BLOCK_SIZE)


def blocks_sent(fctbs: int, size: int) -> int:
    """Return the FCTBS after sending a packet of `size` bytes. A receiver's count (ABR) advances the same way."""
    return (fctbs + blocks(size)) % CREDIT_MODULUS


def credit_limit(received: int, free_blocks: int) -> int:
    """Return the FCCL that a receiver announces, from the blocks it has received (ABR) and its free blocks."""
    return (received + min(free_blocks, MAX_CREDIT)) % CREDIT_MODULUS


def credit_on_hand(fccl: int, fctbs: int) -> int:
    """Return the blocks that a port may still send: negative if it has sent past the limit.

    `fccl` is the last that it received and `fctbs` its own, so they come from opposite directions.
    """
    credit = (fccl - fctbs) % CREDIT_MODULUS
    return credit if credit <= MAX_CREDIT else credit - CREDIT_MODULUS


def may_send(fccl: int, fctbs: int, size: int) -> bool:
    """Return whether there is credit for a packet of `size` bytes."""
    return credit_on_hand(fccl, fctbs) >= blocks(size)


def pause_ns(quanta: int, link_rate: float) -> float:
    """Return a pause's length in nanoseconds at `link_rate` bits per second. The frame does not give the rate."""
    return quanta * _QUANTUM_BITS * 10**9 / link_rate


def pause_quanta(ns: float, link_rate: float) -> int:
    """Return the fewest quanta that pause for `ns` nanoseconds. One frame holds at most 65,535."""
    return int(-(-ns * link_rate // (_QUANTUM_BITS * 10**9)))


def pause_frame(quanta: int, src: str = _DEFAULT_SOURCE_MAC) -> Packet:
    """Build an IEEE 802.3x PAUSE frame. 0 quanta resumes traffic."""
    return Ethernet(dst=MAC_CONTROL_ADDRESS, src=src) / Pause(quanta=quanta)


def pfc_frame(quanta: Mapping[int, int], src: str = _DEFAULT_SOURCE_MAC) -> Packet:
    """Build a PFC frame (IEEE 802.1Qbb) from the quanta for each priority. 0 quanta resumes that priority."""
    if invalid := [priority for priority in quanta if priority not in PRIORITIES]:
        raise EncodeError(f"a priority is 0 to 7, not {invalid[0]!r}")
    enable = sum(1 << priority for priority in quanta)
    per_priority = tuple(quanta.get(priority, 0) for priority in PRIORITIES)
    return Ethernet(dst=MAC_CONTROL_ADDRESS, src=src) / PFC(enable=enable, quanta=per_priority)
