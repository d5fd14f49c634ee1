"""The part of a capture that is to be analysed: a display filter, and a window of time."""

from typing import NamedTuple

from ibwire.capture.analysis_fields import select_analysis_fields
from ibwire.capture.files import list_filter_names, parse_filter
from ibwire.errors import FilterError
from ibwire.units import parse_seconds


class Window(NamedTuple):
    # A display filter for both.
    filter: str = ""
    # It may leave out packets from the middle of a connection, as a window of time does not.
    is_selective: bool = False
    start_ns: int | None = None
    end_ns: int | None = None

    @classmethod
    def parse(cls, filter_text: str, start: float | str | None, end: float | str | None) -> "Window":
        """Each time is from the first frame: in seconds, or as text with a unit."""
        parse_filter(filter_text)  # a mistake is reported at its place in the user's own text
        times = [None if each is None else parse_seconds(each) for each in (start, end)]
        if times[1] is not None and times[1] <= (times[0] or 0):
            raise ValueError(f"the window of time is empty: its end, {end}, is not after its start")
        terms = [f"({filter_text})"] * bool(filter_text.strip())
        for operator, time_ns in zip((">=", "<"), times, strict=True):
            if time_ns is not None:
                terms.append("frame.time_relative {} {}.{:09}".format(operator, *divmod(time_ns, 10**9)))
        return cls(" && ".join(terms), bool(filter_text.strip()), *times)


def refuse_analysis_fields(filter_text: str) -> None:
    """Raise `FilterError` if the filter that chooses what to analyse needs the result."""
    if fields := select_analysis_fields(list_filter_names(parse_filter(filter_text))):
        cause = f"this filter chooses what is analysed, so it cannot use {min(fields)}, which is a result"
        raise FilterError(f"{cause}; --connection chooses by a QP or an address")
