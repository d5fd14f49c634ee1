"""The packet dissector and wire-format codec for InfiniBand and RoCE."""

from ibwire import headers
from ibwire.analysis.check import CheckReport, check
from ibwire.analysis.findings import Finding
from ibwire.codec.decoder import decode
from ibwire.codec.encoder import encode
from ibwire.errors import CaptureError, CaptureWarning, EncodeError, Error, UnknownNameError
from ibwire.files import read, write
from ibwire.frames import Frame
from ibwire.registry.crcs import Verdict
from ibwire.registry.packet import Packet, Stop

__all__ = [
    "CaptureError",
    "CaptureWarning",
    "CheckReport",
    "EncodeError",
    "Error",
    "Finding",
    "Frame",
    "Packet",
    "Stop",
    "UnknownNameError",
    "Verdict",
    "check",
    "decode",
    "encode",
    "headers",
    "read",
    "write",
]
