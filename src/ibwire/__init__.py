"""The packet dissector and wire-format codec for InfiniBand and RoCE."""

from ibwire import _startup  # noqa: F401  # isort: skip

import importlib
from typing import TYPE_CHECKING, Any

from ibwire import headers
from ibwire.capture import wireshark_fields as _wireshark_fields  # noqa: F401
from ibwire.capture.frames import Frame
from ibwire.codec.checksums import Verdict
from ibwire.codec.decoder import decode
from ibwire.codec.packet import Packet, encode
from ibwire.codec.plugins import load_installed as _load_installed_plugins
from ibwire.codec.stack import Stop
from ibwire.errors import CaptureError, CaptureWarning, EncodeError, Error, FilterError, UnknownNameError

if TYPE_CHECKING:
    from ibwire.analysis.analyze import analyze
    from ibwire.analysis.check.checker import check
    from ibwire.analysis.check.report import CheckReport
    from ibwire.analysis.messages import messages
    from ibwire.analysis.monitor import Monitor
    from ibwire.analysis.read import read
    from ibwire.analysis.report import AnalysisReport
    from ibwire.analysis.scan import scan
    from ibwire.analysis.stats.table import stats
    from ibwire.analysis.storage.table import io
    from ibwire.capture.files import write
    from ibwire.fabric import topology
    from ibwire.findings import Finding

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
    "Monitor",
    "Packet",
    "Stop",
    "UnknownNameError",
    "Verdict",
    "analyze",
    "check",
    "decode",
    "encode",
    "headers",
    "io",
    "messages",
    "read",
    "scan",
    "stats",
    "topology",
    "write",
]

# Imported when first used, so that a program which only decodes starts quickly.
_LATE = {
    "AnalysisReport": "ibwire.analysis.report",
    "CheckReport": "ibwire.analysis.check.report",
    "analyze": "ibwire.analysis.analyze",
    "Finding": "ibwire.findings",
    "Monitor": "ibwire.analysis.monitor",
    "read": "ibwire.analysis.read",
    "write": "ibwire.capture.files",
    "check": "ibwire.analysis.check.checker",
    "io": "ibwire.analysis.storage.table",
    "messages": "ibwire.analysis.messages",
    "scan": "ibwire.analysis.scan",
    "stats": "ibwire.analysis.stats.table",
    "topology": "ibwire.fabric",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in (
            "craft",
            "crc",
            "declare",
            "fabric",
            "filters",
            "flow_control",
            "gateway",
            "rtl",
            "schemas",
            "values",
        ):
            return importlib.import_module(f"ibwire.{name}")
        if name not in _LATE:
            raise AttributeError(f"module 'ibwire' has no attribute {name!r}")
        return getattr(importlib.import_module(_LATE[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})


_load_installed_plugins()
