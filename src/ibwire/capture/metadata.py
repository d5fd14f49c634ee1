"""What a capture file records besides its frames: comments, interface names and drop counts."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ibwire.capture.limits import MAX_METADATA_SIZE

# pcapng options as (code, value), little-endian and with times in nanoseconds.
Options = list[tuple[int, bytes]]
COMMENT = 1  # the code of that option in every block


class Statistics(NamedTuple):
    """An interface's last pcapng statistics block."""

    time_ns: int
    drops: int | None
    """Since the capture began, by the interface and by the operating system."""
    options: Options


@dataclass
class Metadata:
    """Filled in as the file is read. Each mapping is by interface number."""

    sections: list[Options] = field(default_factory=list)
    interfaces: dict[int, Options] = field(default_factory=dict)
    statistics: dict[int, Statistics] = field(default_factory=dict)
    frame_drops: Counter[int] = field(default_factory=Counter)
    """The sum of `Record.drops`."""
    unknown_link_types: set[int] = field(default_factory=set)
    size: int = 0
    """Of all the options that were met. Those past `MAX_METADATA_SIZE` are not kept."""

    def admit(self, options: Options) -> Options:
        """Return the options, or none of them once the limit is reached."""
        self.size += sum(4 + len(value) for _, value in options)
        return options if self.size <= MAX_METADATA_SIZE else []

    @property
    def has_comments(self) -> bool:
        blocks = [*self.sections, *self.interfaces.values(), *(each.options for each in self.statistics.values())]
        return any(code == COMMENT for options in blocks for code, _ in options)

    @property
    def drops(self) -> int | None:
        """How many packets the sniffer dropped in all, or None if the file does not say."""
        totals = {number: each.drops for number, each in self.statistics.items() if each.drops is not None}
        # The two count the same packets, and either may be missing.
        return (Counter(totals) | self.frame_drops).total() if totals or self.frame_drops else None
