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

BLOCK = 64
_MODULUS = 1 << (FlowControl._spec.fields["fccl"].form.bits or 0)
# A receiver offers at most half the number space, so that a limit ahead is never taken for one behind.
_WINDOW = _MODULUS // 2
_QUANTUM_BITS = 512
_SENDER: str = Ethernet._spec.fields["src"].default


def blocks(size: int) -> int:
    """What a packet of `size` bytes, VCRC included, costs."""
    return -(-size // BLOCK)


def blocks_sent(fctbs: int, size: int) -> int:
    """The FCTBS after sending a packet of `size` bytes. A receiver's count (ABR) advances alike."""
    return (fctbs + blocks(size)) % _MODULUS


def credit_limit(received: int, free_blocks: int) -> int:
    """The FCCL that a receiver announces, from the blocks it has received (ABR) and its free buffer."""
    return (received + min(free_blocks, _WINDOW)) % _MODULUS


def credit_on_hand(fccl: int, fctbs: int) -> int:
    """The blocks that a port may still send: negative if it has sent past the limit.

    `fccl` is the last that it received and `fctbs` its own, so they come from opposite directions.
    """
    credit = (fccl - fctbs) % _MODULUS
    return credit if credit <= _WINDOW else credit - _MODULUS


def may_send(fccl: int, fctbs: int, size: int) -> bool:
    """Whether there is credit for a packet of `size` bytes."""
    return credit_on_hand(fccl, fctbs) >= blocks(size)


def pause_ns(quanta: int, link_rate: float) -> float:
    """How long a pause lasts on a link of `link_rate` bits a second. The rate is not in the frame."""
    return quanta * _QUANTUM_BITS * 10**9 / link_rate


def pause_quanta(ns: float, link_rate: float) -> int:
    """The fewest quanta that pause for `ns`. One frame holds at most 65,535."""
    return int(-(-ns * link_rate // (_QUANTUM_BITS * 10**9)))


def pause_frame(quanta: int, src: str = _SENDER) -> Packet:
    """An 802.3x PAUSE frame; 0 quanta resumes."""
    return Ethernet(dst=MAC_CONTROL_ADDRESS, src=src) / Pause(quanta=quanta)


def pfc_frame(quanta: Mapping[int, int], src: str = _SENDER) -> Packet:
    """A PFC frame with the quanta for each priority named; 0 quanta resumes that priority."""
    if strays := [priority for priority in quanta if priority not in PRIORITIES]:
        raise EncodeError(f"a priority is 0 to 7, not {strays[0]!r}")
    enable = sum(1 << priority for priority in quanta)
    each = tuple(quanta.get(priority, 0) for priority in PRIORITIES)
    return Ethernet(dst=MAC_CONTROL_ADDRESS, src=src) / PFC(enable=enable, quanta=each)
