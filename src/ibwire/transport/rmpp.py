"""Reassembly of subnet administration (SA) messages from their RMPP segments."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from ibwire.capture.frames import Frame
from ibwire.codec.compiler import compile_unpacker
from ibwire.codec.decoder import DecodedPacket
from ibwire.codec.packet import Header
from ibwire.headers import MAD, SA, RMPPType
from ibwire.headers.management.attributes import MAD_CLASSES, SA_DATA_SIZE, TABLE_RESPONSES
from ibwire.headers.management.common import RMPP_ACTIVE, RMPP_LAST


@dataclass(frozen=True)
class Transfer:
    """One SA request or response, whether it took one MAD or many RMPP segments."""

    mad: MAD
    # In segment order, without duplicates.
    frames: tuple[Frame, ...]
    # The records up to the first missing segment.
    records: tuple[Header, ...]
    # Whether `records` is known to hold them all.
    is_complete: bool


@dataclass
class _PartialTransfer:
    frames: dict[int, Frame] = field(default_factory=dict)
    # The number of segments before the first missing one.
    contiguous: int = 0

    @property
    def is_complete(self) -> bool:
        return bool(self.contiguous and self.frames[self.contiguous].packet.rmpp.flags & RMPP_LAST)

    def add(self, frame: Frame) -> None:
        self.frames.setdefault(frame.packet.rmpp.segment, frame)
        while self.contiguous + 1 in self.frames and not self.is_complete:
            self.contiguous += 1

    def assemble(self) -> Transfer:
        frames = tuple(self.frames[number] for number in sorted(self.frames))
        first = frames[0].packet
        data = b"".join(_get_segment_data(self.frames[number].packet) for number in range(1, self.contiguous + 1))
        cls = MAD_CLASSES[first.mad.management_class].attributes.get(first.mad.attribute_id)
        stride = 8 * first.sa.attribute_offset
        records: tuple[Header, ...] = ()
        if cls and stride:
            # A stride may leave out the padding that the record is declared with.
            unpack, size = compile_unpacker(cls._spec), cls._spec.size
            slots = (data[at : at + stride] for at in range(0, len(data) - stride + 1, stride))
            records = tuple(unpack(slot.ljust(size, b"\0"), 0) for slot in slots)
        return Transfer(first.mad, frames, records, self.is_complete)


def transfers(frames: Iterable[Frame]) -> Iterator[Transfer]:
    """Yield each SA request and response once it is complete, and at the end the incomplete ones.

    Other frames, truncated frames, RMPP's control packets and duplicate segments are skipped.
    """
    pending: dict[Hashable, _PartialTransfer] = {}
    done: set[Hashable] = set()
    for frame in frames:
        packet = frame.packet
        if packet.sa is None or packet._is_payload_truncated():
            continue
        mad, rmpp = packet.mad, packet.rmpp
        if not rmpp.flags & RMPP_ACTIVE or rmpp.type == RMPPType.NONE:
            # A table that was captured above the RMPP layer has no length, so more records may follow its first.
            may_have_more = mad.method in TABLE_RESPONSES and packet.sa.attribute_offset and not mad.status
            yield Transfer(mad, (frame,), _get_records(packet), is_complete=not may_have_more)
        elif (
            rmpp.type == RMPPType.DATA and (key := (_get_addresses(packet), mad.transaction_id, mad.method)) not in done
        ):
            segments = pending.setdefault(key, _PartialTransfer())
            segments.add(frame)
            if segments.is_complete:
                done.add(key)
                yield pending.pop(key).assemble()
    yield from (segments.assemble() for segments in pending.values())


def _get_addresses(packet: DecodedPacket) -> Hashable:
    return tuple(getattr(header, end) for header in packet.headers for end in header._spec.ends or ())


def _get_records(packet: DecodedPacket) -> tuple[Header, ...]:
    return packet.headers[packet.headers.index(packet.sa) + 1 :]


def _get_segment_data(packet: DecodedPacket) -> bytes:
    rmpp = packet.rmpp
    used = max(0, rmpp.length - SA._spec.size) if rmpp.flags & RMPP_LAST else SA_DATA_SIZE
    return (b"".join(map(bytes, _get_records(packet))) + packet.payload)[:used]
