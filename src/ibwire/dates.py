"""Absolute times as text, in the formats that Wireshark prints and reads. Exact to the nanosecond."""

import re
import time
from functools import lru_cache

# Not from the locale, since Wireshark's are always English.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_ISO_DATE = r"(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
_ENGLISH_DATE = r"(?P<month>[a-z]{3}) (?P<day>\d\d?), (?P<year>\d{4})"
_TIME = r"(?:[ T](?P<hour>\d\d?)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?)?)?"
_ZONE = r" ?(?:(?P<sign>[-+])(?P<hours>[01]\d)(?::?(?P<minutes>[0-5]\d))?|(?P<zone>[a-z]+))?"


def format_date(time_ns: int) -> str:
    """Return a time in the local zone, as in "Dec 25, 2026 06:15:39.000000000 CET"."""
    seconds, fraction = divmod(time_ns, 10**9)
    return _make_template(seconds, time.tzname) % fraction


@lru_cache(maxsize=64)
def _make_template(seconds: int, _zone: tuple[str, str]) -> str:
    """Return the %-format for the times in one second. `_zone` keeps the cache right if the local zone changes."""
    local = time.localtime(seconds)
    return f"{_MONTHS[local.tm_mon - 1]} {local.tm_mday:2}, {time.strftime('%Y %H:%M:%S.%%09d %Z', local)}"


def parse_date(text: str) -> int:
    """Parse a time in ISO 8601, or as `format_date` gives it, into nanoseconds since 1970. Raises ValueError.

    The zone is an offset, UTC, or a name of the local zone, which is also the default.
    """
    from datetime import UTC, datetime, timedelta, timezone  # late, since every program imports this module

    text = " ".join(text.split())
    matches = (
        re.fullmatch(date + _TIME + _ZONE, text, re.ASCII | re.IGNORECASE) for date in (_ISO_DATE, _ENGLISH_DATE)
    )
    if not (match := next(filter(None, matches), None)):
        raise ValueError
    year, day, hour, minute, second, hours, minutes = (
        int(match[name] or 0) for name in ("year", "day", "hour", "minute", "second", "hours", "minutes")
    )
    month = int(match["month"]) if match["month"].isdigit() else _MONTHS.index(match["month"].title()) + 1
    moment, zone = datetime(year, month, day, hour, minute, second), (match["zone"] or "").upper()
    if match["sign"]:
        offset = timedelta(hours=hours, minutes=minutes)
        moment = moment.replace(tzinfo=timezone(-offset if match["sign"] == "-" else offset))
    elif zone in ("Z", "UTC", "GMT"):
        moment = moment.replace(tzinfo=UTC)
    elif zone:
        # When summer time ends an hour comes twice, and the zone's name says which is meant.
        both = [moment.replace(fold=fold) for fold in (0, 1)]
        moment = both[[time.localtime(each.timestamp()).tm_zone.upper() for each in both].index(zone)]
    return int(moment.timestamp()) * 10**9 + int((match["fraction"] or "").ljust(9, "0"))
