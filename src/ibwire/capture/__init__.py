"""Reading and writing captures: pcap, pcapng, ERF and pasted hex.

The names here deal in records, and decode no packet; `files` and `frames` add the decoder. Only the subpackage
`batch` imports NumPy, and only when `Reader.batches` is called.
"""

from ibwire.capture.reader import Reader, open_capture, read_records
from ibwire.capture.record import Record
from ibwire.capture.writer import atomic_output, write_records

__all__ = ["Reader", "Record", "atomic_output", "open_capture", "read_records", "write_records"]
