"""The SA's answers, put together from their RMPP segments."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from ibwire.capture.frames import Frame
from ibwire.codec.compiler import unpacker
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.headers import MAD, SA, RMPPType
from ibwire.headers.management.attributes import CLASSES
from ibwire.headers.management.common import ACTIVE, LAST
from ibwire.headers.management.graph import SA_ROOM, TABLE_RESPONSES


@dataclass(frozen=True)
class Transfer:
    """One message of the SA's class, whether it took one MAD or many."""

    mad: MAD
    # In the order of their segments, each segment once.
    frames: tuple[Frame, ...]
    # As far as the segments run without a gap.
    records: tuple[Header, ...]
    # Whether `records` is known to hold them all.
    is_complete: bool


@dataclass
class _Segments:
    frames: dict[int, Frame] = field(default_factory=dict)
    # How many there are from the first on, without a gap.
    run: int = 0

    @property
    def is_complete(self) -> bool:
        return bool(self.run and self.frames[self.run].packet.rmpp.flags & LAST)

    def add(self, frame: Frame) -> None:
        self.frames.setdefault(frame.packet.rmpp.segment, frame)
        while self.run + 1 in self.frames and not self.is_complete:
            self.run += 1

    def transfer(self) -> Transfer:
        frames = tuple(self.frames[number] for number in sorted(self.frames))
        first = frames[0].packet
        data = b"".join(_data(self.frames[number].packet) for number in range(1, self.run + 1))
        cls, stride = (
            CLASSES[first.mad.management_class].attributes.get(first.mad.attribute_id),
            8 * first.sa.attribute_offset,
        )
        records: tuple[Header, ...] = ()
        if cls and stride:
            # A stride may leave out the padding that the record is declared with.
            unpack, size = unpacker(cls._spec), cls._spec.size
            slots = (data[at : at + stride] for at in range(0, len(data) - stride + 1, stride))
            records = tuple(unpack(slot.ljust(size, b"\0"), 0) for slot in slots)
        return Transfer(first.mad, frames, records, self.is_complete)


def transfers(frames: Iterable[Frame]) -> Iterator[Transfer]:
    """Each request to the SA and each answer, when it is whole; then those that never became so.

    Other frames, those cut short, RMPP's own answers and segments that come again are passed over.
    """
    pending: dict[Hashable, _Segments] = {}
    done: set[Hashable] = set()
    for frame in frames:
        packet = frame.packet
        if packet.sa is None or packet._lacks_bytes():
            continue
        mad, rmpp = packet.mad, packet.rmpp
        if not rmpp.flags & ACTIVE or rmpp.type == RMPPType.NONE:
            # A table that was captured above the RMPP layer has no length, so more records may follow its first.
            may_have_more = mad.method in TABLE_RESPONSES and packet.sa.attribute_offset and not mad.status
            yield Transfer(mad, (frame,), _after_the_sa(packet), is_complete=not may_have_more)
        elif rmpp.type == RMPPType.DATA and (key := (_ends(packet), mad.transaction_id, mad.method)) not in done:
            segments = pending.setdefault(key, _Segments())
            segments.add(frame)
            if segments.is_complete:
                done.add(key)
                yield pending.pop(key).transfer()
    yield from (segments.transfer() for segments in pending.values())


def _ends(packet: DecodedPacket) -> Hashable:
    return tuple(getattr(header, end) for header in packet.headers for end in header._spec.ends or ())


def _after_the_sa(packet: DecodedPacket) -> tuple[Header, ...]:
    return packet.headers[packet.headers.index(packet.sa) + 1 :]


def _data(packet: DecodedPacket) -> bytes:
    rmpp = packet.rmpp
    used = max(0, rmpp.length - SA._spec.size) if rmpp.flags & LAST else SA_ROOM
    return (b"".join(map(bytes, _after_the_sa(packet))) + packet.payload)[:used]
