"""`Frame`, which is a packet with its capture metadata, and the `frame.*` fields."""

from collections.abc import Callable
from decimal import Decimal
from operator import attrgetter
from typing import Any

from ibwire.capture.analysis_fields import NO_ANALYSIS, Analysis
from ibwire.capture.record import Record
from ibwire.codec import registry
from ibwire.codec.decoder import DecodedPacket, decode
from ibwire.codec.fields import AnalysisField, FrameField
from ibwire.codec.forms import Form, Nanoseconds, Seconds, Text, Unsigned


class Frame:
    """One frame of a capture. `frame["bth.psn"]` works as on its packet, and so does `frame["frame.number"]`."""

    __slots__ = ("_analysis", "_file", "_first_ns", "_packet", "_previous_ns", "_record", "_storage", "_udp_ports")

    def __init__(
        self,
        record: Record,
        first_ns: int | None,
        previous_ns: int | None,
        udp_ports: tuple[int, ...] = (),
        file: str | None = None,
        analysis: Analysis = NO_ANALYSIS,
        storage: str | None = None,
    ) -> None:
        self._record, self._first_ns, self._previous_ns = record, first_ns, previous_ns
        self._udp_ports, self._file, self._analysis, self._storage = udp_ports, file, analysis, storage
        self._packet: DecodedPacket | None = None

    @property
    def number(self) -> int:
        """The frame's position in the capture, from 1 as in Wireshark."""
        return self._record.number

    @property
    def time_ns(self) -> int | None:
        """The timestamp in nanoseconds since 1970, or None if the capture gives none."""
        return self._record.time_ns

    @property
    def data(self) -> bytes:
        """The bytes that were captured, without the capture's own headers."""
        return self._record.data

    @property
    def wire_length(self) -> int:
        return self._record.wire_length

    @property
    def link(self) -> str:
        return self._record.link

    @property
    def interface(self) -> int:
        """The pcapng interface, or the ERF capture port."""
        return self._record.interface

    @property
    def comment(self) -> str | None:
        return self._record.comment

    @property
    def packet(self) -> DecodedPacket:
        if self._packet is None:
            record = self._record
            self._packet = decode(
                record.data,
                record.link,
                wire_length=record.wire_length,
                udp_ports=self._udp_ports,
                storage=self._storage,
            )
        return self._packet

    def all(self, name: str, /) -> list[Any]:
        """Return every occurrence of a field, outermost first."""
        entry = registry.lookup(name)[0]
        if not isinstance(entry, FrameField):
            return self.packet.all(name)
        if isinstance(entry, AnalysisField):
            return list(entry.read(self))
        return [] if (value := entry.read(self)) is None else [value]

    def __getitem__(self, name: str) -> Any:
        return (self.all(name) or [None])[-1]

    def __repr__(self) -> str:
        return f"<Frame {self.number}: {self.packet!r}>"


def _make_seconds_getter(origin: Callable[[Frame], int | None]) -> Callable[[Frame], Decimal | None]:
    def seconds(frame: Frame) -> Decimal | None:
        start, end = origin(frame), frame.time_ns
        return None if start is None or end is None else Decimal(f"{end - start}e-9")

    return seconds


def _get_drop_count(frame: Frame) -> int | None:
    return frame._record.drops or None


def _join_header_names(frame: Frame) -> str:
    return ":".join(header._spec.name for header in frame.packet.headers)


_FRAME_FIELDS: list[tuple[str, Form, str, Callable[[Frame], Any], str]] = [
    ("number", Unsigned(64), "Position in its file, from 1", attrgetter("number"), ""),
    ("file", Text(), "The name of its file", attrgetter("_file"), ""),
    ("time_ns", Nanoseconds(), "Nanoseconds since 1970", attrgetter("time_ns"), ""),
    ("time_epoch", Seconds(), "Seconds since 1970", _make_seconds_getter(lambda _: 0), ""),
    ("time_relative", Seconds(), "Seconds since the first frame", _make_seconds_getter(attrgetter("_first_ns")), ""),
    ("time_delta", Seconds(), "Seconds since the frame before", _make_seconds_getter(attrgetter("_previous_ns")), ""),
    ("wire_length", Unsigned(32), "Bytes on the wire", attrgetter("wire_length"), "frame.len"),
    ("captured_length", Unsigned(32), "Bytes in the capture", lambda frame: len(frame.data), "frame.cap_len"),
    ("link", Text(), "What kind of frame it is", attrgetter("link"), ""),
    ("interface", Unsigned(32), "pcapng interface or ERF port", attrgetter("interface"), "frame.interface_id"),
    ("comment", Text(), "Its pcapng comment", attrgetter("comment"), ""),
    ("drop_count", Unsigned(32), "Packets that the sniffer dropped just before it", _get_drop_count, ""),
    ("headers", Text(), "The names of its headers, joined by colons", _join_header_names, ""),
]
for _name, _form, _doc, _read, _wireshark in _FRAME_FIELDS:
    registry.register_field(FrameField(_form, _doc, name=f"frame.{_name}", read=_read, wireshark=_wireshark))
