"""Any SEND decodes as any storage protocol, and is to the transport what it was before."""

import io
import json
import os
from collections.abc import Iterator
from random import Random

import ibwire
from ibwire.capture.files import open_frame_reader
from ibwire.capture.recognition import PROTOCOLS
from ibwire.capture.summary import summarize_packet
from ibwire.cli.render.packet_details import format_packet_tree, packet_to_json
from ibwire.codec.decoder import DecodedPacket
from ibwire.craft.anonymizer import Anonymizer
from ibwire.headers import BTH, UDP, Ethernet, IPv4
from ibwire.headers.rules import validate
from ibwire.style import Style
from ibwire.table.dataframes import build_schema, is_list_column, to_data_frame
from ibwire.table.pipeline import read_tables
from targets import samples

_PROTOCOLS = [name for name in PROTOCOLS if name and os.environ.get("PROTOCOL", name) == name]
_BETWEEN_SENDS = b"<send>"
_ANONYMIZER = Anonymizer(b"fuzz")
# Columns are many times slower than packets, so one input in so many tries them.
_COLUMN_SHARE = 16


def promise(data: bytes) -> None:
    """A byte that chooses the protocol, one that chooses the fields, one for the snap length, and the messages."""
    which, share, cut = data[:3].ljust(3, b"\0")
    protocol, packets = _PROTOCOLS[which % len(_PROTOCOLS)], []
    for number, message in enumerate(data[3:].split(_BETWEEN_SENDS)[:6]):
        ends = ("192.0.2.1", "192.0.2.2")[:: -1 if number % 2 else 1]
        frame = bytes(Ethernet() / IPv4(src=ends[0], dst=ends[1]) / UDP() / BTH(psn=number) / message)
        packets.append(ibwire.decode(frame[: cut + 54 if cut else None], wire_length=len(frame), storage=protocol))
        _check_packet(packets[-1])
    if share % _COLUMN_SHARE == 0:
        _check_columns(packets, share // _COLUMN_SHARE)


def _check_packet(packet: DecodedPacket) -> None:
    opaque = packet._with_storage(None)
    assert packet._transport_payload() == opaque._transport_payload()
    assert packet["payload.transport_length"] == opaque["payload.transport_length"]
    assert (validate(packet), packet.icrc, packet.pad) == (validate(opaque), opaque.icrc, opaque.pad)
    upper = [type(header)(**header.as_dict()) for header in packet.headers[len(opaque.headers) :]]
    assert b"".join(map(bytes, upper)) + packet.payload == opaque.payload
    for line in [summarize_packet(packet), *format_packet_tree(packet, Style())]:
        assert line.isprintable(), line
    json.dumps(packet_to_json(packet), allow_nan=False)
    # Zeros after the last header may read as more headers.
    assert _ANONYMIZER(packet)._stack.placed[: len(packet.headers)] == packet._stack.placed


def _check_columns(packets: list[DecodedPacket], share: int) -> None:
    ibwire.write(file := io.BytesIO(), packets, format="pcap")
    frames = list(ibwire.read(io.BytesIO(file.getvalue())))
    with open_frame_reader(io.BytesIO(file.getvalue())) as reader:
        (table,) = read_tables(reader)
    specs = dict.fromkeys(each._spec for frame in frames for each in frame.packet if each._spec.protocol)
    names = [each.name for spec in specs for each in (*spec.fields.values(), *spec.views.values())][share % 4 :: 4]
    for column in to_data_frame(table, build_schema(["frame.headers", "_ws.col.info", *names])):
        name = column.name
        wanted = [tuple(frame.all(name)) or None if is_list_column(name) else frame[name] for frame in frames]
        assert list(map(samples.frozen, column.to_list())) == wanted, name


def seeds(draw: Random) -> Iterator[bytes]:
    """Each kind of message in the recordings, with the two that follow it."""
    for which, protocol in enumerate(_PROTOCOLS):
        frames = (
            frame for path in samples.PCAPS if protocol.partition("-")[0] in path.name for frame in ibwire.read(path)
        )
        sends = [frame for frame in frames if frame._storage and not frame.packet.mad]
        for at in {frame["frame.headers"]: at for at, frame in enumerate(sends)}.values():
            messages = (frame.packet._transport_payload()[:900] for frame in sends[at : at + 3])
            yield bytes([which, draw.choice([1, 16, 32, 48, 64]), 0]) + _BETWEEN_SENDS.join(messages)
