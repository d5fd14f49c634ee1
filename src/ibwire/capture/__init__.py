"""Capture files and streams to records or batches, and back. Nothing here knows a packet header.

Only the subpackage `batch` imports NumPy, and only `Reader.batches` imports that.
"""

from ibwire.capture.output import atomic_output
from ibwire.capture.reader import Reader, open_capture, read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records

__all__ = ["Reader", "Record", "atomic_output", "open_capture", "read_records", "write_records"]
