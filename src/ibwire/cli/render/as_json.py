"""Packets and reports as JSON values. A field's name is its path: `bth.psn` is at `.bth.psn`."""

from dataclasses import asdict
from typing import Any

from ibwire.analysis.check.report import CheckReport
from ibwire.capture.frames import Frame
from ibwire.cli.render.summary import describe
from ibwire.codec.decoder import DecodedPacket
from ibwire.headers.rules import problems

SCHEMA = 1


def frame_json(frame: Frame) -> dict[str, Any]:
    about = {
        name: frame[f"frame.{name}"]
        for name in ("number", "time_ns", "wire_length", "captured_length", "link", "interface", "comment")
    }
    return {"schema": SCHEMA, "frame": about} | packet_json(frame.packet)


def packet_json(packet: DecodedPacket) -> dict[str, Any]:
    result: dict[str, Any] = {"summary": describe(packet), "headers": [header._spec.name for header in packet.headers]}
    outer, meanings = [], dict[str, str]()
    for header in packet.headers:
        spec, fields = header._spec, header.as_dict()
        shown = {name: value.hex() if isinstance(value, bytes) else value for name, value in fields.items()}
        if spec.repeats:
            result.setdefault(spec.name, []).append(shown)
            continue
        if spec.name in result:
            outer.append({spec.name: result.pop(spec.name)})
        result[spec.name] = shown
        for name, member in spec.fields.items():
            meanings[member.name] = "" if fields[name] is None else member.explain(fields[name])
    result["payload"] = {"length": packet.payload_length, "data": packet.payload.hex()}
    result |= {name: {"data": data.hex()} for name, data in (("pad", packet.pad), ("trailer", packet.trailer)) if data}
    for name in packet._stack.crcs:
        verdict = getattr(packet, name)
        result[name] = {"status": verdict.status, **verdict._asdict()}
    return result | {
        "outer": outer,
        "meanings": {name: meaning for name, meaning in meanings.items() if meaning},
        "stop": packet.stop and asdict(packet.stop),
        "problems": [
            {"code": each.code, "severity": each.severity, "message": each.message} for each in problems(packet)
        ],
    }


def check_json(report: CheckReport) -> dict[str, Any]:
    return {"schema": SCHEMA, **asdict(report)}
