"""The packet dissector and wire-format codec for InfiniBand and RoCE."""

from ibwire import _startup  # noqa: F401  # isort: skip

import importlib
from typing import TYPE_CHECKING, Any

from ibwire import headers
from ibwire.codec.decoder import decode
from ibwire.codec.encoder import encode
from ibwire.errors import CaptureError, CaptureWarning, EncodeError, Error, FilterError, UnknownNameError
from ibwire.plugins import load_installed as _load_installed_plugins
from ibwire.registry.crcs import Verdict
from ibwire.registry.packet import Packet, Stop

if TYPE_CHECKING:
    from ibwire.analysis.analyze import analyze
    from ibwire.analysis.check.report import CheckReport
    from ibwire.analysis.check.run import check
    from ibwire.analysis.report import AnalysisReport
    from ibwire.fabric import topology
    from ibwire.files import read, write
    from ibwire.findings import Finding
    from ibwire.frames import Frame
    from ibwire.table.scan import scan

__all__ = [
    "AnalysisReport",
    "CaptureError",
    "CaptureWarning",
    "CheckReport",
    "EncodeError",
    "Error",
    "FilterError",
    "Finding",
    "Frame",
    "Packet",
    "Stop",
    "UnknownNameError",
    "Verdict",
    "analyze",
    "check",
    "decode",
    "encode",
    "headers",
    "read",
    "scan",
    "topology",
    "write",
]

# Imported when first used, so that a program which only decodes starts quickly.
_LATE = {
    "AnalysisReport": "analysis.report",
    "CheckReport": "analysis.check.report",
    "analyze": "analysis.analyze",
    "Finding": "findings",
    "Frame": "frames",
    "read": "files",
    "write": "files",
    "check": "analysis.check.run",
    "scan": "table.scan",
    "topology": "fabric",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("craft", "crc", "declare", "fabric", "filters", "flow_control", "gateway", "schemas", "values"):
            return importlib.import_module(f"ibwire.{name}")
        if name not in _LATE:
            raise AttributeError(f"module 'ibwire' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ibwire.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})


_load_installed_plugins()
