"""What a CRC is to the registry, and the verdict on one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal["good", "bad", "unchecked"]


@dataclass(frozen=True, eq=False)
class Crc:
    """A CRC that a header puts after the payload, least significant byte first."""

    name: str
    title: str
    size: int
    # Without its top bit. The CRC is reflected, and starts from and is XORed with all ones.
    polynomial: int
    # Continues a CRC over more data, as zlib.crc32 does; 0 starts one.
    function: Callable[[bytes | bytearray, int], int]
    # It covers from the nearest of these headers on, after the bytes given here.
    starts: Mapping[str, bytes]
    # It lies inside the declared length, and reads variant fields as ones; or it follows and covers all.
    invariant: bool
    wireshark: str


class Verdict(NamedTuple):
    """A CRC or checksum as found, and as it should be. Either is None if the bytes for it are missing."""

    value: int | None
    expected: int | None

    @property
    def status(self) -> Status:
        if self.value is None or self.expected is None:
            return "unchecked"
        return "good" if self.value == self.expected else "bad"
