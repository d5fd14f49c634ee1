"""An RDMA message reassembled from captured packets."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Message:
    """One RDMA request, with its response if it is a READ or an atomic. An unknown attribute is None.

    `src` is the requester, even of a READ. `pieces` are the runs of bytes that were captured, each with its
    offset. Without `has_start`, offsets and `first_psn` count from the earliest packet seen, and without a
    `length`, `last_psn` is the latest seen.
    """

    operation: str
    service: str
    src: str | int
    dst: str | int
    src_qp: int | None
    dest_qp: int | None
    first_psn: int
    last_psn: int
    has_start: bool
    length: int | None
    pieces: tuple[tuple[int, bytes], ...] = field(repr=False)
    frames: tuple[int, ...] = field(repr=False)
    # How many bytes its packets carry past the `length` that its RETH declares.
    overrun: int = 0
    va: int | None = None
    r_key: int | None = None
    immediate: int | None = None
    invalidate: int | None = None
    swap_add: int | None = None
    compare: int | None = None
    original: int | None = None

    @property
    def missing(self) -> list[range] | None:
        """The ranges of payload offsets that were not captured, or None if the message's length is unknown."""
        if self.length is None:
            return None
        starts = [0, *(offset + len(data) for offset, data in self.pieces)]
        stops = [*(offset for offset, _ in self.pieces), self.length]
        return [gap for gap in map(range, starts, stops) if gap]

    @property
    def data(self) -> bytes | None:
        """The whole payload, or None unless every byte of it is known and it has no `overrun`."""
        return b"".join(data for _, data in self.pieces) if self.missing == [] and not self.overrun else None
