"""What the readers of pcap, pcapng and ERF have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from ibwire.capture.record import Record
from ibwire.capture.stream import Stream


class Container(ABC):
    """All that must be remembered of a file between two records, so that another reader can take over there."""

    def __init__(self) -> None:
        self.number = 1  # of the next frame

    @abstractmethod
    def read(self, stream: Stream) -> Iterator[Record]:
        """The records from `stream.at` on. That and `number` move past each one before it is given."""
