"""The definitions of InfiniBand's three CRCs: ICRC, VCRC and LPCRC (IBTA volume 1, chapter 7).

`CrcPlan.compute` in `codec/checksums.py` computes them. The ICRC reads each field declared `variant=True` as ones.
"""

import zlib

import crcmod

from ibwire.codec.spec import Crc

_POLYNOMIAL_16 = 0x100B
# crcmod wants the initial value (0xFFFF) already XORed with the final one.
_crc16 = crcmod.mkCrcFun(1 << 16 | _POLYNOMIAL_16, initCrc=0, rev=True, xorOut=0xFFFF)

# Stands in for the LRH wherever a router may replace that, and in RoCE, which has none.
_NO_LRH = b"\xff" * 8

ICRC = Crc(
    "icrc",
    "Invariant CRC",
    size=4,
    polynomial=0x04C11DB7,
    function=zlib.crc32,
    starts={"lrh": b"", "grh": _NO_LRH, "ipv4": _NO_LRH, "ipv6": _NO_LRH},
    invariant=True,
    wireshark="infiniband.invariant.crc",
)
VCRC = Crc(
    "vcrc",
    "Variant CRC",
    size=2,
    polynomial=_POLYNOMIAL_16,
    function=_crc16,
    starts={"lrh": b""},
    invariant=False,
    wireshark="infiniband.variant.crc",
)
LPCRC = Crc(
    "lpcrc",
    "Link packet CRC",
    size=2,
    polynomial=_POLYNOMIAL_16,
    function=_crc16,
    starts={"flow_control": b""},
    invariant=False,
    wireshark="infiniband_link.lpcrc",
)
