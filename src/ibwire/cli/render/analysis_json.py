"""A report of `analyze` as JSON. It is written a connection at a time, since there may be very many."""

import json
from collections.abc import Iterator
from dataclasses import asdict, fields
from operator import attrgetter
from typing import Any

from ibwire.analysis.report import AnalysisReport, Connection, End, Step
from ibwire.cli.render.as_json import SCHEMA

_NAMES = {cls: [each.name for each in fields(cls)] for cls in (Connection, End, Step)}
_GETTERS = {cls: attrgetter(*names) for cls, names in _NAMES.items()}


def analysis_json(report: AnalysisReport) -> Iterator[str]:
    links = {
        name: value for name, value in asdict(report.links).items() if not name.endswith(("findings", "timelines"))
    }
    gateways = {name: value for name, value in asdict(report.gateways).items() if name != "findings"}
    opening: dict[str, Any] = {"schema": SCHEMA, "frames": report.frames, "duration_ns": report.duration_ns}
    opening["coverage"] = asdict(report.coverage)
    opening |= {name: list(map(asdict, getattr(report, name))) for name in ("files", "taps", "passages")}
    opening |= {"findings": list(map(vars, report.findings)), "links": links, "gateways": gateways, "connections": []}
    yield json.dumps(opening).removesuffix("]}")
    for at, connection in enumerate(report.connections):
        yield ", " * bool(at) + json.dumps(_connection(connection))
    yield "]}\n"


def _flat(value: Any) -> dict[str, Any]:
    """Several times faster than `asdict`."""
    return dict(zip(_NAMES[type(value)], _GETTERS[type(value)](value), strict=True))


def _connection(connection: Connection) -> dict[str, Any]:
    return _flat(connection) | {
        "ends": list(map(_flat, connection.ends)),
        "operations": {name: amount._asdict() for name, amount in connection.operations.items()},
        "latency_ns": connection.latency_ns and connection.latency_ns._asdict(),
        "findings": list(map(vars, connection.findings)),
        "ladder": list(map(_flat, connection.ladder)),
    }
