"""Any bytes decode, can be rebuilt from their fields, are judged, and are shown as printable text."""

import json
from collections.abc import Iterable
from random import Random
from typing import Any

import ibwire
from ibwire.analysis.check.checker import check_tables
from ibwire.capture.batch import Batch
from ibwire.capture.file_sets import FileSet
from ibwire.cli.render.findings import check_report_to_json
from ibwire.cli.render.packet_details import format_frame_tree, format_packet_tree, frame_to_json
from ibwire.cli.render.summary import format_summary_line
from ibwire.codec.decoder import DecodedPacket
from ibwire.headers.link_guessing import guess_link
from ibwire.headers.rules import list_rules, validate
from ibwire.style import Style
from ibwire.table.table import Table
from targets import samples

_STYLE = Style(link_rate=10**11)


def promise(data: bytes) -> None:
    record = samples.record_in(data)
    frame = ibwire.Frame(record, 0, 0, (samples.OTHER_PORT,))
    packet, guessed = frame.packet, guess_link(record.data).packet
    assert bytes(_rebuilt(packet)) == bytes(_rebuilt(guessed)) == record.data

    # Problems are remembered by kind of packet, which is wrong if a rule reads more than it declares.
    afresh = [problem for rule in list_rules(packet._stack) for problem in rule.judge(packet)]
    assert set(validate(packet)) == set(afresh)
    assert len({problem.topic for problem in afresh}) == len(validate(packet))

    report = check_tables([Table(Batch.of([record]), udp_ports=(samples.OTHER_PORT,))]).report(FileSet([]))
    lines = [
        format_summary_line(frame, _STYLE),
        *format_frame_tree(frame, _STYLE),
        *format_packet_tree(guessed, _STYLE),
        repr(packet),
    ]
    for line in [*lines, *(finding.message for finding in report.findings)]:
        assert line.isprintable(), line
    json.dumps([frame_to_json(frame), check_report_to_json(report)], allow_nan=False)


def seeds(draw: Random) -> Iterable[bytes]:
    return samples.frames(draw)


def _rebuilt(packet: DecodedPacket) -> ibwire.Packet:
    headers = [type(header)(**header.as_dict()) for header in packet.headers]
    verdicts = {name: getattr(packet, name) for name in ("icrc", "vcrc", "lpcrc")}
    crcs: dict[str, Any] = {name: b"" if each.value is None else each.value for name, each in verdicts.items() if each}
    return ibwire.Packet(headers, packet.payload, pad=packet.pad, trailer=packet.trailer, **crcs)
