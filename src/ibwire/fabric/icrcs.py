"""Tells a MAD that was damaged from one whose ICRC the capture did not keep."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from ibwire.capture.frames import Frame
from ibwire.headers import MAD, Method
from ibwire.headers.management.codes import RESPONSE

_LOOKAHEAD = 256
# Damage does not hit this many MADs in a row one way, and spare the other way.
_TOO_MANY_FOR_DAMAGE = 8


class IcrcCounts:
    """Counts the ICRCs of one capture. Each direction counts apart: a host may capture before it adds the ICRC."""

    def __init__(self) -> None:
        self._good, self._bad, self._zero = Counter[bool](), Counter[bool](), Counter[bool]()

    def read_ahead(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Yield the frames, each after its whole batch has been counted."""
        while batch := list(islice(frames, _LOOKAHEAD)):
            for packet in (frame.packet for frame in batch):
                if (mad := packet.mad) and packet.lrh and (icrc := packet.icrc):
                    direction, status = _is_from_node(mad), icrc.status
                    self._good[direction] += status == "good"
                    self._bad[direction] += status == "bad"
                    self._zero[direction] += status == "bad" and icrc.value == 0
            yield from batch

    def are_all_spoilt(self, mad: MAD) -> bool:
        """Return whether the capture spoilt every ICRC in this MAD's direction, so that a bad one means nothing."""
        direction = _is_from_node(mad)
        if self._good[direction]:
            return False
        bad, is_none_good = self._bad[direction], not self._good.total() and self._bad.total() > 1
        return is_none_good or bad == self._zero[direction] or bad >= _TOO_MANY_FOR_DAMAGE


def _is_from_node(mad: MAD) -> bool:
    return mad.method == Method.TRAP or bool((mad.method or 0) & RESPONSE)
