"""Capture files and streams to records, and back. Nothing here knows a packet header."""

from ibwire.capture.output import atomic_output
from ibwire.capture.reader import read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import write_records

__all__ = ["Record", "atomic_output", "read_records", "write_records"]
