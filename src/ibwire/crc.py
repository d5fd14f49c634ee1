"""The ICRC, VCRC and LPCRC as functions. Each returns a number, sent least significant byte first.

`headers/crcs.py` defines the three CRCs, and `CrcPlan.compute` in `codec/checksums.py` computes them.
"""

from ibwire.codec.decoder import decode
from ibwire.codec.packet import Buffer
from ibwire.errors import EncodeError
from ibwire.headers import FlowControl
from ibwire.headers.crcs import ICRC, LPCRC, VCRC
from ibwire.headers.icrc_mistakes import IcrcInput

__all__ = ["icrc", "icrc_input", "lpcrc", "vcrc"]


def icrc(data: Buffer, link: str = "ethernet") -> int:
    """Return the ICRC that a frame should have. Its length fields say where that lies; it need not be there yet.

    `link` is as for `decode`: "infiniband" for bytes from the LRH on, "grh" or "ip" for RoCE without Ethernet.
    """
    return ICRC.function(icrc_input(data, link), 0)


def icrc_input(data: Buffer, link: str = "ethernet") -> bytes:
    """Return the bytes whose CRC-32 is a frame's ICRC, with the variant fields masked. See `icrc`."""
    frame = bytes(memoryview(data)) + bytes(ICRC.size)
    packet = decode(frame, link)
    if packet.icrc is None or packet.icrc.expected is None:
        why = packet.stop or "it has no BTH after an LRH, a GRH or UDP port 4791"
        raise EncodeError(f"no ICRC can be computed for these bytes, read as {link}: {why}")
    return bytes(IcrcInput(packet))


def vcrc(data: Buffer) -> int:
    """Return the VCRC of a native packet, given from the first byte of its LRH through its ICRC."""
    return VCRC.function(bytes(memoryview(data)), 0)


def lpcrc(data: Buffer) -> int:
    """Return the LPCRC of the first four bytes of a link packet."""
    return LPCRC.function(bytes(memoryview(data)[: FlowControl._spec.size]), 0)
