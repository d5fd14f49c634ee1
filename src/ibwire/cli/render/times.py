"""The listing's times, in the formats of tshark's -t."""

import time
from functools import lru_cache

_DATES = {"": "", "d": "%Y-%m-%d ", "doy": "%Y/%j "}


class TimeColumn:
    """Formats the times of the frames that are listed. For "dd" it must be given them in order."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._shown_ns: int | None = None

    def format(self, time_ns: int | None, first_ns: int | None, previous_ns: int | None) -> str:
        """Return a frame's time, given those of the capture's first frame and of the frame before it."""
        if time_ns is None:
            return ""
        if self.kind[0] in "au":
            seconds, fraction = divmod(time_ns, 10**9)
            return f"{_format_second(self.kind, seconds)}.{fraction:09}"
        origin = {"r": first_ns, "d": previous_ns, "dd": self._shown_ns, "e": 0}[self.kind]
        self._shown_ns, ns = time_ns, 0 if origin is None else time_ns - origin
        return "{}{}.{:09}".format("-" * (ns < 0), *divmod(abs(ns), 10**9))


@lru_cache(maxsize=16)
def _format_second(kind: str, seconds: int) -> str:
    return time.strftime(_DATES[kind[1:]] + "%H:%M:%S", (time.gmtime if kind[0] == "u" else time.localtime)(seconds))


RELATIVE = TimeColumn("r")
