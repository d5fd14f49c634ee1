"""Addresses of every kind as 64-bit keys, and back."""

from dataclasses import dataclass, field
from ipaddress import IPv4Address

import numpy as np

from ibwire.codec.spec import PlacedHeader
from ibwire.codec.stack import Stack
from ibwire.headers import GRH, LRH, IPv4
from ibwire.table.columns import Array, factorize
from ibwire.table.groups import FrameBytes
from ibwire.values import GID

# A LID and an IPv4 address fit in a key. A GID is hashed into what is left below these flags.
_LID, _IPV4 = 1 << 62, 1 << 61
_ODD = np.uint64(0x9E3779B97F4A7C15)


def mixed(*columns: Array) -> Array:
    """A 64-bit hash of each row."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state = (state ^ column.astype(np.uint64)) * _ODD
        state ^= state >> np.uint64(29)
    return state


def lid_key(lid: Array) -> Array:
    return lid.astype(np.int64) | _LID


@dataclass
class Addresses:
    """What the keys stand for, and the other name of a port that has both a LID and a GID."""

    gids: dict[int, str] = field(default_factory=dict)
    lids: dict[int, int] = field(default_factory=dict)

    def update(self, other: "Addresses") -> None:
        """What was known first stays."""
        for key in other.gids.keys() - self.gids.keys():
            self.gids[key] = other.gids[key]
        for key in other.lids.keys() - self.lids.keys():
            self.lids[key] = other.lids[key]

    def address(self, key: int) -> str | int:
        if key & _LID:
            return key ^ _LID
        return "{}.{}.{}.{}".format(*(key ^ _IPV4).to_bytes(4)) if key & _IPV4 else self.gids[key]

    def lid(self, key: int) -> int | None:
        return key ^ _LID if key & _LID else self.lids.get(key)

    def text(self, key: int) -> str:
        return f"LID {key ^ _LID}" if key & _LID else str(self.address(key))

    def keys_of_lid(self, lid: int) -> list[int]:
        return [lid | _LID, *(key for key, own in self.lids.items() if own == lid)]

    def keys_of_gid(self, gid: GID) -> list[int]:
        """An IPv4 address is also the GID that RoCE makes of it."""
        keys = [key for key, own in self.gids.items() if own == str(gid)]
        return [*keys, int(gid.ip) | _IPV4] if isinstance(gid.ip, IPv4Address) else keys

    def read_ends(self, frames: FrameBytes, stack: Stack) -> list[Array]:
        """The keys of the source and the destination of these frames' BTH."""
        addressed = [placed for placed in stack.transport_headers if placed.spec.ends]
        placed, link = addressed[-1], addressed[0]
        if placed.spec.cls in (LRH, IPv4):
            flag = _LID if placed.spec.cls is LRH else _IPV4
            return [end.astype(np.int64) | flag for end in _numbers(frames, placed)]
        lids = _numbers(frames, link) if link.spec.cls is LRH and placed.spec.cls is GRH else [None, None]
        return [self._hashed(frames, placed, end, lid) for end, lid in zip(placed.spec.ends or (), lids, strict=True)]

    def _hashed(self, frames: FrameBytes, placed: PlacedHeader, name: str, lids: Array | None) -> Array:
        member = placed.spec.fields[name]
        bits = placed.bits(member)
        keys = (mixed(*frames.words(bits.start, bits.stop)) % np.uint64(_IPV4)).astype(np.int64)
        firsts = factorize(len(keys), [keys]).first_rows
        for key, first, raw in zip(
            keys[firsts].tolist(), firsts, frames.octets(bits.start, bits.stop)[firsts], strict=True
        ):
            self.gids.setdefault(key, member.value(raw.tobytes()))
            if lids is not None:
                self.lids.setdefault(key, int(lids[first]))
        return keys


def _numbers(frames: FrameBytes, placed: PlacedHeader) -> list[Array]:
    return [frames.read(placed.bits(placed.spec.fields[name])) for name in placed.spec.ends or ()]
