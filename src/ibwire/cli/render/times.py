"""The listing's times, in the formats of tshark's -t."""

import time
from functools import lru_cache

FRACTION_FORMAT = "09"
_DATES = {"": "", "d": "%Y-%m-%d ", "doy": "%Y/%j "}


class TimeColumn:
    """Formats the times of the frames that are listed. For "dd" it must be given them in order."""

    def __init__(self, kind: str) -> None:
        self.kind, self.is_time_of_day = kind, kind[0] in "au"
        # The time of the last frame that was listed.
        self.shown_ns: int | None = None

    def format(self, time_ns: int | None, first_ns: int | None, previous_ns: int | None) -> str:
        """Return a frame's time, given those of the capture's first frame and of the frame before it."""
        if time_ns is None:
            return ""
        if self.is_time_of_day:
            is_negative, (seconds, fraction) = False, divmod(time_ns, 10**9)
        else:
            origin = {"r": first_ns, "d": previous_ns, "dd": self.shown_ns, "e": 0}[self.kind]
            self.shown_ns, ns = time_ns, 0 if origin is None else time_ns - origin
            is_negative, (seconds, fraction) = ns < 0, divmod(abs(ns), 10**9)
        return self.format_seconds(seconds, is_negative) + format(fraction, FRACTION_FORMAT)

    def format_seconds(self, seconds: int, is_negative: bool) -> str:
        """Return the start of a time, with its decimal point."""
        if self.is_time_of_day:
            return f"{_format_time_of_day(self.kind, seconds)}."
        return f"{'-' * is_negative}{seconds}."


@lru_cache(maxsize=16)
def _format_time_of_day(kind: str, seconds: int) -> str:
    return time.strftime(_DATES[kind[1:]] + "%H:%M:%S", (time.gmtime if kind[0] == "u" else time.localtime)(seconds))


RELATIVE = TimeColumn("r")
