"""What the readers of pcap, pcapng and ERF have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ibwire.capture.record import Record
from ibwire.capture.stream import Stream
from ibwire.errors import CaptureError

# More than the magic number, which is also a valid timestamp: pcap's version, or pcapng's byte-order magic.
FILE_HEADER = re.compile(
    rb"(?:\xd4\xc3|\x4d\x3c)\xb2\xa1\x02\0|\xa1\xb2(?:\xc3\xd4|\x3c\x4d)\0\x02"
    rb"|\n\r\r\n....(?:\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)",
    re.DOTALL,
)


class NextFileError(CaptureError):
    """The header of another file stands where a record was expected, as `cat` leaves it."""


class Container(ABC):
    """All that must be remembered of a file between two records, so that another reader can take over there."""

    number = 1  # of the next frame

    @abstractmethod
    def read(self, stream: Stream) -> Iterator[Record]:
        """Yield the records from `stream.at` on. That and `number` move past each one before it is given."""
